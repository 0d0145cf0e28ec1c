package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A matmul, C[m,n] = A[m,k]·B[k,n], is cut to fit each level of memory:
//
//	for each block of C                      blockRows × blockColumns sums, in scratch
//	  for each k-tile                      kTile words
//	    pack that part of B                  stays in the second-level cache
//	    for each strip of the block          stripRows rows: one task
//	      pack that part of A                unless it lies in rows already
//	      for each tile of the strip         tileRows × tileColumns sums, in registers
//	        sum over the k-tile
//	        after the last k-tile, run the epilogue
//
// Packing computes the operands, so views and casts on them cost no pass of their own. It also
// makes every tile a full one: rows and columns past an edge hold stale numbers, and their sums are
// never read. A word is 32 bits: one float32, or two bfloat16s that are neighbours in k.
// An 8-bit float is widened to one or the other, which is exact.
type matMul struct {
	*kernel
	batch, m, n, k int
	perWord        int // elements of k in a word
	words          int

	// These come from the schedule.
	tileRows, tileColumns, stripRows, blockStrips, blockColumns int
	kTile, interval, unroll                                     int

	a, b operand
	sums *loop.Buffer
}

// newMatMul finds the extents and the left operand's layout, which do not depend on the schedule.
func (k *kernel) newMatMul() *matMul {
	left, domain := k.Anchor().Args[0], k.Func.Domain
	mm := &matMul{kernel: k, batch: domain[0], m: domain[1], n: domain[2], k: left.Dim(-1), perWord: k.perWord(left.DType)}
	mm.words = index.CeilDiv(mm.k, mm.perWord)
	mm.a = mm.leftOperand(left)
	return mm
}

func (k *kernel) matMulNest() int {
	mm, s := k.newMatMul(), k.schedule
	mm.tileRows, mm.tileColumns, mm.stripRows = s.TileRows, s.TileColumns, s.StripRows
	mm.blockStrips, mm.blockColumns = s.BlockRows/s.StripRows, s.BlockColumns
	mm.kTile, mm.interval, mm.unroll = s.KTile, s.PrefetchInterval, s.Unroll
	mm.a.chunk, mm.a.panel, mm.a.inPlace = s.StripRows, s.TileRows, s.LeftInPlace
	mm.a.prepare()
	mm.b = mm.rightOperand(k.Anchor().Args[1])
	mm.sums = k.Buffer(loop.Local, loop.F32, mm.sumRows()*mm.sumStride())
	k.width = mm.tileColumns // the epilogue overlaps as many chains of work as a tile has registers across
	return mm.blocks()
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

// extent is the size of chunk i of [0, n), in units, rounded up.
func (mm *matMul) extent(i index.Index, n, size, unit int) *loop.Value {
	whole, rest := mm.Index(size/unit), mm.Index(index.CeilDiv(n%size, unit))
	switch {
	case n%size == 0:
		return whole
	case n < size:
		return rest
	}
	return mm.Select(mm.Op(loop.Lt, i.Value(mm.Builder, loop.I64), mm.Index(n/size)), whole, rest)
}

// grid has a cell for each k-tile of each block, in the order they are visited.
func (mm *matMul) grid() ir.Shape {
	return ir.Shape{mm.batch, index.CeilDiv(mm.strips(), mm.blockStrips), index.CeilDiv(mm.n, mm.blockColumns), mm.kTiles()}
}

func (mm *matMul) strips() int { return index.CeilDiv(mm.m, mm.stripRows) }

// blocks visits each block that this call has a strip of, and returns the number of tasks.
func (mm *matMul) blocks() int {
	blocks, perBlock := mm.grid()[:3].Size(), int64(mm.blockStrips)
	last := mm.Imm(loop.DivUnsigned, mm.Imm(loop.Add, mm.end, perBlock-1), perBlock)
	mm.For(mm.Imm(loop.DivUnsigned, mm.begin, perBlock), last, 1, func(block *loop.Value) {
		base := mm.Imm(loop.Mul, block, perBlock)
		from := mm.Max(mm.Op(loop.Sub, mm.begin, base), mm.Index(0))
		index.Each(mm.Builder, mm.kTiles(), func(kTile index.Index) {
			cell := index.Of(block, blocks).Times(mm.kTiles()).Add(kTile)
			first := mm.partAt(cell, index.Const(0))
			mm.b.pack(first)
			to := mm.Min(mm.Op(loop.Sub, mm.end, base), mm.extent(first.rows, mm.strips(), mm.blockStrips, 1))
			mm.For(from, to, 1, func(i *loop.Value) { mm.strip(mm.partAt(cell, index.Of(i, mm.blockStrips)), to) })
		})
	})
	return blocks * mm.blockStrips
}

// part is the work on one strip of one block, for one k-tile.
type part struct {
	cell, inBlock               index.Index // in the grid, and among the block's strips
	batch, rows, columns, kTile index.Index // the cell, on each axis of the grid
	strip                       index.Index // among all strips
}

func (mm *matMul) partAt(cell, inBlock index.Index) part {
	at := cell.Unflatten(mm.Builder, mm.grid())
	strip, _ := at[1].Times(mm.blockStrips).Add(inBlock).Confine(mm.Builder, mm.strips())
	return part{cell, inBlock, at[0], at[1], at[2], at[3], strip}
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
		mm.If(mm.Imm(loop.Eq, p.kTile.Value(mm.Builder, loop.I64), int64(mm.kTiles()-1)), build, nil)
	}
}

// strip does one part. This call's strips of the block end before number end.
func (mm *matMul) strip(p part, end *loop.Value) {
	mm.a.pack(p)
	across := mm.blockColumns / mm.tileColumns
	mm.For(mm.Index(0), mm.extent(p.strip, mm.m, mm.stripRows, mm.tileRows), 1, func(down *loop.Value) {
		i := index.Of(down, mm.stripRows/mm.tileRows)
		mm.For(mm.Index(0), mm.extent(p.columns, mm.n, mm.blockColumns, mm.tileColumns), 1, func(along *loop.Value) {
			j := index.Of(along, across)
			mm.prefetchSums(p, i, j)
			mm.tile(p, end, i, j)
			mm.onLastKTile(p, func() { mm.epilogue(p, i, j) })
		})
	})
}

// tile sums one k-tile for tile (i, j) of a strip, one prefetch interval at a time, and adds that to the k-tiles before it.
func (mm *matMul) tile(p part, end *loop.Value, i, j index.Index) {
	vectors := mm.tileColumns / mm.lanes
	sweep := func(sums []*loop.Value, from, to *loop.Value, step int) []*loop.Value {
		return mm.Fold(from, to, step, sums, func(word *loop.Value, carried []*loop.Value) []*loop.Value {
			carried = slices.Clone(carried)
			for u := range step {
				mm.step(carried, p, i, j, index.Of(word, mm.kTile).Plus(u))
			}
			return carried
		})
	}
	from, to := mm.depth(p, i, j)
	most := to
	if mm.words%mm.unroll != 0 {
		most = mm.Imm(loop.And, to, int64(-mm.unroll))
	}
	sums := slices.Repeat([]*loop.Value{mm.Splat(mm.Float(0), mm.lanes)}, mm.tileRows*vectors)
	sums = index.Fold(mm.Builder, mm.intervals(), sums, func(interval index.Index, sums []*loop.Value) []*loop.Value {
		mm.prefetchOperands(p, end, i, j, interval)
		first := interval.Times(mm.interval).Value(mm.Builder, loop.I64)
		return sweep(sums, mm.Max(from, first), mm.Min(most, mm.Imm(loop.Add, first, int64(mm.interval))), mm.unroll)
	})
	if most != to {
		sums = sweep(sums, mm.Max(from, most), to, 1)
	}

	store := func(accumulate bool) {
		for n, sum := range sums {
			address := mm.sumAt(p, i, j, index.Const(n/vectors), index.Const(n%vectors*mm.lanes))
			if accumulate {
				sum = mm.Op(loop.Add, mm.Load(address, mm.lanes), sum)
			}
			mm.Store(address, sum)
		}
	}
	if mm.kTiles() == 1 {
		store(false)
	} else {
		mm.If(mm.Imm(loop.Eq, p.kTile.Value(mm.Builder, loop.I64), 0), func() { store(false) }, func() { store(true) })
	}
}

// depth is the range of a k-tile's words that tile (i, j) must sum: all of them, unless a triangle is
// zero. It begins on a multiple of unroll, and ends on one or with the k-tile.
func (mm *matMul) depth(p part, i, j index.Index) (from, to *loop.Value) {
	from, to = mm.Index(0), mm.extent(p.kTile, mm.words, mm.kTile, 1)
	top := p.strip.Times(mm.stripRows).Add(i.Times(mm.tileRows))
	bottom := top.Plus(mm.tileRows - 1)
	// diagonal is the start of the unrolled step, counted from the k-tile's, in which k equals row.
	diagonal := func(row index.Index) *loop.Value {
		return row.Div(mm.Builder, mm.unroll*mm.perWord).Times(mm.unroll).Add(p.kTile.Times(-mm.kTile)).Value(mm.Builder, loop.I64)
	}
	switch mm.Anchor().Triangle {
	case ir.LowerResult:
		left := p.columns.Times(mm.blockColumns).Add(j.Times(mm.tileColumns))
		to = mm.Select(mm.Op(loop.Le, left.Value(mm.Builder, loop.I64), bottom.Value(mm.Builder, loop.I64)), to, from)
	case ir.LowerLeft:
		to = mm.Min(to, mm.Imm(loop.Add, diagonal(bottom), int64(mm.unroll)))
	case ir.UpperLeft:
		from = mm.Max(from, diagonal(top))
	}
	return from, to
}

// step adds the outer product for one word of k to a tile's sums.
func (mm *matMul) step(sums []*loop.Value, p part, i, j, word index.Index) {
	right := make([]*loop.Value, len(sums)/mm.tileRows)
	for v := range right {
		right[v] = mm.Load(mm.b.packedAt(j, v*mm.lanes, word), mm.lanes)
	}
	for row := range mm.tileRows {
		left := mm.Splat(mm.a.word(p, i, row, word), mm.lanes)
		for v, r := range right {
			sums[row*len(right)+v] = multiplyAdd(mm.Builder, left, r, sums[row*len(right)+v])
		}
	}
}

// perWord is how many elements of a type go in a word.
func (m Machine) perWord(dtype ir.DType) int {
	if m.cpu.DotsBF16 && ir.BF16.Holds(dtype) {
		return 2
	}
	return 1
}

func wordKind(perWord int) loop.Kind { return []loop.Kind{1: loop.F32, 2: loop.I32}[perWord] }

// multiplyAdd adds the products of two vectors of words to sum.
func multiplyAdd(b *loop.Builder, x, y, sum *loop.Value) *loop.Value {
	if x.Kind == loop.I32 {
		return b.Call("llvm.x86.avx512bf16.dpbf16ps.512", sum, x, y)
	}
	return b.MulAdd(x, y, sum)
}

// epilogue finishes tile (i, j) of a strip at once, so that its stores drain behind the next tile's arithmetic.
func (mm *matMul) epilogue(p part, i, j index.Index) {
	band := p.strip.Times(mm.stripRows / mm.tileRows).Add(i)
	along := p.columns.Times(mm.blockColumns / mm.tileColumns).Add(j)
	index.Chunk(mm.Builder, along, mm.n, mm.tileColumns, func(left index.Index, columns int) {
		mm.For(mm.Index(0), mm.extent(band, mm.m, mm.tileRows, 1), 1, func(down *loop.Value) {
			row := index.Of(down, mm.tileRows)
			whole := index.Of(band.Times(mm.tileRows).Add(row).Value(mm.Builder, loop.I64), mm.m)
			start := index.Flatten([]index.Index{p.batch, whole, left}, mm.Func.Domain)
			mm.Provide(mm.Anchor(), func(at index.Index) *loop.Value {
				return mm.Load(mm.sumAt(p, i, j, row, at.Add(start.Times(-1))), at.Lanes())
			})
			mm.eachVector(start, columns, true, mm.Point)
		})
	})
}
