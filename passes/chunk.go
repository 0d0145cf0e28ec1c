package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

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
		f.Edit(c.Module, splitLongReduction)
		limits, widths := c.Target.Loops(), operandWidths(f)
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value { return splitTallReduction(b, v, limits, widths) })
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

// operandWidths gives the columns of each value that a matmul takes with a row for each term, as that of a weight's gradient does.
func operandWidths(f *ir.Func) map[*ir.Value]int {
	widths := map[*ir.Value]int{}
	for _, v := range f.Values {
		for side := range 2 {
			if terms := v.TermsOf(side); terms != nil {
				widths[terms] = v.Dim(side - 2)
			}
		}
	}
	return widths
}

// runDown is the most rows that one of a GPU's threads should sum, for a matrix of some size to give every processor work.
func runDown(size int, limits target.LoopLimits) int {
	return min(max(size/limits.PartialSums, limits.MinRun), limits.MaxRun)
}

// splitTallReduction does the same down columns, such as a batch norm's channels or a bias's gradient. On a GPU, wide rows
// come in runs that are short enough for one thread to sum, and for a matmul or a kernel over those rows to take on.
func splitTallReduction(b *ir.Builder, v *ir.Value, limits target.LoopLimits, widths map[*ir.Value]int) *ir.Value {
	if v.Op.Class() != ir.Reduction || v.Size() < 2 {
		return nil
	}
	rows, firstKept := v.Args[0].Size()/v.Size(), slices.IndexFunc(v.Shape, func(n int) bool { return n > 1 })
	tall, least, most := 16384, shortestRun, 1024
	if limits.MaxRun > 0 && v.Size() >= limits.MinHeldRow {
		tall, least, most = 16*limits.MinRun, limits.MinRun/2, runDown(v.Args[0].Size(), limits)
		if widths[v.Args[0].InOrder()] == v.Size() && rows%ir.OperandRun == 0 {
			most = ir.OperandRun
		}
	}
	if rows < tall || v.Args[0].Shape[:firstKept].Size() != rows {
		return nil
	}
	for run := min(most, rows/2); run >= least; run-- {
		if rows%run == 0 {
			partial := b.Reduce(v.Op, b.Reshape(v.Args[0], rows/run, run, v.Size()/v.Dim(-1), v.Dim(-1)), 1)
			return b.Reshape(b.Reduce(v.Op, partial, 0), v.Shape...)
		}
	}
	return nil
}
