package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// rowsNest gives each row to a team, whose threads take neighbouring vectors. A short row is loaded once, and stays in their
// registers from one reduction to the next. If the kernel also sums columns, a team takes the run of rows that a partial sum covers.
func (k *kernel) rowsNest() {
	k.team = k.schedule.Team
	sums, teams := k.columnSums(), k.threads/k.team
	runs, run := k.Func.Domain[0]/k.rowsInRun(), k.rowsInRun()
	k.launch(index.CeilDiv(runs, teams))
	team := index.Of(k.Register(threadRegister, false), k.threads).Div(k.Builder, k.team)
	k.below(k.block.Times(teams).Add(team), runs, func(i index.Index) {
		k.ifInUse(k.block.Times(teams), runs, func() { // which all the block's threads agree on
			if len(sums) == 0 {
				k.finishRow(i, k.turnsInFlight(), func([]turn) {})
			} else {
				k.sumDownRun(sums, i, run)
			}
		})
	})
}

// finishRow computes and stores a row's results. It shows each batch of turns to visit before it stores to them.
func (k *kernel) finishRow(row index.Index, batch int, visit func(turns []turn)) {
	rows, columns, lanes := k.Func.Domain[0], k.Func.Domain[1], k.schedule.Lanes
	k.provideReductions(row)
	storeTotals := k.Results(rows, row)
	k.takeTurns(columns/lanes, k.team, batch, nil, func(turns []turn, _ []*loop.Value) []*loop.Value {
		stores := make([]func(), len(turns))
		for i, t := range turns {
			stores[i] = k.Results(rows*columns, row.Times(columns).Add(k.vector(t.Index, lanes)))
		}
		visit(turns)
		for i, t := range turns {
			k.inTurn(t, stores[i])
		}
		return nil
	})
	k.below(k.member(k.team), 1, func(index.Index) { storeTotals() })
}

// sumDownRun finishes a run of rows, and adds up their columns on the way. It adds in the rows' order, as a map does.
func (k *kernel) sumDownRun(sums []*ir.Value, i index.Index, run int) {
	columns, lanes := k.Func.Domain[1], k.schedule.Lanes
	turns := k.heldTurns(columns/lanes, k.team)
	var first []*loop.Value
	for _, sum := range sums {
		first = append(first, slices.Repeat([]*loop.Value{k.Splat(k.Monoid(sum).Identity, lanes)}, len(turns))...)
	}
	totals := index.Fold(k.Builder, run, first, func(down index.Index, partials []*loop.Value) (next []*loop.Value) {
		row := i.Times(run).Add(down)
		k.finishRow(row, len(turns), func(turns []turn) {
			for _, sum := range sums {
				for _, t := range turns {
					term := k.At(sum.Args[0], row.Times(columns).Add(k.vector(t.Index, lanes)))
					next = append(next, k.Monoid(sum).Combine(partials[len(next)], term))
				}
			}
		})
		if k.team > warpSize { // the next row's reductions use the same shared memory
			k.barrier()
		}
		return next
	})
	for n, t := range turns {
		for s, sum := range sums {
			k.Provide(sum, func(index.Index) *loop.Value { return totals[s*len(turns)+n] })
		}
		k.inTurn(t, k.Results(sums[0].Size(), i.Times(columns).Add(k.vector(t.Index, lanes))))
	}
}

func (k *kernel) member(team int) index.Index {
	_, member := k.thread.DivMod(k.Builder, team)
	return member
}

// turn is one of the vectors of a row that a thread takes. Where inside is false, the row has ended, and the thread repeats its last turn.
type turn struct {
	index.Index
	inside *loop.Value // nil if it always holds
}

func (k *kernel) inTurn(t turn, body func()) {
	if t.inside == nil {
		body()
	} else {
		k.If(t.inside, body, nil)
	}
}

// takeTurns distributes n vectors among a team, round robin. The body gets a batch of them at a time, so that their loads are in flight together.
func (k *kernel) takeTurns(n, team, batch int, carried []*loop.Value, body func(turns []turn, carried []*loop.Value) []*loop.Value) []*loop.Value {
	if team <= n && n <= batch*team {
		return body(k.heldTurns(n, team), carried)
	}
	if n < team && carried == nil { // a branch, and not a loop, keeps the other threads from loading what is overwritten
		k.below(k.member(team), n, func(i index.Index) { body([]turn{{Index: i}}, nil) })
		return nil
	}
	step := batch * team
	carried = index.Fold(k.Builder, n/step, carried, func(i index.Index, carried []*loop.Value) []*loop.Value {
		turns := k.heldTurns(step, team)
		for t := range turns {
			turns[t].Index = turns[t].Add(i.Times(step))
		}
		return body(turns, carried)
	})
	if n%step == 0 {
		return carried
	}
	return k.Fold(k.member(team).Plus(n-n%step).Value(k.Builder, loop.I64), k.Index(n), team, carried, func(i *loop.Value, carried []*loop.Value) []*loop.Value {
		return body([]turn{{Index: index.Of(i, n)}}, carried)
	})
}

// heldTurns is all of a thread's turns, of which it must have one. None is another thread's, for results may overwrite what they read.
func (k *kernel) heldTurns(n, team int) (turns []turn) {
	for first := 0; first < n; first += team {
		t := turn{Index: k.member(team).Plus(first)}
		if first+team > n {
			t.inside = k.Imm(loop.Lt, k.int32(t.Index), int64(n))
			t.Index = index.Of(k.Convert(k.Select(t.inside, k.int32(t.Index), k.int32(t.Plus(-team))), loop.I64), n)
		}
		turns = append(turns, t)
	}
	return turns
}

// reduction is the terms of one along a row.
type reduction struct {
	element.Monoid
	term func(index.Index) *loop.Value
}

// provideReductions computes those of a row. Two of one length share a pass over it, unless one needs the other.
func (k *kernel) provideReductions(row index.Index) {
	left := slices.DeleteFunc(slices.Clone(k.Func.Values), func(v *ir.Value) bool { return v.RowLength() == 0 || v.Size() != k.Func.Domain[0] })
	for len(left) > 0 {
		pass, n := []*ir.Value{left[0]}, left[0].RowLength()
		waits := k.Func.Downstream(func(v *ir.Value) bool { return slices.Contains(left, v) }, nil)
		if i := slices.IndexFunc(left[1:], func(v *ir.Value) bool { return v.RowLength() == n && !waits[v.Args[0]] }); i >= 0 {
			pass = append(pass, left[1+i])
		}
		reductions := make([]reduction, len(pass))
		for i, v := range pass {
			_, reductions[i].Monoid, reductions[i].term = k.Terms(v, row)
		}
		for i, total := range k.reduceTogether(n, reductions...) {
			k.Provide(pass[i], func(index.Index) *loop.Value { return total })
		}
		left = slices.DeleteFunc(left, func(v *ir.Value) bool { return slices.Contains(pass, v) })
		if len(left) == 0 && k.rowTeam(n) <= warpSize && warpSize < k.team { // each warp has read the whole row, which results may overwrite
			k.barrier()
		}
	}
}

// Reduce is one reduction, in a pass of its own.
func (k *kernel) Reduce(n int, m element.Monoid, term func(index.Index) *loop.Value) *loop.Value {
	return k.reduceTogether(n, reduction{m, term})[0]
}

// reduceTogether keeps a partial result in each lane of each thread. It folds a thread's lanes, adds the terms that
// fill no vector, and folds a warp's threads in a butterfly, and then a block's warps through shared memory.
func (k *kernel) reduceTogether(n int, reductions ...reduction) []*loop.Value {
	team, lanes := min(k.rowTeam(n), k.team), rowLanes(n)
	over := func(first, count, lanes int, partials []*loop.Value) []*loop.Value {
		return k.takeTurns(count, team, k.turnsInFlight(), partials, func(turns []turn, partials []*loop.Value) []*loop.Value {
			partials = slices.Clone(partials)
			for _, t := range turns {
				for i, r := range reductions {
					next := r.Combine(partials[i], r.term(k.vector(t.Index, lanes).Plus(first)))
					if t.inside != nil {
						next = k.Select(t.inside, next, partials[i])
					}
					partials[i] = next
				}
			}
			return partials
		})
	}
	totals := make([]*loop.Value, len(reductions))
	each := func(step func(r reduction, total *loop.Value) *loop.Value) {
		for i, r := range reductions {
			totals[i] = step(r, totals[i])
		}
	}
	each(func(r reduction, _ *loop.Value) *loop.Value { return k.Splat(r.Identity, lanes) })
	totals = over(0, n/lanes, lanes, totals)
	each(func(r reduction, total *loop.Value) *loop.Value { return k.foldLanes(r.Monoid, total) })
	totals = over(n-n%lanes, n%lanes, 1, totals)
	each(func(r reduction, total *loop.Value) *loop.Value {
		return k.butterfly(r.Monoid, total, min(team, warpSize))
	})
	if team <= warpSize {
		return totals
	}
	warp, lane := k.thread.DivMod(k.Builder, warpSize)
	ofWarps := make([]*loop.Buffer, len(totals))
	for i, total := range totals {
		ofWarps[i] = k.Buffer(loop.Local, total.Kind, k.threads/warpSize)
		k.below(lane, 1, func(index.Index) { k.Store(warp.In(k.Builder, ofWarps[i]), total) })
	}
	k.barrier()
	for i, r := range reductions {
		totals[i] = k.butterfly(r.Monoid, k.Load(k.member(team/warpSize).In(k.Builder, ofWarps[i]), 1), team/warpSize)
	}
	return totals
}

// butterfly combines what some neighbouring threads of a warp have, and gives each of them the result.
func (k *kernel) butterfly(m element.Monoid, v *loop.Value, team int) *loop.Value {
	for distance := team / 2; distance > 0; distance /= 2 {
		v = m.Combine(v, k.exchange(v, distance))
	}
	return v
}

func (k *kernel) foldLanes(m element.Monoid, v *loop.Value) *loop.Value {
	for half := v.Lanes / 2; half > 0; half /= 2 {
		v = m.Combine(k.Window(v, v, 0, half), k.Window(v, v, half, half))
	}
	return v
}

// columnsNest is a map whose points each reduce one or more columns. A block takes a narrow band of columns, so that there
// are many blocks, and distributes the rows among its threads. The first thread of a column adds up their partial results.
func (k *kernel) columnsNest() {
	lanes, members := k.schedule.Lanes, k.schedule.Team
	sums, vectors, band := k.columnSums(), k.Func.Domain.Size()/lanes, k.threads/members
	k.launch(index.CeilDiv(vectors, band))
	member, inBand := k.thread.DivMod(k.Builder, band)
	column := k.block.Times(band).Add(inBand)

	confined, _ := column.Confine(k.Builder, vectors)
	partials := make([]*loop.Buffer, len(sums))
	for s, sum := range sums {
		n, m, term := k.Terms(sum, k.vector(confined, lanes))
		partials[s] = k.Buffer(loop.Local, m.Identity.Kind, k.threads*lanes)
		k.Store(k.thread.Times(lanes).In(k.Builder, partials[s]), k.share(n, member, members, k.Splat(m.Identity, lanes),
			func(i index.Index, partial *loop.Value) *loop.Value { return m.Combine(partial, term(i)) }))
	}
	k.barrier()

	k.below(member, 1, func(index.Index) {
		for s, sum := range sums {
			m := k.Monoid(sum)
			total := k.share(members, index.Const(0), 1, k.Splat(m.Identity, lanes), func(i index.Index, total *loop.Value) *loop.Value {
				return m.Combine(total, k.Load(i.Times(band).Add(inBand).Times(lanes).In(k.Builder, partials[s]), lanes))
			})
			k.Provide(sum, func(index.Index) *loop.Value { return total })
		}
		k.below(column, vectors, func(column index.Index) { k.Point(k.vector(column, lanes)) })
	})
}
