package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A map that transposes gives each block a square, so that both its loads and its stores run along memory:
//
//	compute the square of the transpose's operand, row by row, into shared memory
//	compute the results, column by column, from there
//
// If the operand is a result too, as an 8-bit tensor is beside its transposed copy, it is stored in the first pass.

const (
	squareSide    = 64
	minTransposed = 16 // a thinner matrix would leave most of a block idle
)

// transposition finds a transpose at the kernel's own points that changes the axis along which memory runs, or returns nil.
func (k *kernel) transposition() *ir.Value {
	if k.Anchor() != nil || k.Func.Ragged {
		return nil
	}
	inStep := element.InStep(k.Func)
	for _, v := range k.Func.Values {
		if v.Op != ir.OpTranspose || !inStep[v] || v.Axes[v.Rank()-1] == v.Rank()-1 {
			continue
		}
		x := v.Args[0]
		alongRow := func(step index.Index) index.Index {
			return k.unknown(x.Size() / x.Dim(-1)).Times(x.Dim(-1)).Add(step)
		}
		if min(x.Dim(-1), v.Dim(-1)) >= minTransposed && k.Contiguous(x, alongRow) {
			return v
		}
	}
	return nil
}

func (k *kernel) transposingNest(transpose *ir.Value) {
	x := transpose.Args[0]
	down, across := transpose.Axes[x.Rank()-1], x.Rank()-1
	grid := slices.Clone(x.Shape)
	grid[down], grid[across] = index.CeilDiv(grid[down], squareSide), index.CeilDiv(grid[across], squareSide)
	k.launch(grid.Size())
	square := k.unflatten(k.block, grid)
	lanesAlong := func(axis int) int { return dividing(k.schedule.Lanes, x.Dim(axis)) }

	// eachVector shares out the vectors that run along one axis of the square, and gives their places in it and in the operand.
	eachVector := func(along, other int, visit func(line, run index.Index, position []index.Index)) {
		lanes := lanesAlong(along)
		perLine := squareSide / lanes
		k.eachShared(squareSide*perLine, func(i index.Index) {
			line, run := k.split(i, squareSide, perLine)
			k.below(square[other].Times(squareSide).Add(line), x.Dim(other), func(onOther index.Index) {
				k.below(square[along].Times(perLine).Add(run), x.Dim(along)/lanes, func(onAlong index.Index) {
					position := slices.Clone(square)
					position[other], position[along] = onOther, k.vector(onAlong, lanes)
					visit(line, k.vector(run, lanes), position)
				})
			})
		})
	}

	// The rows of one thread's vector are skewed against the next one's, which puts a column in different banks.
	skew := max(lanesAlong(across), lanesAlong(down))
	shared := k.Buffer(loop.Local, k.Bits(k.At(x, index.Const(0)), x.DType).Kind, squareSide*(squareSide+1))
	cell := func(row, column index.Index) loop.Address {
		return row.Times(squareSide).Add(row.Div(k.Builder, skew).Times(skew)).Add(column).In(k.Builder, shared)
	}

	early := k.earlyResult(x)
	eachVector(across, down, func(row, columns index.Index, position []index.Index) {
		at := index.Flatten(position, x.Shape)
		bits := k.Splat(k.Bits(k.At(x, at), x.DType), at.Lanes())
		k.Store(cell(row, columns), bits)
		if early >= 0 {
			k.Store(at.In(k.Builder, k.resultBuffer(early)), bits)
		}
	})
	k.barrier()
	eachVector(down, across, func(column, rows index.Index, position []index.Index) {
		moved := make([]index.Index, len(position))
		for i, axis := range transpose.Axes {
			moved[i] = position[axis]
		}
		at, elements := index.Flatten(moved, transpose.Shape), k.FromBits(k.Load(cell(rows, column), rows.Lanes()), x.DType)
		k.Provide(transpose, func(index.Index) *loop.Value { return elements })
		if early < 0 {
			k.Point(at)
			return
		}
		late := k.Func.Results[1-early]
		k.Store(at.In(k.Builder, k.resultBuffer(1-early)), k.Splat(k.Bits(k.At(late, at), late.DType), at.Lanes()))
	})
}

// earlyResult says which of a kernel's two results is the operand of its transpose, or returns -1.
// It also does so if that result may lie over an argument, which another block could still have to read.
func (k *kernel) earlyResult(x *ir.Value) int {
	inStep := element.InStep(k.Func)
	if len(k.Func.Results) != 2 || slices.ContainsFunc(k.Func.Args(), func(arg *ir.Value) bool { return inStep[arg] }) {
		return -1
	}
	return slices.IndexFunc(k.Func.Results, func(r *ir.Value) bool { return r == x || x.Op == ir.OpReshape && r == x.Args[0] })
}

func (k *kernel) resultBuffer(i int) *loop.Buffer { return k.Kernel.Buffers[len(k.Func.Args())+i] }
