package nn

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// features is the size of the last axis of a layer's input.
func features(x *ir.Value) int {
	require(x != nil, "the input is nil")
	require(x.DType == ir.F32 && x.Rank() > 0, "the input is %v; it must be f32[..., features], so embed or cast it first", x.Type)
	return x.Dim(-1)
}

// Linear is x·Wᵀ + bias, with a weight of [out, in]. It takes WeightInit, BiasInit, NoBias, Tie and Frozen.
func (b *Builder) Linear(name string, x *ir.Value, out int, opts ...Option) *ir.Value {
	return b.layer("Linear", name, func() *ir.Value {
		return b.linear("", x, out, options{}.with(opts, "WeightInit", "BiasInit", "NoBias", "Tie", "Frozen"))
	})
}

func (b *Builder) linear(prefix string, x *ir.Value, out int, o options) *ir.Value {
	in := features(x)
	init := Uniform(1 / math.Sqrt(float64(in)))
	w := b.weight(prefix+"weight", o, init, out, in)
	return b.addBias(prefix+"bias", o, init, b.MatMul(x, b.Transpose(w, 1, 0)))
}

// Embedding looks each id up in a weight of [rows, width]. It takes WeightInit, Tie and Frozen.
func (b *Builder) Embedding(name string, ids *ir.Value, rows, width int, opts ...Option) *ir.Value {
	return b.layer("Embedding", name, func() *ir.Value {
		require(ids != nil && ids.DType.IsInt(), "the ids must be i64 or i32")
		return b.Gather(b.weight("weight", options{}.with(opts, "WeightInit", "Tie", "Frozen"), Normal(1), rows, width), ids)
	})
}

// LayerNorm normalises the last axis, then scales and shifts it. It takes Epsilon (1e-5 by
// default), WeightInit, BiasInit and NoBias.
func (b *Builder) LayerNorm(name string, x *ir.Value, opts ...Option) *ir.Value {
	return b.layer("LayerNorm", name, func() *ir.Value {
		o := options{epsilon: 1e-5}.with(opts, "Epsilon", "WeightInit", "BiasInit", "NoBias")
		w := b.weight("weight", o, Constant(1), features(x))
		return b.addBias("bias", o, Constant(0), b.Mul(b.Builder.LayerNorm(x, o.epsilon), w))
	})
}

// RMSNorm divides the last axis by its root mean square, then scales it. It takes Epsilon
// (float32's own, 2⁻²³, by default) and WeightInit.
func (b *Builder) RMSNorm(name string, x *ir.Value, opts ...Option) *ir.Value {
	return b.layer("RMSNorm", name, func() *ir.Value {
		o := options{epsilon: 0x1p-23}.with(opts, "Epsilon", "WeightInit")
		w := b.weight("weight", o, Constant(1), features(x))
		return b.Mul(b.Builder.RMSNorm(x, o.epsilon), w)
	})
}

// SelfAttention is torch.nn.MultiheadAttention on x of [batch, positions, width] as query, key and
// value. It takes Causal, AttentionDropout, WeightInit, BiasInit and NoBias.
func (b *Builder) SelfAttention(name string, x *ir.Value, heads int, opts ...Option) *ir.Value {
	return b.layer("SelfAttention", name, func() *ir.Value {
		o := options{bias: Constant(0)}.with(opts, "Causal", "AttentionDropout", "WeightInit", "BiasInit", "NoBias")
		width := features(x)
		require(x.Rank() == 3, "the input is %v; it must be [batch, positions, width]", x.Type)
		require(heads > 0 && width%heads == 0, "%d heads do not divide a width of %d", heads, width)

		xavier := o
		xavier.weight = o.weight.or(Uniform(math.Sqrt(6 / float64(width+3*width))))
		packed := b.linear("in_proj_", x, 3*width, xavier)
		part := func(i int) *ir.Value { // [batch, heads, positions, width/heads]
			return b.SwapAxes(b.Reshape(b.Narrow(packed, -1, i*width, width), x.Dim(0), x.Dim(1), heads, width/heads), 1, 2)
		}
		attrs := ir.Attrs{Scale: 1 / math.Sqrt(float64(width/heads)), Causal: o.causal, Rate: o.dropout}
		joined := b.Reshape(b.SwapAxes(b.Attention(part(0), part(1), part(2), nil, attrs), 1, 2), x.Shape...)
		return b.layer("Linear", "out_proj", func() *ir.Value { return b.linear("", joined, width, o) })
	})
}

// ReLU is max(x, 0), with a gradient of 0 at 0.
func (b *Builder) ReLU(x *ir.Value) *ir.Value {
	zero := b.Like(x, 0)
	return b.Select(b.Op(ir.OpLe, x, zero), zero, x)
}

// GELU is x·Φ(x), where Φ is the standard normal distribution function.
func (b *Builder) GELU(x *ir.Value) *ir.Value {
	return b.gate(x, b.Op(ir.OpErf, b.Scale(x, 1/math.Sqrt2)))
}

// GELUTanh is the approximation of GELU that GPT-2 uses.
func (b *Builder) GELUTanh(x *ir.Value) *ir.Value {
	cubic := b.Add(x, b.Scale(b.Mul(x, b.Mul(x, x)), 0.044715))
	return b.gate(x, b.Op(ir.OpTanh, b.Scale(cubic, math.Sqrt(2/math.Pi))))
}

// gate is x·(1 + s)/2, for s between -1 and 1.
func (b *Builder) gate(x, s *ir.Value) *ir.Value {
	return b.Mul(b.Scale(x, 0.5), b.Add(s, b.Like(x, 1)))
}

// SiLU is x·sigmoid(x).
func (b *Builder) SiLU(x *ir.Value) *ir.Value { return b.Mul(x, b.Op(ir.OpLogistic, x)) }

// Flatten joins every axis but the first.
func (b *Builder) Flatten(x *ir.Value) *ir.Value {
	return b.Reshape(x, x.Dim(0), x.Shape[1:].Size())
}
