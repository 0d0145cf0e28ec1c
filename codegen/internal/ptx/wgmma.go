package ptx

import (
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// groupCores multiplies with wgmma, straight from shared memory and in the background.
// A group of four warps has 64 whole rows of the tile.
type groupCores struct{ *matMul }

const groupWarps = 4

func (c groupCores) position(i int) (row, column index.Index) {
	row, column = c.positionInStrip(i)
	return c.thread.Div(c.Builder, warpSize).Times(fragmentRows).Add(row), column
}

// multiply is one piece of assembly, so that LLVM cannot move the sums to other registers in the middle of it.
func (c groupCores) multiply(sums []*loop.Value, stage index.Index, depth int) []*loop.Value {
	step, layouts := stepPieces*c.a.perPiece(), ""
	for _, o := range []*operand{c.a, c.b} {
		if !c.isFP8() && o.held == nil {
			layouts += map[bool]string{true: ", 0", false: ", 1"}[o.alongK]
		}
	}
	top := c.thread.Div(c.Builder, groupWarps*warpSize).Times(groupWarps * fragmentRows)
	lines := []string{"wgmma.fence.sync.aligned;"}
	var operands []*loop.Value
	for k := 0; k < depth; k += step {
		left := fmt.Sprint("$", 2*len(sums)+len(operands))
		if c.a.held == nil {
			operands = append(operands, c.a.describe(stage, top, k))
		} else {
			left = registers(2*len(sums)+len(operands), fragmentWords)
			operands = append(operands, c.a.loadFragments(stage, top, k)...)
		}
		lines = append(lines, fmt.Sprintf("wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%v.%v %s, %s, $%d, 1, 1, 1%s;",
			c.columns, step, c.a.dtype, c.b.dtype, registers(0, len(sums)), left, 2*len(sums)+len(operands), layouts))
		operands = append(operands, c.b.describe(stage, index.Const(0), k))
	}
	return c.accumulate(strings.Join(append(lines, "wgmma.commit_group.sync.aligned;"), "\n\t"), sums, operands...)
}

// showStores lets wgmma see what this thread has written to shared memory by ordinary stores or cp.async.
func (k *kernel) showStores() { k.asm("fence.proxy.async.shared::cta;", 0) }

func (c groupCores) finish(sums []*loop.Value, latest int) []*loop.Value {
	return c.accumulate(fmt.Sprintf("wgmma.wait_group.sync.aligned %d;", latest), sums)
}

// describe returns the matrix descriptor of a stage from (x, k) on. Its fields count pieces.
func (o *operand) describe(stage, x index.Index, k int) *loop.Value {
	const addressMask, leadingField, strideField, swizzle128 = 1<<14 - 1, 16, 32, 1 << 62
	layout := int64(swizzle128 | swizzleRows*rowBytes/pieceBytes<<strideField) // from eight rows to the next eight
	if !o.alongK {
		layout |= int64(o.kTile*rowBytes/pieceBytes) << leadingField // from one square to the next
	}
	start := o.Imm(loop.And, o.Imm(loop.DivUnsigned, o.address(stage, x, index.Const(k)), pieceBytes), addressMask)
	return o.Imm(loop.Or, o.ZeroExtend(start, loop.I64), layout)
}
