package passes

import (
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// splitK is split-K, for a product whose tiles would leave many of a GPU's processors idle in their last wave.
// The parts, of which the last may end in zeros, become a batch, and a reduction then adds them in a fixed order.
//
//	matmul(f32[64,4096], f32[4096,64])  →  reduce_sum(matmul(f32[8,64,512], f32[8,512,64]))
func splitK(c *compilation) {
	if !c.Target.IsGPU() {
		return
	}
	for _, f := range c.Funcs {
		transients := f.Transients()
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			chained := v.Transient || transients.Feed(v)
			if !isProduct(v) && v.Limited != ir.Rows || v.Size()*v.Args[0].Size() == 0 || chained {
				return nil
			}
			m, n, k := v.Dim(-2), v.Dim(-1), v.Args[0].Dim(-1)
			batch := v.Size() / (m * n)
			parts, depth := c.Target.SplitK(target.Product{Batch: batch, M: m, N: n, K: k, DType: v.Args[0].DType})
			if v.IsThin() {
				parts, depth = partsOfThin(v, c.Target.Processors)
			}
			if parts == 1 {
				return nil
			}
			left := b.SwapAxes(b.Reshape(b.Frame(v.Args[0], -1, 0, parts*depth), batch, m, parts, depth), 1, 2)
			if x := v.Args[0]; x.Rank() == 2 && x.SwapsLastAxes() { // the same, in the form whose columns the kernel can sum
				left = b.SwapAxes(b.Reshape(b.Frame(x.Args[0], 0, 0, parts*depth), 1, parts, depth, m), 2, 3)
			}
			right := b.Reshape(b.Frame(v.Args[1], -2, 0, parts*depth), batch, parts, depth, n)
			if v.Limited == ir.Rows {
				return b.Reshape(b.Sum(b.LimitedMatMul(ir.Rows, left, right, v.Args[2]), 1), v.Shape...)
			}
			return b.Reshape(b.Sum(b.MatMul(left, right), 1), v.Shape...)
		})
	}
}
