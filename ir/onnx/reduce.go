package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// reducer combines the elements along some axes, which stay with extent 1.
type reducer func(c *call, x *ir.Value, axes ...int) *ir.Value

// reduction converts a Reduce op. Its axes were an attribute until opset 18, and are an operand since.
func reduction(reduce reducer) converter {
	return func(c *call) *ir.Value {
		x := c.in(0)
		axes := axesOf(c.intsOr(1, c.intsAttr("axes", nil)), x.Rank())
		if !c.flag("noop_with_empty_axes") && len(axes) == 0 {
			axes = ir.AxisRange(0, x.Rank())
		}
		return c.keepDims(reduce(c, x, axes...), axes...)
	}
}

func (c *call) keepDims(reduced *ir.Value, axes ...int) *ir.Value {
	if c.intAttr("keepdims", 1) != 0 {
		return reduced
	}
	return c.dropAxes(reduced, axes...)
}

func (c *call) greatest(x *ir.Value, axes ...int) *ir.Value {
	if x.DType == ir.Bool {
		return c.above(c.Sum(c.Cast(x, ir.I64), axes...), 0)
	}
	return c.Reduce(ir.OpReduceMax, x, axes...)
}

func (c *call) least(x *ir.Value, axes ...int) *ir.Value {
	return c.opposite(c.greatest(c.opposite(x), axes...))
}

// opposite reverses the order of values. For integers, -x would overflow.
func (c *call) opposite(x *ir.Value) *ir.Value {
	switch {
	case x.DType == ir.Bool:
		return c.Op(ir.OpNot, x)
	case x.DType.IsInt():
		return c.Sub(c.Like(x, -1), x)
	}
	return c.Op(ir.OpNeg, x)
}

func (c *call) sumOfSquares(x *ir.Value, axes ...int) *ir.Value { return c.Sum(c.Mul(x, x), axes...) }
func (c *call) normL1(x *ir.Value, axes ...int) *ir.Value       { return c.Sum(c.Op(ir.OpAbs, x), axes...) }
func (c *call) logSum(x *ir.Value, axes ...int) *ir.Value       { return c.Op(ir.OpLog, c.Sum(x, axes...)) }

func (c *call) normL2(x *ir.Value, axes ...int) *ir.Value {
	return c.Cast(c.flatRoot(c.Cast(c.sumOfSquares(x, axes...), ir.F32)), x.DType)
}

// flatRoot keeps zero away from the square root, so that the gradient there is 0, as that of PyTorch's norms is.
func (c *call) flatRoot(x *ir.Value) *ir.Value {
	zero := c.equals(x, 0)
	return c.zeroWhere(zero, c.Op(ir.OpSqrt, c.Select(zero, c.Like(x, 1), x)))
}

func (c *call) logSumExp(x *ir.Value, axes ...int) *ir.Value {
	kept := otherAxes(x.Rank(), axes...)
	rows := c.asRows(c.Transpose(x, slices.Concat(kept, axes)...), len(kept))
	return c.addAxes(c.dropAxes(c.Op(ir.OpLogSumExp, rows), len(kept)), axes...)
}

// product multiplies one half of an axis by the other until one element is left.
func (c *call) product(x *ir.Value, axes ...int) *ir.Value {
	for _, axis := range axes {
		if x.Shape[axis] == 0 {
			x = c.Full(ir.TypeOf(x.DType, x.Shape.With(axis, 1)...), 1)
		}
		for n := x.Shape[axis]; n > 1; n = x.Shape[axis] {
			pairs := c.Mul(c.Narrow(x, axis, 0, n/2), c.Narrow(x, axis, n/2, n/2))
			x = c.join(axis, []*ir.Value{pairs, c.Narrow(x, axis, n-n%2, n%2)})
		}
	}
	return x
}

func argExtreme(extreme reducer) converter {
	return func(c *call) *ir.Value {
		x := c.in(0)
		axis := c.axisAttr(x, 0)
		return c.keepDims(c.locate(x, extreme(c, x, axis), axis, c.flag("select_last_index")), axis)
	}
}

// locate finds the first or last position along an axis where x is the target, or NaN.
func (c *call) locate(x, target *ir.Value, axis int, last bool) *ir.Value {
	found := c.Op(ir.OpOr, c.Op(ir.OpEq, x, target), c.Op(ir.OpNe, x, x))
	positions := c.Iota(ir.TypeOf(ir.I64, x.Shape...), axis)
	if last {
		return c.greatest(c.Where(found, positions), axis)
	}
	return c.least(c.Select(found, positions, c.Like(positions, float64(x.Shape[axis]))), axis)
}

func hardmax(c *call) *ir.Value {
	x := c.in(0)
	axis := c.axisAttr(x, -1)
	first := c.locate(x, c.greatest(x, axis), axis, false)
	return c.Cast(c.Op(ir.OpEq, c.Iota(ir.TypeOf(ir.I64, x.Shape...), axis), first), x.DType)
}

func cumSum(c *call) *ir.Value {
	x := c.in(0)
	axis, reverse := axisOf(int(c.scalar(1).Int(0)), x.Rank()), c.flag("reverse")
	if c.flag("exclusive") && x.Shape[axis] > 0 {
		x = c.shifted(x, axis, 1, reverse)
	}
	return c.prefixSums(x, axis, reverse)
}

// prefixSums takes log₂ n rounds, each adding the sums so far to themselves, shifted twice as far as before.
func (c *call) prefixSums(x *ir.Value, axis int, reverse bool) *ir.Value {
	for by := 1; by < x.Shape[axis]; by *= 2 {
		x = c.Add(x, c.shifted(x, axis, by, reverse))
	}
	return x
}

// shifted moves x along an axis, toward its end or else its start, and fills in zeros.
func (c *call) shifted(x *ir.Value, axis, by int, reverse bool) *ir.Value {
	from, to := 0, by
	if reverse {
		from, to = by, 0
	}
	return c.Pad(c.Narrow(x, axis, from, x.Shape[axis]-by), make(ir.Shape, x.Rank()).With(axis, to), ones(x.Rank()), x.Shape)
}
