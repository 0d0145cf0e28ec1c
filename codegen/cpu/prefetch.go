package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// Packing and the epilogue wait on memory, and a tile's arithmetic leaves memory idle. So each tile
// first asks for its share of the cache lines that they will need next.
const (
	lineWords       = 16
	maxLinesPerTile = 16 // of the left operand; more would stall the tile
)

// prefetch is tile (i, j)'s share. This call's strips of the block end before number end.
func (mm *matMul) prefetch(p part, end *loop.Value, i, j index.Index) {
	across := mm.blockColumns / mm.tileColumns
	mm.a.prefetch(mm.after(p, end), i.Times(across).Add(j), mm.stripRows/tileRows*across)
	if mm.slabs() > 1 {
		for row := range tileRows {
			for line := 0; line < mm.tileColumns; line += lineWords {
				mm.Prefetch(mm.sumAt(p, i.Times(tileRows).Plus(row), j.Times(mm.tileColumns).Plus(line)))
			}
		}
	}
	mm.onLastSlab(p, func() {
		index.Each(mm.Builder, tileRows, func(down index.Index) {
			row, _ := p.strip.Times(mm.stripRows).Add(i.Times(tileRows)).Add(down).Confine(mm.Builder, mm.m)
			for line := 0; line < mm.tileColumns; line += lineWords {
				column, _ := p.columns.Times(mm.blockColumns).Add(j.Times(mm.tileColumns)).Plus(line).Confine(mm.Builder, mm.n)
				mm.prefetchLarge(mm.Touches(index.Flatten([]index.Index{p.batch, row, column}, mm.Func.Domain)))
			}
		})
	})
}

// after is the part that follows p: the block's next strip, or else the first of the next place.
func (mm *matMul) after(p part, end *loop.Value) part {
	places := mm.grid().Size()
	following, _ := p.place.Plus(1).Confine(mm.Builder, places)
	strip := p.inBlock.Plus(1).Value(mm.Builder, loop.I64)
	stays := mm.Op(loop.Lt, strip, end)
	place := mm.Select(stays, p.place.Value(mm.Builder, loop.I64), following.Value(mm.Builder, loop.I64))
	return mm.partAt(index.Of(place, places), index.Of(mm.Select(stays, strip, mm.Index(0)), mm.blockStrips))
}

// prefetch asks for share number i, of n, of what packing a part will read.
func (o *operand) prefetch(p part, i index.Index, n int) {
	perLine := lineWords * 4 / o.value.DType.Size()
	runs, length := min(o.slab*o.perWord, o.k), min(o.chunk, o.extentX)
	if o.alongK {
		runs, length = length, runs
	}
	linesPerRun := index.CeilDiv(length, perLine)
	share := min(index.CeilDiv(runs*linesPerRun, n), maxLinesPerTile)
	index.Each(o.Builder, share, func(own index.Index) {
		k, x := i.Times(share).Add(own).DivMod(o.Builder, linesPerRun)
		if x = x.Times(perLine); o.alongK {
			k, x = x, k
		}
		x, _ = o.chunkOf(p).Times(o.chunk).Add(x).Confine(o.Builder, o.extentX)
		k, _ = p.slab.Times(o.slab*o.perWord).Add(k).Confine(o.Builder, o.k)
		o.prefetchLarge(o.Reads(o.value, o.flat(p.batch, x, k)))
	})
}

// prefetchLarge skips the tensors that are small enough to be in the cache already.
func (mm *matMul) prefetchLarge(addresses []loop.Address) {
	for _, address := range addresses {
		if address.Buffer.Length > 16<<10 {
			mm.Prefetch(address)
		}
	}
}
