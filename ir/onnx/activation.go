package onnx

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// Each select here is arranged so that NaN passes through, and so that the gradient at a kink is
// PyTorch's. A side that could overflow gets zero where it is not chosen: its gradient there is 0·∞ otherwise.

func relu(c *call) *ir.Value { return c.zeroWhere(c.atMost(c.in(0), 0), c.in(0)) }

func thresholdedRelu(c *call) *ir.Value {
	return c.zeroWhere(c.atMost(c.in(0), c.floatAttr("alpha", 1)), c.in(0))
}

func leakyRelu(c *call) *ir.Value {
	x := c.in(0)
	return c.Select(c.above(x, 0), x, c.Scale(x, c.floatAttr("alpha", 0.01)))
}

func prelu(c *call) *ir.Value {
	x := c.in(0)
	return c.Select(c.above(x, 0), x, c.Mul(x, c.in(1)))
}

// elu is x above zero, and alpha·(exp(rate·x) - 1) elsewhere.
func (c *call) elu(x *ir.Value, alpha, rate float64) *ir.Value {
	positive := c.above(x, 0)
	return c.Select(positive, x, c.times(c.plus(c.Op(ir.OpExp, c.times(c.zeroWhere(positive, x), rate)), -1), alpha))
}

func elu(c *call) *ir.Value { return c.elu(c.in(0), c.floatAttr("alpha", 1), 1) }

func celu(c *call) *ir.Value {
	alpha := c.floatAttr("alpha", 1)
	return c.elu(c.in(0), alpha, 1/alpha)
}

func selu(c *call) *ir.Value {
	return c.Scale(c.elu(c.in(0), c.floatAttr("alpha", 1.6732632423543772), 1), c.floatAttr("gamma", 1.0507009873554805))
}

func gelu(c *call) *ir.Value {
	x := c.in(0)
	var curve *ir.Value
	if c.choice("approximate", "none", "tanh") == "tanh" {
		curve = c.Op(ir.OpTanh, c.Scale(c.Add(x, c.Scale(c.Mul(c.Mul(x, x), x), 0.044715)), math.Sqrt(2/math.Pi)))
	} else {
		curve = c.Op(ir.OpErf, c.Scale(x, 1/math.Sqrt2))
	}
	return c.Mul(c.Scale(x, 0.5), c.plus(curve, 1))
}

// ramp is alpha·x + beta, kept within [0, 1].
func (c *call) ramp(x *ir.Value, alpha, beta float64) *ir.Value {
	y := c.plus(c.Scale(x, alpha), beta)
	return c.zeroWhere(c.atMost(y, 0), c.Select(c.atLeast(y, 1), c.Like(y, 1), y))
}

func hardSigmoid(c *call) *ir.Value {
	return c.ramp(c.in(0), c.floatAttr("alpha", 0.2), c.floatAttr("beta", 0.5))
}

func hardSwish(c *call) *ir.Value { return c.Mul(c.in(0), c.ramp(c.in(0), 1.0/6, 0.5)) }

// softplus is log(1 + exp(x)).
func (c *call) softplus(x *ir.Value) *ir.Value {
	linear := c.above(x, 20)
	return c.Select(linear, x, c.log1p(c.Op(ir.OpExp, c.zeroWhere(linear, x))))
}

func mish(c *call) *ir.Value { return c.Mul(c.in(0), c.Op(ir.OpTanh, c.softplus(c.in(0)))) }

func softsign(c *call) *ir.Value { return c.Div(c.in(0), c.plus(c.Op(ir.OpAbs, c.in(0)), 1)) }

func shrink(c *call) *ir.Value {
	x, bias := c.in(0), c.floatAttr("bias", 0)
	small := c.atMost(c.Op(ir.OpAbs, x), c.floatAttr("lambd", 0.5))
	return c.zeroWhere(small, c.Select(c.below(x, 0), c.plus(x, bias), c.plus(x, -bias)))
}

func swish(c *call) *ir.Value {
	return c.Mul(c.in(0), c.Op(ir.OpLogistic, c.times(c.in(0), c.floatAttr("alpha", 1))))
}
