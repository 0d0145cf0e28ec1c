package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// isolateUses prepares a reproducible job. It refuses a model whose result would follow the plan, and
// gives each use of a parameter its own load, casts and views. Autodiff then adds no two of its
// gradients in floating point, and so finds the same terms wherever a pipeline is cut.
//
//	v = cast(load w); f(v), g(v)  →  f(cast(load w)), g(cast(load w))
func isolateUses(c *compilation) {
	if !c.Strategy.Reproducible.On {
		return
	}
	f := c.Func(ir.Model)
	refuseRankDependence(f)
	uses := map[string]int{}
	f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		for i, arg := range v.Args {
			if p := weightBeneath(arg); p != nil && weightBeneath(v) == nil {
				v.Args[i] = repeatChain(b, arg)
				uses[p.Name]++
			}
		}
		return nil
	})
	f.Prune()
	for _, p := range c.WithRole(ir.Param) {
		p.Uses = max(p.Uses, uses[p.Name])
	}
}

func refuseRankDependence(f *ir.Func) {
	var written []string
	for _, v := range f.Values {
		if v.Op.Class() == ir.Collective {
			refuse("dscc.reproducible cannot keep its promise: the model's own %v depends on the number of ranks; remove one of the two", v.Op)
		} else if v.Op == ir.OpStore && v.Global.Role == ir.Buffer {
			written = append(written, v.Global.Name)
		}
	}
	if len(written) > 0 {
		refuse("dscc.reproducible cannot keep its promise: the model updates %s from the micro-batches that each rank sees, as batch norm does; "+
			"use a layer or group norm, or turn it off", show.Names(written))
	}
}

// repeatChain copies v and all that is beneath it.
func repeatChain(b *ir.Builder, v *ir.Value) *ir.Value {
	dup := *v
	dup.Args = slices.Clone(v.Args)
	for i, arg := range v.Args {
		dup.Args[i] = repeatChain(b, arg)
	}
	return b.Emit(dup)
}
