package cpu

import (
	"math/bits"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file is the cost model. It decides every tile, block and vector width on a CPU, and says which others are valid.
//
// Registers decide a tile, and the second-level cache a block. A k-tile sets the order of a sum, so it follows
// from shapes and features alone: machines that differ only in their caches give the same bits.

// Choose picks a kernel's schedule. It asks a scratch kernel how operands lie in memory, and emits nothing.
func (m Machine) Choose(f *ir.Func) program.KernelSchedule {
	k := m.newKernel(f)
	s := program.KernelSchedule{Lanes: m.rowStep()}
	switch f.Nest {
	case ir.NestMatMul:
		return k.newMatMul().choose()
	case ir.NestChain:
		return k.newChain().choose()
	case ir.NestScatter:
		s.TaskElements = 128
	case ir.NestMap:
		s.TaskElements = 1024
		if k.Anchor() != nil { // a sum down columns reads a few whole cache lines from each row
			s.Lanes, s.TaskElements = 8*k.lanes, 8*k.lanes
		}
	case ir.NestRows:
		if run := element.Run(f); run < f.Domain[1] && run%4 == 0 { // so that no vector straddles two runs
			s.Lanes = min(s.Lanes, 1<<bits.TrailingZeros(uint(run)))
		}
	}
	return s
}

// rowStep is two registers, which give the processor two chains of work to overlap. It is also the number of
// partial sums along a row. A schedule cannot change it, so that a sum's order never depends on what was fused.
func (m Machine) rowStep() int { return 2 * m.cpu.Lanes }

// microkernel is the tile of a wide product, in rows and in vectors across. It takes 15 of 16 registers, or 29 of 32.
func (m Machine) microkernel() (rows, vectors int) { return 6, m.cpu.Registers / 8 }

// registersFor counts a tile's sums, one row of the right operand, and one element of the left.
func registersFor(rows, vectors int) int { return rows*vectors + vectors + 1 }

// kTileUnit keeps each packed row a whole number of cache lines, and so of vectors.
const kTileUnit = lineWords

func (mm *matMul) choose() program.KernelSchedule {
	const (
		maxKTile     = 256
		maxBlockRows = 1056
		intervalWork = 12 << 10 // multiply-adds of words between two bursts of prefetches
	)
	rows, vectors := mm.microkernel()
	s := program.KernelSchedule{TileRows: rows, TileColumns: mm.lanes * min(vectors, index.CeilDiv(mm.n, mm.lanes)), Unroll: 4}
	if s.TileColumns == mm.lanes && mm.m >= 4*rows { // a thin product needs more rows to have a sum for each multiply-add in flight
		s.TileRows *= 2
	}

	// A left operand that lies along m is packed in whole vectors and whole cache lines.
	// For any other, a strip is short, so that what is prefetched for it is soon used.
	if s.StripRows = 8 * rows; mm.a.alongK {
		s.StripRows = 2 * rows
	}
	s.LeftInPlace = mm.a.needsNoPacking(mm.product)

	s.KTile = evenly(mm.words, maxKTile, kTileUnit)
	if s.LeftInPlace { // narrow blocks then cost no packing, and long k-tiles spare passes over the sums
		s.KTile = evenly(mm.words, 2*maxKTile, kTileUnit)
	}
	s.PrefetchInterval = evenly(s.KTile, intervalWork/(rows*vectors*mm.lanes), s.Unroll)

	// The packed block shares the cache with the sums, and with all that streams past it.
	packedBytes := max(mm.cpu.CacheBytes/4, min(mm.cpu.CacheBytes/2, 256<<10))
	if mm.usesTiles(mm.a.value.DType) { // which are so fast that a strip's packing needs the widest block to hide behind
		s = program.KernelSchedule{TileRows: amxTile, TileColumns: amxTile, StripRows: amxTile, Unroll: amxSide, KTile: evenly(mm.words, maxKTile, kTileUnit)}
		s.PrefetchInterval, packedBytes = min(s.KTile, 4*amxSide), mm.cpu.CacheBytes/2
	}
	cachedTiles := max(packedBytes/4/max(s.KTile, 64)/s.TileColumns, 1)
	s.BlockColumns = evenly(mm.n, cachedTiles*s.TileColumns, s.TileColumns)
	s.BlockRows = evenly(mm.m, maxBlockRows, s.StripRows)
	return s
}

// choose keeps strips narrow, since each wastes half a square of scores on the diagonal.
func (c *chain) choose() program.KernelSchedule {
	const keys = 64 // whose scores and weights stay in the first-level cache
	s := program.KernelSchedule{TileRows: 6, TileColumns: 2 * c.lanes}
	switch {
	case c.usesTiles(c.dtype):
		s.TileRows, s.TileColumns = amxTile, amxTile
	case c.lanes == 16:
		s.TileRows = 8
	case c.cpu.Registers == 32:
		s.TileRows, s.TileColumns = 4, 4*c.lanes
	}
	s.KTile = roundUp(min(keys, c.k), s.TileRows)

	rowWords := len(c.products) * c.n
	for _, p := range c.shallow {
		rowWords += p.rows.words()
	}
	cachedStrips := max(c.cpu.CacheBytes/2/4/rowWords/s.TileColumns, 1)
	s.BlockRows = evenly(c.m, cachedStrips*s.TileColumns, s.TileColumns)
	return s
}

// evenly is the smallest multiple of unit that cuts n into as few parts as limit does.
func evenly(n, limit, unit int) int { return roundUp(index.CeilDiv(n, index.CeilDiv(n, limit)), unit) }

// Check calls [ir.Fail] unless [Machine.Lower] can follow s.
func (m Machine) Check(f *ir.Func, s program.KernelSchedule) {
	k := m.newKernel(f)
	schedule.Check(s, func(c *schedule.Checker) {
		switch f.Nest {
		case ir.NestMatMul:
			k.newMatMul().check(c)
		case ir.NestChain:
			k.newChain().check(c)
		case ir.NestRows:
			c.PowerOfTwo(&c.Lanes, 1, m.rowStep())
		default:
			c.PowerOfTwo(&c.Lanes, 1, m.cpu.Registers*k.lanes)
			c.Multiple(&c.TaskElements, 1, ir.MaxElements)
		}
	})
}

// checkTile requires a tile that the cores for a type can hold, with a multiple of some rows and no more than some columns.
func (m Machine) checkTile(c *schedule.Checker, dtype ir.DType, rows, columns int) {
	if m.usesTiles(dtype) {
		c.PowerOfTwo(&c.TileRows, amxTile, amxTile)
		c.PowerOfTwo(&c.TileColumns, amxTile, amxTile)
		return
	}
	c.Multiple(&c.TileRows, rows, m.cpu.Registers)
	c.Multiple(&c.TileColumns, m.cpu.Lanes, min(columns, m.cpu.Registers*m.cpu.Lanes))
	c.Require(&c.TileRows, registersFor(c.TileRows, c.TileColumns/m.cpu.Lanes) <= m.cpu.Registers,
		"few enough for a tile of %d columns to fit in %d registers", c.TileColumns, m.cpu.Registers)
}

func (mm *matMul) check(c *schedule.Checker) {
	const maxStripTiles = 16 // packing a strip may be unrolled
	mm.checkTile(c, mm.a.value.DType, 1, mm.n)
	c.Multiple(&c.StripRows, c.TileRows, maxStripTiles*c.TileRows)
	c.Multiple(&c.BlockRows, c.StripRows, mm.m)
	c.Multiple(&c.BlockColumns, c.TileColumns, mm.n)
	c.Multiple(&c.KTile, kTileUnit, mm.words)
	c.PowerOfTwo(&c.Unroll, mm.a.unit, kTileUnit)
	c.Multiple(&c.PrefetchInterval, c.Unroll, c.KTile)
	c.Require(&c.LeftInPlace, !c.LeftInPlace || mm.a.needsNoPacking(mm.product), "false, for this left operand must be packed")
}

func (c *chain) check(s *schedule.Checker) {
	c.checkTile(s, c.dtype, 2, ir.MaxElements)
	s.Multiple(&s.KTile, s.TileRows, c.k)
	s.Multiple(&s.BlockRows, s.TileColumns, c.m)
}
