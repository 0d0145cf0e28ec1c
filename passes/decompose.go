package passes

import "github.com/dscc-dev/dscc/ir"

// decompose leaves only ops that kernels can hold. It expands each composite, whose parts fusion
// then gathers into one loop nest, and does a long reduction with few results in two rounds, so
// that the first can be shared among threads and rounding errors stay small.
//
//	reduce_sum(f32[1000000])  →  reduce_sum(reduce_sum(f32[125,8000]))
func decompose(c *compilation) {
	for _, f := range c.Funcs {
		f.Expand(c.Module, func(ir.Op) bool { return true })
		f.Rewrite(c.Module, splitLongReduction)
	}
}

func splitLongReduction(b *ir.Builder, v *ir.Value) *ir.Value {
	const fewRows, shortestRun, longestRun = 8, 64, 8192
	length := rowLength(v)
	if v.Size() >= fewRows || length < 4*longestRun {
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

// rowLength is n if v reduces runs of n neighbouring elements, and otherwise 0.
func rowLength(v *ir.Value) int {
	if v.Op.Class() != ir.Reduction {
		return 0
	}
	return repeats(v.Shape, v.Args[0].Shape)
}

// repeats is n if stretching narrow to wide repeats each element n times in a row, and otherwise 0.
func repeats(narrow, wide ir.Shape) int {
	n, axis := 1, 1
	for ; axis <= len(wide) && (axis > len(narrow) || narrow[len(narrow)-axis] == 1); axis++ {
		n *= wide[len(wide)-axis]
	}
	if n*narrow.Size() != wide.Size() {
		return 0
	}
	return n
}
