package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// This is the part of memory that lets the ranks of one process keep a single copy of the state that is the same on all of them.
// Each rank then updates its share of that copy, and the work of the update is divided as the memory is.

// isFixed reports whether g is the same on every rank under any strategy, since only loading writes it.
func isFixed(g *ir.Global) bool { return g.Frozen && !g.Sharded() && !g.Scaled }

// sharesMemory reports whether there are several ranks with one program, which could run in one process.
func (c *compilation) sharesMemory() bool {
	return c.Strategy.Ranks > 1 && !c.staged() && !c.Target.HasDeviceMemory()
}

// isCommon reports whether g is the same on every rank, if [compilation.mayHaveCommonState].
func isCommon(g *ir.Global) bool {
	return g.Role == ir.Param || g.Role == ir.Working || g.Role == ir.Optimizer
}

// mayHaveCommonState reports whether every rank is a CPU that holds all the weights, and steps each element of them on its own.
func (c *compilation) mayHaveCommonState() bool {
	s := &c.Strategy
	return c.sharesMemory() && s.SlowMo == nil && s.Optimizer.Algorithm != strategy.Lamb &&
		!slices.ContainsFunc(c.Globals, func(g *ir.Global) bool { return isCommon(g) && (g.Sharded() || g.Scaled) })
}

// markCommonWrites marks the instructions of f that write common state, and reports whether ranks can share out their tasks with no
// barrier between them: each is a call of the optimizer's that writes nothing else, and no other instruction touches what it writes.
func markCommonWrites(f *ir.Func, instrs []instr, kernels []*ir.Func) bool {
	common := func(b *buffer) bool { return b.global != nil && isCommon(b.global) }
	writers := map[*ir.Global]int{}
	for i := range instrs {
		in := &instrs[i]
		written := in.buffers // for all that is known of a collective
		switch in.Op {
		case ir.OpCall:
			written = written[len(written)-len(kernels[in.Kernel].Results):]
		case ir.OpCopy:
			written = written[1:]
		}
		if in.WritesCommon = slices.ContainsFunc(written, common); !in.WritesCommon {
			continue
		}
		for _, b := range written {
			if writers[b.global] = i; !common(b) || in.Op != ir.OpCall || f.Name != updateFunc && f.Name != loadFunc {
				return false
			}
		}
	}
	for i, in := range instrs {
		if slices.ContainsFunc(in.buffers, func(b *buffer) bool { writer, written := writers[b.global]; return written && writer != i }) {
			return false
		}
	}
	return true
}
