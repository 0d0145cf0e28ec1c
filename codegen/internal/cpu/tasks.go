package cpu

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// This file numbers the tiles of a matmul, which are its tasks: by block, then by strip, and in a strip down each column.
// The numbers have no gaps at the edges, so equal ranges are equal work, and a short range is a compact patch of the product.

func (mm *matMul) tilesDown() int   { return index.CeilDiv(mm.m, mm.tileRows) }
func (mm *matMul) tilesAcross() int { return index.CeilDiv(mm.n, mm.tileColumns) }

// blockTiles is the extent of a whole block.
func (mm *matMul) blockTiles() (down, across int) {
	return mm.blockStrips * mm.stripRows / mm.tileRows, mm.blockColumns / mm.tileColumns
}

// tilesPerBlock counts those of each whole-width block in one row of blocks.
func (mm *matMul) tilesPerBlock(rows index.Index) *loop.Value {
	_, across := mm.blockTiles()
	return mm.Imm(loop.Mul, mm.extent(rows, mm.m, mm.blockStrips*mm.stripRows, mm.tileRows), int64(across))
}

func (mm *matMul) tilesPerStrip(p part) *loop.Value {
	return mm.Imm(loop.Mul, mm.extent(p.columns, mm.n, mm.blockColumns, mm.tileColumns), int64(mm.stripRows/mm.tileRows))
}

// blockOf is the position of a task's block in the grid, without the k-tiles.
func (mm *matMul) blockOf(task *loop.Value) *loop.Value {
	down, _ := mm.blockTiles()
	perItem, grid := mm.tilesDown()*mm.tilesAcross(), mm.grid()[:3]
	item, inItem := index.Of(task, mm.batch*perItem).DivMod(mm.Builder, perItem)
	rows, inRows := inItem.DivMod(mm.Builder, down*mm.tilesAcross())
	columns := mm.Op(loop.DivUnsigned, inRows.Value(mm.Builder, loop.I64), mm.tilesPerBlock(rows))
	return index.Flatten([]index.Index{item, rows, index.Of(columns, grid[2])}, grid).Value(mm.Builder, loop.I64)
}

// firstTask is that of a part's block.
func (mm *matMul) firstTask(p part) *loop.Value {
	down, _ := mm.blockTiles()
	above := p.batch.Times(mm.tilesDown()).Add(p.rows.Times(down)).Times(mm.tilesAcross()).Value(mm.Builder, loop.I64)
	return mm.Op(loop.Add, above, mm.Op(loop.Mul, p.columns.Value(mm.Builder, loop.I64), mm.tilesPerBlock(p.rows)))
}

// ownStrips is the range of a block's strips in which this call has a tile.
func (mm *matMul) ownStrips(p part) (from, to *loop.Value) {
	stripOf := func(task *loop.Value) *loop.Value {
		return mm.Op(loop.DivUnsigned, mm.Max(mm.Op(loop.Sub, task, mm.firstTask(p)), mm.Index(0)), mm.tilesPerStrip(p))
	}
	to = mm.Imm(loop.Add, stripOf(mm.Imm(loop.Sub, mm.end, 1)), 1)
	return stripOf(mm.begin), mm.Min(to, mm.extent(p.rows, mm.strips(), mm.blockStrips, 1))
}

// owns is the condition that tile (i, j) of a strip is among this call's tasks.
func (mm *matMul) owns(p part, i, j index.Index) *loop.Value {
	value := func(x index.Index) *loop.Value { return x.Value(mm.Builder, loop.I64) }
	strip := mm.Op(loop.Add, mm.firstTask(p), mm.Op(loop.Mul, value(p.inBlock), mm.tilesPerStrip(p)))
	inStrip := mm.Op(loop.Add, mm.Op(loop.Mul, value(j), mm.extent(p.strip, mm.m, mm.stripRows, mm.tileRows)), value(i))
	task := mm.Op(loop.Add, strip, inStrip)
	return mm.Op(loop.And, mm.Op(loop.Le, mm.begin, task), mm.Op(loop.Lt, task, mm.end))
}
