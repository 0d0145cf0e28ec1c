package ir

import (
	"math"
	"slices"
)

// Softmax normalises exp(x) along the last axis.
func (b *Builder) Softmax(x *Value) *Value { return b.Op(OpSoftmax, x) }

// LayerNorm gives the last axis mean 0 and variance 1. Weight and bias are ordinary ops after it.
func (b *Builder) LayerNorm(x *Value, epsilon float64) *Value {
	return b.with(Attrs{Epsilon: epsilon}, OpLayerNorm, x)
}

// RMSNorm gives the last axis a root mean square of 1.
func (b *Builder) RMSNorm(x *Value, epsilon float64) *Value {
	return b.with(Attrs{Epsilon: epsilon}, OpRMSNorm, x)
}

// CrossEntropy is -log softmax(row)[label] for each row of logits, and 0 where the label is [IgnoreLabel].
func (b *Builder) CrossEntropy(logits, labels *Value) *Value {
	return b.Op(OpCrossEntropy, logits, labels)
}

// Counted says which labels cross-entropy counts.
func (b *Builder) Counted(labels *Value) *Value {
	return b.Op(OpNe, labels, b.Like(labels, IgnoreLabel))
}

// Dropout zeroes each element of x with some probability, and scales the rest up to keep the mean.
func (b *Builder) Dropout(x *Value, rate float64) *Value {
	if rate == 0 {
		return x
	}
	return b.with(Attrs{Rate: rate, Stream: b.freshStream()}, OpDropout, x)
}

// Attention is softmax(scale·q·kᵀ + bias)·v. It reads Scale, Causal, Safe and Rate from attrs. The bias may be nil.
func (b *Builder) Attention(q, k, v, bias *Value, attrs Attrs) *Value {
	if attrs.Rate > 0 && attrs.Stream == 0 {
		attrs.Stream = b.freshStream()
	}
	if bias == nil {
		return b.with(attrs, OpAttention, q, k, v)
	}
	return b.with(attrs, OpAttention, q, k, v, bias)
}

// Uniform draws each element of an f32 tensor from [0, 1), in evaluation too.
func (b *Builder) Uniform(shape Shape) *Value {
	return b.Emit(Value{Op: OpUniform, Type: TypeOf(F32, shape...), Attrs: Attrs{Stream: b.freshStream()}})
}

func (b *Builder) freshStream() int {
	stream := 0
	for _, v := range b.Func.Values {
		stream = max(stream, v.Stream)
	}
	return stream + 1
}

// Decompose builds the definition of a composite. It may use simpler composites.
func (b *Builder) Decompose(v *Value) *Value {
	if v.Op == OpUniform {
		return b.uniform(v.Shape, v.Stream)
	}
	x := v.Args[0]
	switch v.Op {
	case OpSoftmax:
		weights, _ := b.shiftedExp(x)
		return b.Mul(weights, b.shareOf(weights, v.Safe))
	case OpLogSoftmax:
		weights, shift := b.shiftedExp(x)
		return b.Sub(b.Sub(x, shift), b.Op(OpLog, b.Sum(weights, -1))) // large logits cancel first
	case OpLogSumExp:
		weights, shift := b.shiftedExp(x)
		return b.Add(b.Op(OpLog, b.Sum(weights, -1)), shift)
	case OpLayerNorm, OpRMSNorm:
		centred, factor := b.NormParts(v)
		return b.Mul(centred, factor)
	case OpCrossEntropy:
		labels := v.Args[1]
		counted, _, shift, total := b.ClassWeights(x, labels)
		picked := b.Sum(b.Where(b.OneHot(labels, x.Dim(-1)), x), -1)
		loss := b.Sub(b.Op(OpLog, total), b.Sub(picked, shift)) // large logits cancel first
		return b.Reshape(b.Where(counted, loss), labels.Shape...)
	case OpDropout:
		return b.drop(x, b.uniform(x.Shape, v.Stream), v.Rate)
	case OpAttention:
		if v.Transient {
			return b.decomposeTransientAttention(v)
		}
		return b.decomposeAttention(v)
	case OpConv:
		return b.decomposeConv(v)
	case OpConvTranspose:
		return b.decomposeConvTranspose(v)
	case OpPermute, OpUnpermute, OpGroupEnds:
		return b.decomposeRouting(v)
	case OpExtent:
		return b.Scalar(I64, float64(x.Shape[v.Axis]))
	case OpIfTraining, OpDetach, OpRowsLike:
		return x
	}
	Fail("%v is not a composite", v.Op)
	return nil
}

// shiftedExp returns exp(x - shift), where shift is [Builder.finiteMax].
func (b *Builder) shiftedExp(x *Value) (weights, shift *Value) {
	shift = b.finiteMax(x)
	return b.Op(OpExp, b.Sub(x, shift)), shift
}

// ClassWeights is what cross-entropy and its gradient share: which rows count, exp(logits - shift), and each row's shift and total.
// Those two are constants for a row that does not count, so that a kernel can skip it.
func (b *Builder) ClassWeights(logits, labels *Value) (counted, weights, shift, total *Value) {
	counted = b.Counted(b.Reshape(labels, logits.Shape.With(logits.Rank()-1, 1)...))
	shift = b.Where(counted, b.finiteMax(logits))
	weights = b.Op(OpExp, b.Sub(logits, shift))
	return counted, weights, shift, b.Select(counted, b.Sum(weights, -1), b.Like(logits, 1))
}

// finiteMax is each row's maximum, kept finite so that a row of -inf has weights of zero.
func (b *Builder) finiteMax(x *Value) *Value {
	return b.Op(OpMax, b.Reduce(OpReduceMax, x, -1), b.Like(x, -math.MaxFloat32))
}

// shareOf is one over each row's total. If safe, it is zero for a row of zeros.
func (b *Builder) shareOf(weights *Value, safe bool) *Value {
	total := b.Sum(weights, -1)
	share := b.Div(b.Like(total, 1), total)
	if safe {
		return b.Where(b.Op(OpLt, b.Like(total, 0), total), share)
	}
	return share
}

// NormParts returns the two factors of a layer or RMS norm: its input, centred if it is a layer
// norm, and one over each row's root mean square.
func (b *Builder) NormParts(norm *Value) (centred, factor *Value) {
	centred = norm.Args[0]
	if norm.Op == OpLayerNorm {
		centred = b.Sub(centred, b.Mean(centred, -1))
	}
	variance := b.Add(b.Mean(b.Mul(centred, centred), -1), b.Like(centred, norm.Epsilon))
	return centred, b.Div(b.Like(centred, 1), b.Op(OpSqrt, variance))
}

// OneHot adds a last axis of n classes to labels, true at each label.
func (b *Builder) OneHot(labels *Value, n int) *Value {
	column := b.Reshape(b.Cast(labels, I32), append(labels.Shape[:labels.Rank():labels.Rank()], 1)...)
	return b.Op(OpEq, b.Iota(TypeOf(I32, n), 0), column)
}

func (b *Builder) decomposeAttention(v *Value) *Value {
	q, k, values := v.Args[0], v.Args[1], v.Args[2]
	scored, weighted := Whole, Whole
	if v.Causal {
		scored, weighted = LowerResult, LowerLeft
	}
	scores := b.Scale(b.Triangular(scored, q, b.SwapAxes(k, -1, -2)), v.Scale)
	if bias := v.Bias(); bias != nil {
		scores = b.Add(scores, bias)
	}
	if v.Causal {
		scores = b.keepLower(scores, math.Inf(-1))
	}
	weights := b.with(Attrs{Safe: v.Safe}, OpSoftmax, scores)
	if v.Rate > 0 {
		weights = b.dropWeights(v, weights)
	}
	return b.Triangular(weighted, b.Cast(weights, values.DType), values)
}

// dropWeights keeps a dropout whole where it can, since its gradient is then another.
func (b *Builder) dropWeights(attention, weights *Value) *Value {
	if attention.rowPositions() != nil {
		return b.drop(weights, b.attentionDraws(attention), attention.Rate)
	}
	return b.with(Attrs{Rate: attention.Rate, Stream: attention.Stream}, OpDropout, weights)
}

// Expand replaces each composite in f that pick accepts by its definition, until none is left.
func (f *Func) Expand(m *Module, pick func(*Value) bool) {
	expands := func(v *Value) bool { return v.Op.Class() == Composite && pick(v) }
	for slices.ContainsFunc(f.Values, expands) {
		f.Edit(m, func(b *Builder, v *Value) *Value {
			if !expands(v) {
				return nil
			}
			return b.Decompose(v)
		})
	}
}
