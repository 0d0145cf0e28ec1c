package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// streamWeights spells out the products of one row with a weight, in a function that decodes from a cache. Such a product uses each element
// once, so packing the weight would cost more than the arithmetic. A reduction reads it as it lies, at the speed of memory.
// A GPU does so for any [ir.Value.IsThin] matmul, and needs only the grouped ones spelt out.
//
//	matmul(f32[1,k], transpose(w))  →  reduce_sum(mul(w, f32[1,k]))
func streamWeights(c *compilation) {
	for _, f := range c.Funcs {
		if !slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global.Role == ir.Cache }) {
			continue
		}
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if v.Grouped == ir.Rows && v.Dim(0) <= v.Args[2].Size() {
				return streamGroups(b, v, c.Target.IsGPU())
			} else if c.Target.IsGPU() || !isProduct(v) || v.Rank() != 2 || v.Dim(0) != 1 || weightBeneath(v.Args[1]) == nil {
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

// streamGroups does the same for a grouped matmul with a row or so in each group, as when one token goes to its experts.
// Each row looks its own matrix up, so no other is read.
func streamGroups(b *ir.Builder, v *ir.Value, asMatMul bool) *ir.Value {
	x, w, ends := v.Args[0], v.Args[1], v.Args[2]
	if w.Op != ir.OpTranspose || !slices.Equal(w.Axes, []int{0, 2, 1}) || weightBeneath(w) == nil {
		return nil
	}
	rows := v.Dim(0)
	group := b.Sum(b.Cast(b.Op(ir.OpLe, ends, b.Iota(ir.TypeOf(ir.I32, rows, 1), 0)), ir.I32), 1)
	matrices := b.Gather(w.Args[0], b.Reshape(group, rows))
	var products *ir.Value
	if asMatMul {
		products = b.MatMul(b.Reshape(x, rows, 1, x.Dim(1)), b.SwapAxes(matrices, 1, 2))
	} else {
		products = b.Sum(b.Mul(b.Cast(matrices, v.DType), b.Reshape(b.Cast(x, v.DType), rows, 1, x.Dim(1))), 2)
	}
	products = b.Reshape(products, v.Shape...)
	return b.Where(b.Op(ir.OpLt, group, b.Like(group, float64(ends.Size()))), products)
}

// partsOfThin splits the k of a thin product until it has two blocks for each processor, as the sum over a long cache needs.
// A block takes 128 bytes of each row of a right operand that lies along n, and as little as 4 columns of one that lies along k.
func partsOfThin(v *ir.Value, processors int) (parts, depth int) {
	const minDepth, align = 256, 64
	w, columns := v.Args[1], 4
	if fastestAxis(w) == w.Rank()-1 {
		columns = 128 / w.DType.Size()
	}
	covering := func(extent, unit int) int { return (extent + unit - 1) / unit }
	k, blocks := w.Dim(-2), v.Size()/(v.Dim(-2)*v.Dim(-1))*covering(v.Dim(-1), columns)
	depth = covering(k, max(min(2*processors/blocks, k/minDepth), 1)*align) * align
	return covering(k, depth), depth
}
