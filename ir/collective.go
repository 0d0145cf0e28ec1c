package ir

import "math/bits"

// InPlace reports whether op starts a collective that has no buffers but its operands.
func (op Op) InPlace() bool {
	return op == OpAllReduce || op == OpAllMax || op == OpReplicate || op == OpSend || op == OpRecv
}

// IsTransfer reports whether op starts a copy between a GPU's memory and the host's.
func (op Op) IsTransfer() bool { return op == OpToHost || op == OpToDevice }

// IsCollective reports whether op starts communication with other ranks.
func (op Op) IsCollective() bool { return op < opCount && op.Class() == Collective && !op.IsTransfer() }

// Headroom is what a sum of 8-bit floats over some ranks is divided by: the least power of two that is not below their number.
// The receiver adds their values in float32, in rank order, divides, and rounds once, as a cast does. So no sum of
// finite values saturates. The tensor's scale makes up for the factor.
func Headroom(ranks int) int { return 1 << bits.Len(uint(ranks-1)) }

// Carried lists the operands of a collective that travel, each of which has a result. The rest say how.
func (v *Value) Carried() []*Value {
	if v.Op == OpRaggedAllToAll {
		return v.Args[:1]
	}
	return v.Args
}

// RowBytes is the size of the rows that a ragged all-to-all counts, and 0 for any other op.
func (v *Value) RowBytes() int {
	if v.Op != OpRaggedAllToAll {
		return 0
	}
	return Type{v.Args[0].DType, v.Args[0].Shape[1:]}.Bytes()
}

// Start begins a collective that has no attribute but its group. It runs until [Builder.Await].
func (b *Builder) Start(op Op, group string, tensors ...*Value) *Value {
	return b.with(Attrs{Group: group}, op, tensors...)
}

// Await waits for a collective, and returns its results.
func (b *Builder) Await(start *Value) []*Value {
	done, results := b.Op(OpWait, start), make([]*Value, len(start.Carried()))
	for i := range results {
		results[i] = b.Result(done, i)
	}
	return results
}

// Communicate starts a collective, waits for it, and returns its results.
func (b *Builder) Communicate(op Op, attrs Attrs, tensors ...*Value) []*Value {
	return b.Await(b.with(attrs, op, tensors...))
}

// AllReduce sums each tensor over a group of ranks, in one collective.
func (b *Builder) AllReduce(group string, tensors ...*Value) []*Value {
	return b.Communicate(OpAllReduce, Attrs{Group: group}, tensors...)
}

// ReduceScatter is this rank's flat shard, of the given length, of the sum of x over a group.
func (b *Builder) ReduceScatter(attrs Attrs, x *Value, length int) *Value {
	attrs.Shapes = []Shape{{length}}
	shard := b.Communicate(OpReduceScatter, attrs, x)[0]
	shard.Sharding = &Sharding{Whole: x.Shape, Group: attrs.Group}
	return shard
}

// AllGather is the whole tensor of which each rank of a group holds a flat shard.
func (b *Builder) AllGather(attrs Attrs, shard *Value, whole Shape) *Value {
	attrs.Shapes = []Shape{whole}
	return b.Communicate(OpAllGather, attrs, shard)[0]
}

// AllToAll sends block i of x, along its first axis, to rank i of a group. Block i of the result is from rank i.
func (b *Builder) AllToAll(attrs Attrs, x *Value) *Value {
	return b.Communicate(OpAllToAll, attrs, x)[0]
}

// RaggedAllToAll sends the first sent[0] rows of x to rank 0 of a group, the next sent[1] to rank 1, and so on. The result has
// room for capacity rows. It holds the received[0] rows from rank 0, then the received[1] from rank 1, and so on, and then zeros.
func (b *Builder) RaggedAllToAll(attrs Attrs, x, sent, received *Value, capacity int) *Value {
	attrs.Shapes = []Shape{x.Shape.With(0, capacity)}
	return b.Communicate(OpRaggedAllToAll, attrs, x, sent, received)[0]
}

// Transposed is the gradient of a collective's operand i, given g, that of result i. A collective is linear,
// so that is its transpose applied to g. It returns nil for a collective that has none.
func (b *Builder) Transposed(start *Value, i int, g *Value) *Value {
	attrs := Attrs{Group: start.Group, Purpose: ForActivations}
	switch {
	case start.Untracked:
		return g
	case start.Op == OpAllReduce:
		return b.Communicate(OpAllReduce, attrs, g)[0]
	case start.Op == OpAllGather:
		return b.ReduceScatter(attrs, g, start.Args[i].Size())
	case start.Op == OpReduceScatter:
		return b.AllGather(attrs, g, start.Args[i].Shape)
	case start.Op == OpAllToAll:
		return b.AllToAll(attrs, g)
	case start.Op == OpRaggedAllToAll:
		return b.RaggedAllToAll(attrs, g, start.Args[2], start.Args[1], start.Args[0].Dim(0))
	}
	return nil
}

// checkSizes holds a collective's operands to the size of its group, which only the verifier knows.
func checkSizes(start *Value, mesh *Mesh) {
	switch start.Op {
	case OpAllToAll, OpRaggedAllToAll:
		perRank := start.Args
		if start.Op == OpRaggedAllToAll {
			perRank = start.Args[1:]
		}
		for _, x := range perRank {
			require(start, x.Dim(0) == mesh.Size(start.Group), "the first axis of %v must have the %d ranks of group %q", x.Type, mesh.Size(start.Group), start.Group)
		}
	case OpAllGather, OpReduceScatter:
		for i, shape := range start.Shapes {
			whole, shard := start.Args[i].Shape, shape
			if start.Op == OpAllGather {
				whole, shard = shard, whole
			}
			if err := mesh.CheckSharding(Sharding{Whole: whole, Group: start.Group}, shard); err != nil {
				Fail("%v", err)
			}
		}
	}
}
