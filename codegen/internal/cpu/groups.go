package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A grouped matmul has the tasks of one plain product, and visits the groups inside each block. So threads have equal
// shares however uneven the groups are, and an edge between two groups costs no more than one tile, or one piece of k.
//
// With groups of rows, each packs its own matrix and runs the tiles that hold its rows. A tile on an edge runs for both
// groups, and each finishes its own rows. With groups of terms, each runs every tile over its own stretch of k.

// eachShare builds the work on this call's tasks. Rows past the last group need no arithmetic, and may be most of them, as when
// experts have room for the rows of other ranks. So a call takes its share of the tiles that do have some, and then of the rest.
func (mm *matMul) eachShare(build func()) {
	if mm.product.Grouped != ir.Rows {
		build()
		return
	}
	down, _ := mm.blockTiles()
	blockRows, all := int64(mm.blockStrips*mm.stripRows), mm.Index(mm.tasks())
	busyBlocks := mm.Imm(loop.DivUnsigned, mm.Imm(loop.Add, mm.RowsInGroups(mm.product), blockRows-1), blockRows)
	busy := mm.Min(mm.Imm(loop.Mul, busyBlocks, int64(down*mm.tilesAcross())), all)
	rounds := 2
	if mm.Func.Ragged { // nothing reads the rest
		rounds = 1
	}
	mm.For(mm.Index(0), mm.Index(rounds), 1, func(round *loop.Value) {
		isFirst := mm.Op(loop.Eq, round, mm.Index(0))
		mm.shareOnly(mm.Select(isFirst, mm.Index(0), busy), mm.Select(isFirst, busy, mm.Op(loop.Sub, all, busy)), mm.tasks())
		mm.If(mm.Op(loop.Lt, mm.begin, mm.end), build, nil)
	})
}

// eachGroup does this call's strips of a block, for each group.
func (mm *matMul) eachGroup(block index.Index) {
	cells := block.Times(mm.kTiles())
	first := mm.partAt(cells, index.Const(0))
	from, to := mm.ownStrips(first)
	if mm.product.Grouped == ir.Depth {
		index.Each(mm.Builder, mm.product.Dim(0), func(i index.Index) {
			mm.group = mm.TermsOf(mm.product, i)
			mm.a.terms, mm.b.terms = &mm.group, &mm.group
			mm.For(mm.firstKTile(), mm.Imm(loop.Add, mm.lastKTile(), 1), 1, func(kTile *loop.Value) {
				mm.cell(cells.Add(index.Of(kTile, mm.kTiles())), from, to)
			})
		})
		return
	}
	top := first.strip.Times(mm.stripRows)
	rowOf := func(strip *loop.Value) *loop.Value {
		return mm.Op(loop.Add, top.Value(mm.Builder, loop.I64), mm.Imm(loop.Mul, strip, int64(mm.stripRows)))
	}
	mm.EachGroupOfRows(mm.product, rowOf(from), rowOf(to), func(g element.Group) {
		mm.group = g
		from, to := g.Chunks(mm.Builder, top, mm.stripRows, to)
		index.Each(mm.Builder, mm.kTiles(), func(kTile index.Index) { mm.cell(cells.Add(kTile), from, to) })
	})
}

// firstKTile starts a tile's sums. An empty group has one k-tile too, in which nothing is summed.
func (mm *matMul) firstKTile() *loop.Value {
	if mm.product.Grouped != ir.Depth {
		return mm.Index(0)
	}
	from, _ := mm.group.Chunks(mm.Builder, index.Const(0), mm.kTile*mm.perWord, mm.Index(mm.kTiles()-1))
	return from
}

// lastKTile finishes them.
func (mm *matMul) lastKTile() *loop.Value {
	if mm.product.Grouped != ir.Depth {
		return mm.Index(mm.kTiles() - 1)
	}
	_, to := mm.group.Chunks(mm.Builder, index.Const(0), mm.kTile*mm.perWord, mm.Index(mm.kTiles()))
	return mm.Max(mm.Imm(loop.Sub, to, 1), mm.firstKTile())
}

// ownRows is the range of the n chunks of rows from top on, each of some size, that the current group has a part in.
func (mm *matMul) ownRows(top index.Index, size int, n *loop.Value) (from, to *loop.Value) {
	if mm.product.Grouped != ir.Rows {
		return mm.Index(0), n
	}
	return mm.group.Chunks(mm.Builder, top, size, n)
}

// ownTerms narrows the range of a k-tile's words, which begins at 0, to the unrolled steps that the current group needs.
func (mm *matMul) ownTerms(p part, words *loop.Value) (from, to *loop.Value) {
	if mm.product.Grouped == ir.Rows {
		return mm.Index(0), mm.Select(mm.group.Real, words, mm.Index(0))
	}
	from, to = mm.group.Chunks(mm.Builder, p.kTile.Times(mm.kTile*mm.perWord), mm.unroll*mm.perWord, mm.Index(mm.kTile/mm.unroll))
	return mm.Imm(loop.Mul, from, int64(mm.unroll)), mm.Min(mm.Imm(loop.Mul, to, int64(mm.unroll)), words)
}

// packTerms packs only the pieces of a region's k that hold its group.
func (r region) packTerms() {
	size := kTileUnit * r.perWord
	pieces := index.CeilDiv(r.sizeK, size)
	from, to := r.terms.Chunks(r.Builder, r.firstK, size, r.Index(pieces))
	r.For(from, to, 1, func(i *loop.Value) {
		index.Chunk(r.Builder, index.Of(i, pieces), r.sizeK, size, func(k index.Index, n int) {
			piece := r
			piece.firstK, piece.firstWord, piece.sizeK = r.firstK.Add(k), k.Div(r.Builder, r.perWord), n
			piece.pack()
		})
	})
}

// prefetchGroup is [matMul.prefetchOperands] for a group of rows, whose few strips must between them ask for the next
// k-tile of its matrix, or for the first of the next matrix. The operands of a group of terms are in the cache already.
func (mm *matMul) prefetchGroup(p part, end *loop.Value, share index.Index, shares int) {
	if mm.product.Grouped == ir.Depth {
		return
	}
	mm.a.prefetch(mm.after(p, end), share, shares)
	groups, next := mm.product.Args[2].Size(), p
	carry, kTile := p.kTile.Plus(1).DivMod(mm.Builder, mm.kTiles())
	next.kTile = kTile
	next.matrix, _ = p.matrix.Add(carry).Confine(mm.Builder, groups)
	strips := min(index.CeilDiv(mm.strips(), groups), mm.blockStrips) // of a group of the mean size
	left := index.Of(mm.Op(loop.Sub, end, p.inBlock.Plus(1).Value(mm.Builder, loop.I64)), mm.blockStrips)
	mm.b.prefetch(next, left.Times(-1).Plus(strips-1).Times(shares).Add(share), strips*shares)
}
