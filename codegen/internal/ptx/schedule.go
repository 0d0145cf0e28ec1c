package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file decides every tile, block and vector width on a GPU, and says which others are valid.
// Split-K is not here: it makes a second kernel, so it is a pass.

const (
	maxWarps        = 8 // with more, a block could not be launched if its threads used all 255 registers
	blockThreads    = maxWarps * warpSize
	maxLanes        = 8   // one access to 16-bit floats
	maxAccumulators = 128 // in a thread's registers
	maxTile         = 256 // the widest wgmma
	warpWidth       = 32  // columns of a warp's part of a tile, under mma.sync
)

// Choose picks a kernel's schedule. It asks a scratch kernel how operands lie in memory, and emits nothing.
func (m Machine) Choose(f *ir.Func) program.KernelSchedule {
	switch k := m.newKernel(f); f.Nest {
	case ir.NestMatMul:
		return k.loneMatMul().choose()
	case ir.NestChain:
		return k.newChain().choose()
	case ir.NestRows:
		return k.chooseRows()
	case ir.NestScatter:
		return k.chooseScatter()
	default:
		return k.chooseMap()
	}
}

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

// How many threads share a reduction, and so the order of its terms, is chosen from its length alone.
// Whatever else is fused with it, it gives the same bits.
const (
	longRow     = 4096 // from here on a block shares a row, and not a warp
	shortColumn = 64   // below this, one thread sums a column
	longColumn  = 1024
)

func rowTeam(length int) int {
	if length >= longRow {
		return blockThreads
	}
	return warpSize
}

// rowLanes is the widest vector that fits a row and leaves no thread of a warp idle.
func rowLanes(length int) int {
	lanes := dividing(maxLanes, length)
	for lanes > 1 && length/lanes < warpSize {
		lanes /= 2
	}
	return lanes
}

func (k *kernel) chooseRows() program.KernelSchedule {
	rows, columns := k.Func.Domain[0], k.Func.Domain[1]
	team := rowTeam(columns)
	for _, v := range k.Func.Values {
		team = max(team, rowTeam(v.RowLength()))
	}
	lanes := dividing(k.widestLanes(), rowLanes(columns), element.Run(k.Func))
	return program.KernelSchedule{Lanes: lanes, Team: team, Warps: warpsFor(rows * team)}
}

func (k *kernel) chooseMap() program.KernelSchedule {
	size, run := k.Func.Domain.Size(), element.Run(k.Func)
	s := program.KernelSchedule{Lanes: k.widestLanes(), Team: 1}
	switch length := k.columnLength(); {
	case length >= longColumn:
		s.Team = 128
	case length >= shortColumn:
		s.Team = 32
	}
	if s.Team > 1 || run < size { // otherwise the last vector may be a short one
		s.Lanes = dividing(s.Lanes, run)
	}
	if s.Team > 1 {
		s.Lanes = dividing(s.Lanes, size)
	}
	s.Warps = warpsFor(index.CeilDiv(size, s.Lanes) * s.Team)
	return s
}

// columnLength is how many terms each point of a map reduces, or 0 if its points are not those of a reduction.
func (k *kernel) columnLength() int {
	if sum := k.Anchor(); sum != nil && sum.Size() == k.Func.Domain.Size() {
		return sum.Args[0].Size() / sum.Size()
	}
	return 0
}

// maxOwners bounds a scatter's team. Each of its threads reads all the indices, so only many are worth a large one.
const maxOwners = 256

func (k *kernel) chooseScatter() program.KernelSchedule {
	const indicesPerOwner = 16
	scatter, width, owners := k.Anchor(), k.ScatterWidth(), 1
	for owners < min(scatter.Args[1].Size()/indicesPerOwner, scatter.Dim(0), maxOwners) {
		owners *= 2
	}
	lanes := dividing(loop.MaxAccess/4, width)
	return program.KernelSchedule{Lanes: lanes, Team: owners, Warps: warpsFor(owners * width / lanes)}
}

// warpsFor is a full block, unless a smaller one has enough threads.
func warpsFor(threads int) int { return min(index.CeilDiv(threads, warpSize), maxWarps) }

// widestLanes is how many neighbouring points make the widest access to the narrowest of the large tensors.
func (k *kernel) widestLanes() int {
	bits := 32
	for _, v := range slices.Concat(k.Func.Args(), k.Func.Results) {
		if v.Size() >= k.Func.Domain.Size() {
			bits = min(bits, v.DType.Bits())
		}
	}
	return min(8*loop.MaxAccess/bits, maxLanes)
}

// dividing is the largest power of two that divides all of some numbers.
func dividing(numbers ...int) int {
	bits := 0
	for _, n := range numbers {
		bits |= n
	}
	return bits & -bits
}

// Check calls [ir.Fail] unless [Machine.Lower] can follow s. Only Lower finds out whether it fits in shared memory.
func (m Machine) Check(f *ir.Func, s program.KernelSchedule) {
	k, widest := m.newKernel(f), m.Choose(f).Lanes
	schedule.Check(s, func(c *schedule.Checker) {
		c.PowerOfTwo(&c.Lanes, 1, widest)
		c.Multiple(&c.Warps, 1, maxWarps)
		switch threads := c.Warps * warpSize; f.Nest {
		case ir.NestMatMul:
			k.loneMatMul().check(c)
		case ir.NestChain:
			k.newChain().check(c)
		case ir.NestScatter:
			c.PowerOfTwo(&c.Team, 1, maxOwners)
		case ir.NestRows:
			c.PowerOfTwo(&c.Team, warpSize, blockThreads)
			c.Require(&c.Team, c.Team == warpSize || c.Team == threads, "one warp, or all %d threads of the block", threads)
		case ir.NestMap:
			c.PowerOfTwo(&c.Team, 1, dividing(threads))
			c.Require(&c.Team, c.Team == 1 || k.columnLength() > 0, "1, for the kernel reduces no columns")
			c.Require(&c.Lanes, c.Team == 1 || f.Domain.Size()%c.Lanes == 0, "a divisor of the %d columns", f.Domain.Size())
		}
	})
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

func (c *chain) check(s *schedule.Checker) {
	s.PowerOfTwo(&s.Warps, c.fewestWarps(), maxWarps)
	s.Require(&s.TileRows, s.TileRows == s.Warps*fragmentRows, "%d for each warp", fragmentRows)
	s.Multiple(&s.Stages, 1, min(2, c.kTiles()))
}
