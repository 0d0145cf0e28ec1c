package kernelcheck

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// elements bounds the element of a value that has a flat index.
type elements func(i int) bounds

// evaluator computes a kernel's values as package interp defines them, but one element at a time and on demand.
type evaluator struct {
	kernel    *ir.Func
	of        map[*ir.Value]elements
	transient ir.Transients
	strict    map[*ir.Value]bool // see [strictValues]
	work      int                // so far, in elements of ops
}

// newEvaluator takes the pattern that each argument repeats.
func newEvaluator(kernel *ir.Func, inputs []*ir.Tensor) *evaluator {
	e := &evaluator{kernel: kernel, of: map[*ir.Value]elements{}, transient: kernel.Transients(), strict: strictValues(kernel)}
	for _, v := range kernel.Values {
		if v.Op == ir.OpArg {
			e.of[v], inputs = e.repeating(inputs[0]), inputs[1:]
		} else {
			e.of[v] = e.define(v)
		}
	}
	return e
}

func (e *evaluator) repeating(pattern *ir.Tensor) elements {
	period := pattern.Size()
	return func(i int) bounds {
		e.work++
		return elementOf(pattern, i%period)
	}
}

func (e *evaluator) define(v *ir.Value) elements {
	switch {
	case v.Op == ir.OpConst:
		return e.repeating(v.Data)
	case v.Op == ir.OpIota:
		stride, n := v.Shape.Strides()[v.Axis], v.Shape[v.Axis]
		return func(i int) bounds { return exactly(int64(i / stride % n)) }
	case v.Op == ir.OpMatMul && v.Transient:
		return rememberRow(v.Dim(-1), e.matMul(v))
	case v.Op == ir.OpMatMul:
		return e.rememberLast(e.matMul(v))
	case v.Op == ir.OpScatterAdd:
		return e.scatterAdd(v)
	case v.Op.Class() == ir.Reduction:
		return e.rememberLast(rememberAll(e.reduce(v)))
	case v.Op.Class() == ir.Elementwise:
		return e.rememberLast(e.elementwise(v))
	}
	return e.view(v)
}

// rememberLast lets the users of a value share one evaluation, as they ask for the same element in turn.
func (e *evaluator) rememberLast(compute elements) elements {
	at, last := -1, bounds{}
	return func(i int) bounds {
		if i != at {
			e.work++
			last, at = compute(i), i
		}
		return last
	}
}

// rememberRow lets the sums of a chain share one row of its transient values.
func rememberRow(n int, compute elements) elements {
	at, row := slices.Repeat([]int{-1}, n), make([]bounds, n)
	return func(i int) bounds {
		if at[i%n] != i {
			at[i%n], row[i%n] = i, compute(i)
		}
		return row[i%n]
	}
}

func rememberAll[K comparable, V any](compute func(K) V) func(K) V {
	known := map[K]V{}
	return func(key K) V {
		value, ok := known[key]
		if !ok {
			value = compute(key)
			known[key] = value
		}
		return value
	}
}

// locator maps a flat index in a shape to the sum of its position on each axis times that axis's stride.
func locator(shape ir.Shape, strides []int) func(i int) int {
	type run struct{ extent, stride int } // of neighbouring axes that move on as one, from the innermost
	var runs []run
	for axis, n := range slices.Backward(shape) {
		if last := len(runs) - 1; last >= 0 && strides[axis] == runs[last].extent*runs[last].stride {
			runs[last].extent *= n
		} else if n > 1 {
			runs = append(runs, run{n, strides[axis]})
		}
	}
	return func(i int) (at int) {
		for _, r := range runs {
			at, i = at+i%r.extent*r.stride, i/r.extent
		}
		return at
	}
}

// strided reads x as a tensor of some shape, whose first element is at an offset.
func (e *evaluator) strided(x *ir.Value, shape ir.Shape, offset int, strides []int) elements {
	from, locate := e.of[x], locator(shape, strides)
	return func(i int) bounds {
		e.work++
		return from(offset + locate(i))
	}
}

// stretched reads x as if it were broadcast to a shape.
func (e *evaluator) stretched(x *ir.Value, shape ir.Shape) elements {
	if x.Size() == shape.Size() {
		return e.of[x]
	}
	return e.strided(x, shape, 0, stretchedStrides(x.Shape, len(shape)))
}

func stretchedStrides(shape ir.Shape, rank int) []int {
	strides := shape.Strides()
	for axis, n := range shape {
		if n == 1 {
			strides[axis] = 0
		}
	}
	return append(make([]int, rank-len(shape)), strides...)
}

func (e *evaluator) view(v *ir.Value) elements {
	x := v.Args[0]
	strides := x.Shape.Strides()
	switch v.Op {
	case ir.OpReshape, ir.OpBroadcast:
		return e.stretched(x, v.Shape)
	case ir.OpTranspose:
		turned := make([]int, len(strides))
		for i, axis := range v.Axes {
			turned[i] = strides[axis]
		}
		return e.strided(x, v.Shape, 0, turned)
	case ir.OpSlice:
		offset := 0
		for axis := range strides {
			offset, strides[axis] = offset+v.Start[axis]*strides[axis], v.Step[axis]*strides[axis]
		}
		return e.strided(x, v.Shape, offset, strides)
	case ir.OpWindow:
		unit := strides[v.Axis]
		return e.strided(x, v.Shape, 0, slices.Replace(strides, v.Axis, v.Axis+1, v.Step[0]*unit, v.Step[1]*unit))
	case ir.OpPad:
		return e.pad(v)
	case ir.OpConcat:
		return e.concat(v)
	case ir.OpGather:
		table, indices, width := e.of[x], e.of[v.Args[1]], x.Shape[1:].Size()
		return func(i int) bounds {
			if row, known := rowOf(x, indices(i/width)); known {
				return table(row*width + i%width)
			}
			return anything(v.DType)
		}
	}
	ir.Fail("%v has no place in a kernel", v.Op)
	return nil
}

// rowOf clamps an index to a table.
func rowOf(table *ir.Value, index bounds) (row int, known bool) {
	return int(min(max(index.least, 0), int64(table.Shape[0]-1))), index.isExact()
}

func (e *evaluator) pad(v *ir.Value) elements {
	x, from, strides := v.Args[0], e.of[v.Args[0]], v.Shape.Strides()
	return func(i int) bounds {
		e.work++
		at := 0
		for axis, n := range x.Shape {
			distance, step := i/strides[axis]%v.Shape[axis]-v.Start[axis], v.Step[axis]
			if distance%step != 0 || distance/step < 0 || distance/step >= n {
				return bounds{}
			}
			at = at*n + distance/step
		}
		return from(at)
	}
}

func (e *evaluator) concat(v *ir.Value) elements {
	inner := v.Shape[v.Axis+1:].Size()
	whole := v.Shape[v.Axis] * inner
	return func(i int) bounds {
		e.work++
		parts, at := v.Args, i%whole
		for at >= parts[0].Shape[v.Axis]*inner {
			parts, at = parts[1:], at-parts[0].Shape[v.Axis]*inner
		}
		return e.of[parts[0]](i/whole*parts[0].Shape[v.Axis]*inner + at)
	}
}
