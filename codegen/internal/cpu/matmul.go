package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A matmul, C[m,n] = A[m,k]·B[k,n], is cut to fit each level of memory:
//
//	for each block of C                      blockRows × blockColumns sums, in scratch
//	  for each k-tile                      kTile words
//	    pack that part of B                  stays in the second-level cache
//	    for each strip of the block          stripRows rows
//	      pack that part of A                unless it lies in rows already
//	      for each tile of the strip         tileRows × tileColumns sums, in registers: one task
//	        sum over the k-tile
//	        after the last k-tile, run the epilogue
//
// The tiles that one call has of a block share its packed B, and those of a strip its packed A.
type matMul struct {
	*kernel
	product        *ir.Value
	batch, m, n, k int
	perWord, words int // elements of k in a word, and words in all of k

	// These come from the schedule.
	tileRows, tileColumns, stripRows, blockStrips, blockColumns int
	kTile, interval, unroll                                     int

	cores cores
	a, b  factor
	sums  *loop.Buffer
	group element.Group // that code is being built for
}

// newMatMul finds the extents and the operands' layouts, which do not depend on the schedule.
func (k *kernel) newMatMul() *matMul {
	product, domain := k.Anchor(), k.Func.Domain
	mm := &matMul{kernel: k, product: product, batch: domain[0], m: domain[1], n: domain[2]}
	if product.Grouped != "" { // each task visits every group
		mm.batch = 1
	}
	mm.a = factor{operand: k.newOperand(product, 0, true), chunkOf: func(p part) index.Index { return p.strip }}
	mm.b = factor{operand: k.newOperand(product, 1, false), chunkOf: func(p part) index.Index { return p.columns }}
	mm.k, mm.perWord, mm.words = mm.a.k, mm.a.perWord, mm.a.words()
	return mm
}

func (k *kernel) matMulNest() (tasks int) {
	mm, s := k.newMatMul(), k.schedule
	mm.tileRows, mm.tileColumns, mm.stripRows = s.TileRows, s.TileColumns, s.StripRows
	mm.blockStrips, mm.blockColumns = s.BlockRows/s.StripRows, s.BlockColumns
	mm.kTile, mm.interval, mm.unroll = s.KTile, s.PrefetchInterval, s.Unroll
	mm.a.follow(s.StripRows, s.TileRows, s.KTile, s.LeftInPlace)
	mm.b.follow(s.BlockColumns, s.TileColumns, s.KTile, false)
	mm.sums = k.Buffer(loop.Local, loop.F32, mm.sumRows()*mm.sumStride())
	k.width = mm.tileColumns // the epilogue overlaps as many chains of work as a tile has registers across
	k.withCores(k.Builder, mm.a.value.DType, func(c cores) { mm.cores = c; mm.eachShare(mm.blocks) })
	return mm.tasks()
}

func (mm *matMul) kTiles() int { return index.CeilDiv(mm.words, mm.kTile) }

func (mm *matMul) intervals() int { return index.CeilDiv(mm.kTile, mm.interval) }

// sumRows is how many rows of sums must be kept: a block's, unless one k-tile finishes a tile.
func (mm *matMul) sumRows() int {
	if mm.kTiles() == 1 {
		return mm.tileRows
	}
	return mm.blockStrips * mm.stripRows
}

// sumStride keeps the rows of a tile out of each other's cache sets.
func (mm *matMul) sumStride() int { return mm.blockColumns + 16 }

// grid has a cell for each k-tile of each block, in the order they are visited.
func (mm *matMul) grid() ir.Shape {
	return ir.Shape{mm.batch, index.CeilDiv(mm.strips(), mm.blockStrips), index.CeilDiv(mm.n, mm.blockColumns), mm.kTiles()}
}

func (mm *matMul) strips() int { return index.CeilDiv(mm.m, mm.stripRows) }

func (mm *matMul) tasks() int { return mm.batch * mm.tilesDown() * mm.tilesAcross() }

// blocks visits each block that this call has a tile of.
func (mm *matMul) blocks() {
	mm.For(mm.blockOf(mm.begin), mm.Imm(loop.Add, mm.blockOf(mm.Imm(loop.Sub, mm.end, 1)), 1), 1, func(block *loop.Value) {
		if mm.product.Grouped != "" {
			mm.eachGroup(index.Of(block, mm.grid()[:3].Size()))
			return
		}
		index.Each(mm.Builder, mm.kTiles(), func(kTile index.Index) {
			cell := index.Of(block, mm.grid()[:3].Size()).Times(mm.kTiles()).Add(kTile)
			from, to := mm.ownStrips(mm.partAt(cell, index.Const(0)))
			mm.cell(cell, from, to)
		})
	})
}

// cell does a range of a block's strips, for one k-tile.
func (mm *matMul) cell(cell index.Index, from, to *loop.Value) {
	mm.unlessPastLimit(mm.partAt(cell, index.Of(from, mm.blockStrips)), func() { mm.b.pack(mm.partAt(cell, index.Const(0))) })
	mm.For(from, to, 1, func(i *loop.Value) { mm.strip(mm.partAt(cell, index.Of(i, mm.blockStrips)), to) })
}

// part is the work on one strip of one block, for one k-tile.
type part struct {
	cell, inBlock               index.Index // in the grid, and among the block's strips
	batch, rows, columns, kTile index.Index // the cell, on each axis of the grid
	strip                       index.Index // among all strips
	matrix                      index.Index // of a tensor that has several: the batch's, or the group's
}

func (mm *matMul) partAt(cell, inBlock index.Index) part {
	at := cell.Unflatten(mm.Builder, mm.grid())
	strip, _ := at[1].Times(mm.blockStrips).Add(inBlock).Confine(mm.Builder, mm.strips())
	return part{cell, inBlock, at[0], at[1], at[2], at[3], strip, at[0].Add(mm.group.Index)}
}

// sumAt is the address of a sum in tile (i, j) of a strip.
func (mm *matMul) sumAt(p part, i, j, row, column index.Index) loop.Address {
	if mm.kTiles() > 1 {
		row = p.inBlock.Times(mm.stripRows).Add(i.Times(mm.tileRows)).Add(row)
		column = j.Times(mm.tileColumns).Add(column)
	}
	return row.Times(mm.sumStride()).Add(column).In(mm.Builder, mm.sums)
}

// onLastKTile builds code for only the k-tile that finishes a part's sums.
func (mm *matMul) onLastKTile(p part, build func()) {
	if mm.kTiles() == 1 {
		build()
	} else {
		mm.If(mm.Op(loop.Eq, p.kTile.Value(mm.Builder, loop.I64), mm.lastKTile()), build, nil)
	}
}

// strip does one part. This call's strips of the block end before number end.
func (mm *matMul) strip(p part, end *loop.Value) {
	mm.unlessPastLimit(p, func() { mm.a.pack(p) })
	across := mm.blockColumns / mm.tileColumns
	top, bottom := mm.ownRows(p.strip.Times(mm.stripRows), mm.tileRows, mm.extent(p.strip, mm.m, mm.stripRows, mm.tileRows))
	mm.For(top, bottom, 1, func(down *loop.Value) {
		i := index.Of(down, mm.stripRows/mm.tileRows)
		mm.For(mm.Index(0), mm.extent(p.columns, mm.n, mm.blockColumns, mm.tileColumns), 1, func(along *loop.Value) {
			j := index.Of(along, across)
			mm.If(mm.owns(p, i, j), func() {
				mm.prefetchSums(p, i, j)
				mm.tile(p, end, i, j)
				mm.onLastKTile(p, func() { mm.epilogue(p, i, j) })
			}, nil)
		})
	})
}

// tile sums one k-tile for tile (i, j) of a strip, one prefetch interval at a time, and adds that to the k-tiles before it.
func (mm *matMul) tile(p part, end *loop.Value, i, j index.Index) {
	t := tile{rows: mm.tileRows, columns: mm.tileColumns, left: mm.a.inTile(p, i), right: mm.b.inTile(p, j),
		sums: func(row, column int) loop.Address { return mm.sumAt(p, i, j, index.Const(row), index.Const(column)) }}
	if mm.kTiles() > 1 {
		t.adds = mm.Op(loop.Ne, p.kTile.Value(mm.Builder, loop.I64), mm.firstKTile())
	}
	from, to := mm.depth(p, i, j)
	most := to
	if mm.words%mm.unroll != 0 {
		most = mm.Imm(loop.And, to, int64(-mm.unroll))
	}
	sums := index.Fold(mm.Builder, mm.intervals(), mm.cores.open(t), func(interval index.Index, sums []*loop.Value) []*loop.Value {
		mm.prefetchOperands(p, end, i, j, interval)
		first := interval.Times(mm.interval).Value(mm.Builder, loop.I64)
		return sweep(mm.Builder, mm.cores, t, sums, mm.Max(from, first), mm.Min(most, mm.Imm(loop.Add, first, int64(mm.interval))), mm.unroll, mm.kTile)
	})
	if most != to {
		sums = sweep(mm.Builder, mm.cores, t, sums, mm.Max(from, most), to, mm.a.unit, mm.kTile)
	}
	mm.cores.close(t, sums)
}

// withinLimit is the condition that a limited matmul has any work in a k-tile, from some row on.
func (mm *matMul) withinLimit(kTile, top index.Index) *loop.Value {
	if mm.product.Limited == ir.Depth {
		top = kTile.Times(mm.kTile * mm.perWord)
	}
	return mm.Op(loop.Lt, top.Value(mm.Builder, loop.I64), mm.Limit(mm.product))
}

// unlessPastLimit builds code that a part needs only if it has something to multiply.
func (mm *matMul) unlessPastLimit(p part, build func()) {
	switch {
	case mm.product.Grouped == ir.Rows:
		mm.If(mm.group.Real, build, nil)
	case mm.product.Limited != ir.Unlimited:
		mm.If(mm.withinLimit(p.kTile, p.strip.Times(mm.stripRows)), build, nil)
	default:
		build()
	}
}

// depth is the range of a k-tile's words that tile (i, j) must sum: all of them, unless a triangle is
// zero or there is a limit or a group. It begins on a multiple of unroll, and ends on one or with the k-tile.
func (mm *matMul) depth(p part, i, j index.Index) (from, to *loop.Value) {
	from, to = mm.Index(0), mm.extent(p.kTile, mm.words, mm.kTile, 1)
	if mm.product.Grouped != "" {
		return mm.ownTerms(p, to)
	}
	top := p.strip.Times(mm.stripRows).Add(i.Times(mm.tileRows))
	bottom := top.Plus(mm.tileRows - 1)
	// diagonal is the start of the unrolled step, counted from the k-tile's, in which k equals row.
	diagonal := func(row index.Index) *loop.Value {
		return row.Div(mm.Builder, mm.unroll*mm.perWord).Times(mm.unroll).Add(p.kTile.Times(-mm.kTile)).Value(mm.Builder, loop.I64)
	}
	switch mm.product.Triangle {
	case ir.LowerResult:
		left := p.columns.Times(mm.blockColumns).Add(j.Times(mm.tileColumns))
		to = mm.Select(mm.Op(loop.Le, left.Value(mm.Builder, loop.I64), bottom.Value(mm.Builder, loop.I64)), to, from)
	case ir.LowerLeft:
		to = mm.Min(to, mm.Imm(loop.Add, diagonal(bottom), int64(mm.unroll)))
	case ir.UpperLeft:
		from = mm.Max(from, diagonal(top))
	}
	switch mm.product.Limited {
	case ir.Rows:
		to = mm.Select(mm.withinLimit(p.kTile, top), to, from)
	case ir.Depth:
		step := mm.unroll * mm.perWord
		steps := mm.Imm(loop.DivUnsigned, mm.Imm(loop.Add, mm.Max(mm.Limit(mm.product), from), int64(step-1)), int64(step))
		to = mm.Min(to, mm.Op(loop.Sub, mm.Imm(loop.Mul, steps, int64(mm.unroll)), p.kTile.Times(mm.kTile).Value(mm.Builder, loop.I64)))
	}
	return from, to
}

// epilogue finishes tile (i, j) of a strip at once, so that its stores drain behind the next tile's arithmetic.
func (mm *matMul) epilogue(p part, i, j index.Index) {
	band := p.strip.Times(mm.stripRows / mm.tileRows).Add(i)
	along := p.columns.Times(mm.blockColumns / mm.tileColumns).Add(j)
	index.Chunk(mm.Builder, along, mm.n, mm.tileColumns, func(left index.Index, columns int) {
		top, bottom := mm.ownRows(band.Times(mm.tileRows), 1, mm.extent(band, mm.m, mm.tileRows, 1))
		mm.For(top, bottom, 1, func(down *loop.Value) {
			row := index.Of(down, mm.tileRows)
			whole := index.Of(band.Times(mm.tileRows).Add(row).Value(mm.Builder, loop.I64), mm.m)
			start := index.Flatten([]index.Index{p.matrix, whole, left}, mm.Func.Domain)
			mm.Provide(mm.product, func(at index.Index) *loop.Value {
				return mm.Load(mm.sumAt(p, i, j, row, at.Add(start.Times(-1))), at.Lanes())
			})
			mm.eachVector(start, columns, true, mm.Point)
		})
	})
}
