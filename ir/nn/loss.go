package nn

import "github.com/dscc-dev/dscc/ir"

// CrossEntropyLoss is the mean over the labels that are not [ir.IgnoreLabel], or 0 if there is
// none. The classes are the last axis of logits.
func (b *Builder) CrossEntropyLoss(logits, labels *ir.Value) *ir.Value {
	sum := b.Total(b.CrossEntropy(logits, labels))
	count := b.Total(b.Cast(b.Counted(labels), sum.DType))
	return b.Div(sum, b.Op(ir.OpMax, count, b.Like(count, 1)))
}

// CausalLMLoss is the cross-entropy of each position's logits against the token after it.
func (b *Builder) CausalLMLoss(logits, tokens *ir.Value) *ir.Value {
	require(logits.Rank() == 3 && tokens.Shape.Equal(logits.Shape[:2]) && tokens.Dim(1) > 1,
		"CausalLMLoss of %v and %v: it needs [batch, positions, vocabulary] and [batch, positions], with at least 2 positions", logits.Type, tokens.Type)
	// Shift the tokens and not the logits, which are far larger.
	last := b.Full(ir.TypeOf(tokens.DType, tokens.Dim(0), 1), ir.IgnoreLabel)
	return b.CrossEntropyLoss(logits, b.Concat(1, b.Narrow(tokens, 1, 1, tokens.Dim(1)-1), last))
}

// MSELoss is the mean squared difference over all elements.
func (b *Builder) MSELoss(prediction, target *ir.Value) *ir.Value {
	// Broadcasting [n,1] against [n] would compare every sample with every other.
	require(prediction.Equal(target.Type) && target.DType.IsFloat(),
		"MSELoss of %v and %v: it needs floats of one shape; reshape or cast one", prediction.Type, target.Type)
	miss := b.Sub(prediction, target)
	return b.Div(b.Total(b.Mul(miss, miss)), b.Like(miss, float64(miss.Size())))
}
