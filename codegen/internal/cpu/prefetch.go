package cpu

import (
	"cmp"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// Packing and the epilogue wait on memory, and a tile's arithmetic leaves memory idle. So a tile stops
// after each prefetch interval of its k-tile to ask for a few of the cache lines that they will need next.
const (
	lineWords           = 16
	maxLinesPerInterval = 16 // of one operand; more would stall the tile
)

// prefetchOperands is the share of one prefetch interval of tile (i, j). This call's strips of the block end before number end.
func (mm *matMul) prefetchOperands(p part, end *loop.Value, i, j, interval index.Index) {
	shape := ir.Shape{mm.stripRows / mm.tileRows, mm.blockColumns / mm.tileColumns, mm.intervals()}
	share, shares := index.Flatten([]index.Index{i, j, interval}, shape), shape.Size()
	if mm.product.Grouped != "" {
		mm.prefetchGroup(p, end, share, shares)
		return
	}
	mm.a.prefetch(mm.after(p, end), share, shares)
	if mm.grid().Size() > 1 {
		following, _ := p.cell.Plus(1).Confine(mm.Builder, mm.grid().Size())
		mm.b.prefetch(mm.partAt(following, index.Const(0)), p.inBlock.Times(shares).Add(share), mm.blockStrips*shares)
	}
}

// prefetchSums asks for what tile (i, j) will add to, and for what its epilogue will touch.
func (mm *matMul) prefetchSums(p part, i, j index.Index) {
	if mm.kTiles() > 1 {
		for row := range mm.tileRows {
			for line := 0; line < mm.tileColumns; line += lineWords {
				mm.Prefetch(mm.sumAt(p, i, j, index.Const(row), index.Const(line)))
			}
		}
	}
	mm.onLastKTile(p, func() {
		index.Each(mm.Builder, mm.tileRows, func(down index.Index) {
			row, _ := p.strip.Times(mm.stripRows).Add(i.Times(mm.tileRows)).Add(down).Confine(mm.Builder, mm.m)
			column, _ := p.columns.Times(mm.blockColumns).Add(j.Times(mm.tileColumns)).Confine(mm.Builder, mm.n)
			mm.prefetchLarge(mm.Touches(index.Flatten([]index.Index{p.matrix, row, column}, mm.Func.Domain)), mm.tileColumns)
		})
	})
}

// after is the part that follows p: the block's next strip, or else the first of the next cell.
func (mm *matMul) after(p part, end *loop.Value) part {
	cells := mm.grid().Size()
	following, _ := p.cell.Plus(1).Confine(mm.Builder, cells)
	strip := p.inBlock.Plus(1).Value(mm.Builder, loop.I64)
	stays := mm.Op(loop.Lt, strip, end)
	cell := mm.Select(stays, p.cell.Value(mm.Builder, loop.I64), following.Value(mm.Builder, loop.I64))
	return mm.partAt(index.Of(cell, cells), index.Of(mm.Select(stays, strip, mm.Index(0)), mm.blockStrips))
}

// prefetch asks for share number i, of n, of what packing a part will read.
func (o *factor) prefetch(p part, i index.Index, n int) {
	perLine := lineWords * 4 / o.value.DType.Size()
	runs, length := min(o.depth*o.perWord, o.k), min(o.chunk, o.extentX)
	if o.alongK {
		runs, length = length, runs
	}
	// Lines go in bursts, each of which needs one address worked out.
	burst := evenly(index.CeilDiv(length, perLine), 4, 1)
	burstsPerRun := index.CeilDiv(length, burst*perLine)
	share := min(index.CeilDiv(runs*burstsPerRun, n), maxLinesPerInterval/burst)
	// The last tiles do the asking, so that the lines are still there when they are needed.
	first := i.Plus(min(index.CeilDiv(runs*burstsPerRun, share)-n, 0)).Times(share)
	first, due := first.Confine(o.Builder, runs*burstsPerRun)
	ask := func() {
		index.Each(o.Builder, share, func(own index.Index) {
			k, x := first.Add(own).DivMod(o.Builder, burstsPerRun)
			if x = x.Times(burst * perLine); o.alongK {
				k, x = x, k
			}
			x, _ = o.chunkOf(p).Times(o.chunk).Add(x).Confine(o.Builder, o.extentX)
			k, _ = p.kTile.Times(o.depth*o.perWord).Add(k).Confine(o.Builder, o.k)
			o.prefetchLarge(o.Reads(o.value, o.flat(p.matrix, x, k)), burst*perLine)
		})
	}
	if due == nil {
		ask()
	} else {
		o.If(due, ask, nil)
	}
}

// prefetchItem helps a chain whose items are single blocks, and so are multiplied too briefly to hide their packing.
// Each tile of keys on the diagonal asks for those keys and rows of the next item, and for this item's results there.
func (s scores) prefetchItem(p *link, tile index.Index) {
	if s.blockStrips < s.strips() || s.batch == 1 {
		return
	}
	zero, first := index.Const(0), s.first.Add(tile.Times(s.tileRows))
	_, onDiagonal := first.Add(s.top.Times(-1)).Confine(s.Builder, s.stripRows)
	next, _ := s.item.Plus(1).Confine(s.Builder, s.batch)
	s.If(cmp.Or(onDiagonal, s.Int(loop.I1, 1)), func() {
		index.Each(s.Builder, s.tileRows, func(i index.Index) {
			key, _ := first.Add(i).Confine(s.Builder, s.k)
			row, _ := first.Add(i).Confine(s.Builder, s.m)
			ask := func(o *operand, inRuns bool, x, k index.Index, n int) {
				if inRuns {
					s.prefetchLarge(s.Reads(o.value, o.flat(next, x, k)), n)
				}
			}
			ask(p.rows, p.rows.alongK, row, zero, p.rows.k)
			ask(p.keys, p.keys.alongK, key, zero, p.keys.k)
			if len(s.products) > 0 && p == s.shallow[0] {
				ask(s.products[0].keys, !s.products[0].keys.alongK, zero, key, s.n)
				s.prefetchLarge(s.Writes(s.item.Times(s.m).Add(row).Times(s.n)), s.n)
			}
		})
	}, nil)
}
