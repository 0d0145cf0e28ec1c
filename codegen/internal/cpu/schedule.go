package cpu

import (
	"math/bits"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file decides every tile, block and vector width on a CPU, and says which others are valid.

// Choose picks a kernel's schedule. It asks a scratch kernel how operands lie in memory, and emits nothing.
func (m Machine) Choose(f *ir.Func) program.KernelSchedule {
	k := m.newKernel(f)
	s := program.KernelSchedule{Lanes: m.rowStep()}
	switch f.Nest {
	case ir.NestMatMul:
		return k.newMatMul().choose()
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

	// A left operand that lies along m is packed in whole vectors and whole cache lines.
	// For any other, a strip is short, so that what is prefetched for it is soon used.
	if s.StripRows = 8 * rows; mm.a.rowByRow {
		s.StripRows = 2 * rows
	}
	s.LeftInPlace = mm.a.needsNoPacking

	s.KTile = evenly(mm.words, maxKTile, kTileUnit)
	if s.LeftInPlace { // narrow blocks then cost no packing, and long k-tiles spare passes over the sums
		s.KTile = evenly(mm.words, 2*maxKTile, kTileUnit)
	}
	s.PrefetchInterval = evenly(s.KTile, intervalWork/(rows*vectors*mm.lanes), s.Unroll)

	cachedColumns := mm.cpu.BlockBytes / 4 / max(s.KTile, 64)
	s.BlockColumns = evenly(mm.n, cachedColumns/s.TileColumns*s.TileColumns, s.TileColumns)
	s.BlockRows = evenly(mm.m, maxBlockRows, s.StripRows)
	return s
}

// evenly is the smallest multiple of unit that cuts n into as few parts as limit does.
func evenly(n, limit, unit int) int {
	return index.CeilDiv(index.CeilDiv(n, index.CeilDiv(n, limit)), unit) * unit
}

// Check calls [ir.Fail] unless [Machine.Lower] can follow s.
func (m Machine) Check(f *ir.Func, s program.KernelSchedule) {
	k := m.newKernel(f)
	schedule.Check(s, func(c *schedule.Checker) {
		switch f.Nest {
		case ir.NestMatMul:
			k.newMatMul().check(c)
		case ir.NestRows:
			c.PowerOfTwo(&c.Lanes, 1, m.rowStep())
		default:
			c.PowerOfTwo(&c.Lanes, 1, m.cpu.Registers*k.lanes)
			c.Multiple(&c.TaskElements, 1, ir.MaxElements)
		}
	})
}

func (mm *matMul) check(c *schedule.Checker) {
	const maxStripTiles = 16 // packing a strip may be unrolled
	c.Multiple(&c.TileRows, 1, mm.cpu.Registers)
	c.Multiple(&c.TileColumns, mm.lanes, min(mm.n, mm.cpu.Registers*mm.lanes))
	c.Require(&c.TileRows, registersFor(c.TileRows, c.TileColumns/mm.lanes) <= mm.cpu.Registers,
		"few enough for a tile of %d columns to fit in %d registers", c.TileColumns, mm.cpu.Registers)
	c.Multiple(&c.StripRows, c.TileRows, maxStripTiles*c.TileRows)
	c.Multiple(&c.BlockRows, c.StripRows, mm.m)
	c.Multiple(&c.BlockColumns, c.TileColumns, mm.n)
	c.Multiple(&c.KTile, kTileUnit, mm.words)
	c.PowerOfTwo(&c.Unroll, 1, kTileUnit)
	c.Multiple(&c.PrefetchInterval, c.Unroll, c.KTile)
	c.Require(&c.LeftInPlace, !c.LeftInPlace || mm.a.needsNoPacking, "false, for this left operand must be packed")
}
