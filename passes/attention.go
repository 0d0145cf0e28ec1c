package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// fuseAttention chooses the attentions whose scores will never be stored. Their decomposition and their gradients mark
// the scores transient too, so that split does not keep them, and fuse makes chains of their users.
// A bias that no parameter feeds is a mask, and gives the chains bounds.
//
//	attention(q, k, v)  →  attention(q, k, v) transient
func fuseAttention(c *compilation) {
	limits := c.Target.Chain()
	for _, f := range c.Funcs {
		learned := f.Downstream(func(v *ir.Value) bool { return v.Op == ir.OpLoad && weightBeneath(v) != nil }, nil)
		for _, v := range f.Values {
			if v.Op == ir.OpAttention {
				v.Transient = suitsChain(v, limits)
				v.Bounded = v.Transient && v.Bias() != nil && !learned[v.Bias()]
			}
		}
	}
}

// suitsChain reports whether the sums for a row are few enough, and whether there are enough scores to be worth it.
func suitsChain(attention *ir.Value, limits target.ChainLimits) bool {
	if keys := attention.Args[1]; keys.DType == ir.F32 && keys.Dim(-2) <= limits.MinKeysPerColumn*keys.Dim(-1) {
		return false
	}
	return !slices.ContainsFunc(attention.Args[:3], func(x *ir.Value) bool {
		return x.DType.IsFP8() || x.Dim(-1) < limits.MinColumns || x.Dim(-1) > limits.MaxColumns || x.Dim(-2) < limits.MinLength
	})
}
