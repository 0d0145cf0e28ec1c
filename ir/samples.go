package ir

// Shapes are static, so a short batch is filled out with padding rows, which the compiler keeps out of every
// statistic. The ops in this file tell it where a model depends on the size of its batch.

// Samples names the control global, an i32, that counts the rows of a micro-batch that are not padding.
// A model that declares it promises to know its batch size through [Builder.Extent] alone, and never as a constant.
const Samples = "samples"

// Extent is the extent of an axis of x, as an i64 scalar. Once cast to a float, it leaves padding rows out.
func (b *Builder) Extent(x *Value, axis int) *Value {
	return b.with(Attrs{Axis: x.axis(axis)}, OpExtent, x)
}

// RowsLike is x, whose first axis holds the same samples as an axis of y, as in torch.randn(len(y), 8).
func (b *Builder) RowsLike(x, y *Value, axis int) *Value {
	return b.with(Attrs{Axis: y.axis(axis)}, OpRowsLike, x, y)
}

// DataArgs lists the operands whose elements v reads. Of any other, it takes only the shape.
func (v *Value) DataArgs() []*Value {
	if v.Op == OpExtent || v.Op == OpRowsLike {
		return v.Args[:len(v.Args)-1]
	}
	return v.Args
}

func inferExtent(v *Value) Type {
	of := v.Args[len(v.Args)-1]
	require(v, 0 <= v.Axis && v.Axis < of.Rank(), "%v has no axis %d", of.Type, v.Axis)
	return TypeOf(I64)
}

func inferRowsLike(v *Value) Type {
	inferExtent(v)
	x := v.Args[0]
	require(v, x.Rank() > 0 && x.Shape[0] == v.Args[1].Shape[v.Axis], "the first axis must be as long as axis %d of the second operand", v.Axis)
	return x.Type
}
