package cpu

import (
	"math/bits"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// Each nest builds its loops and returns the number of tasks.

// mapNest makes a task of each run of the domain, or of each piece of a long run.
func (k *kernel) mapNest() int {
	piece, run := k.schedule.TaskElements, element.Run(k.Func)
	if k.Anchor() != nil {
		k.DownColumns = k.prefetchColumns
	}
	k.planStages(min(run, piece))
	pieces := index.CeilDiv(run, piece)
	tasks := k.Func.Domain.Size() / run * pieces
	if k.Func.Ragged {
		runs, rest := index.Of(k.InUse(k.Func.Domain.Size()), k.Func.Domain.Size()+1).DivMod(k.Builder, run)
		k.shareOnly(k.Index(0), runs.Times(pieces).Add(rest.Plus(piece-1).Div(k.Builder, piece)).Value(k.Builder, loop.I64), tasks)
	}
	return k.eachTask(tasks, func(task index.Index) {
		row, i := task.DivMod(k.Builder, pieces)
		index.Chunk(k.Builder, i, run, piece, func(start index.Index, n int) {
			start = row.Times(run).Add(start)
			k.unlessIdle(row, k.Func.Domain.Size()/run, func(idle bool) {
				if !idle {
					k.stage(start, n)
				}
				k.eachVector(start, n, true, k.Point)
			})
		})
	})
}

// rowsNest makes a task of each row. Its reductions each walk the row once, while it is in the cache.
func (k *kernel) rowsNest() int {
	rows, columns := k.Func.Domain[0], k.Func.Domain[1]
	k.planStages(columns)
	if k.Func.Ragged {
		k.shareOnly(k.Index(0), k.InUse(rows), rows)
	}
	return k.eachTask(rows, func(row index.Index) {
		k.prefetchRows(row)
		k.unlessIdle(row, rows, func(idle bool) {
			if k.bound = nil; !idle {
				if c := k.findCausalBound(); c != nil {
					c.measure(k, row) // first, since that may reduce the whole row
					k.bound = c
				}
				k.stage(row.Times(columns), columns)
			}
			store := k.Results(rows, row)
			k.eachVector(row.Times(columns), columns, true, k.Point)
			store()
		})
	})
}

// scatterNest makes a task of each band of the table's columns.
func (k *kernel) scatterNest() int {
	band, width := k.schedule.TaskElements, k.ScatterWidth()
	return k.eachTask(index.CeilDiv(width, band), func(task index.Index) {
		index.Chunk(k.Builder, task, width, band, func(start index.Index, n int) {
			k.Scatter(func(_ index.Index, visit func(index.Index)) { k.eachVector(start, n, true, visit) })
		})
	})
}

// Reduce gives term i to partial result i mod width, then folds those in halves. The width is not the
// kernel's, which depends on what was fused: a kernel with narrow vectors keeps several of them.
func (k *kernel) Reduce(n int, m element.Monoid, term func(index.Index) *loop.Value) *loop.Value {
	width := min(k.rowStep(), 1<<bits.Len(uint(n-1)))
	lanes := min(k.width, width)
	add := func(partials []*loop.Value, start index.Index, count int) []*loop.Value {
		partials = slices.Clone(partials)
		for first := 0; first < count; first += lanes {
			used := min(lanes, count-first)
			terms := k.Splat(term(start.Plus(first).Add(index.Lanes(k.Builder, used))), used)
			partials[first/lanes] = m.Combine(partials[first/lanes], k.Extend(terms, m.Identity, lanes))
		}
		return partials
	}
	partials := k.alongRow(n, width, true, slices.Repeat([]*loop.Value{k.Splat(m.Identity, lanes)}, width/lanes),
		func(start index.Index, partials []*loop.Value) []*loop.Value { return add(partials, start, width) })
	partials = add(partials, index.Const(n-n%width), n%width)
	for half := len(partials) / 2; half > 0; half /= 2 {
		for i := range half {
			partials[i] = m.Combine(partials[i], partials[i+half])
		}
	}
	total := partials[0]
	for half := lanes / 2; half > 0; half /= 2 {
		total = m.Combine(k.Window(total, total, 0, half), k.Window(total, total, half, half))
	}
	return total
}
