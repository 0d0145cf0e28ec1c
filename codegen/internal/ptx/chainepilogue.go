package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// A chain's epilogue runs on the sums in their registers. It needs no shared memory and no barrier,
// so the next tile's operands can arrive meanwhile.

// runLength is how many neighbouring sums a thread finishes together. Four threads then store whole sectors of 32 bytes.
const runLength = 4

// run is neighbouring sums of each product, in one of a thread's rows.
type run struct {
	column index.Index
	sums   [][]*loop.Value
}

func (w *sweep) epilogue() {
	for _, v := range w.reductions {
		for row, part := range w.totals[v] {
			if v != w.greatest {
				w.totals[v][row] = w.butterfly(w.Monoid(v), part, w.rowTeam())
			}
		}
	}
	for i, down := range w.ownRows {
		for _, v := range w.reductions {
			w.Provide(v, func(index.Index) *loop.Value { return w.totals[v][i] })
		}
		runs := w.runsOf(i)
		w.below(w.top.Add(down), w.m, func(row index.Index) {
			row = w.item.Times(w.m).Add(row)
			store := func() {}
			if len(w.products) == 0 || w.Func.Domain[2] > 1 {
				store = w.Results(w.batch*w.m, row)
			}
			for _, r := range runs {
				w.finishRun(row, r)
			}
			w.below(w.member(w.rowTeam()), 1, func(index.Index) { store() })
		})
	}
}

func (w *sweep) finishRun(row index.Index, r run) {
	n, lanes := w.Func.Domain[2], w.schedule.Lanes
	for first := 0; first < runLength && !r.column.Plus(first).Misses(n); first += lanes {
		w.below(r.column.Plus(first).Div(w.Builder, lanes), n/lanes, func(column index.Index) {
			for i, p := range w.products {
				w.Provide(p.product, func(index.Index) *loop.Value { return w.Join(r.sums[i][first:][:lanes]...) })
			}
			w.Point(row.Times(n).Add(w.vector(column, lanes)))
		})
	}
}

// runsOf gathers the sums in one of the thread's rows.
func (w *sweep) runsOf(row int) (runs []run) {
	for _, p := range w.products {
		var own []int
		_, rowOf := p.ownRows()
		for i := range rowOf {
			if rowOf[i] == row {
				own = append(own, i)
			}
		}
		for n := 0; n*runLength < len(own); n++ {
			_, column := p.position(own[n*runLength])
			if column.Misses(p.n) {
				break
			}
			var sums []*loop.Value
			for _, i := range own[n*runLength:][:runLength] {
				sums = append(sums, w.results[p][i])
			}
			if w.onTensorCores() {
				column, sums = w.trade(n, sums)
			}
			if n == len(runs) {
				runs = append(runs, run{column: column})
			}
			runs[n].sums = append(runs[n].sums, sums)
		}
	}
	return runs
}

// trade turns a thread's two sums from each of the nth pair of fragments into four from one.
// An even thread keeps the first fragment's, and its odd neighbour the second's.
func (k *kernel) trade(n int, sums []*loop.Value) (column index.Index, traded []*loop.Value) {
	half, odd := k.split(k.member(4), 2, 2)
	isOdd := k.Imm(loop.Ne, k.int32(odd), 0)
	traded = make([]*loop.Value, runLength)
	for i := range 2 {
		other := k.exchange(k.Select(isOdd, sums[i], sums[2+i]), 1)
		traded[i], traded[2+i] = k.Select(isOdd, other, sums[i]), k.Select(isOdd, sums[2+i], other)
	}
	return odd.Plus(2 * n).Times(fragmentColumns).Add(half.Times(runLength)), traded
}
