package onnx

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// The IR gathers and scatters whole rows, by indices in [0, n). ONNX also has negative indices,
// other axes, and an index for each axis, which become a row's number in a flattened tensor.

// maxChecked is the most constant indices that are computed just to check their range.
const maxChecked = 1 << 20

// fromData reports whether v is input that was only moved about, cast, or joined with constants that
// are not negative. A negative index there is a mistake in the data, not a count from the end.
func (c *call) fromData(v *ir.Value) bool {
	is, known := c.isData[v]
	switch {
	case known:
	case v.Op == ir.OpLoad:
		is = v.Global.Role == ir.Input
	case v.Op == ir.OpConcat:
		mayWrap := func(part *ir.Value) bool {
			t := c.known(part)
			return !c.fromData(part) && (t == nil || slices.ContainsFunc(t.Floats(), math.Signbit))
		}
		is = slices.ContainsFunc(v.Args, c.fromData) && !slices.ContainsFunc(v.Args, mayWrap)
	case v.Op == ir.OpCast || v.Op.Class() == ir.View:
		is = c.fromData(v.Args[0])
	}
	c.isData[v] = is
	return is
}

// wrapped counts indices into an axis of n from the start. It refuses a constant one that is out of range.
func (c *call) wrapped(indices *ir.Value, n int) (_ *ir.Value, inRange bool) {
	if !indices.DType.IsInt() {
		ir.Fail("indices are %v; they must be integers", indices.Type)
	}
	if c.fromData(indices) {
		return indices, false
	}
	if constant := c.folder.Fold(indices); constant != nil && constant.Within(0, n) {
		return indices, true
	}
	negative := true
	if t := c.known(indices); t != nil {
		negative, inRange = false, true
		for i := range t.Size() {
			index := int(t.Int(i))
			if index < -n || index >= n {
				ir.Fail("index %d is outside an axis of %d; if it is a position, the sequence is longer than the model allows", index, n)
			}
			negative = negative || index < 0
		}
	}
	if negative {
		indices = c.Select(c.below(indices, 0), c.plus(indices, float64(n)), indices)
	}
	return indices, inRange
}

// known computes indices if they are constant and not too many. Otherwise it returns nil.
func (c *call) known(indices *ir.Value) *ir.Tensor {
	if indices.Size() > maxChecked {
		return nil
	}
	t, _ := c.folder.Value(indices)
	return t
}

// positions is wrapped for indices that arithmetic will follow. The result is i64, and in range.
func (c *call) positions(indices *ir.Value, n int) *ir.Value {
	indices, inRange := c.wrapped(indices, n)
	if inRange {
		return c.Cast(indices, ir.I64)
	}
	return c.limited(indices, n)
}

// limited leaves indices in [0, n) as they are. It is a gather, because the compiler has the indices
// of every gather checked.
func (c *call) limited(indices *ir.Value, n int) *ir.Value { return c.Gather(c.count(n), indices) }

// take gathers along any axis.
func (c *call) take(x *ir.Value, axis int, indices *ir.Value) *ir.Value {
	rows, r := c.Gather(c.moveAxis(x, axis, 0), indices), indices.Rank()
	return c.Transpose(rows, slices.Concat(ir.AxisRange(r, r+axis), ir.AxisRange(0, r), ir.AxisRange(r+axis, rows.Rank()))...)
}

func gather(c *call) *ir.Value {
	x := c.in(0)
	axis := c.axisAttr(x, 0)
	indices, inRange := c.wrapped(c.in(1), x.Shape[axis])
	if inRange && indices.Size() == 1 { // a slice, whose gradient needs no scatter
		one := c.pickExtents(c.Narrow(x, axis, int(c.known(indices).Int(0)), 1))
		return c.Reshape(one, slices.Concat(x.Shape[:axis], indices.Shape, x.Shape[axis+1:])...)
	}
	rows := c.take(x, axis, indices)
	if padding, ok := c.paddingRow(x, indices, axis); ok {
		return c.Select(c.addAxes(c.equals(indices, float64(padding)), -1), c.Op(ir.OpDetach, rows), rows)
	}
	return rows
}

// paddingRow is the row of an embedding that gets no gradient, if it has one. TorchScript does not note it, but
// PyTorch starts that row, and no other, at zero.
func (c *call) paddingRow(table, indices *ir.Value, axis int) (row int, ok bool) {
	switch {
	case axis != 0 || table.Rank() != 2:
		return 0, false
	case c.traced.op == "embedding":
		row = int(c.traced.number(2, "padding_idx", -1))
		return row, row >= 0
	case !c.torchScript || c.options.Inference || !table.LoadsParam() || c.folder.IsConstant(indices) || table.Dim(0) < 2:
		return 0, false
	}
	var zeroRows []int
	width, zeros := table.Dim(1), 0
	_, err := weights.Contains(weights.As(table.Global.Init, ir.F32), func(i int, x float64) bool {
		if i%width == 0 {
			zeros = 0
		}
		if math.Float64bits(x) == 0 {
			if zeros++; zeros == width {
				zeroRows = append(zeroRows, i/width)
			}
		}
		return len(zeroRows) > 1
	})
	if err != nil {
		ir.Fail("%w", err)
	}
	if len(zeroRows) != 1 {
		return 0, false
	}
	c.warn("TorchScript does not record padding_idx; row %d of %q is all zeros, so it is taken for that row, and is not trained", zeroRows[0], table.Global.Name)
	return zeroRows[0], true
}

// elementRows views x as a vector, and numbers the elements that GatherElements or ScatterElements picks.
func (c *call) elementRows(x, indices *ir.Value, axis int) (table, rows *ir.Value) {
	if indices.Rank() != x.Rank() {
		ir.Fail("indices of %v need as many axes as %v", indices.Type, x.Type)
	}
	strides := x.Shape.Strides()
	rows = c.times(c.positions(indices, x.Shape[axis]), float64(strides[axis]))
	for _, other := range otherAxes(x.Rank(), axis) {
		if indices.Shape[other] > x.Shape[other] {
			ir.Fail("indices of %v are longer than %v on axis %d", indices.Type, x.Type, other)
		}
		rows = c.Add(rows, c.times(c.Iota(rows.Type, other), float64(strides[other])))
	}
	return c.Reshape(x, x.Size()), rows
}

// tupleRows merges the axes of x that GatherND or ScatterND indexes, and numbers the rows it picks.
// The first batch axes of x and of indices run together.
func (c *call) tupleRows(x, indices *ir.Value, batch int) (table, rows *ir.Value) {
	depth, last := indices.Dim(-1), indices.Rank()-1
	if batch < 0 || batch > last || batch+depth > x.Rank() || !x.Shape[:batch].Equal(indices.Shape[:batch]) {
		ir.Fail("indices of %v with %d batch axes do not fit %v", indices.Type, batch, x.Type)
	}
	indexed, rowType := x.Shape[:batch+depth], ir.TypeOf(ir.I64, indices.Shape[:last]...)
	for axis, n := range indexed {
		var position *ir.Value
		if axis < batch {
			position = c.Iota(rowType, axis)
		} else {
			position = c.positions(c.Reshape(c.column(indices, axis-batch), rowType.Shape...), n)
		}
		if rows != nil {
			position = c.Add(c.times(rows, float64(n)), position)
		}
		rows = position
	}
	if rows == nil {
		rows = c.Full(rowType, 0)
	}
	return c.Reshape(x, slices.Concat([]int{indexed.Size()}, x.Shape[len(indexed):])...), rows
}

// column is one of each tuple of indices. That of x[arange(n), i] is then known to be a constant.
func (c *call) column(tuples *ir.Value, i int) *ir.Value {
	wide := func(part *ir.Value) bool { return part.Dim(-1) != 1 }
	if tuples.Op == ir.OpConcat && tuples.Axis == tuples.Rank()-1 && !slices.ContainsFunc(tuples.Args, wide) {
		return tuples.Args[i]
	}
	return c.Narrow(tuples, -1, i, 1)
}

func gatherElements(c *call) *ir.Value {
	return c.Gather(c.elementRows(c.in(0), c.in(1), c.axisAttr(c.in(0), 0)))
}

func gatherND(c *call) *ir.Value {
	return c.Gather(c.tupleRows(c.in(0), c.in(1), c.intAttr("batch_dims", 0)))
}

func scatterElements(c *call) *ir.Value {
	return c.scatter(c.elementRows(c.in(0), c.in(1), c.axisAttr(c.in(0), 0)))
}
func scatterND(c *call) *ir.Value { return c.scatter(c.tupleRows(c.in(0), c.in(1), 0)) }

// scatter writes operand 2 to some rows of a table, and gives it back the shape of operand 0.
func (c *call) scatter(table, rows *ir.Value) *ir.Value {
	x, updates := c.in(0), c.in(2)
	if x.DType == ir.Bool {
		table, updates = c.Cast(table, ir.I32), c.Cast(updates, ir.I32)
	}
	if c.choice("reduction", "none", "add") == "add" {
		table = c.Op(ir.OpScatterAdd, table, rows, updates)
	} else {
		// ONNX leaves repeated indices undefined. Their mean is right when they all write one value.
		sums := c.Op(ir.OpScatterAdd, c.Full(table.Type, 0), rows, updates)
		writes := c.Op(ir.OpScatterAdd, c.Full(ir.TypeOf(table.DType, table.Dim(0)), 0), rows, c.Full(ir.TypeOf(table.DType, rows.Shape...), 1))
		writes = c.addAxes(writes, ir.AxisRange(1, table.Rank())...)
		// The exporter writes scatter_reduce's mean as such a scatter, and forgets that it counts what was there.
		if c.traced.op == "scatter_reduce" && c.traced.arg(4, "reduce") == "mean" && c.traced.kwargs["include_self"] != "False" {
			sums, writes = c.Add(sums, table), c.plus(writes, 1)
		}
		table = c.Select(c.above(writes, 0), c.Div(sums, c.Op(ir.OpMax, writes, c.Like(writes, 1))), table)
	}
	return c.Reshape(c.Cast(table, x.DType), x.Shape...)
}

func oneHot(c *call) *ir.Value {
	indices, depth, values := c.Cast(c.in(0), ir.I64), int(c.scalar(1).Int(0)), c.in(2)
	if !values.Shape.Equal(ir.Shape{2}) {
		ir.Fail("the values are %v; they must be a pair, off and on", values.Type)
	}
	if c.fromData(indices) {
		indices = c.positions(indices, depth)
	} else { // an index out of range is allowed, and turns nothing on
		indices = c.Select(c.below(indices, 0), c.plus(indices, float64(depth)), indices)
	}
	hot := c.Op(ir.OpEq, c.addAxes(indices, -1), c.count(depth))
	return c.moveAxis(c.Select(hot, c.Narrow(values, 0, 1, 1), c.Narrow(values, 0, 0, 1)), -1, c.intAttr("axis", -1))
}
