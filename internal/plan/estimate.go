package plan

import (
	"cmp"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
)

// Cluster is the speeds that an estimate assumes. One that is zero takes a round figure for the kind of device.
type Cluster struct {
	FLOPS     float64 `json:"flops"`     // arithmetic operations that one rank sustains in a second
	Bandwidth float64 `json:"bandwidth"` // bytes that one rank can send in a second, while it receives as many
	Latency   float64 `json:"latency"`   // seconds that the smallest message takes
}

var (
	cpuCluster = Cluster{FLOPS: 100e9, Bandwidth: 1.25e9, Latency: 50e-6} // a core, and 10 Gb/s Ethernet
	gpuCluster = Cluster{FLOPS: 150e12, Bandwidth: 25e9, Latency: 10e-6}  // a GPU with a 200 Gb/s port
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
	c, err := assume(p, c)
	if err != nil {
		return nil, err
	}
	e := &Estimate{Assumed: c}
	e.StepTime, err = stepTime(p, c.model(1))
	for scale := 2; err == nil && p.Config().Replicas() > 1 && scale*p.Config().Ranks <= mostEstimatedRanks; scale *= 2 {
		var t StepTime
		t, err = stepTime(p, c.model(scale))
		e.Scaling = append(e.Scaling, t)
	}
	return e, err
}

func assume(p *driver.Program, c Cluster) (Cluster, error) {
	usual := cpuCluster
	if p.Target().IsGPU() {
		usual = gpuCluster
	}
	c = Cluster{cmp.Or(c.FLOPS, usual.FLOPS), cmp.Or(c.Bandwidth, usual.Bandwidth), cmp.Or(c.Latency, usual.Latency)}
	if !(min(c.FLOPS, c.Bandwidth) >= 1 && max(c.FLOPS, c.Bandwidth) < math.Inf(1) && 0 < c.Latency && c.Latency <= 1e3) {
		return c, badinput.Errorf("no cluster does %g operations and %g bytes a second with a latency of %g s; give positive figures in those units",
			c.FLOPS, c.Bandwidth, c.Latency)
	}
	return c, nil
}

func (c Cluster) model(scale int) simulate.Model {
	return simulate.Model{FLOPS: c.FLOPS, Bandwidth: c.Bandwidth, Latency: c.Latency, Scale: scale}
}

func stepTime(p *driver.Program, m simulate.Model) (StepTime, error) {
	step, compute, err := m.Step(p.Layout())
	samples := float64(m.Scale) * float64(p.Layout().Settings.GlobalBatch())
	return StepTime{m.Scale * p.Config().Ranks, step, compute, samples / step}, err
}
