package onnx

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// splitHeads views [batch, time, heads·d] as [batch, heads, time, d]. A tensor with four axes is that already.
func (c *call) splitHeads(x *ir.Value, heads int) *ir.Value {
	switch {
	case x.Rank() == 4 && (heads == 0 || heads == x.Dim(1)):
		return x
	case x.Rank() != 3 || heads < 1 || x.Dim(2)%heads != 0:
		ir.Fail("%v does not divide into %d heads", x.Type, heads)
	}
	return c.SwapAxes(c.Reshape(x, x.Dim(0), x.Dim(1), heads, x.Dim(2)/heads), 1, 2)
}

// joinHeads undoes splitHeads on a result, if operand 0 needed it.
func (c *call) joinHeads(y *ir.Value) *ir.Value {
	if c.in(0).Rank() == 4 {
		return y
	}
	return c.asRows(c.SwapAxes(y, 1, 2), 2)
}

func attention(c *call) *ir.Value {
	q, kvHeads := c.splitHeads(c.in(0), c.intAttr("q_num_heads", 0)), c.intAttr("kv_num_heads", 0)
	k, v, past := c.splitHeads(c.in(1), kvHeads), c.splitHeads(c.in(2), kvHeads), 0
	if pastKeys := c.optional(4); pastKeys != nil {
		k, v, past = c.Concat(2, pastKeys, k), c.Concat(2, c.in(5), v), pastKeys.Dim(2)
	}
	c.set(1, k)
	c.set(2, v)
	if k.Dim(1) == 0 || q.Dim(1)%k.Dim(1) != 0 {
		ir.Fail("%d query heads do not divide among %d key heads", q.Dim(1), k.Dim(1))
	}
	group := q.Dim(1) / k.Dim(1)
	k, v = c.repeat(k, 1, 2, group), c.repeat(v, 1, 2, group)

	c.precision("softmax_precision")
	attrs := ir.Attrs{Scale: c.floatAttr("scale", 1/math.Sqrt(float64(q.Dim(3)))), Causal: c.flag("is_causal")}
	softCap, stage := c.floatAttr("softcap", 0), c.intChoice("qk_matmul_output_mode", 0, 1, 2, 3)
	bias := c.optional(3)
	attrs.Safe = bias != nil // as in PyTorch, a query that may see nothing gives zeros
	if bias != nil && bias.DType == ir.Bool {
		bias = c.maskAsBias(bias)
	}
	withFuture := func() *ir.Value { // the bias, with the causal mask in it
		masked := bias
		if masked == nil {
			masked = c.Scalar(ir.F32, 0)
		}
		if !attrs.Causal {
			return masked
		}
		return c.Select(c.atMost(c.diagonals(q.Dim(2), k.Dim(2)), float64(past)), masked, c.Like(masked, math.Inf(-1)))
	}
	if past > 0 && attrs.Causal { // the composite's mask has no offset
		bias, attrs.Causal = withFuture(), false
	}
	if softCap != 0 || c.wants(3) {
		stages := c.attentionStages(q, k, withFuture(), softCap, attrs)
		if c.set(3, stages[stage]); softCap != 0 {
			return c.joinHeads(c.MatMul(stages[3], v))
		}
	}
	return c.joinHeads(c.Attention(q, k, v, bias, attrs))
}

// maskAsBias is 0 where a query may see a key, and -inf elsewhere.
func (c *call) maskAsBias(visible *ir.Value) *ir.Value {
	return c.Select(visible, c.Scalar(ir.F32, 0), c.Scalar(ir.F32, math.Inf(-1)))
}

// attentionStages spells out what the composite hides, in the order of qk_matmul_output_mode.
func (c *call) attentionStages(q, k, bias *ir.Value, softCap float64, attrs ir.Attrs) [4]*ir.Value {
	scores := c.Scale(c.MatMul(q, c.SwapAxes(k, 2, 3)), attrs.Scale)
	capped := scores
	if softCap != 0 {
		capped = c.Scale(c.Op(ir.OpTanh, c.over(scores, softCap)), softCap)
	}
	masked := c.Add(capped, bias)
	weights := c.Emit(ir.Value{Op: ir.OpSoftmax, Args: []*ir.Value{masked}, Attrs: ir.Attrs{Safe: attrs.Safe}})
	return [4]*ir.Value{scores, capped, masked, weights}
}

// rotaryEmbedding turns pairs (a, b) of each head's first elements into (a·cos - b·sin, a·sin + b·cos).
func rotaryEmbedding(c *call) *ir.Value {
	x := c.splitHeads(c.in(0), c.intAttr("num_heads", 0))
	width, turned := x.Dim(3), c.intAttr("rotary_embedding_dim", 0)
	if turned == 0 {
		turned = width
	}
	if turned < 0 || turned > width || turned%2 != 0 {
		ir.Fail("cannot rotate %d elements of a head of %d", turned, width)
	}
	half := turned / 2
	table := func(i int) *ir.Value { // [batch, 1, time, half]
		angles := c.in(i)
		if positions := c.optional(3); positions != nil {
			positions, _ = c.wrapped(positions, angles.Dim(0))
			angles = c.Gather(angles, positions)
		}
		return c.addAxes(c.Narrow(angles, -1, 0, half), -3)
	}
	cos, sin := table(1), table(2)
	a, b, pairAxis := c.Narrow(x, 3, 0, half), c.Narrow(x, 3, half, half), 3
	if c.flag("interleaved") {
		a, b, pairAxis = c.stride(x, 3, 0, 2, half), c.stride(x, 3, 1, 2, half), 4
	}
	first, second := c.Sub(c.Mul(a, cos), c.Mul(b, sin)), c.Add(c.Mul(a, sin), c.Mul(b, cos))
	pairs := c.asRows(c.Concat(pairAxis, c.addAxes(first, pairAxis), c.addAxes(second, pairAxis)), 3)
	return c.joinHeads(c.join(3, []*ir.Value{pairs, c.Narrow(x, 3, turned, width-turned)}))
}
