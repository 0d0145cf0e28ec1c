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
	slabAt := func(i index.Index) index.Index { return index.Of(first.Add(i).Value(c.Builder, loop.I64), c.slabs()) }
	stageOf := func(i index.Index) index.Index { _, stage := c.split(i, c.slabs(), c.stages); return stage }
	refill := func(i index.Index) {
		c.If(c.Op(loop.Lt, c.int32(i), c.Convert(count, loop.I32)), func() {
			if c.stages == 1 {
				c.barrier()
			}
			c.fetch(slabAt(i), stageOf(i))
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
	for _, stretch := range c.stretches(count) {
		carried = c.Fold(begin, stretch.end, 1, carried, func(counter *loop.Value, carried []*loop.Value) []*loop.Value {
			i := index.Of(counter, c.slabs())
			c.awaitCopies(0)
			if c.shallow[0].usesWarpGroups() && !c.onlyCopies() {
				c.showStores()
			}
			c.barrier()
			if c.stages > 1 {
				refill(i.Plus(1))
			}
			s := c.newScores(slabAt(i), stageOf(i), stretch.allKept)
			totals := s.addTerms(carried[n:])
			sums := s.addProducts(carried[:n])
			if c.stages == 1 && c.slabs() > 1 {
				refill(i.Plus(1))
			}
			return slices.Concat(sums, totals)
		})
		begin = stretch.end
	}
	return carried[:n], carried[n:]
}

// depth is the slabs that the block must sweep. There is at least one.
func (c *chain) depth() (first index.Index, count *loop.Value) {
	end := index.Const(c.slabs())
	switch c.ignored {
	case ir.LowerLeft:
		last, _ := c.top.Plus(c.rows-1).Div(c.Builder, c.slab).Confine(c.Builder, c.slabs())
		end = last.Plus(1)
	case ir.UpperLeft:
		first, _ = c.top.Div(c.Builder, c.slab).Confine(c.Builder, c.slabs())
	}
	return first, end.Add(first.Times(-1)).Value(c.Builder, loop.I64)
}

// stretch is some of those slabs, which get a loop of their own.
type stretch struct {
	end     *loop.Value
	allKept bool // they lie wholly on the side of the diagonal that counts, and so need no mask
}

func (c *chain) stretches(count *loop.Value) []stretch {
	switch {
	case c.ignored == ir.LowerLeft && c.m > c.rows:
		return []stretch{{c.Min(c.top.Div(c.Builder, c.slab).Value(c.Builder, loop.I64), count), true}, {count, false}}
	case c.ignored == ir.UpperLeft && c.k > c.rows:
		return []stretch{{c.Min(c.Index(c.rows/c.slab), count), false}, {count, true}}
	}
	return []stretch{{count, false}}
}

// fetchDepth starts fetching all of d, for an X or a Y.
func (o *operand) fetchDepth(stage index.Index) {
	for slab := range o.slabs() {
		o.store(o.fetch(index.Const(slab), stage.Times(o.slabs()).Plus(slab), nil))
	}
}

func (c *chain) fetch(slab, stage index.Index) {
	for _, p := range c.shallow {
		p.b.first = slab.Times(c.slab)
		p.b.fetchDepth(stage)
	}
	for _, p := range c.products {
		if c.twins[p.b] == nil {
			p.store(p.b.fetch(slab, stage, nil))
		}
	}
	c.commitCopies()
}

func (c *chain) onlyCopies() bool {
	return !slices.ContainsFunc(c.matMuls(), func(p *matMul) bool { return !p.b.copied || p.product.Transient && !p.a.copied })
}

// ownRows lists the rows of which a thread has scores.
func (c *chain) ownRows() (rows []index.Index) {
	for i := range c.shallow[0].zeros() {
		if row, _ := c.shallow[0].place(i); indexOf(rows, row) < 0 {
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
