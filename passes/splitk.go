package passes

import (
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// splitK is split-K, for a product that has too few tiles to keep the target's processors busy.
// The parts, of which the last may end in zeros, become a batch, and a reduction then adds them in a fixed order.
//
//	matmul(f32[64,4096], f32[4096,64])  →  reduce_sum(matmul(f32[8,64,512], f32[8,512,64]))
func splitK(c *compilation) {
	limits := c.Target.MatMul()
	if limits.Concurrent == 0 {
		return
	}
	for _, f := range c.Funcs {
		transients := f.Transients()
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			chained := v.Transient || transients.Feed(v)
			if !isProduct(v) || v.Size()*v.Args[0].Size() == 0 || chained {
				return nil
			}
			m, n, k := v.Dim(-2), v.Dim(-1), v.Args[0].Dim(-1)
			batch := v.Size() / (m * n)
			parts, depth := partsOfDepth(limits, batch, m, n, k)
			if parts == 1 {
				return nil
			}
			left := b.SwapAxes(b.Reshape(b.Frame(v.Args[0], -1, 0, parts*depth), batch, m, parts, depth), 1, 2)
			right := b.Reshape(b.Frame(v.Args[1], -2, 0, parts*depth), batch, parts, depth, n)
			return b.Reshape(b.Sum(b.MatMul(left, right), 1), v.Shape...)
		})
	}
}

// partsOfDepth splits k into parts of equal depth, until every processor has a tile of the product.
// Each part keeps enough of k to fill the load pipeline, and begins at an aligned position.
func partsOfDepth(limits target.MatMulLimits, batch, m, n, k int) (parts, depth int) {
	covering := func(extent, unit int) int { return (extent + unit - 1) / unit }
	tiles := batch * covering(m, limits.MinTile) * covering(n, limits.MinTile)
	parts = max(min(limits.Concurrent/tiles, k/limits.MinDepth), 1)
	depth = covering(k, parts*limits.DepthAlign) * limits.DepthAlign
	return covering(k, depth), depth
}
