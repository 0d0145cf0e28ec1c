package ir

// BatchNorm describes a norm of each channel over the micro-batch.
type BatchNorm struct {
	Mean, Variance *Value  // the running statistics, which evaluation uses
	Momentum       float64 // the share of the micro-batch's statistics in the next running ones
	Batches        *Value  // if not nil, the running statistics are a plain average of this many batches, this one included
	Epsilon        float64
	Unbiased       bool // the running variance divides by one less than the count, as PyTorch's does
	Sync           bool // the statistics are those of all ranks' micro-batches together
}

// BatchNorm gives each channel of x, which is [batch, channels, …], mean 0 and variance 1.
// It also returns the running statistics after this micro-batch.
func (b *Builder) BatchNorm(x *Value, n BatchNorm) (y, nextMean, nextVariance *Value) {
	if x.Rank() < 2 {
		Fail("%v is not [batch, channels, …]", x.Type)
	}
	axes, one := append([]int{0}, AxisRange(2, x.Rank())...), b.Like(x, 1)
	count := b.Scale(b.Cast(b.Extent(x, 0), x.DType), float64(x.Shape[2:].Size()))
	average := func(v *Value) *Value { return b.Mean(v, axes...) }
	unlessEmpty := func(v, _ *Value) *Value { return v }
	if n.Sync { // late in a short batch, every rank may have only padding
		count = b.AllReduce(World, count)[0]
		average = func(v *Value) *Value { return b.Div(b.AllReduce(World, b.Sum(v, axes...))[0], b.Op(OpMax, count, one)) }
		unlessEmpty = func(v, otherwise *Value) *Value { return b.Select(b.Op(OpLe, one, count), v, otherwise) }
	}
	mean := average(x)
	centred := b.Sub(x, b.Op(OpIfTraining, mean, b.Reshape(n.Mean, mean.Shape...)))
	variance := unlessEmpty(average(b.Mul(centred, centred)), one)
	spread := b.Add(b.Op(OpIfTraining, variance, b.Reshape(n.Variance, mean.Shape...)), b.Like(x, n.Epsilon))
	y = b.Mul(centred, b.Div(one, b.Op(OpSqrt, spread)))

	if n.Unbiased {
		variance = b.Mul(variance, b.Div(count, b.Op(OpMax, b.Sub(count, one), one)))
	}
	share, rest := b.Like(x, n.Momentum), b.Like(x, 1-n.Momentum)
	if n.Batches != nil {
		share = b.Div(one, b.Cast(n.Batches, x.DType))
		rest = b.Sub(one, share)
	}
	follow := func(running, current *Value) *Value {
		return unlessEmpty(b.Add(b.Mul(running, rest), b.Mul(b.Reshape(current, running.Shape...), share)), running)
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
