package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// narrowFrozen stores frozen parameters in fewer bits than the model reads: in the type that the strategy asks for, or else
// in that of their first values, which loses nothing. The cast that widens one is free, so fusion repeats it in each kernel
// that reads the parameter, and backward never keeps its result.
//
//	param w : f32 frozen; load param w  →  param w : nf4 frozen; cast(load param w) : f32
func narrowFrozen(c *compilation) {
	linear, isBase, narrowed := c.linearWeights(), c.baseTest(), map[*ir.Global]bool{}
	if asked := c.Strategy.FrozenDType; asked != strategy.FrozenAsRead && !slices.ContainsFunc(c.WithRole(ir.Param), isBase) {
		c.warn("dscc.frozen_dtype is %s, but no parameter is frozen, so it has no effect; train an adapter with dscc.lora.r, or use %v", asked, option.Freeze)
	}
	for _, p := range c.WithRole(ir.Param) {
		before := p.DType
		switch asked := c.Strategy.FrozenDType; {
		case !isBase(p) || asked == strategy.FrozenF32:
		case asked == strategy.FrozenNF4 && linear[p]:
			p.DType = ir.NF4
		case p.DType != ir.F32:
		case asked == strategy.FrozenBF16:
			p.DType = ir.BF16
		case c.Strategy.Precision != ir.F32 && c.Strategy.AMP.Level != strategy.O1: // it is read in 16 bits; see dropFrozenMasters
		case asked == strategy.FrozenNF4:
			if p.DType = ir.BF16; startsAsHalf(p) {
				p.DType = p.Init.Stored().DType
			}
		case startsAsHalf(p) && c.Strategy.FP8 == 0:
			p.DType, p.Exact = p.Init.Stored().DType, true
		}
		if p.DType != before {
			narrowed[p] = true
		}
	}
	if len(narrowed) == 0 {
		return
	}
	for _, f := range c.Funcs {
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			switch {
			case v.Op == ir.OpLoad && narrowed[v.Global]:
				return b.Cast(b.Cast(b.Load(v.Global), ir.F32), v.DType)
			case v.Op == ir.OpGather && isWidening(v.Args[0]) && narrowed[v.Args[0].Args[0].Global]: // widen a few rows, not the table
				return b.Cast(b.Gather(v.Args[0].Args[0], v.Args[1]), v.DType)
			}
			return nil
		})
		f.Prune()
	}
}

// baseTest returns a test for the frozen parameters. A job that only evaluates freezes all, so there it leaves out those
// that the adapter or the globs would train: they are evaluated as they were trained.
func (c *compilation) baseTest() func(*ir.Global) bool {
	frozen, trained := glob.Compile(c.Freeze...), glob.Compile(c.TrainOnly...)
	return func(p *ir.Global) bool {
		names := slices.Concat([]string{p.Name}, p.Aliases, p.Members)
		switch {
		case !c.Inference || slices.ContainsFunc(names, frozen):
			return p.Frozen
		case len(c.TrainOnly) > 0:
			return !slices.ContainsFunc(names, trained)
		case c.Adapter != nil:
			return !c.Adapter.Trains(p.Name)
		}
		return len(c.Freeze) == 0
	}
}

func startsAsHalf(p *ir.Global) bool { return p.Init != nil && isHalf(p.Init.Stored().DType) }

// linearWeights finds the parameters that only matmuls read, as those of linear layers are. It leaves out a head, after which
// no weight is multiplied, and what the model multiplies in float32 on purpose, such as a router.
func (c *compilation) linearWeights() map[*ir.Global]bool {
	linear := map[*ir.Global]bool{}
	for _, f := range c.Funcs {
		var inputs []*ir.Value
		for _, v := range f.Values {
			if v.Op == ir.OpMatMul && slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return weightBeneath(arg) != nil }) {
				inputs = append(inputs, v.Args...)
			}
		}
		hidden := f.Upstream(nil, inputs...)
		for _, v := range f.Values {
			for _, arg := range v.Args {
				if w := weightBeneath(arg); w != nil && weightBeneath(v) == nil {
					soFar, seen := linear[w]
					linear[w] = (soFar || !seen) && v.Op == ir.OpMatMul && !v.Float32 && hidden[v] && len(w.Shape) > 1
				}
			}
		}
	}
	return linear
}
