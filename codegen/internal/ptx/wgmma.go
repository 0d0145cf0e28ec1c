package ptx

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// groupCores multiplies with wgmma, straight from shared memory and in the background.
// A group of four warps has whole rows of the tile, in one or more strips of 64.
type groupCores struct{ *matMul }

const (
	groupWarps = 4
	stripRows  = groupWarps * fragmentRows
)

// groupTop is the first row of the tile that this warpgroup has.
func (c groupCores) groupTop() index.Index {
	return c.thread.Div(c.Builder, groupThreads).Times(c.rows * groupThreads / c.threads)
}

// stripTop is the first row of the tile that this warp has in one of its group's strips.
func (c groupCores) stripTop(strip index.Index) index.Index {
	_, warp := c.thread.Div(c.Builder, warpSize).DivMod(c.Builder, groupWarps)
	return c.groupTop().Add(strip.Times(stripRows)).Add(warp.Times(fragmentRows))
}

// stripSums is how many sums a thread has of a strip.
func (c groupCores) stripSums() int { return stripRows * c.columns / groupThreads }

func (c groupCores) position(i int) (row, column index.Index) {
	row, column = c.positionInStrip(i % c.stripSums())
	return c.stripTop(index.Const(i / c.stripSums())).Add(row), column
}

func (c groupCores) patchCorner(patch index.Index) (row, column index.Index) {
	strip, across := c.split(patch, len(c.zeros())/c.stripSums(), c.columns/patchColumns)
	return c.stripTop(strip), across.Times(patchColumns)
}

// multiply is one piece of assembly, so that LLVM cannot move the sums to other registers in the middle of it.
// Where they are all zero, the first step overwrites the registers, which then need not be cleared.
func (c groupCores) multiply(sums []*loop.Value, stage index.Index, depth int) []*loop.Value {
	step, layouts := stepPieces*c.a.perPiece(), ""
	for _, o := range []*operand{c.a, c.b} {
		if !c.isFP8() && o.held == nil {
			layouts += map[bool]string{true: ", 0", false: ", 1"}[o.alongK]
		}
	}
	fresh, first := slices.Equal(sums, c.zeros()), 2*len(sums)
	if fresh {
		first = len(sums)
	}
	var lines []string
	if !c.isFenced {
		lines = append(lines, "wgmma.fence.sync.aligned;")
	}
	var operands []*loop.Value
	name := func(values ...*loop.Value) int {
		operands = append(operands, values...)
		return first + len(operands) - len(values)
	}
	for k := 0; k < depth; k += step {
		right, keep := name(c.b.describe(stage, index.Const(0), k)), 1
		if fresh && k == 0 {
			keep = 0
		}
		for strip := range len(sums) / c.stripSums() {
			left, top := "", c.groupTop().Plus(strip*stripRows)
			if c.a.held == nil {
				left = fmt.Sprint("$", name(c.a.describe(stage, top, k)))
			} else {
				left = registers(name(c.a.leftFragments(stage, top, 0, k)...), fragmentWords)
			}
			lines = append(lines, fmt.Sprintf("wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%v.%v %s, %s, $%d, %d, 1, 1%s;",
				c.columns, step, c.a.dtype, c.b.dtype, registers(strip*c.stripSums(), c.stripSums()), left, right, keep, layouts))
		}
	}
	text := strings.Join(append(lines, "wgmma.commit_group.sync.aligned;"), "\n\t")
	if fresh {
		return c.Asm(text, constrain(slices.Repeat([]string{"=f"}, len(sums)), operands), loop.F32, len(sums), operands...)
	}
	return c.accumulate(text, sums, operands...)
}

// showStores lets wgmma see what this thread has written to shared memory by ordinary stores or cp.async.
func (k *kernel) showStores() { k.asm("fence.proxy.async.shared::cta;", 0) }

func (c groupCores) finish(sums []*loop.Value, latest int) []*loop.Value {
	return c.accumulate(fmt.Sprintf("wgmma.wait_group.sync.aligned %d;", latest), sums)
}

// describe returns the matrix descriptor of a stage from (x, k) on. Its fields count pieces.
// A step along k only adds a constant to its low half, so little has to be issued between two multiplies.
func (o *operand) describe(stage, x index.Index, k int) *loop.Value {
	const addressMask, leadingField, strideField, swizzle128 = 1<<14 - 1, 16, 32, 1 << 62
	const high = swizzle128 | swizzleRows*rowBytes/pieceBytes<<strideField // from eight rows to the next eight
	low := k/o.perRow()*o.lines()*swizzleRows + k%o.perRow()/o.perPiece()
	if !o.alongK {
		low = k*rowBytes/pieceBytes + o.kTile*rowBytes/pieceBytes<<leadingField // from one square to the next
	}
	start := o.Imm(loop.And, o.Imm(loop.DivUnsigned, o.address(stage, x, index.Const(0)), pieceBytes), addressMask)
	return o.Imm(loop.Or, o.ZeroExtend(o.Imm(loop.Add, start, int64(low)), loop.I64), high)
}
