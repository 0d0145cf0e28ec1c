package passes

import "github.com/dscc-dev/dscc/ir"

// splitDeepMatMuls cuts k into parts where a product has too few tiles to keep a GPU's processors busy.
// The parts, of which the last may end in zeros, become a batch, and a reduction then adds them in a fixed order.
//
//	matmul(f32[64,4096], f32[4096,64])  →  reduce_sum(matmul(f32[8,64,512], f32[8,512,64]))
func splitDeepMatMuls(c *compilation) {
	for _, f := range c.Funcs {
		transients, originals := f.Transients(), f.Values
		f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			chained := v.Transient || transients.Feed(originals[0])
			originals = originals[1:]
			if v.Op != ir.OpMatMul || v.Triangle != ir.Whole || v.Size()*v.Args[0].Size() == 0 || chained {
				return nil
			}
			m, n, k := v.Dim(-2), v.Dim(-1), v.Args[0].Dim(-1)
			batch := v.Size() / (m * n)
			parts, depth := partsOfDepth(k, c.Target.Processors/(batch*tiles(m)*tiles(n)))
			if parts == 1 {
				return nil
			}
			left := b.SwapAxes(b.Reshape(b.Frame(v.Args[0], -1, 0, parts*depth), batch, m, parts, depth), 1, 2)
			right := b.Reshape(b.Frame(v.Args[1], -2, 0, parts*depth), batch, parts, depth, n)
			return b.Reshape(b.Sum(b.MatMul(left, right), 1), v.Shape...)
		})
	}
}

// tiles is how many of a GPU's smallest tiles cover an extent.
func tiles(extent int) int { return (extent + 63) / 64 }

// partsOfDepth cuts k into as many parts, up to a limit, as are each worth a pipeline. Their depth keeps rows aligned.
func partsOfDepth(k, limit int) (parts, depth int) {
	const shallowest, alignment = 512, 64
	parts = max(min(limit, k/shallowest), 1)
	depth = (k + parts*alignment - 1) / (parts * alignment) * alignment
	return (k + depth - 1) / depth, depth
}
