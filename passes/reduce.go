package passes

import "github.com/dscc-dev/dscc/ir"

// insertReductions makes the step data-parallel: @backward sums each gradient over the ranks, and
// @update sums the loss and the label count. The objective is already divided by the size of the
// global batch, so nothing is averaged.
//
//	store grad w, g  →  store grad w, result(wait(all_reduce(g)))
func insertReductions(c *compilation) {
	if c.Config.Ranks == 1 {
		return
	}
	c.Func(backwardFunc).Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op == ir.OpStore && v.Global.Role == ir.Grad {
			v.Args = b.AllReduce(ir.World, v.Args[0])
		}
		return nil
	})

	var totals []*ir.Value
	c.Func(updateFunc).Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op != ir.OpLoad || !isTally(v.Global) {
			return nil
		}
		if totals == nil {
			totals = b.AllReduce(ir.World, b.Load(c.control(lossSum, ir.F32)), b.Load(c.control(labelCount, ir.F32)))
		}
		if v.Global.Name == lossSum {
			return totals[0]
		}
		return totals[1]
	})
}
