package onnx

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// The inverse functions are compositions, accurate enough that their gradients are too.

func ofOperand(f func(*call, *ir.Value) *ir.Value) converter {
	return func(c *call) *ir.Value { return f(c, c.in(0)) }
}

// odd extends f from the positive numbers. Unlike abs, the select keeps the gradient at 0.
func (c *call) odd(x *ir.Value, f func(*ir.Value) *ir.Value) *ir.Value {
	sign := c.Select(c.below(x, 0), c.Like(x, -1), c.Like(x, 1))
	return c.Mul(f(c.Mul(x, sign)), sign)
}

// atan turns its angle by π/4 or π/2, to within π/8 of 0, where ten terms of t - t³/3 + t⁵/5 - … suffice.
func (c *call) atan(x *ir.Value) *ir.Value {
	return c.odd(x, func(x *ir.Value) *ir.Value {
		steep, middle := c.above(x, math.Sqrt2+1), c.above(x, math.Sqrt2-1)
		pick := func(a, b, otherwise *ir.Value) *ir.Value { return c.Select(steep, a, c.Select(middle, b, otherwise)) }
		t := c.Div(pick(c.Like(x, -1), c.plus(x, -1), x), pick(x, c.plus(x, 1), c.Like(x, 1)))
		square, series := c.Mul(t, t), c.Like(x, 1.0/19)
		for n := 17.0; n > 0; n -= 2 {
			series = c.Sub(c.Like(x, 1/n), c.Mul(square, series))
		}
		return c.Add(pick(c.Like(x, math.Pi/2), c.Like(x, math.Pi/4), c.Like(x, 0)), c.Mul(t, series))
	})
}

// rootOfRest is √(1 - x²), in a form that does not cancel near 1.
func (c *call) rootOfRest(x *ir.Value) *ir.Value {
	return c.Op(ir.OpSqrt, c.Mul(c.Sub(c.Like(x, 1), x), c.plus(x, 1)))
}

func (c *call) asin(x *ir.Value) *ir.Value {
	return c.Scale(c.atan(c.Div(x, c.plus(c.rootOfRest(x), 1))), 2)
}

func (c *call) acos(x *ir.Value) *ir.Value {
	return c.Scale(c.atan(c.Op(ir.OpSqrt, c.Div(c.Sub(c.Like(x, 1), x), c.plus(x, 1)))), 2)
}

func (c *call) asinh(x *ir.Value) *ir.Value {
	return c.odd(x, func(x *ir.Value) *ir.Value {
		square := c.Mul(x, x)
		return c.log1p(c.Add(x, c.Div(square, c.plus(c.Op(ir.OpSqrt, c.plus(square, 1)), 1))))
	})
}

func (c *call) acosh(x *ir.Value) *ir.Value {
	excess := c.plus(x, -1)
	return c.log1p(c.Add(excess, c.Op(ir.OpSqrt, c.Mul(excess, c.plus(x, 1)))))
}

func (c *call) atanh(x *ir.Value) *ir.Value {
	return c.Scale(c.Sub(c.log1p(x), c.log1p(c.Op(ir.OpNeg, x))), 0.5)
}

// log1p is log(1 + x). A small x would be lost in that sum, so it takes the series x - x²/2 + x³/3.
func (c *call) log1p(x *ir.Value) *ir.Value {
	small := c.below(c.Op(ir.OpAbs, x), 0.01)
	e := c.Where(small, x)
	series := c.Mul(e, c.plus(c.Mul(e, c.plus(c.over(e, 3), -0.5)), 1))
	return c.Select(small, series, c.Op(ir.OpLog, c.plus(x, 1)))
}
