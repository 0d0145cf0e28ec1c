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
