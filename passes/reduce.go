package passes

import "github.com/dscc-dev/dscc/ir"

// insertReductions makes @backward sum over the ranks each gradient that they all hold whole.
// Nothing is averaged here: the optimizer scales the gradients anyway.
//
//	store grad w, g  →  store grad w, all_reduce(g)
func insertReductions(c *compilation) {
	if c.Config.Ranks == 1 {
		return
	}
	c.Func(backwardFunc).Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op == ir.OpStore && v.Global.Role == ir.Grad && !v.Global.Sharded() {
			b.Scope = v.Global.Name
			v.Args = b.AllReduce(ir.World, v.Args[0])
		}
		return nil
	})
}
