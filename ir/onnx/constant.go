package onnx

import (
	"math"
	"math/big"

	"github.com/dscc-dev/dscc/ir"
)

// The ops in this file make a tensor from attributes and shapes alone.

func constant(c *call) *ir.Value {
	if a := c.attribute("value", kindTensor); a != nil {
		if a.tensor.element != typeDouble { // exporters write Python's floats so, and cast them
			c.noteWidened(a.tensor.element)
		}
		return c.Const(a.tensor.read(c.files))
	}
	if a := c.attribute("value_float", kindFloat); a != nil {
		return c.Scalar(ir.F32, a.float)
	}
	if a := c.attribute("value_floats", kindFloats); a != nil {
		return c.Const(ir.TensorOf(ir.TypeOf(ir.F32, len(a.floats)), a.floats...))
	}
	if a := c.attribute("value_int", kindInt); a != nil {
		return c.Const(ir.TensorOf(ir.TypeOf(ir.I64), a.integer))
	}
	if a := c.attribute("value_ints", kindInts); a != nil {
		return c.Const(ir.TensorOf(ir.TypeOf(ir.I64, len(a.integers)), a.integers...))
	}
	ir.Fail("a constant must be a dense tensor of numbers")
	return nil
}

func constantOfShape(c *call) *ir.Value {
	element := c.Scalar(ir.F32, 0)
	if a := c.attribute("value", kindTensor); a != nil {
		element = c.Reshape(c.Const(a.tensor.read(c.files)))
	}
	return c.stretch(element, c.ints(0), c.in(0))
}

func shapeOf(c *call) *ir.Value {
	x := c.in(0)
	start, end := bound(c.intAttr("start", 0), x.Rank(), 0, x.Rank()), bound(c.intAttr("end", x.Rank()), x.Rank(), 0, x.Rank())
	var extents []*ir.Value
	for axis := start; axis < end; axis++ {
		extents = append(extents, c.Reshape(c.Extent(x, axis), 1))
	}
	if extents == nil {
		return c.Const(ir.NewTensor(ir.TypeOf(ir.I64, 0)))
	}
	return c.join(0, extents)
}

func sizeOf(c *call) *ir.Value {
	size := c.Scalar(ir.I64, 1)
	for axis := range c.in(0).Rank() {
		size = c.Mul(size, c.Extent(c.in(0), axis))
	}
	return size
}

func arange(c *call) *ir.Value {
	start, limit, delta := c.scalar(0), c.scalar(1), c.scalar(2)
	if delta.Float(0) == 0 {
		ir.Fail("the step is zero")
	}
	count := math.Ceil((limit.Float(0) - start.Float(0)) / delta.Float(0))
	switch {
	case start.DType.IsInt() && delta.DType.IsInt(): // exactly, since float64 does not hold every int64
		span := new(big.Int).Sub(big.NewInt(limit.Int(0)), big.NewInt(start.Int(0)))
		count, _ = new(big.Rat).SetFrac(span, big.NewInt(delta.Int(0))).Float64()
		count = math.Ceil(count)
	case start.DType.IsFloat(): // in the operands' own precision, as 0.3/0.1 must count 3
		count = math.Ceil(float64(float32(limit.Float(0)-start.Float(0)) / float32(delta.Float(0))))
	}
	if math.IsNaN(count) || count > ir.MaxElements {
		ir.Fail("the range has %v elements; the limit is %d", count, ir.MaxElements)
	}
	steps := c.Cast(c.count(int(max(count, 0))), start.DType)
	if delta.Float(0) != 1 {
		steps = c.Mul(steps, c.Reshape(c.in(2)))
	}
	if start.Float(0) != 0 {
		steps = c.Add(steps, c.Reshape(c.in(0)))
	}
	return c.sizedBy(steps, c.in(1), 0)
}

// count is the vector 0, 1, ..., n-1.
func (c *call) count(n int) *ir.Value { return c.Iota(ir.TypeOf(ir.I64, n), 0) }

// diagonals numbers each element of a matrix by how far it is above the main diagonal.
func (c *call) diagonals(rows, columns int) *ir.Value {
	return c.Sub(c.count(columns), c.Reshape(c.count(rows), rows, 1))
}

func eyeLike(c *call) *ir.Value {
	x := c.in(0)
	dtype := x.DType
	if a := c.attribute("dtype", kindInt); a != nil {
		dtype = elementType(a.integer).dtype()
	}
	if x.Rank() != 2 {
		ir.Fail("%v is not a matrix", x.Type)
	}
	return c.Cast(c.equals(c.diagonals(x.Dim(0), x.Dim(1)), float64(c.intAttr("k", 0))), dtype)
}
