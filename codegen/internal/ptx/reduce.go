package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// rowsNest gives each row to a team, whose threads take neighbouring vectors.
func (k *kernel) rowsNest() {
	rows, columns := k.Func.Domain[0], k.Func.Domain[1]
	k.team = k.schedule.Team
	teams, lanes := k.threads/k.team, k.schedule.Lanes
	k.launch(index.CeilDiv(rows, teams))
	team := index.Of(k.Register(threadRegister, false), k.threads).Div(k.Builder, k.team)
	k.below(k.block.Times(teams).Add(team), rows, func(row index.Index) {
		k.ifInUse(k.block.Times(teams), rows, func() { // which all the block's threads agree on
			store, member := k.Results(rows, row), k.member(k.team)
			k.For(member.Value(k.Builder, loop.I64), k.Index(columns/lanes), k.team, func(i *loop.Value) {
				k.Point(row.Times(columns).Add(k.vector(index.Of(i, columns/lanes), lanes)))
			})
			k.below(member, 1, func(index.Index) { store() })
		})
	})
}

func (k *kernel) member(team int) index.Index {
	_, member := k.thread.DivMod(k.Builder, team)
	return member
}

// Reduce keeps a partial result in each lane of each thread. It folds a thread's lanes, then a warp's threads in
// a butterfly, and then a block's warps through shared memory.
func (k *kernel) Reduce(n int, m element.Monoid, term func(index.Index) *loop.Value) *loop.Value {
	team, lanes := min(rowTeam(n), k.team), rowLanes(n)
	total := k.share(n/lanes, k.member(team), team, k.Splat(m.Identity, lanes), func(i index.Index, partial *loop.Value) *loop.Value {
		return m.Combine(partial, term(k.vector(i, lanes)))
	})
	total = k.butterfly(m, k.foldLanes(m, total), min(team, warpSize))
	if team <= warpSize {
		return total
	}
	totals := k.Buffer(loop.Local, total.Kind, team/warpSize)
	warp, lane := k.thread.DivMod(k.Builder, warpSize)
	k.below(lane, 1, func(index.Index) { k.Store(warp.In(k.Builder, totals), total) })
	k.barrier()
	return k.foldLanes(m, k.Load(index.Const(0).In(k.Builder, totals), totals.Length))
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

// columnsNest is a map whose points each reduce a column. A block takes a narrow band of columns, so that there are
// many blocks, and distributes the rows among its threads. The first thread of a column adds up their partial results.
func (k *kernel) columnsNest() {
	lanes, members := k.schedule.Lanes, k.schedule.Team
	sum, vectors, band := k.Anchor(), k.Func.Domain.Size()/lanes, k.threads/members
	k.launch(index.CeilDiv(vectors, band))
	member, inBand := k.thread.DivMod(k.Builder, band)
	column := k.block.Times(band).Add(inBand)

	confined, _ := column.Confine(k.Builder, vectors)
	n, m, term := k.Terms(sum, k.vector(confined, lanes))
	identity := k.Splat(m.Identity, lanes)
	partials := k.Buffer(loop.Local, identity.Kind, k.threads*lanes)
	k.Store(k.thread.Times(lanes).In(k.Builder, partials), k.share(n, member, members, identity,
		func(i index.Index, partial *loop.Value) *loop.Value { return m.Combine(partial, term(i)) }))
	k.barrier()

	k.below(member, 1, func(index.Index) {
		total := k.share(members, index.Const(0), 1, identity, func(i index.Index, total *loop.Value) *loop.Value {
			return m.Combine(total, k.Load(i.Times(band).Add(inBand).Times(lanes).In(k.Builder, partials), lanes))
		})
		k.Provide(sum, func(index.Index) *loop.Value { return total })
		k.below(column, vectors, func(column index.Index) { k.Point(k.vector(column, lanes)) })
	})
}
