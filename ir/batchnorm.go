package ir

// BatchNorm describes a norm of each channel over the micro-batch.
type BatchNorm struct {
	Mean, Variance *Value  // the running statistics, which evaluation uses
	Momentum       float64 // the share of the micro-batch's statistics in the next running ones
	Epsilon        float64
	Unbiased       bool // the running variance divides by one less than the count, as PyTorch's does
}

// BatchNorm gives each channel of x, which is [batch, channels, …], mean 0 and variance 1.
// It also returns the running statistics after this micro-batch.
func (b *Builder) BatchNorm(x *Value, n BatchNorm) (y, nextMean, nextVariance *Value) {
	axes, count := append([]int{0}, AxisRange(2, x.Rank())...), float64(x.Size()/max(x.Dim(1), 1))
	mean := b.Mean(x, axes...)
	centred := b.Sub(x, b.Op(OpIfTraining, mean, b.Reshape(n.Mean, mean.Shape...)))
	variance := b.Mean(b.Mul(centred, centred), axes...)
	spread := b.Add(b.Op(OpIfTraining, variance, b.Reshape(n.Variance, mean.Shape...)), b.Like(x, n.Epsilon))
	y = b.Mul(centred, b.Div(b.Like(x, 1), b.Op(OpSqrt, spread)))

	if n.Unbiased && count > 1 {
		variance = b.Scale(variance, count/(count-1))
	}
	follow := func(running, current *Value) *Value {
		return b.Add(b.Scale(running, 1-n.Momentum), b.Scale(b.Reshape(current, running.Shape...), n.Momentum))
	}
	return y, follow(n.Mean, mean), follow(n.Variance, variance)
}

// PerChannel views a vector so that it broadcasts along the channels of x, which is [batch, channels, …].
func (b *Builder) PerChannel(vector, x *Value) *Value {
	if !vector.Shape.Equal(Shape{x.Dim(1)}) {
		Fail("%v needs one number for each channel, not %v", x.Type, vector.Type)
	}
	return b.Reshape(vector, ones(x.Rank()-1).With(0, x.Dim(1))...)
}

func inferIfTraining(v *Value) Type {
	require(v, v.Args[0].Type.Equal(v.Args[1].Type), "needs operands of one type")
	return v.Args[0].Type
}
