package onnx

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

func unary(op ir.Op) converter {
	return func(c *call) *ir.Value { return c.Op(op, c.in(0)) }
}

func binaryOp(op ir.Op) converter {
	return func(c *call) *ir.Value { return c.Op(op, c.in(0), c.in(1)) }
}

func swapped(op ir.Op) converter {
	return func(c *call) *ir.Value { return c.Op(op, c.in(1), c.in(0)) }
}

func variadic(op ir.Op) converter {
	return func(c *call) *ir.Value {
		operands := c.all()
		result := operands[0]
		for _, x := range operands[1:] {
			result = c.Op(op, result, x)
		}
		return result
	}
}

// Comparisons and arithmetic with a constant.
func (c *call) above(x *ir.Value, k float64) *ir.Value   { return c.Op(ir.OpLt, c.Like(x, k), x) }
func (c *call) below(x *ir.Value, k float64) *ir.Value   { return c.Op(ir.OpLt, x, c.Like(x, k)) }
func (c *call) atLeast(x *ir.Value, k float64) *ir.Value { return c.Op(ir.OpLe, c.Like(x, k), x) }
func (c *call) atMost(x *ir.Value, k float64) *ir.Value  { return c.Op(ir.OpLe, x, c.Like(x, k)) }
func (c *call) equals(x *ir.Value, k float64) *ir.Value  { return c.Op(ir.OpEq, x, c.Like(x, k)) }
func (c *call) plus(x *ir.Value, k float64) *ir.Value    { return c.Add(x, c.Like(x, k)) }
func (c *call) over(x *ir.Value, k float64) *ir.Value    { return c.Div(x, c.Like(x, k)) }

// times is Scale, less the op when there is nothing to do.
func (c *call) times(x *ir.Value, k float64) *ir.Value {
	if k == 1 {
		return x
	}
	return c.Scale(x, k)
}

// zeroWhere is zero where cond holds and x elsewhere.
func (c *call) zeroWhere(cond, x *ir.Value) *ir.Value { return c.Select(cond, c.Like(x, 0), x) }

func where(c *call) *ir.Value      { return c.Select(c.in(0), c.in(1), c.in(2)) }
func mean(c *call) *ir.Value       { return c.over(variadic(ir.OpAdd)(c), float64(len(c.operands))) }
func reciprocal(c *call) *ir.Value { return c.Div(c.Like(c.in(0), 1), c.in(0)) }
func isNaN(c *call) *ir.Value      { return c.Op(ir.OpNe, c.in(0), c.in(0)) }
func ceil(c *call) *ir.Value       { return c.ceil(c.in(0)) }
func tan(c *call) *ir.Value        { return c.Div(c.Op(ir.OpSin, c.in(0)), c.Op(ir.OpCos, c.in(0))) }

func (c *call) ceil(x *ir.Value) *ir.Value {
	return c.Op(ir.OpNeg, c.Op(ir.OpFloor, c.Op(ir.OpNeg, x)))
}

func cosh(c *call) *ir.Value {
	x := c.in(0)
	return c.Scale(c.Add(c.Op(ir.OpExp, x), c.Op(ir.OpExp, c.Op(ir.OpNeg, x))), 0.5)
}

// sinh avoids the difference of exponentials, which cancels near zero.
func sinh(c *call) *ir.Value { return c.Mul(c.Op(ir.OpTanh, c.in(0)), cosh(c)) }

func sign(c *call) *ir.Value {
	x := c.in(0)
	return c.Sub(c.Cast(c.above(x, 0), x.DType), c.Cast(c.below(x, 0), x.DType))
}

func isInf(c *call) *ir.Value {
	x := c.in(0)
	found := c.Full(ir.TypeOf(ir.Bool, x.Shape...), 0)
	if c.intAttr("detect_negative", 1) != 0 {
		found = c.equals(x, math.Inf(-1))
	}
	if c.intAttr("detect_positive", 1) != 0 {
		found = c.Op(ir.OpOr, found, c.equals(x, math.Inf(1)))
	}
	return found
}

func cast(c *call) *ir.Value {
	x, to := c.in(0), elementType(c.required("to", kindInt).integer)
	c.flag("saturate") // applies only to 8-bit floats, which dtype refuses
	dtype := to.dtype()
	if x.DType != ir.Bool && (to != typeDouble || !c.folder.IsConstant(x)) { // exporters pass scalars through float64 as a matter of course
		c.noteWidened(to)
	}
	if x.DType == ir.Bool || !to.isNarrow() {
		return c.Cast(x, dtype)
	}
	return c.Cast(c.wrapAround(c.Cast(x, ir.I64), to), dtype)
}

// wrapAround brings integers into the range of a type that the IR lacks, as that type's own arithmetic would.
func (c *call) wrapAround(x *ir.Value, to elementType) *ir.Value {
	info := elementTypes[to]
	span, lowest := math.Ldexp(1, 8*info.size), 0.0
	if info.signed {
		lowest = -span / 2
	}
	return c.plus(c.floorMod(c.plus(x, -lowest), c.Like(x, span)), lowest)
}

func castLike(c *call) *ir.Value {
	c.flag("saturate")
	return c.Cast(c.in(0), c.in(1).DType)
}

func mod(c *call) *ir.Value {
	if c.flag("fmod") {
		return c.remainder(c.in(0), c.in(1))
	}
	return c.floorMod(c.in(0), c.in(1))
}

// remainder has the sign of x.
func (c *call) remainder(x, y *ir.Value) *ir.Value {
	if !x.DType.IsFloat() {
		return c.Op(ir.OpRem, x, y)
	}
	ratio := c.Div(x, y)
	whole := c.Select(c.below(ratio, 0), c.ceil(ratio), c.Op(ir.OpFloor, ratio))
	return c.Sub(x, c.Mul(whole, c.zeroWhere(c.equals(whole, 0), y))) // y may be infinite
}

// floorMod is the remainder that has the sign of y.
func (c *call) floorMod(x, y *ir.Value) *ir.Value {
	r := c.remainder(x, y)
	opposed := c.Select(c.below(y, 0), c.above(r, 0), c.below(r, 0))
	return c.Select(opposed, c.Add(r, y), r)
}

func pow(c *call) *ir.Value {
	base, exponent := c.in(0), c.in(1)
	if base.DType.IsFloat() || exponent.DType.IsFloat() {
		return c.Cast(c.Op(ir.OpPow, c.Cast(base, ir.F32), c.Cast(exponent, ir.F32)), base.DType)
	}
	// Integers stay exact by repeated squaring. An exponent of more than six bits overflows,
	// unless the base is 0, 1 or -1, for which only its parity matters.
	parity := func(n *ir.Value) *ir.Value { return c.Op(ir.OpRem, n, c.Like(n, 2)) }
	bits := c.Op(ir.OpAbs, exponent)
	bits = c.Op(ir.OpMin, bits, c.plus(parity(bits), 62))
	power := c.Like(base, 1)
	for square, i := base, 0; i < 6; i++ {
		power = c.Select(c.equals(parity(bits), 1), c.Mul(power, square), power)
		square, bits = c.Mul(square, square), c.over(bits, 2)
	}
	return c.zeroWhere(c.Op(ir.OpAnd, c.below(exponent, 0), c.above(c.Op(ir.OpAbs, base), 1)), power)
}
