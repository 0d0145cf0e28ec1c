package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file chooses a chain's tiles and stages, and says which others are valid.

const (
	maxChainStages = 4
	laggingStages  = 3 // one for the products, one for the scores, and one to fetch
	maxChainRows   = 128
	minKeys        = 32 // in a k-tile, so that each thread has a whole piece to fetch
	maxKeys        = 128
)

// choose takes the first tile whose operands fit in shared memory and whose sums fit in registers.
// The keys of a k-tile set the order of the sums, so they follow from the scores alone, and not from how the operands are fetched.
func (c *chain) choose() program.KernelSchedule {
	tile := func(rows, keys, warps, stages int) program.KernelSchedule {
		for keys > minKeys && keys >= 2*c.k {
			keys /= 2
		}
		return program.KernelSchedule{TileRows: rows, TileColumns: keys, Warps: warps, Stages: stages, Lanes: c.epilogueLanes()}
	}
	var wanted []program.KernelSchedule
	switch {
	case !c.onTensorCores():
		wanted = append(wanted, tile(64, 32, 4, 2), tile(64, 32, 4, 1), tile(32, 32, 2, 1), tile(16, 32, 1, 1))
	case c.usesWarpGroups():
		return c.chooseForGroups(tile(maxChainRows, maxKeys, maxWarps, laggingStages))
	default: // with 32 rows, a warp uses twice each fragment that it loads
		wanted = append(wanted, tile(128, 64, 4, 2), tile(128, 32, 4, 2), tile(128, 64, 8, 2), tile(128, 32, 8, 2), tile(64, 32, 4, 2), tile(64, 32, 4, 1))
	}
	wanted = slices.DeleteFunc(wanted, func(s program.KernelSchedule) bool {
		c.follow(s)
		return c.sharedBytes() > c.SharedBytes || !c.fitsRegisters()
	})
	if len(wanted) == 0 {
		ir.Fail("the operands of the chain do not fit in shared memory")
	}
	s := wanted[max(slices.IndexFunc(wanted, c.fillsProcessor), 0)]
	if s.TileRows == maxChainRows && c.wantsFewerRows() {
		s.TileRows, s.Warps = maxChainRows/2, groupWarps
	}
	s.Stages = min(s.Stages, index.CeilDiv(c.k, s.TileColumns))
	return s
}

// chooseForGroups takes the widest k-tile if the products can lag behind it, and neither a mask nor the edge may hide much of it.
// It takes the narrowest only if it must, for wgmma would then wait for shared memory.
func (c *chain) chooseForGroups(s program.KernelSchedule) program.KernelSchedule {
	if c.wantsFewerRows() {
		s.TileRows, s.Warps = maxChainRows/2, groupWarps
	}
	for ; ; s.TileColumns /= 2 {
		c.follow(s)
		s.Persistent = c.tensorMaps() != nil
		c.follow(s)
		isWidest := s.TileColumns == maxKeys
		unsuited := isWidest && (c.loadsBounds() || c.k > maxKeys && c.k%maxKeys != 0 || c.sharedBytes() > c.SharedBytes)
		if s.TileColumns == minKeys || !unsuited && c.registers(isWidest) <= c.registerBudget() {
			break
		}
	}
	if s.Stages = maxChainStages; !s.Persistent {
		s.Stages = min(laggingStages, c.kTiles())
	}
	for c.follow(s); c.sharedBytes() > c.SharedBytes; c.follow(s) {
		s.Stages--
	}
	s.PingPong = c.canTakeTurns()
	return s
}

// wantsFewerRows reports whether the largest tile would be half empty, or leave half the processors idle.
func (c *chain) wantsFewerRows() bool {
	return 2*c.m <= maxChainRows || 2*c.batch*index.CeilDiv(c.m, maxChainRows) <= c.target.Processors
}

// fillsProcessor reports whether a processor has room for enough warps to hide each other's waits.
func (c *chain) fillsProcessor(s program.KernelSchedule) bool {
	const reserved = 1 << 10 // of shared memory, for each block
	c.follow(s)
	return c.ProcessorSharedBytes/(c.sharedBytes()+reserved)*s.Warps >= maxWarps
}

func (c *chain) sharedBytes() int {
	const mbarriers = 256
	bytes := c.placeOperands()*rowBytes + mbarriers
	for _, v := range c.perKey {
		bytes += c.stages * c.columns * v.kind().Bits() / 8
	}
	return bytes
}

// registers counts a thread's sums and scores, and the As that wait beside them.
func (c *chain) registers(lagging bool) (n int) {
	for _, p := range c.matMuls() {
		n += len(p.zeros())
	}
	held := c.rows * c.columns / c.threads / 2
	if lagging {
		held *= len(c.products)
	}
	return n + held
}

// fitsRegisters is true at least of the smallest tile that a warp can have.
func (c *chain) fitsRegisters() bool {
	return c.registers(false) <= c.registerBudget() || c.columns == minKeys && c.rows == c.schedule.Warps*fragmentRows
}

// registerBudget leaves the rest of a thread's registers for addresses, and for the steps from a score to its terms.
// The figures are where ptxas begins to spill.
func (c *chain) registerBudget() int {
	switch {
	case c.isHeavy:
		return 144
	case c.schedule.Persistent: // its operands need no addresses
		return 208
	case c.loadsBounds():
		return 168
	}
	return 176
}

// lags reports whether the products run a step behind the scores. Two k-tiles leave no loop to gain in.
func (c *chain) lags() bool {
	return c.usesWarpGroups() && len(c.products) > 0 && c.stages >= laggingStages && c.kTiles() > 2 && c.registers(true) <= c.registerBudget()
}

func (c *chain) canTakeTurns() bool {
	return c.schedule.Persistent && c.lags() && c.threads == 2*groupThreads
}

func (c *chain) epilogueLanes() int {
	if len(c.products) == 0 {
		return 1
	}
	return min(c.products[0].epilogueLanes(), runLength)
}

func (c *chain) check(s *schedule.Checker) {
	fewestWarps, mostKeys := 1, minKeys
	if c.usesWarpGroups() {
		fewestWarps = groupWarps
	}
	if c.onTensorCores() {
		mostKeys = maxKeys
	}
	s.PowerOfTwo(&s.Warps, fewestWarps, maxWarps)
	s.PowerOfTwo(&s.TileColumns, minKeys, mostKeys)
	if strip := s.Warps * fragmentRows; c.onTensorCores() && !c.usesWarpGroups() {
		s.Require(&s.TileRows, s.TileRows == strip || s.TileRows == 2*strip, "%d or %d for each warp", fragmentRows, 2*fragmentRows)
	} else {
		s.Require(&s.TileRows, s.TileRows == strip, "%d for each warp", fragmentRows)
	}
	s.Multiple(&s.Stages, 1, maxChainStages)
	c.follow(s.KernelSchedule)
	s.Require(&s.TileColumns, c.fitsRegisters(), "few enough for the sums to fit in registers")
	s.Require(&s.Persistent, !s.Persistent || c.tensorMaps() != nil, "left out, for TMA cannot copy the operands")
	s.Require(&s.PingPong, !s.PingPong || c.canTakeTurns(), "left out, unless a persistent block has 8 warps, and room for its products to lag")
}
