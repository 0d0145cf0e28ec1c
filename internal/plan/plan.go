// Package plan describes a compiled program without running it: its memory and communication, an estimate of its
// step time, and a search for the best strategy.
package plan

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Plan is what a program will use on each rank, known before it runs.
type Plan struct {
	Target           string             `json:"target"`
	Ranks            int                `json:"ranks"`
	Training         string             `json:"training"`   // the optimizer, precision and strategy, in words
	Parameters       int                `json:"parameters"` // trainable elements
	FrozenParameters int                `json:"frozen_parameters"`
	PeakBytes        int                `json:"peak_bytes"` // the arena, and the scratch of one thread
	ArenaBytes       int                `json:"arena_bytes"`
	HostBytes        int                `json:"host_bytes,omitempty"` // what a GPU offloads, beside PeakBytes
	StateBytes       int                `json:"model_state_bytes"`    // weights, gradients and optimizer state
	Memory           []driver.MemoryUse `json:"memory"`               // adds up to PeakBytes
	Kernels          int                `json:"kernels"`              // distinct ones
	Launches         int                `json:"launches"`
	Collectives      runtime.Traffic    `json:"collectives"` // of a steady step
	Buckets          []Bucket           `json:"buckets"`     // in the order they start
	Ops              ir.OpCounts        `json:"ops"`         // the model's own, by the type they compute in
	Mesh             Mesh               `json:"mesh"`
	Stages           []Stage            `json:"stages,omitempty"`
	Roofline         *Roofline          `json:"roofline,omitempty"` // of a GPU
	Estimate         *Estimate          `json:"estimate,omitempty"` // for the caller to fill in; see [EstimateOf]
	Config           config.Config      `json:"config"`
}

// Bucket is one reduction of the backward pass.
type Bucket struct {
	Tensors int `json:"tensors"`
	Bytes   int `json:"bytes"`
}

// Stage is one stage of a pipeline.
type Stage struct {
	Modules     []string        `json:"modules"`
	PeakBytes   int             `json:"peak_bytes"`
	Activations int             `json:"activation_bytes"` // what it keeps between the passes of its micro-batches
	Slots       int             `json:"live_micro_batches"`
	Bubble      float64         `json:"bubble"` // the share of a step in which it idles, estimated from arithmetic alone
	Idle        float64         `json:"idle"`   // the same time as a multiple of its work, which no schedule changes
	Collectives runtime.Traffic `json:"collectives"`
}

// Of describes p. It needs no LLVM. For a pipeline, the memory is that of the largest stage, and the
// launches and collectives are those of the first.
func Of(p *driver.Program) (*Plan, error) {
	var costs []runtime.Cost
	for _, part := range p.Layout().Parts() {
		cost, err := runtime.StepCost(part)
		if err != nil {
			return nil, err
		}
		costs = append(costs, cost)
	}
	largest := p.Largest()
	plan := &Plan{
		Target: p.Target().String(), Ranks: p.Config().Ranks, Config: p.Config(), Ops: p.Layout().Ops,
		Training:  fmt.Sprintf("%s in %s, %s", p.Config().Optimizer.Algorithm, precisionOf(p.Config()), layoutOf(p.Config())),
		PeakBytes: peakOf(p), ArenaBytes: largest.ArenaBytes, HostBytes: largest.HostBytes, Memory: driver.MemoryUses(largest),
		Kernels: len(p.Layout().Kernels), Launches: costs[0].Launches, Collectives: costs[0].Traffic, Buckets: buckets(p.Layout().PartOf(0)),
	}
	for _, g := range p.WeightGlobals() {
		if g.Frozen {
			plan.FrozenParameters += g.WholeType().Size()
		} else if g.Role == ir.Param {
			plan.Parameters += g.WholeType().Size()
		}
	}
	for _, t := range largest.Tensors {
		if slices.Contains([]ir.Role{ir.Param, ir.Working, ir.Grad, ir.Pending, ir.Optimizer}, t.Role) && t.Offset < program.HostBase {
			plan.StateBytes += t.Bytes()
		}
	}
	var err error
	if plan.Mesh, err = meshOf(p.Layout()); err == nil && len(costs) > 1 {
		plan.Stages, err = stages(p.Layout(), costs)
	}
	if err == nil && p.Target().IsGPU() {
		plan.Roofline, err = RooflineOf(p)
	}
	return plan, err
}

func peakOf(p *driver.Program) int { return cpu.Footprint(p.Largest(), 1) }

func precisionOf(c config.Config) string {
	if c.FP8 > 0 {
		return fmt.Sprintf("%v with FP8 O%d", c.Precision, c.FP8)
	}
	return strings.TrimSpace(c.Precision.String() + " " + string(c.AMP.Level))
}

func strategyOf(c config.Config) string {
	switch {
	case c.Backend == config.FullySharded:
		return "FSDP " + string(c.FSDP.Strategy)
	case c.Backend == config.DDP && c.Sharding.Stage == 0:
		return "DDP"
	case c.Backend != config.DDP:
		return string(c.Backend)
	}
	return fmt.Sprint("ZeRO stage ", c.Sharding.Stage)
}

// stages follows the schedule on a machine where only arithmetic takes time.
func stages(whole *program.Program, costs []runtime.Cost) (stages []Stage, err error) {
	free := simulate.Link{Bandwidth: math.Inf(1)}
	step, _, err := simulate.Model{FLOPS: 1, MemoryBandwidth: math.Inf(1), NodeRanks: 1, Network: free, Node: free, Scale: 1}.Step(whole)
	for i, part := range whole.Parts() {
		idle := step - costs[i].Work
		stages = append(stages, Stage{
			Modules: part.Modules, PeakBytes: cpu.Footprint(part, 1), Activations: part.Slots.Total(), Slots: part.Slots.Count,
			Bubble: idle / step, Idle: idle / max(costs[i].Work, 1), Collectives: costs[i].Traffic,
		})
	}
	return stages, err
}

func buckets(part *program.Program) []Bucket {
	buckets, reduces := []Bucket{}, program.Backward
	if part.Schedules != nil {
		reduces = program.Reduce
	}
	for _, t := range part.Transitions {
		if t.Call != reduces || len(t.Run) == 0 {
			continue
		}
		for _, name := range t.Run {
			for _, in := range part.Routine(name).Instrs {
				if gradients, _ := in.Operands(); in.Op == ir.OpAllReduce || in.Op == ir.OpReduceScatter {
					buckets = append(buckets, Bucket{len(gradients), in.Payload()})
				}
			}
		}
		break // every variant of the call reduces the same gradients
	}
	return buckets
}
