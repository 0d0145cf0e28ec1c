package interp

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

func reduce(v *ir.Value, x *ir.Tensor) *ir.Tensor {
	if v.DType.IsFloat() {
		return fold(v, x.Shape, x.Float, math.Inf(-1))
	}
	return fold(v, x.Shape, x.Int, -1<<(v.DType.Bits()-1))
}

func fold[N int64 | float64](v *ir.Value, shape ir.Shape, element func(int) N, lowest N) *ir.Tensor {
	combine, totals := func(x, y N) N { return x + y }, make([]N, v.Size())
	if v.Op == ir.OpReduceMax {
		combine, totals = func(x, y N) N { return max(x, y) }, slices.Repeat([]N{lowest}, v.Size())
	}
	w := stretched(v.Shape, v.Rank())
	walk(shape, func(i int, at []int) {
		total := &totals[w.index(at)]
		*total = combine(*total, element(i))
	})
	return ir.TensorOf(v.Type, totals...)
}

// matMul is c[b,i,j] = Σₚ a[b,i,p]·b[b,p,j].
func matMul(v *ir.Value, args []*ir.Tensor) *ir.Tensor {
	m, n, k := v.Dim(-2), v.Dim(-1), v.Args[0].Dim(-1)
	a, b, c := args[0].Floats(), args[1].Floats(), make([]float64, v.Size())
	pastLimit := func(axis ir.MatMulAxis, i int) bool { return v.Limited == axis && int64(i) >= args[2].Int(0) }
	for i := range v.Shape[:v.Rank()-1].Size() {
		row, sums := i%m, c[i*n:][:n]
		for p, factor := range a[i*k:][:k] {
			if v.Triangle == ir.LowerLeft && p > row || v.Triangle == ir.UpperLeft && p < row || pastLimit(ir.Rows, row) || pastLimit(ir.Depth, p) {
				continue
			}
			for j, element := range b[(i/m*k+p)*n:][:n] {
				sums[j] += factor * element
			}
		}
		if v.Triangle == ir.LowerResult {
			clear(sums[min(row+1, n):])
		}
	}
	return ir.TensorOf(v.Type, c...)
}

// groupedMatMul is c[i,j] = Σₚ a[i,p]·b[g,p,j] for the rows i of group g, or c[g,i,j] = Σₚ a[i,p]·b[p,j] over its terms p.
func groupedMatMul(v *ir.Value, args []*ir.Tensor) *ir.Tensor {
	m, n, k := v.Dim(-2), v.Dim(-1), v.Args[0].Dim(-1)
	a, b, c, ends := args[0].Floats(), args[1].Floats(), make([]float64, v.Size()), args[2]
	add := func(sums []float64, factor float64, row []float64) {
		for j := range n {
			sums[j] += factor * row[j]
		}
	}
	from := 0
	for g := range ends.Size() {
		to := max(int(ends.Int(g)), 0)
		if v.Grouped == ir.Rows {
			for ; from < min(to, m); from++ {
				for p := range k {
					add(c[from*n:], a[from*k+p], b[(g*k+p)*n:])
				}
			}
			continue
		}
		for i := range m {
			for p := from; p < min(to, k); p++ {
				add(c[(g*m+i)*n:], a[i*k+p], b[p*n:])
			}
		}
		from = to
	}
	return ir.TensorOf(v.Type, c...)
}

// scatterAdd adds one row of updates at a time, rounding each sum, as kernels do.
func scatterAdd(table, indices, updates *ir.Tensor) *ir.Tensor {
	out, width := clone(table), table.Shape[1:].Size()
	for i := range updates.Size() {
		at := row(table, indices, i/width)*width + i%width
		if out.DType.IsFloat() {
			out.SetFloat(at, out.Float(at)+updates.Float(i))
		} else {
			out.SetInt(at, out.Int(at)+updates.Int(i))
		}
	}
	return out
}
