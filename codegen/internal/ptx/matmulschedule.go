package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// This file makes a matmul's schedule from the tiling that the target's cost model likes best, and says which others are valid.
// Split-K follows the same model. It makes a second kernel, so it is a pass.

const (
	maxAccumulators = 128 // in a thread's registers
	maxTile         = 256 // the widest wgmma
	minTile         = 64
	maxStages       = 8 // of a persistent block
)

func (mm *matMul) choose() program.KernelSchedule {
	if t := mm.thinMatMul(); t != nil {
		return t.choose()
	}
	return mm.schedules()[0]
}

// schedules has one for each tiling that suits the operands, in the order of the target's cost model.
func (mm *matMul) schedules() (ranked []program.KernelSchedule) {
	product := mm.inEvenGroups(target.Product{Batch: mm.batch, M: mm.m, N: mm.n, K: mm.k, DType: mm.a.dtype, Unpacks: [2]bool{mm.a.packed, mm.b.packed}})
	product.EpilogueInstructions, product.EpilogueBytes = mm.epilogueCost()
	for _, t := range mm.target.Tilings(product) {
		s := program.KernelSchedule{TileRows: t.Rows, TileColumns: t.Columns, Warps: t.Warps, Persistent: t.Persistent, PingPong: t.PingPong}
		// Operands that pass through registers need those for more than the sums.
		crowded := !mm.onlyCopies() && t.Rows*t.Columns > maxAccumulators/2*t.Warps*warpSize
		if s.Persistent && mm.canPersist(s) || !s.Persistent && !crowded {
			s.BlockRows, s.Stages, s.Lanes = mm.band(s)*s.TileRows, mm.stagesFor(s), mm.epilogueLanes()
			ranked = append(ranked, s)
		}
	}
	return ranked
}

func (mm *matMul) canPersist(s program.KernelSchedule) bool {
	mm.setTile(s)
	_, ok := mm.tensorMaps()
	return ok
}

// band is how many tiles go down a cache block. A wave then covers about a square, which needs the least of the operands.
func (mm *matMul) band(s program.KernelSchedule) int {
	const most = 16
	band := most
	for mm.tilesDown(s.TileRows)%band != 0 {
		band--
	}
	return band
}

func (mm *matMul) stagesFor(s program.KernelSchedule) int {
	stage := (s.TileRows + s.TileColumns) * rowBytes
	if s.Persistent {
		return min((mm.SharedBytes-s.Warps*patchSums*4)/(stage+2*mbarrierBytes), maxStages)
	}
	// A block of four warps gives up a stage if that makes room for a second block.
	stages := 4
	if blocks := maxWarps / s.Warps; mm.ProcessorSharedBytes/blocks/stage == stages-1 {
		stages--
	}
	return min(stages, mm.SharedBytes/stage, mm.kTiles())
}

// epilogueLanes makes one access of the widest result. With two, each store would fill only half of every sector.
func (mm *matMul) epilogueLanes() int {
	lanes := maxLanes
	for _, r := range mm.Func.Results {
		if r.Size() == mm.product.Size() {
			lanes = min(lanes, loop.MaxAccess/r.DType.Size())
		}
	}
	return dividing(lanes, mm.n, element.Run(mm.Func))
}

// warpHeight is the rows of a warp's part of a tile, under mma.sync. The part is one patch wide.
func warpHeight(s program.KernelSchedule) int {
	return s.TileRows * s.TileColumns / (s.Warps * patchColumns)
}

func (mm *matMul) check(c *schedule.Checker) {
	if t := mm.thinMatMul(); t != nil {
		t.check(c)
		return
	}
	c.PowerOfTwo(&c.Warps, 2, maxWarps)
	// wgmma has any columns, and mma.sync any rows.
	for side, field := range []*int{&c.TileRows, &c.TileColumns} {
		if mm.a.dtype != ir.F32 && mm.usesWarpGroups() == (side == 1) {
			c.Multiple(field, minTile, maxTile)
		} else {
			c.PowerOfTwo(field, minTile, maxTile)
		}
	}
	c.Require(&c.PingPong, c.Persistent || !c.PingPong, "left out unless the block is persistent")
	c.Require(&c.Persistent, !c.Persistent || mm.canPersist(c.KernelSchedule), "left out, for TMA cannot fetch these operands in these tiles")
	sharing, sums := c.Warps, c.TileRows*c.TileColumns
	if c.PingPong {
		sharing /= consumerGroups
	}
	if mm.isFP8() { // each k-tile has partial sums of its own
		sums *= 2
	}
	c.Require(&c.Warps, sums <= maxAccumulators*sharing*warpSize, "enough for %d sums to fit in their registers", sums)
	switch {
	case c.Persistent:
		c.Require(&c.Warps, c.Warps == consumerGroups*groupWarps, "%d in a persistent block", consumerGroups*groupWarps)
		c.Require(&c.TileRows, c.TileRows >= sharing*fragmentRows, "at least %d for each warp that shares the tile", fragmentRows)
	case mm.usesWarpGroups():
		c.Require(&c.Warps, c.Warps*fragmentRows == c.TileRows, "one for each %d rows of the tile", fragmentRows)
	case mm.a.dtype != ir.F32:
		across := c.TileColumns / patchColumns
		c.Require(&c.Warps, c.Warps >= across && warpHeight(c.KernelSchedule)%fragmentRows == 0,
			"%d across the tile, and down it few enough for each to have a multiple of %d rows", across, fragmentRows)
	}
	least, most := min(2+mm.lag(), mm.kTiles()), mm.kTiles()
	if c.Persistent {
		least, most = 2, maxStages
	}
	c.Multiple(&c.Stages, 1, most)
	c.Require(&c.Stages, c.Stages >= least, "at least %d, to fetch while it multiplies", least)
	down := mm.tilesDown(c.TileRows)
	c.Multiple(&c.BlockRows, c.TileRows, down*c.TileRows)
	c.Require(&c.BlockRows, down%(c.BlockRows/c.TileRows) == 0, "a divisor of the %d rows that the tiles cover", down*c.TileRows)
}
