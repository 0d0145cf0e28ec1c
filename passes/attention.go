package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// fuseAttention chooses the attentions whose scores will never be stored, on a target that has chains.
// Their decomposition and their gradients mark the scores transient too, so that split does not keep them,
// and fuse makes chains of their users.
//
//	attention(q, k, v)  →  attention(q, k, v) transient
func fuseAttention(c *compilation) {
	limits, hasChains := c.Target.Chain()
	for _, f := range c.Funcs {
		for _, v := range f.Values {
			if v.Op == ir.OpAttention && hasChains {
				v.Transient = suitsChain(v, limits)
			}
		}
	}
}

// suitsChain reports whether the sums for a row fit in registers, and whether there are enough scores to be worth it.
func suitsChain(attention *ir.Value, limits target.ChainLimits) bool {
	return !slices.ContainsFunc(attention.Args[:3], func(x *ir.Value) bool {
		return x.DType.IsFP8() || x.Dim(-1) < limits.MinColumns || x.Dim(-1) > limits.MaxColumns || x.Dim(-2) < limits.MinLength
	})
}
