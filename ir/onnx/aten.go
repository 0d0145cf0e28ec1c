package onnx

import (
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// An export computes what inference needs. Where training needs more of a PyTorch call, such as another gradient, a
// dropout or a form that does not overflow, this table takes over one of the nodes that the call was lowered to.

// lowering is a node of some op that is part of some PyTorch call.
type lowering struct{ call, op string }

var amendments = map[lowering]converter{
	{"detach", "Identity"}:             func(c *call) *ir.Value { return c.detach(c.in(0)) },
	{"_local_scalar_dense", "Reshape"}: func(c *call) *ir.Value { return c.detach(reshape(c)) }, // item()

	{"scaled_dot_product_attention", "Where"}:   attentionSelect,
	{"scaled_dot_product_attention", "Add"}:     attentionMask,
	{"scaled_dot_product_attention", "Softmax"}: attentionWeights,

	{"max", "ReduceMax"}:  firstExtreme((*call).greatest),
	{"amax", "ReduceMax"}: firstExtreme((*call).greatest),
	{"min", "ReduceMin"}:  firstExtreme((*call).least),

	{"clamp", "Max"}:     atLeastBound,
	{"clamp_min", "Max"}: atLeastBound,
	{"clamp", "Min"}:     atMostBound,
	{"clamp_max", "Min"}: atMostBound,
	{"maximum", "Max"}:   maximum,

	{"log1p", "Log"}:     log1p,
	{"expm1", "Sub"}:     expm1,
	{"logaddexp", "Log"}: logAddExp,

	{"linalg_vector_norm", "Pow"}: normRoot,
	{"sqrt", "Sqrt"}:              deviation,
}

func (c *call) detach(x *ir.Value) *ir.Value {
	if !x.DType.IsFloat() || c.folder.IsConstant(x) {
		return x
	}
	return c.Op(ir.OpDetach, x)
}

// attentionSelect makes a masked score -inf, so that a query that may see nothing gives zeros. The exporter takes
// the least float, which lets it see everything. Its guard against NaN is then the softmax's own.
func attentionSelect(c *call) *ir.Value {
	cond, x, y := c.in(0), c.in(1), c.in(2)
	if cond.Op == ir.OpNe && cond.Args[0] == y && cond.Args[1] == y {
		return y
	}
	if fill, ok := y.Splat(); ok && fill <= -ir.F16.Max() {
		y = c.Like(y, math.Inf(-1))
	}
	return c.Select(cond, x, y)
}

// attentionMask takes the boolean mask that the exporter, from opset 23 on, adds as it stands.
func attentionMask(c *call) *ir.Value {
	if mask := c.in(1); mask.DType == ir.Bool {
		return c.Add(c.in(0), c.maskAsBias(mask))
	}
	return c.Add(c.in(0), c.in(1))
}

// attentionWeights applies the dropout, whose own node is in evaluation mode or optimized away.
func attentionWeights(c *call) *ir.Value {
	c.intChoice("axis", -1, c.in(0).Rank()-1)
	masked := c.traced.value(3, "attn_mask") != ""
	weights := c.Emit(ir.Value{Op: ir.OpSoftmax, Args: []*ir.Value{c.in(0)}, Attrs: ir.Attrs{Safe: masked}})
	return c.drop(weights, c.traced.number(4, "dropout_p", 0))
}

// firstExtreme is for x.max(dim), whose gradient goes to the first of equal elements. x.max() and x.amax(dim) share
// it among them, except that an adaptive pool to one element is decomposed to an amax.
func firstExtreme(extreme reducer) converter {
	return reduction(func(c *call, x *ir.Value, axes ...int) *ir.Value {
		pools := strings.HasPrefix(c.node.class(), "AdaptiveMaxPool")
		if c.traced.overload != "dim" && !pools || !x.DType.IsFloat() {
			return extreme(c, x, axes...)
		}
		for _, axis := range slices.Backward(slices.Sorted(slices.Values(axes))) {
			first := c.Op(ir.OpEq, c.Iota(ir.TypeOf(ir.I64, x.Shape...), axis), c.locate(x, extreme(c, x, axis), axis, false))
			x = c.Sum(c.Where(first, x), axis)
		}
		return x
	})
}

// maximum finds max(log p, -100), which is how binary_cross_entropy is decomposed. PyTorch's slope for it is
// 1 / max(p, 1e-12), where the decomposition's is 0·∞ for a probability that has rounded to 0 or 1.
func maximum(c *call) *ir.Value {
	const floor, smallest = -100, 1e-12
	plain := variadic(ir.OpMax)(c)
	p, bound := c.logarithms[c.in(0)], plain.Args[len(plain.Args)-1]
	if p == nil || bound.Size() != 1 || c.known(bound) == nil || c.known(bound).Float(0) != floor {
		return plain
	}
	tiny := c.below(p, smallest)
	line := c.Add(c.detach(plain), c.over(c.Sub(p, c.detach(p)), smallest))
	curve := c.Op(ir.OpLog, c.Select(tiny, c.Like(p, 1), p))
	return c.Select(tiny, line, curve)
}

// logarithm is the converter of Log. That of a sigmoid, which is how logsigmoid is lowered, stays finite.
func logarithm(c *call) *ir.Value {
	x := c.in(0)
	y := c.Op(ir.OpLog, x)
	if x.Op == ir.OpLogistic {
		y = c.Op(ir.OpNeg, c.softplus(c.Op(ir.OpNeg, x.Args[0])))
	}
	c.logarithms[y] = x
	return y
}

// log1p is lowered to log(x + 1), which loses a small x.
func log1p(c *call) *ir.Value {
	sum := c.in(0)
	if sum.Op != ir.OpAdd {
		return logarithm(c)
	}
	y := c.log1p(sum.Args[0])
	c.logarithms[y] = sum
	return y
}

// expm1 is lowered to exp(x) - 1, which loses a small x. It is also 2t / (1 - t), for t = tanh(x/2).
func expm1(c *call) *ir.Value {
	power, plain := c.in(0), c.Sub(c.in(0), c.in(1))
	if power.Op != ir.OpExp {
		return plain
	}
	small := c.below(c.Op(ir.OpAbs, power.Args[0]), 1)
	t := c.Op(ir.OpTanh, c.Scale(c.Where(small, power.Args[0]), 0.5))
	return c.Select(small, c.Div(c.Scale(t, 2), c.Sub(c.Like(t, 1), t)), plain)
}

// logAddExp is lowered to log(exp(x) + exp(y)), which overflows.
func logAddExp(c *call) *ir.Value {
	sum := c.in(0)
	if sum.Op != ir.OpAdd {
		return logarithm(c)
	}
	var pair []*ir.Value
	for _, power := range sum.Args {
		exponent := c.Op(ir.OpLog, power) // of a constant that the optimizer has folded
		if power.Op == ir.OpExp {
			exponent = power.Args[0]
		}
		pair = append(pair, c.addAxes(c.Broadcast(exponent, sum.Shape), -1))
	}
	return c.Reshape(c.Op(ir.OpLogSumExp, c.Concat(-1, pair...)), sum.Shape...)
}

// normRoot gives a norm a gradient of 0 at 0, where the root's slope is infinite.
func normRoot(c *call) *ir.Value {
	base, exponent := c.in(0), c.Cast(c.in(1), ir.F32)
	if c.traced.number(1, "ord", 2) <= 0 {
		return pow(c)
	}
	zero := c.equals(base, 0)
	return c.zeroWhere(zero, c.Op(ir.OpPow, c.Select(zero, c.Like(base, 1), base), exponent))
}

// deviation does the same for std, which is decomposed to the root of a variance.
func deviation(c *call) *ir.Value {
	if !isNamed(c.traced.value(0, "self"), "var") {
		return c.Op(ir.OpSqrt, c.in(0))
	}
	return c.flatRoot(c.in(0))
}

// refuseCalls refuses the PyTorch calls whose training no import can match.
func refuseCalls(g *graph) {
	for _, n := range g.nodes {
		call := n.call
		switch {
		case call.op == "embedding_renorm":
			ir.Fail("%v: max_norm changes an embedding in the forward pass, which dscc cannot do; leave it out, or normalize the rows that are looked up", n)
		case call.op == "embedding" && call.flag(3, "scale_grad_by_freq"), isEmbeddingBag(call) && call.flag(3, "scale_grad_by_freq"):
			ir.Fail("%v: scale_grad_by_freq is not supported; leave it out", n)
		}
	}
}

// lostDetach reports whether n took the result of a detach that the exporter's optimizer has removed.
// Putting it back is not safe: the optimizer then merges what is computed with and without it.
func lostDetach(n *node, traced map[string]string) bool {
	return slices.ContainsFunc(n.call.values(), func(name string) bool {
		return isNamed(name, "detach") && traced[name] == ""
	})
}

// isNamed reports whether torch.export named a value after some op.
func isNamed(value, op string) bool { return strings.TrimRight(value, "_0123456789") == op }
