package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file chooses a matmul's tiles and stages, and says which others are valid.
// Split-K is not here: it makes a second kernel, so it is a pass.

const (
	maxAccumulators = 128 // in a thread's registers
	maxTile         = 256 // the widest wgmma
	warpWidth       = 32  // columns of a warp's part of a tile, under mma.sync
)

// choose takes the largest tile that the matrices fill and that leaves few processors idle.
func (mm *matMul) choose() program.KernelSchedule {
	limits := mm.target.MatMul()
	s := program.KernelSchedule{TileRows: limits.MinTile, TileColumns: limits.MinTile, Warps: 4, Stages: 4}
	large := []program.KernelSchedule{{TileRows: 128, TileColumns: 128, Warps: 8, Stages: 3}}
	if mm.usesWarpGroups() {
		large = []program.KernelSchedule{
			{TileRows: 128, TileColumns: 256, Warps: 8, Stages: 4},
			{TileRows: 128, TileColumns: 128, Warps: 8, Stages: 4},
		}
		if mm.isFP8() || !mm.onlyCopies() { // these need registers for more than the sums
			large = large[1:]
		}
	}
	fills := func(s program.KernelSchedule) bool {
		blocks := mm.batch * index.CeilDiv(mm.m, s.TileRows) * index.CeilDiv(mm.n, s.TileColumns)
		return 4*mm.m > 3*s.TileRows && 4*mm.n > 3*s.TileColumns && 4*blocks >= 3*limits.Concurrent
	}
	if i := slices.IndexFunc(large, fills); i >= 0 {
		s = large[i]
	}
	band := 8 // tiles down a cache block
	for index.CeilDiv(mm.m, s.TileRows)%band != 0 {
		band--
	}
	s.BlockRows, s.Stages, s.Lanes = band*s.TileRows, min(s.Stages, mm.kTiles()), mm.epilogueLanes()
	return s
}

func (mm *matMul) epilogueLanes() int { return dividing(mm.widestLanes(), mm.n, element.Run(mm.Func)) }

// warpHeight is the rows of a warp's part of a tile, under mma.sync.
func warpHeight(s program.KernelSchedule) int {
	return s.TileRows * s.TileColumns / (s.Warps * warpWidth)
}

func (mm *matMul) check(c *schedule.Checker) {
	c.PowerOfTwo(&c.Warps, 2, maxWarps)
	c.PowerOfTwo(&c.TileRows, mm.target.MatMul().MinTile, maxTile)
	c.PowerOfTwo(&c.TileColumns, mm.target.MatMul().MinTile, maxTile)
	threads, sums := c.Warps*warpSize, c.TileRows*c.TileColumns
	if mm.isFP8() { // each k-tile has partial sums of its own
		sums *= 2
	}
	c.Require(&c.Warps, sums <= maxAccumulators*threads, "enough for %d sums to fit in their registers", sums)
	switch {
	case mm.usesWarpGroups():
		c.Require(&c.Warps, c.Warps*fragmentRows == c.TileRows, "one for each %d rows of the tile", fragmentRows)
	case mm.a.dtype != ir.F32:
		c.Require(&c.Warps, c.Warps*warpWidth >= c.TileColumns, "at least one for each %d columns of the tile", warpWidth)
	}
	idles := mm.a.transposed && threads > 2*c.TileRows || mm.b.transposed && threads > 2*c.TileColumns
	c.Require(&c.Warps, !idles, "few enough for every thread to transpose a part of an 8-bit operand")
	c.Multiple(&c.Stages, 1, mm.kTiles())
	c.Require(&c.Stages, c.Stages >= min(2+mm.lag(), mm.kTiles()), "at least %d, to fetch while it multiplies", min(2+mm.lag(), mm.kTiles()))
	c.Multiple(&c.BlockRows, c.TileRows, mm.m)
	down := index.CeilDiv(mm.m, c.TileRows)
	c.Require(&c.BlockRows, down%(c.BlockRows/c.TileRows) == 0, "a divisor of the %d rows that the tiles cover", down*c.TileRows)
}
