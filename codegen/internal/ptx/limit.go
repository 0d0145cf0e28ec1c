package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A limited matmul stops at a row or a term that is known only as it runs. A tile past the last row multiplies nothing,
// and its epilogue sees zeros. The k-tile that holds the last term is fetched whole, and then cleared in shared memory.

// limit is the matmul's, within the extent of its axis.
func (mm *matMul) limit(extent int) *loop.Value {
	return mm.Min(mm.Max(mm.Limit(mm.product), mm.Index(0)), mm.Index(extent))
}

// kTilesWithinLimit is how many the tile must sum.
func (mm *matMul) kTilesWithinLimit() *loop.Value {
	if mm.product.Limited == ir.Rows {
		return mm.Select(mm.Op(loop.Lt, mm.a.first.Value(mm.Builder, loop.I64), mm.limit(mm.m)), mm.Index(mm.kTiles()), mm.Index(0))
	}
	return index.Of(mm.limit(mm.k), mm.k+1).Plus(mm.kTile-1).Div(mm.Builder, mm.kTile).Value(mm.Builder, loop.I64)
}

// clearOtherTerms zeroes the terms of a staged k-tile that are past the limit, or outside the tile's group.
// It does so in both operands, for either may hold a NaN there.
func (mm *matMul) clearOtherTerms(kTile, stage index.Index) {
	from, to := mm.group.From, mm.group.To
	if mm.product.Limited == ir.Depth {
		from, to = mm.Index(0), mm.limit(mm.k)
	} else if mm.product.Grouped != ir.Depth {
		return
	}
	inTile := func(term *loop.Value) *loop.Value {
		return mm.Op(loop.Sub, mm.Convert(term, loop.I32), mm.int32(kTile.Times(mm.kTile)))
	}
	from, to = inTile(from), inTile(to)
	mm.If(mm.Op(loop.Or, mm.Op(loop.Lt, mm.Int(loop.I32, 0), from), mm.Imm(loop.Lt, to, int64(mm.kTile))), func() {
		mm.a.keepTerms(stage, from, to)
		mm.b.keepTerms(stage, from, to)
		if mm.usesWarpGroups() {
			mm.showStores()
		}
		mm.barrier()
	}, nil)
}

// keepTerms zeroes this thread's share of a staged k-tile, but for a range of terms.
func (o *operand) keepTerms(stage index.Index, from, to *loop.Value) {
	const wordBits = 32
	index.Each(o.Builder, o.tile*swizzleRows/o.threads, func(turn index.Index) {
		piece := turn.Times(o.threads).Add(o.thread)
		x, k := o.split(piece, o.tile, swizzleRows)
		k = k.Times(o.perPiece())
		if !o.alongK {
			k, x = o.split(piece, o.kTile, o.tile/o.perPiece())
			x = x.Times(o.perPiece())
		}
		at := o.word(stage, x, k).In(o.Builder, o.shared)
		before := func(term *loop.Value) *loop.Value { // masks the bits of the piece that come before a term
			terms, zero, ones := o.Op(loop.Sub, term, o.int32(k)), o.Int(loop.I32, 0), o.Int(loop.I32, -1)
			if !o.alongK {
				return o.Select(o.Op(loop.Lt, zero, terms), ones, zero)
			}
			terms = o.Min(o.Max(terms, zero), o.Int(loop.I32, int64(o.perPiece())))
			bits := o.Op(loop.Sub, o.Imm(loop.Mul, terms, int64(o.dtype.Bits())), o.Imm(loop.Mul, o.Ramp(loop.I32, pieceFloats), wordBits))
			low := o.Imm(loop.Sub, o.Op(loop.ShiftLeft, o.Int(loop.I32, 1), o.Min(o.Max(bits, zero), o.Int(loop.I32, wordBits-1))), 1)
			return o.Select(o.Imm(loop.Lt, bits, wordBits), low, ones)
		}
		kept := o.Op(loop.And, before(to), o.Imm(loop.Xor, before(from), -1))
		o.Store(at, o.Op(loop.And, o.Bitcast(o.Load(at, pieceFloats), loop.I32), kept))
	})
}
