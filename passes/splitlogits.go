package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// recomputeSplitLogits is the part of partition that runs a head and its loss on a few rows at a time, as a module to recompute.
// [chunkLogits] cannot do that to a split vocabulary, whose gradient needs the other ranks' sums. So it costs a second projection,
// and is done only where the job already trades time for memory. Sequence ranks would have to gather the rows, and so go without.
//
//	cross_entropy(matmul(h, w), labels)  →  concat(cross_entropy(matmul(hᵢ, w), labelsᵢ), …)
func recomputeSplitLogits(c *compilation) {
	const mostChunks = 8 // each has collectives of its own
	f, splits := c.Func(ir.Model), c.Strategy.Splits
	if len(c.Facts.Recomputed) == 0 || splits.Sequence > 1 {
		return
	}
	if unwanted := c.unwantedLogits(); unwanted != nil { // evaluation would drop it anyway
		dropStores(f, func(g *ir.Global) bool { return g == unwanted })
	}
	users := f.Users()
	f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if !hasManyClasses(v) {
			return nil
		}
		product, steps := projectionOf(v.Args[0], users)
		chunks := min(1+v.Args[0].Bytes()/splits.Tensor/c.Target.Logits().Bytes, mostChunks)
		if product == nil || product.Scope == "" || chunks == 1 {
			return nil
		}
		var losses []*ir.Value
		labels, rows := b.Reshape(v.Args[1], v.Size()), (v.Size()+chunks-1)/chunks
		b.Scope = product.Scope
		for first := 0; first < v.Size(); first += rows {
			n := min(rows, v.Size()-first)
			weight := product.Args[1]
			if weight.Op == ir.OpTranspose { // with a view of its own, each chunk adds its gradient straight to the accumulator
				weight = b.Emit(*weight)
			}
			logits := b.Op(ir.OpMatMul, b.Narrow(product.Args[0], 0, first, n), weight)
			for _, step := range steps {
				logits = repeatOn(b, step, logits)
			}
			losses = append(losses, b.CrossEntropy(logits, b.Narrow(labels, 0, first, n)))
		}
		if b.Scope = v.Scope; !slices.Contains(c.Facts.Recomputed, product.Scope) {
			c.Facts.Recomputed = append(c.Facts.Recomputed, product.Scope)
		}
		return b.Reshape(b.Concat(0, losses...), v.Shape...)
	})
	f.Prune()
}
