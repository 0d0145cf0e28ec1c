package passes

import "github.com/dscc-dev/dscc/ir"

// Lengths of the rows that a reduction runs along.
const (
	shortestRun   = 64
	longestRun    = 8192
	longReduction = 4 * longestRun
)

// chunkReductions does a long reduction with few results in two rounds, so that the first can be
// shared among threads and rounding errors stay small.
//
//	reduce_sum(f32[1000000])  →  reduce_sum(reduce_sum(f32[125,8000]))
func chunkReductions(c *compilation) {
	for _, f := range c.Funcs {
		f.Rewrite(c.Module, splitLongReduction)
	}
}

func splitLongReduction(b *ir.Builder, v *ir.Value) *ir.Value {
	const fewRows = 8
	length := v.RowLength()
	if v.Size() >= fewRows || length < longReduction {
		return nil
	}
	for run := longestRun; run >= shortestRun; run-- {
		if length%run == 0 {
			partial := b.Reduce(v.Op, b.Reshape(v.Args[0], v.Size(), length/run, run), 2)
			return b.Reshape(b.Reduce(v.Op, partial, 1), v.Shape...)
		}
	}
	return nil
}
