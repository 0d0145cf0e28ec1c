package onnx

import "github.com/dscc-dev/dscc/ir"

// A shape is a vector of [ir.OpExtent]s and constants. The folder knows its value, and where the model computes with the
// batch size itself, the compiler can see that it does.

// elementOf finds the value that holds element i of a vector of integers, beneath the views that put it there.
func elementOf(v *ir.Value, i int) *ir.Value {
	switch {
	case v.Op == ir.OpReshape, v.Op == ir.OpCast && v.DType.IsInt() && v.Args[0].DType.IsInt(), v.Op == ir.OpAbs:
		return elementOf(v.Args[0], i)
	case v.Op == ir.OpSlice && v.Rank() == 1:
		return elementOf(v.Args[0], v.Start[0]+i*v.Step[0])
	case v.Op == ir.OpConcat && v.Rank() == 1:
		for _, part := range v.Args {
			if i < part.Size() {
				return elementOf(part, i)
			}
			i -= part.Size()
		}
	}
	return v
}

// pickExtents rebuilds a slice of a shape from its own extents, so that it does not seem to depend on the others.
func (c *call) pickExtents(v *ir.Value) *ir.Value {
	if v.Op != ir.OpSlice || v.Rank() != 1 || v.DType != ir.I64 || v.Size() == 0 || v.Size() > ir.MaxRank {
		return v
	}
	parts := make([]*ir.Value, v.Size())
	for i := range parts {
		extent := elementOf(v, i)
		if extent.Op != ir.OpExtent {
			return v
		}
		parts[i] = c.Reshape(extent, 1)
	}
	return c.join(0, parts)
}

// sizedBy notes that the first axis of x follows another tensor's, if element i of sizes is an extent of that one.
func (c *call) sizedBy(x, sizes *ir.Value, i int) *ir.Value {
	if extent := elementOf(sizes, i); extent.Op == ir.OpExtent && x.Rank() > 0 && x.Dim(0) == extent.Args[0].Dim(extent.Axis) {
		return c.RowsLike(x, extent.Args[0], extent.Axis)
	}
	return x
}

// stretch broadcasts x to a shape, which the model computed as sizes.
func (c *call) stretch(x *ir.Value, shape ir.Shape, sizes *ir.Value) *ir.Value {
	y := c.Broadcast(x, shape)
	if len(shape) == 0 || sizes.Size() < len(shape) || x.Rank() == len(shape) && x.Dim(0) != 1 {
		return y
	}
	return c.sizedBy(y, sizes, 0)
}
