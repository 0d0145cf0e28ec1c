package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Clamps differ only in the gradient of an element that lies on a bound, as a weight that starts at zero often does.

func clip(c *call) *ir.Value {
	x := c.in(0)
	if low := c.optional(1); low != nil {
		x = c.clampTo(ir.OpMax, x, low)
	}
	if high := c.optional(2); high != nil {
		x = c.clampTo(ir.OpMin, x, high)
	}
	return x
}

func atLeastBound(c *call) *ir.Value { return c.clampTo(ir.OpMax, c.in(0), c.in(1)) }
func atMostBound(c *call) *ir.Value  { return c.clampTo(ir.OpMin, c.in(0), c.in(1)) }

// clampTo is the max or the min of x and a bound. On the bound, x keeps its whole gradient until PyTorch 2.14. Since
// then it shares it with a bound that is a tensor, and loses it to a number, as it always has in hardtanh.
func (c *call) clampTo(op ir.Op, x, bound *ir.Value) *ir.Value {
	recent, beyond := c.torch.atLeast(2, 14), ir.OpLt
	isNumber := func(value string) bool { return isNamed(value, "scalar_tensor_default") } // which the exporter made a tensor
	switch {
	case recent && c.traced.overload == "Tensor" && !slices.ContainsFunc(c.traced.values(), isNumber):
		return c.Op(op, x, bound)
	case recent, c.traced.op == "hardtanh", c.traced.op == "relu6":
		beyond = ir.OpLe
	}
	if op == ir.OpMax {
		return c.Select(c.Op(beyond, x, bound), bound, x)
	}
	return c.Select(c.Op(beyond, bound, x), bound, x)
}
