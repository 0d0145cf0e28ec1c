package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// streamWeights spells out the products of one row with a weight, in a function that decodes from a cache. Such a product uses each element
// once, so packing the weight would cost more than the arithmetic. A reduction reads it as it lies, at the speed of memory.
//
//	matmul(f32[1,k], transpose(w))  →  reduce_sum(mul(w, f32[1,k]))
func streamWeights(c *compilation) {
	for _, f := range c.Funcs {
		if !slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global.Role == ir.Cache }) {
			continue
		}
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if !isProduct(v) || v.Rank() != 2 || v.Dim(0) != 1 || weightBeneath(v.Args[1]) == nil {
				return nil
			}
			row, w := b.Cast(v.Args[0], v.DType), v.Args[1]
			if w.Op == ir.OpTranspose {
				return b.Reshape(b.Sum(b.Mul(b.Cast(w.Args[0], v.DType), row), 1), v.Shape...)
			}
			return b.Sum(b.Mul(b.Cast(w, v.DType), b.Reshape(row, w.Dim(0), 1)), 0)
		})
	}
}
