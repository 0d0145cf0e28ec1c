package driver

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// MemoryUse is the memory that goes to one purpose.
type MemoryUse struct {
	Purpose string `json:"purpose"`
	Bytes   int    `json:"bytes"`
}

// Largest is the part of p that needs the most memory.
func (p *Program) Largest() *program.Program {
	return slices.MaxFunc(p.layout.Parts(), func(a, b *program.Program) int { return a.ArenaBytes - b.ArenaBytes })
}

// MemoryUses breaks down the peak memory of a rank that runs one thread.
func MemoryUses(part *program.Program) []MemoryUse {
	bytes := map[ir.Role]int{}
	for _, t := range part.Tensors {
		if !t.Transient && t.Offset < program.HostBase {
			bytes[t.Role] += t.Bytes()
		}
	}
	uses := []MemoryUse{
		{"parameters", bytes[ir.Param]},
		{"working copies", bytes[ir.Working]},
		{"gradients", bytes[ir.Grad] + bytes[ir.Pending]},
		{"optimizer state", bytes[ir.Optimizer]},
		{"buffers and constants", bytes[ir.Buffer] + bytes[ir.Cache] + bytes[ir.Constant] + bytes[ir.Scaling]},
		{"inputs and outputs", bytes[ir.Input] + bytes[ir.Output] + bytes[ir.Cotangent] + bytes[ir.Boundary] + bytes[ir.Control]},
		{"scratch of a thread", cpu.ScratchBytes(part)},
	}
	// Activations share their memory with one another and with temporaries, so sizes do not add up to it.
	rest := cpu.Footprint(part, 1)
	for _, use := range uses {
		rest -= use.Bytes
	}
	return append(uses, MemoryUse{"activations and temporaries", rest})
}

func (p *Program) checkMemoryLimit() error {
	if peak, limit := cpu.Footprint(p.Largest(), 1), p.job.MemoryLimit; limit > 0 && peak > limit {
		return badinput.Errorf("%s needs %d bytes on each rank, and %v is %d (%s); raise the limit, or %s",
			p.source, peak, option.MemoryLimit, limit, p.describeMemory(), lessMemory)
	}
	return nil
}

const lessMemory = "use a smaller micro-batch with more accumulation steps, or a higher ZeRO stage"

func (p *Program) describeMemory() string {
	var parts []string
	for _, use := range MemoryUses(p.Largest()) {
		if use.Bytes > 0 {
			parts = append(parts, fmt.Sprintf("%s %s", use.Purpose, show.Bytes(use.Bytes)))
		}
	}
	return strings.Join(parts, ", ")
}

// checkMemory refuses now what the system would otherwise kill later.
func (p *Program) checkMemory(o RunOptions, threads int) error {
	ranks, each := cmp.Or(o.neighbours.OnHost, p.config.Ranks), p.hostBytes(o, threads)
	if free, known := cpu.AvailableMemory(); known && each > free/ranks {
		return badinput.Errorf("%w: %d ranks need %s each (%s), and this machine has %s available; use fewer ranks, or %s",
			cpu.ErrNoMemory, ranks, show.Bytes(each), p.describeMemory(), show.Bytes(free), lessMemory)
	}
	return nil
}

// hostBytes is the mean of what this machine's ranks take of its memory.
func (p *Program) hostBytes(o RunOptions, threads int) int {
	each := cpu.Overhead
	if p.joinsArenas(o) {
		each -= p.layout.CommonBytes - p.layout.CommonBytes/cmp.Or(o.neighbours.OnHost, p.config.Ranks)
	}
	for _, part := range p.layout.Parts() {
		each += cpu.Footprint(hostSide(part), threads) / len(p.layout.Parts())
	}
	return each
}

// hostSide is the part of a rank's program that takes this machine's own memory.
func hostSide(part *program.Program) *program.Program {
	if part.Target.IsGPU() {
		return part.HostPart()
	}
	return part
}
