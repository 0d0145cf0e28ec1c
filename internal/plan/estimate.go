package plan

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/ir"
)

// Estimate is how long a step would take on a cluster. It comes from simulating the program's schedule, and is not a measurement.
type Estimate struct {
	Assumed Cluster `json:"assumed"`
	StepTime
	// Scaling doubles the replicas again and again, each with the same work. It is empty if there is only
	// one, since such a program has no collectives to go by.
	Scaling []StepTime `json:"scaling,omitempty"`
}

// StepTime is an estimate for one world size.
type StepTime struct {
	Ranks            int     `json:"ranks"`
	Seconds          float64 `json:"seconds"`
	ComputeSeconds   float64 `json:"compute_seconds"` // of the busiest stage. It waits for the rest of the step
	SamplesPerSecond float64 `json:"samples_per_second"`
}

// Efficiency is the share of a step in which the busiest rank computes.
func (t StepTime) Efficiency() float64 { return t.ComputeSeconds / t.Seconds }

const mostEstimatedRanks = 8192

// EstimateOf simulates a steady step, at p's world size and at larger ones. It needs no LLVM.
func EstimateOf(p *driver.Program, c Cluster) (*Estimate, error) {
	m, err := c.model(p, p.Config().Ranks)
	if err != nil {
		return nil, err
	}
	m.Filled = filled(p)
	e := &Estimate{Assumed: clusterOf(m)}
	e.StepTime, err = stepTime(p, m)
	for m.Scale, m.Joint = 2, false; err == nil && p.Config().Replicas() > 1 && m.Scale*p.Config().Ranks <= mostEstimatedRanks; m.Scale *= 2 {
		var t StepTime
		t, err = stepTime(p, m)
		e.Scaling = append(e.Scaling, t)
	}
	return e, err
}

// filled finds the kernels of experts that are shared out. They have room for every
// rank's rows, and with even loads they get only as many as one rank sends.
func filled(p *driver.Program) map[int]float64 {
	share := 1.0
	for _, part := range p.Layout().Parts() {
		for _, r := range part.Routines {
			for _, in := range r.Instrs {
				if read, written := in.Operands(); in.Op == ir.OpRaggedAllToAll {
					share = float64(in.Payload()) / float64(max(read[0].Bytes, written[0].Bytes))
				}
			}
		}
	}
	kernels := map[int]float64{}
	for i, k := range p.Final().Kernels {
		if k.Ragged || slices.ContainsFunc(k.Values, func(v *ir.Value) bool { return v.Grouped != "" }) {
			kernels[i] = share
		}
	}
	return kernels
}

func stepTime(p *driver.Program, m simulate.Model) (StepTime, error) {
	step, compute, err := m.Step(p.Layout())
	samples := float64(m.Scale) * float64(p.Layout().Settings.GlobalBatch())
	return StepTime{m.Scale * p.Config().Ranks, step, compute, samples / step}, err
}
