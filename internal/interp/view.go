package interp

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// walk visits each element of a shape in order, with its flat index and its position on each axis.
func walk(shape ir.Shape, visit func(i int, at []int)) {
	at := make([]int, len(shape))
	for i := range shape.Size() {
		visit(i, at)
		for axis := len(shape) - 1; axis >= 0; axis-- {
			if at[axis]++; at[axis] < shape[axis] {
				break
			}
			at[axis] = 0
		}
	}
}

// window maps a position to a flat index in some other tensor.
type window struct {
	offset  int
	strides []int
}

func (w window) index(at []int) int {
	i := w.offset
	for axis, stride := range w.strides {
		i += at[axis] * stride
	}
	return i
}

func (w window) read(x *ir.Tensor, shape ir.Shape) *ir.Tensor {
	out := ir.NewTensor(ir.Type{DType: x.DType, Shape: shape})
	walk(shape, func(i int, at []int) { copy(out.Element(i), x.Element(w.index(at))) })
	return out
}

func (w window) write(out, x *ir.Tensor) {
	walk(x.Shape, func(i int, at []int) { copy(out.Element(w.index(at)), x.Element(i)) })
}

// stretched reads a tensor of the given shape as if it were broadcast to this rank.
func stretched(shape ir.Shape, rank int) window {
	strides := shape.Strides()
	for axis, n := range shape {
		if n == 1 {
			strides[axis] = 0
		}
	}
	return window{strides: append(make([]int, rank-len(shape)), strides...)}
}

func stretch(x *ir.Tensor, shape ir.Shape) *ir.Tensor {
	if x.Size() == shape.Size() {
		return &ir.Tensor{Type: ir.Type{DType: x.DType, Shape: shape}, Data: x.Data}
	}
	return stretched(x.Shape, len(shape)).read(x, shape)
}

func stepping(v *ir.Value, whole ir.Shape) window {
	w := window{strides: whole.Strides()}
	w.offset = w.index(v.Start)
	for axis, step := range v.Step {
		w.strides[axis] *= step
	}
	return w
}

func view(v *ir.Value, args []*ir.Tensor) *ir.Tensor {
	x := args[0]
	switch v.Op {
	case ir.OpReshape, ir.OpBroadcast:
		return stretch(x, v.Shape)
	case ir.OpTranspose:
		w, strides := window{}, x.Shape.Strides()
		for _, axis := range v.Axes {
			w.strides = append(w.strides, strides[axis])
		}
		return w.read(x, v.Shape)
	case ir.OpSlice:
		return stepping(v, x.Shape).read(x, v.Shape)
	case ir.OpWindow:
		strides := x.Shape.Strides()
		unit := strides[v.Axis]
		return window{strides: slices.Replace(strides, v.Axis, v.Axis+1, v.Step[0]*unit, v.Step[1]*unit)}.read(x, v.Shape)
	}
	out := ir.NewTensor(v.Type)
	switch v.Op {
	case ir.OpPad:
		stepping(v, v.Shape).write(out, x)
	case ir.OpConcat:
		w := window{strides: v.Shape.Strides()}
		for _, part := range args {
			w.write(out, part)
			w.offset += part.Shape[v.Axis] * w.strides[v.Axis]
		}
	case ir.OpGather:
		rowBytes := x.Shape[1:].Size() * x.DType.Size()
		for i := range args[1].Size() {
			copy(out.Data[i*rowBytes:][:rowBytes], x.Data[row(x, args[1], i)*rowBytes:])
		}
	}
	return out
}

// row is index i, clamped to the rows of table.
func row(table, indices *ir.Tensor, i int) int {
	return min(max(int(indices.Int(i)), 0), table.Shape[0]-1)
}

func clone(t *ir.Tensor) *ir.Tensor { return &ir.Tensor{Type: t.Type, Data: slices.Clone(t.Data)} }
