package ptx

import (
	"math/bits"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/codegen/internal/schedule"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file decides the blocks and vector widths of the nests that multiply no matrices, and says which others are valid.

const (
	maxWarps     = 8 // with more, a block could not be launched if its threads used all 255 registers
	blockThreads = maxWarps * warpSize
	maxLanes     = 8 // one access to 16-bit floats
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

// How many threads share a reduction, and so the order of its terms, is chosen from its shape alone.
// Whatever else is fused with it, it gives the same bits.
const (
	largestTeam = 1024 // the most threads in a block
	longRow     = 1 << 14
	shortColumn = ir.OperandRun // up to this, one thread sums a column
	longColumn  = 1024
	manyColumns = 1 << 16 // give every processor work, even with one thread for each vector of them
)

// rowTeam is as many threads as keep a row in their registers, up to a usual block. Long rows are read again for each
// pass, so they get larger teams: fewer rows are then under way, and they stay in the second-level cache.
func (k *kernel) rowTeam(length int) int {
	const turns = 3 // more would leave no registers for the sums of columns
	vectors := length / rowLanes(length)
	switch {
	case length >= 4*longRow && k.Func.Domain[0] > 1:
		return largestTeam
	case length >= longRow && k.Func.Domain[0] > 1:
		return largestTeam / 2
	case vectors <= warpSize:
		return powerOfTwoFrom(vectors)
	}
	return min(max(powerOfTwoFrom(index.CeilDiv(vectors, turns)), warpSize), blockThreads)
}

// turnsInFlight is how many vectors of a row a thread loads at once. Each thread of the largest team has only 64 registers.
func (k *kernel) turnsInFlight() int {
	if k.team == largestTeam {
		return 2
	}
	return 4
}

// rowLanes is the widest vector. A short row has one that divides it, and a longer one may leave some terms over.
func rowLanes(length int) int {
	if length >= maxLanes*maxLanes {
		return maxLanes
	}
	return dividing(maxLanes, length)
}

func powerOfTwoFrom(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

func (k *kernel) chooseRows() program.KernelSchedule {
	rows, columns := k.Func.Domain[0], k.Func.Domain[1]
	s := program.KernelSchedule{Lanes: dividing(maxLanes, columns, element.Run(k.Func)), Team: k.rowTeam(columns)}
	for _, v := range k.Func.Values {
		s.Team = max(s.Team, k.rowTeam(v.RowLength()))
	}
	if rows*s.Team%warpSize != 0 { // all the threads of a warp must reach its shuffles
		s.Team = warpSize
	}
	if s.Warps = s.Team / warpSize; s.Team <= warpSize {
		s.Warps = k.warpsFor(rows / k.rowsInRun() * s.Team)
	}
	return s
}

// columnSums lists the reductions of a map that have an element for each of its points, or those of a rows kernel that run across its rows.
func (k *kernel) columnSums() []*ir.Value {
	return slices.DeleteFunc(slices.Clone(k.Func.Values), func(v *ir.Value) bool {
		if k.Func.Nest == ir.NestRows {
			return !k.Func.SumsColumns(v)
		}
		return v.Op.Class() != ir.Reduction || v.Size() != k.Func.Domain.Size()
	})
}

// rowsInRun is how many rows a team takes, one after another.
func (k *kernel) rowsInRun() int { return max(k.columnLength(), 1) }

// heldResults bounds the elements that a thread of a map computes before it stores any.
const heldResults = 48

func (k *kernel) chooseMap() program.KernelSchedule {
	size, run := k.Func.Domain.Size(), element.Run(k.Func)
	s := program.KernelSchedule{Lanes: k.widestLanes(), Team: 1}
	switch length := k.columnLength(); {
	case length < longColumn && size >= manyColumns:
	case length >= longColumn:
		s.Team = 128
	case length > shortColumn:
		s.Team = 32
	}
	if s.Team > 1 || run < size { // otherwise the last vector may be a short one
		s.Lanes = dividing(s.Lanes, run)
	}
	if s.Team > 1 {
		s.Lanes = dividing(s.Lanes, size)
	}
	for s.Team == 1 && s.Lanes > 1 && s.Lanes*len(k.Func.Results) > heldResults {
		s.Lanes /= 2
	}
	s.Warps = max(k.warpsFor(index.CeilDiv(size, s.Lanes)*s.Team), min(2*s.Team/warpSize, maxWarps))
	return s
}

// columnLength is how many terms each of the kernel's column sums has, or 0 if it has none.
func (k *kernel) columnLength() int {
	if sums := k.columnSums(); len(sums) > 0 {
		return sums[0].Args[0].Size() / sums[0].Size()
	}
	return 0
}

// maxOwners bounds the blocks that share out a scatter's rows. Each reads all the indices, so only many are worth many owners.
const maxOwners = 256

func (k *kernel) chooseScatter() program.KernelSchedule {
	const indicesPerOwner, lanes = 4 * scatterBatch, 2 // a batch of wider vectors would leave few threads on a processor
	scatter, width := k.Anchor(), k.ScatterWidth()
	indices := scatter.Args[1].Size()
	s := program.KernelSchedule{Lanes: dividing(lanes, width), Team: powerOfTwoFrom(min(indices/indicesPerOwner, scatter.Dim(0), maxOwners))}
	bands := index.CeilDiv(width/s.Lanes, blockThreads)
	s.Warps = min(index.CeilDiv(max(index.CeilDiv(width/s.Lanes, bands), indices/scannedIndices), warpSize), maxWarps)
	return s
}

// warpsFor is a full block, or a smaller one if that is what it takes to give each processor a few.
func (k *kernel) warpsFor(threads int) int {
	const blocksPerProcessor = 4
	warps := maxWarps
	for warps > 1 && index.CeilDiv(threads, warps*warpSize) < blocksPerProcessor*k.target.Processors {
		warps /= 2
	}
	return warps
}

// widestLanes is how many neighbouring points make the widest access to the narrowest of the large tensors.
func (k *kernel) widestLanes() int {
	narrowest := 32
	for _, v := range slices.Concat(k.Func.Args(), k.Func.Results) {
		if v.Size() >= k.Func.Domain.Size() {
			narrowest = min(narrowest, v.DType.Bits())
		}
	}
	return min(8*loop.MaxAccess/narrowest, maxLanes)
}

// dividing is the largest power of two that divides all of some numbers.
func dividing(numbers ...int) int {
	all := 0
	for _, n := range numbers {
		all |= n
	}
	return all & -all
}

// Check calls [ir.Fail] unless [Machine.Lower] can follow s. Only Lower finds out whether it fits in shared memory.
func (m Machine) Check(f *ir.Func, s program.KernelSchedule) {
	k, widest := m.newKernel(f), m.Choose(f).Lanes
	schedule.Check(s, func(c *schedule.Checker) {
		c.PowerOfTwo(&c.Lanes, 1, widest)
		c.Multiple(&c.Warps, 1, max(maxWarps, min(c.Team, largestTeam)/warpSize))
		switch threads := c.Warps * warpSize; f.Nest {
		case ir.NestMatMul:
			k.loneMatMul().check(c)
		case ir.NestChain:
			k.newChain().check(c)
		case ir.NestScatter:
			c.PowerOfTwo(&c.Team, 1, maxOwners)
		case ir.NestRows:
			c.PowerOfTwo(&c.Team, 1, max(m.Choose(f).Team, blockThreads))
			c.Require(&c.Team, c.Team <= warpSize || c.Team == threads, "within one warp, or all %d threads of the block", threads)
			c.Require(&c.Team, f.Domain[0]*c.Team%warpSize == 0, "large enough for the %d rows to fill whole warps", f.Domain[0])
			c.Require(&c.Team, k.columnLength() == 0 || c.Team == m.Choose(f).Team, "%d, for the kernel also sums columns", m.Choose(f).Team)
		case ir.NestMap:
			c.PowerOfTwo(&c.Team, 1, dividing(threads))
			c.Require(&c.Team, c.Team == 1 || k.columnLength() > 0, "1, for the kernel reduces no columns")
			c.Require(&c.Lanes, c.Team == 1 || f.Domain.Size()%c.Lanes == 0, "a divisor of the %d columns", f.Domain.Size())
		}
	})
}
