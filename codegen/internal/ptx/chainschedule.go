package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file chooses a chain's tiles and stages, and says which others are valid.

// choose gives up the second stage, and then rows, until the operands fit in the shared memory that every GPU has.
func (c *chain) choose() program.KernelSchedule {
	const operandBytes = 96 << 10 // which leaves a little for the totals
	candidates := []program.KernelSchedule{{Warps: groupWarps, Stages: 2}, {Warps: groupWarps, Stages: 1}, {Warps: 2, Stages: 1}}
	for _, s := range candidates {
		s.TileRows, s.Stages, s.Lanes = s.Warps*fragmentRows, min(s.Stages, c.kTiles()), c.epilogueLanes()
		if c.follow(s); c.placeOperands()*rowBytes <= operandBytes && s.Warps >= c.fewestWarps() {
			return s
		}
	}
	ir.Fail("the operands of the chain do not fit in shared memory")
	return program.KernelSchedule{}
}

// fewestWarps keeps a tile's rows a multiple of the k-tile, which the sweep needs to skip what a causal mask hides.
func (c *chain) fewestWarps() int { return c.kTile / fragmentRows }

func (c *chain) epilogueLanes() int {
	if len(c.products) == 0 {
		return 1
	}
	return c.products[0].epilogueLanes()
}

func (c *chain) check(s *schedule.Checker) {
	s.PowerOfTwo(&s.Warps, c.fewestWarps(), maxWarps)
	s.Require(&s.TileRows, s.TileRows == s.Warps*fragmentRows, "%d for each warp", fragmentRows)
	s.Multiple(&s.Stages, 1, min(2, c.kTiles()))
}
