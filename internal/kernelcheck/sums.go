package kernelcheck

import (
	"math"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/ir"
)

// sum adds terms in float64, and keeps what it takes to bound a kernel's float32 sum of them.
type sum struct {
	terms          int
	total, squares float64
	peak           float64 // the largest size that the total has had
	doubt          float64 // the sum of the terms' own radii
}

func (s *sum) add(term, radius float64) {
	s.terms, s.total, s.squares, s.doubt = s.terms+1, s.total+term, s.squares+term*term, s.doubt+radius
	if size := math.Abs(s.total); size > s.peak {
		s.peak = size
	}
}

// fp8Error is what tensor cores lose of a sum of 8-bit products. They keep 13 bits of each, over a k-tile of 128.
const fp8Error = 0x1p-7

// bounds allows every fourth term to lose a whole last place of the partial sum, all in one direction. Rounding loses
// no more than that, and tensor cores truncate once for eight terms or more. The seeded terms have random signs, or one sign,
// so in any order partial sums stay near the peak and the root of the squares. The sum of the terms' sizes is a safe bound for
// any terms, but with 10⁵ of them it would hide a missing k-tile.
func (s *sum) bounds(extraError float64) bounds {
	partial := s.peak + 3*math.Sqrt(s.squares)
	if !(partial+s.doubt < math.MaxFloat32) {
		return anything(ir.F32)
	}
	radius := s.doubt + (partial+s.doubt)*((float64(s.terms)/4+16)*0x1p-23+extraError)
	if radius > 0 {
		radius += float64(s.terms) * flushError
	}
	return between(float64(float32(s.total-radius)), float64(float32(s.total+radius)))
}

// total bounds the sum of n terms of a type.
func total(dtype ir.DType, n int, term elements) bounds {
	if dtype.IsFloat() {
		var s sum
		for i := range n {
			s.add(term(i).centre())
		}
		return s.bounds(0)
	}
	var least, doubt int64
	for i := range n {
		x := term(i)
		if uint64(x.most-x.least) > 1 { // only a count of doubtful bools is worth following
			return anything(dtype)
		}
		least, doubt = least+x.least, doubt+x.most-x.least
	}
	unused := 64 - dtype.Bits()
	if least = least << unused >> unused; least > anything(dtype).most-doubt {
		return anything(dtype)
	}
	return bounds{least: least, most: least + doubt}
}

// reduced gives the number of terms in each element of a reduction, and the terms of one.
func (e *evaluator) reduced(v *ir.Value) (n int, termsOf func(i int) elements) {
	x, from := v.Args[0], e.of[v.Args[0]]
	reduced := slices.Repeat([]int{1}, x.Rank())
	for _, axis := range v.Axes {
		reduced[axis] = x.Shape[axis]
	}
	first, along := locator(v.Shape, x.Shape.Strides()), locator(reduced, x.Shape.Strides())
	return ir.Shape(reduced).Size(), func(i int) elements {
		start := first(i)
		return func(j int) bounds { return from(start + along(j)) }
	}
}

func (e *evaluator) reduce(v *ir.Value) elements {
	n, termsOf := e.reduced(v)
	return func(i int) bounds {
		term := termsOf(i)
		if v.Op == ir.OpReduceSum {
			return total(v.DType, n, term)
		}
		greatest := exactly(anything(v.DType).least)
		if v.DType.IsFloat() {
			greatest = between(math.Inf(-1), math.Inf(-1))
		}
		for j := range n {
			greatest = greater(greatest, term(j))
		}
		return greatest
	}
}

// isGreatest tests each term of a maximum for being equal to it. However inexact it is, that holds for a term that has no rival.
func (e *evaluator) isGreatest(greatest *ir.Value) elements {
	x := greatest.Args[0]
	n, termsOf := e.reduced(greatest)
	rivals := rememberAll(func(i int) (count int) {
		term, least := termsOf(i), e.of[greatest](i).low
		for j := range n {
			if term(j).high >= least {
				count++
			}
		}
		return count
	})
	rowOf := locator(x.Shape, stretchedStrides(greatest.Shape, x.Rank()))
	return func(i int) bounds {
		equal := comparisons[ir.OpEq](e.of[x](i), e.of[greatest](rowOf(i)))
		if !equal.isExact() && rivals(rowOf(i)) == 1 {
			return exactly(1)
		}
		return equal
	}
}

func (e *evaluator) scatterAdd(v *ir.Value) elements {
	table, indices, updates, width := e.of[v.Args[0]], e.of[v.Args[1]], e.of[v.Args[2]], v.Shape[1:].Size()
	updatesOf := sync.OnceValue(func() map[int][]int { // by row; nil if an index is in doubt
		lists := map[int][]int{}
		for i := range v.Args[1].Size() {
			row, known := rowOf(v, indices(i))
			if !known {
				return nil
			}
			lists[row] = append(lists[row], i)
		}
		return lists
	})
	return func(i int) bounds {
		if updatesOf() == nil {
			return anything(v.DType)
		}
		list := updatesOf()[i/width]
		return total(v.DType, 1+len(list), func(j int) bounds {
			if j == 0 {
				return table(i)
			}
			return updates(list[j-1]*width + i%width)
		})
	}
}

// run is part of a row or a column of a matmul's operand: n elements, from a flat index on.
type run struct{ start, n int }

// factors is the middles and the radii of a run. The samples of a product form a grid, so each is used many times.
type factors struct{ middles, radii []float64 }

func (e *evaluator) factorsOf(x *ir.Value, stride int) func(run) factors {
	from := e.of[x]
	return rememberAll(func(r run) factors {
		f := factors{middles: make([]float64, r.n)}
		for i := range r.n {
			middle, radius := from(r.start + i*stride).centre()
			if f.middles[i] = middle; radius != 0 && f.radii == nil {
				f.radii = make([]float64, r.n)
			}
			if radius != 0 {
				f.radii[i] = radius
			}
		}
		return f
	})
}

// dot multiplies a by as many of b, from its element first on.
func dot(a, b factors, first int) sum {
	var total, squares, peak, doubt float64 // as in [sum.add], but in registers: this loop is most of all the work
	y := b.middles[first:][:len(a.middles)]
	for p, x := range a.middles {
		term := x * y[p]
		if total, squares = total+term, squares+term*term; p%16 == 0 {
			peak = max(peak, math.Abs(total))
		}
	}
	for p, radius := range a.radii {
		doubt += radius * math.Abs(y[p])
	}
	for p := 0; b.radii != nil && p < len(y); p++ {
		size := math.Abs(a.middles[p])
		if a.radii != nil {
			size += a.radii[p]
		}
		doubt += size * b.radii[first+p]
	}
	return sum{len(y), total, squares, max(peak, math.Abs(total)), doubt}
}

// multiplyAddsPerOp is how many terms of a dot product take as long as one element of another op.
const multiplyAddsPerOp = 8

func (e *evaluator) matMul(v *ir.Value) elements {
	left, m, n, k := v.Args[0], v.Dim(-2), v.Dim(-1), v.Args[0].Dim(-1)
	roundsWeights, extraError := e.roundsWeights(left), 0.0
	if roundsWeights {
		left = left.Args[0]
	} else if left.DType.IsFP8() {
		extraError = fp8Error
	}
	rowOfLeft, columnOfRight, termsOf := e.factorsOf(left, 1), e.factorsOf(v.Args[1], n), e.termsOf(v)
	return func(i int) bounds {
		row, column := i/n, i%n
		matrix, from, to, known := termsOf(row/m, row%m, column)
		switch {
		case !known:
			return anything(v.DType)
		case from >= to:
			return bounds{}
		}
		whole, first := run{matrix*k*n + column, k}, from
		if v.Grouped == ir.Depth { // the groups share both operands, and no term
			row, whole, first = row%m, run{from*n + column, to - from}, 0
		}
		a, b := rowOfLeft(run{row*k + from, to - from}), columnOfRight(whole)
		e.work += 2 + (to-from)/multiplyAddsPerOp
		s := dot(a, b, first)
		if roundsWeights {
			s.doubt += roundingNoise(v.Args[0].DType, a.middles, b.middles[first:], s)
		}
		return s.bounds(extraError)
	}
}

// roundingNoise bounds what a sum of products changes by when its left factors are rounded to a type, at whatever scale.
// Their errors are independent, or else alike, and five times the root of the terms' squares is over eight standard deviations.
func roundingNoise(dtype ir.DType, weights, values []float64, s sum) float64 {
	var sizes, subnormal float64
	least, most := dtype.MinNormal(), dtype.Max()/2
	for p, weight := range weights {
		if weight = math.Abs(weight); weight > most {
			return math.Inf(1)
		} else if sizes += weight * math.Abs(values[p]); 0 < weight && weight < least {
			subnormal += least * math.Abs(values[p])
		}
	}
	return dtype.Epsilon() / 2 * (min(sizes, 5*math.Sqrt(s.squares)+math.Abs(s.total)) + subnormal + s.doubt)
}

// termsOf gives, for an element of a product, the matrix of the right operand and the range of k that it sums over.
func (e *evaluator) termsOf(v *ir.Value) func(batch, row, column int) (matrix, from, to int, known bool) {
	k := v.Args[0].Dim(-1)
	ends := sync.OnceValue(func() (ends []int) { // of the groups, or the limit; nil if they are in doubt or out of order
		for i := range v.Args[2].Size() {
			end := e.of[v.Args[2]](i)
			if ends = append(ends, max(int(end.least), 0)); !end.isExact() || i > 0 && ends[i] < ends[i-1] {
				return nil
			}
		}
		return ends
	})
	return func(batch, row, column int) (matrix, from, to int, known bool) {
		switch matrix, to = batch, k; {
		case len(v.Args) == 2:
		case ends() == nil:
			return 0, 0, 0, false
		case v.Grouped == ir.Rows || v.Limited == ir.Rows:
			group, _ := slices.BinarySearch(ends(), row+1)
			if group == len(ends()) {
				to = 0
			} else if v.Grouped == ir.Rows {
				matrix = group
			}
		case v.Grouped == ir.Depth && batch > 0:
			from, to = ends()[batch-1], min(ends()[batch], k)
		default:
			to = min(ends()[0], k)
		}
		switch {
		case v.Triangle == ir.LowerLeft:
			to = min(to, row+1)
		case v.Triangle == ir.UpperLeft:
			from = row
		case v.Triangle == ir.LowerResult && column > row:
			to = 0
		}
		return matrix, from, to, true
	}
}
