package dscc

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
	"github.com/dscc-dev/dscc/passes/config"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/cpu"
	"github.com/dscc-dev/dscc/runtime/progress"
)

// Plan is what a program will use on each rank, known before it runs.
type Plan struct {
	Target           string           `json:"target"`
	Ranks            int              `json:"ranks"`
	Parameters       int              `json:"parameters"` // trainable elements
	FrozenParameters int              `json:"frozen_parameters"`
	PeakBytes        int              `json:"peak_bytes"` // the arena, and the scratch of one thread
	ArenaBytes       int              `json:"arena_bytes"`
	StateBytes       int              `json:"model_state_bytes"` // weights, gradients and optimizer state
	Memory           []MemoryUse      `json:"memory"`            // adds up to PeakBytes
	Kernels          int              `json:"kernels"`           // distinct ones
	Launches         int              `json:"launches"`
	Collectives      runtime.Traffic  `json:"collectives"` // of a steady step
	Buckets          []Bucket         `json:"buckets"`     // in the order they start
	Ops              program.OpCounts `json:"ops"`         // the model's own, by the type they compute in
	Config           config.Config    `json:"config"`
}

// MemoryUse is the memory that goes to one purpose.
type MemoryUse struct {
	Purpose string `json:"purpose"`
	Bytes   int    `json:"bytes"`
}

// Bucket is one reduction of the backward pass.
type Bucket struct {
	Tensors int `json:"tensors"`
	Bytes   int `json:"bytes"`
}

// Plan describes p. It needs no LLVM.
func (p *Program) Plan() (*Plan, error) {
	cost, err := runtime.StepCost(p.layout)
	if err != nil {
		return nil, err
	}
	plan := &Plan{
		Target: p.Target().String(), Ranks: p.config.Ranks, Config: p.config, Ops: p.layout.Ops,
		PeakBytes: cpu.Footprint(p.layout, 1), ArenaBytes: p.layout.ArenaBytes, Memory: p.memoryUses(),
		Kernels: len(p.layout.Kernels), Launches: cost.Launches, Collectives: cost.Traffic, Buckets: p.buckets(),
	}
	for _, g := range p.final.WithRole(ir.Param) {
		if g.Frozen {
			plan.FrozenParameters += g.WholeType().Size()
		} else {
			plan.Parameters += g.WholeType().Size()
		}
	}
	for _, t := range p.layout.Tensors {
		if slices.Contains([]ir.Role{ir.Param, ir.Working, ir.Grad, ir.Pending, ir.Optimizer}, t.Role) {
			plan.StateBytes += t.Bytes()
		}
	}
	return plan, nil
}

func (p *Program) memoryUses() []MemoryUse {
	bytes := map[ir.Role]int{}
	for _, t := range p.layout.Tensors {
		if !t.Transient {
			bytes[t.Role] += t.Bytes()
		}
	}
	uses := []MemoryUse{
		{"parameters", bytes[ir.Param]},
		{"working copies", bytes[ir.Working]},
		{"gradients", bytes[ir.Grad] + bytes[ir.Pending]},
		{"optimizer state", bytes[ir.Optimizer]},
		{"buffers and constants", bytes[ir.Buffer] + bytes[ir.Constant]},
		{"inputs and outputs", bytes[ir.Input] + bytes[ir.Output] + bytes[ir.Cotangent] + bytes[ir.Control]},
		{"scratch of a thread", cpu.ScratchBytes(p.layout)},
	}
	// Activations share their memory with one another and with temporaries, so sizes do not add up to it.
	rest := cpu.Footprint(p.layout, 1)
	for _, use := range uses {
		rest -= use.Bytes
	}
	return append(uses, MemoryUse{"activations and temporaries", rest})
}

func (p *Program) buckets() []Bucket {
	buckets := []Bucket{}
	for _, t := range p.layout.Transitions {
		if t.Call != program.Backward {
			continue
		}
		for _, name := range t.Run {
			for _, in := range p.layout.Routine(name).Instrs {
				if gradients, _ := in.Operands(); in.Op == program.AllReduce || in.Op == program.ReduceScatter {
					buckets = append(buckets, Bucket{len(gradients), in.Payload()})
				}
			}
		}
		break // every variant of the call reduces the same gradients
	}
	return buckets
}

func (p *Program) checkMemoryLimit() error {
	if peak, limit := cpu.Footprint(p.layout, 1), p.job.MemoryLimit; limit > 0 && peak > limit {
		return badinput.Errorf("%s needs %d bytes on each rank, and --memory-limit is %d (%s); raise the limit, or %s",
			p.source, peak, limit, p.describeMemory(), lessMemory)
	}
	return nil
}

const lessMemory = "use a smaller micro-batch with more accumulation steps, or a higher ZeRO stage"

func (p *Program) describeMemory() string {
	var parts []string
	for _, use := range p.memoryUses() {
		if use.Bytes > 0 {
			parts = append(parts, fmt.Sprintf("%s %s", use.Purpose, progress.Bytes(use.Bytes)))
		}
	}
	return strings.Join(parts, ", ")
}
