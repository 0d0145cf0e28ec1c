package passes

import "github.com/dscc-dev/dscc/ir"

// insertReductions makes @backward sum each gradient that is no shard over the ranks that hold it. Those are the replicas
// and the ranks of one, but for any that the parameter is split over.
// Nothing is averaged here: the optimizer scales the gradients anyway.
//
//	store grad w, g  →  store grad w, all_reduce(g)
func insertReductions(c *compilation) {
	c.Func(backwardFunc).Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op == ir.OpStore && v.Global.Role == ir.Grad && !isFlatShard(v.Global) {
			v.Args[0] = c.sumAcross(b, v.Global, v.Args[0])
		}
		return nil
	})
}

// sumAcross sums a rank's part of a gradient over the other ranks that hold the same part.
func (c *compilation) sumAcross(b *ir.Builder, grad *ir.Global, part *ir.Value) *ir.Value {
	b.Scope = grad.Name
	for _, group := range c.placementOf(c.Global(ir.Param, grad.Name)).across {
		part = b.Communicate(ir.OpAllReduce, about(grad.Name, ir.ForGradients, group), part)[0]
	}
	return part
}
