package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// sweep runs a chain's loop over k. It returns a thread's sums of each product, and its part of each reduction for each of its rows.
func (c *chain) sweep() (sums, totals []*loop.Value) {
	first, count := c.depth()
	kTileAt := func(i index.Index) index.Index { return index.Of(first.Add(i).Value(c.Builder, loop.I64), c.kTiles()) }
	stageOf := func(i index.Index) index.Index { _, stage := c.split(i, c.kTiles(), c.stages); return stage }
	refill := func(i index.Index) {
		c.If(c.Op(loop.Lt, c.int32(i), c.Convert(count, loop.I32)), func() {
			if c.stages == 1 {
				c.barrier()
			}
			c.fetch(kTileAt(i), stageOf(i))
		}, nil)
	}
	for _, p := range c.shallow {
		p.a.fetchDepth(index.Const(0))
	}
	c.fetch(first, index.Const(0))

	for _, p := range c.products {
		sums = append(sums, p.zeros()...)
	}
	for _, v := range c.reductions {
		totals = append(totals, slices.Repeat([]*loop.Value{c.Monoid(v).Identity}, len(c.ownRows()))...)
	}
	begin, carried, n := c.Index(0), slices.Concat(sums, totals), len(sums)
	for _, segment := range c.segments(count) {
		carried = c.Fold(begin, segment.end, 1, carried, func(counter *loop.Value, carried []*loop.Value) []*loop.Value {
			i := index.Of(counter, c.kTiles())
			c.awaitCopies(0)
			if c.shallow[0].usesWarpGroups() {
				c.showStores()
			}
			c.barrier()
			if c.stages > 1 {
				refill(i.Plus(1))
			}
			s := c.newScores(kTileAt(i), stageOf(i), segment.allKept)
			totals := s.addTerms(carried[n:])
			sums := s.addProducts(carried[:n])
			if c.stages == 1 && c.kTiles() > 1 {
				refill(i.Plus(1))
			}
			return slices.Concat(sums, totals)
		})
		begin = segment.end
	}
	return carried[:n], carried[n:]
}

// depth is the k-tiles that the block must sweep. There is at least one.
func (c *chain) depth() (first index.Index, count *loop.Value) {
	end := index.Const(c.kTiles())
	switch c.ignored {
	case ir.LowerLeft:
		last, _ := c.top.Plus(c.rows-1).Div(c.Builder, c.kTile).Confine(c.Builder, c.kTiles())
		end = last.Plus(1)
	case ir.UpperLeft:
		first, _ = c.top.Div(c.Builder, c.kTile).Confine(c.Builder, c.kTiles())
	}
	return first, end.Add(first.Times(-1)).Value(c.Builder, loop.I64)
}

// segment is some of those k-tiles, which get a loop of their own.
type segment struct {
	end     *loop.Value
	allKept bool // they lie wholly on the side of the diagonal that counts, and so need no mask
}

func (c *chain) segments(count *loop.Value) []segment {
	switch {
	case c.ignored == ir.LowerLeft && c.m > c.rows:
		return []segment{{c.Min(c.top.Div(c.Builder, c.kTile).Value(c.Builder, loop.I64), count), true}, {count, false}}
	case c.ignored == ir.UpperLeft && c.k > c.rows:
		return []segment{{c.Min(c.Index(c.rows/c.kTile), count), false}, {count, true}}
	}
	return []segment{{count, false}}
}

// fetchDepth starts fetching all of d, for an X or a Y.
func (o *operand) fetchDepth(stage index.Index) {
	for kTile := range o.kTiles() {
		o.store(o.fetch(index.Const(kTile), stage.Times(o.kTiles()).Plus(kTile), nil))
	}
}

func (c *chain) fetch(kTile, stage index.Index) {
	for _, p := range c.shallow {
		p.b.first = kTile.Times(c.kTile)
		p.b.fetchDepth(stage)
	}
	for _, p := range c.products {
		if c.sameAs[p.b] == nil {
			p.store(p.b.fetch(kTile, stage, nil))
		}
	}
	c.commitCopies()
}

// ownRows lists the rows of which a thread has scores.
func (c *chain) ownRows() (rows []index.Index) {
	for i := range c.shallow[0].zeros() {
		if row, _ := c.shallow[0].position(i); indexOf(rows, row) < 0 {
			rows = append(rows, row)
		}
	}
	return rows
}

func indexOf(rows []index.Index, row index.Index) int {
	return slices.IndexFunc(rows, func(other index.Index) bool { return other.String() == row.String() })
}

// shareTotals combines the parts of each row's totals, which a few neighbouring threads have, and stores them for the block.
func (c *chain) shareTotals(parts []*loop.Value) {
	rows := c.ownRows()
	team := c.threads * len(rows) / c.rows
	for i, v := range c.reductions {
		m, totals := c.Monoid(v), c.Buffer(loop.Local, parts[i*len(rows)].Kind, c.rows)
		for n, row := range rows {
			total := c.butterfly(m, parts[i*len(rows)+n], team)
			c.below(c.member(team), 1, func(index.Index) { c.Store(row.In(c.Builder, totals), total) })
		}
		c.Provide(v, func(at index.Index) *loop.Value {
			row := at.Add(c.item.Times(c.m).Add(c.top).Times(-1))
			return c.Load(row.In(c.Builder, totals), row.Lanes())
		})
	}
}
