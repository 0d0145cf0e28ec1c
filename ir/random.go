package ir

// A random number is a hash of the step, the op's stream, and the element's position counted from the start of the global batch.
// So it does not depend on how that batch is cut among ranks and micro-batches.

// Control globals that random numbers depend on. The runtime sets them before each forward pass.
const (
	RandomKey  = "random_key"  // i64: a hash of the seed and the step
	MicroBatch = "micro_batch" // i64: this micro-batch's position in the global batch
)

// uniform draws a tensor from [0, 1).
func (b *Builder) uniform(shape Shape, stream int) *Value {
	key := b.streamKey(stream)
	return b.Op(OpRandom, key, b.Add(b.firstPosition(shape), b.Reshape(b.Iota(TypeOf(I64, shape.Size()), 0), shape...)))
}

func (b *Builder) streamKey(stream int) *Value {
	const stride = -0x61c8864680b583eb // 2⁶⁴ over the golden ratio
	return b.Add(b.Load(b.Module.Declare(Control, RandomKey, TypeOf(I64))), b.Const(TensorOf(TypeOf(I64), int64(stream)*stride)))
}

func (b *Builder) firstPosition(shape Shape) *Value {
	return b.Scale(b.Load(b.Module.Declare(Control, MicroBatch, TypeOf(I64))), float64(shape.Size()))
}

// positionsAlong is each element's position in the global batch, as a sum with a term for each of its first n axes.
func (b *Builder) positionsAlong(shape Shape, n int) *Value {
	positions := b.Reshape(b.firstPosition(shape), ones(len(shape))...)
	for axis, stride := range shape.Strides()[:n] {
		along := b.Iota(Type{I64, ones(len(shape)).With(axis, shape[axis])}, axis)
		positions = b.Add(positions, b.Scale(along, float64(stride)))
	}
	return positions
}

// ExplicitDraws is a random op with its elements' positions as an operand, or nil for any other op.
// Each part of it then draws the numbers that the whole would, however it is split.
func (b *Builder) ExplicitDraws(v *Value) *Value {
	draws := func() *Value { return b.Op(OpRandom, b.streamKey(v.Stream), b.positionsAlong(v.Shape, v.Rank())) }
	switch {
	case v.Op == OpUniform:
		return draws()
	case v.Op == OpDropout:
		return b.Op(OpIfTraining, b.drop(v.Args[0], draws(), v.Rate), v.Args[0])
	case v.Op == OpAttention && v.Rate > 0 && v.rowPositions() == nil:
		numbered := *v
		numbered.Args = append(v.Args[:len(v.Args):len(v.Args)], b.positionsAlong(v.scoresShape(), v.Rank()-1))
		return b.Emit(numbered)
	}
	return nil
}

// attentionDraws has a number for each of an attention's scores.
func (b *Builder) attentionDraws(v *Value) *Value {
	rows := v.rowPositions()
	if rows == nil {
		return b.uniform(v.scoresShape(), v.Stream)
	}
	return b.Op(OpRandom, b.streamKey(v.Stream), b.Add(rows, b.Iota(TypeOf(I64, v.Args[1].Dim(-2)), 0)))
}

// drop is dropout, given a uniform random number for each element.
func (b *Builder) drop(x, draws *Value, rate float64) *Value {
	return b.Where(b.Op(OpLe, b.Scalar(F32, rate), draws), b.Scale(x, 1/(1-rate)))
}
