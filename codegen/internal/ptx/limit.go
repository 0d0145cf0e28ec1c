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

// clearPastLimit zeroes the terms of a staged k-tile that are past the limit. It does so in both operands, for either may hold a NaN there.
func (mm *matMul) clearPastLimit(kTile, stage index.Index) {
	if mm.product.Limited != ir.Depth {
		return
	}
	terms := mm.Op(loop.Sub, mm.Convert(mm.limit(mm.k), loop.I32), mm.int32(kTile.Times(mm.kTile)))
	mm.If(mm.Imm(loop.Lt, terms, int64(mm.kTile)), func() {
		mm.a.keepTerms(stage, terms)
		mm.b.keepTerms(stage, terms)
		if mm.usesWarpGroups() {
			mm.showStores()
		}
		mm.barrier()
	}, nil)
}

// keepTerms zeroes this thread's share of a staged k-tile, from some term on.
func (o *operand) keepTerms(stage index.Index, terms *loop.Value) {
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
		words, wanted, zero := o.Bitcast(o.Load(at, pieceFloats), loop.I32), o.Op(loop.Sub, terms, o.int32(k)), o.Int(loop.I32, 0)
		if o.alongK {
			bits := o.Op(loop.Sub, o.Imm(loop.Mul, wanted, int64(o.dtype.Bits())), o.Imm(loop.Mul, o.Ramp(loop.I32, pieceFloats), wordBits))
			low := o.Imm(loop.Sub, o.Op(loop.ShiftLeft, o.Int(loop.I32, 1), o.Min(o.Max(bits, zero), o.Int(loop.I32, wordBits-1))), 1)
			words = o.Select(o.Imm(loop.Lt, bits, wordBits), o.Op(loop.And, words, low), words)
		}
		o.Store(at, o.Select(o.Op(loop.Lt, zero, wanted), words, zero))
	})
}
