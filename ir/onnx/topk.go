package onnx

import (
	"math"
	"math/bits"

	"github.com/dscc-dev/dscc/ir"
)

// topK finds the positions without a gradient, and then looks the values up. Of equal elements the first wins.
func topK(c *call) *ir.Value {
	x, k := c.in(0), int(c.scalar(1).Int(0))
	axis := c.axisAttr(x, -1)
	c.flag("sorted") // the result always is
	n := x.Shape[axis]
	if k < 0 || k > n {
		ir.Fail("cannot take %d of %d elements", k, n)
	}
	keys := c.detach(c.moveAxis(x, axis, -1))
	if keys.DType.IsFloat() { // as in PyTorch, NaN is the greatest
		keys = c.Select(c.Op(ir.OpNe, keys, keys), c.Like(keys, math.Inf(1)), keys)
	}
	if c.intAttr("largest", 1) == 0 {
		keys = c.opposite(keys)
	}
	var positions *ir.Value
	if depth := bits.Len(uint(n - 1)); 0 < k && k <= depth*(depth+1)/2 {
		positions = c.selectGreatest(keys, k)
	} else {
		positions = c.Narrow(c.sortDescending(keys), -1, 0, k)
	}
	positions = c.moveAxis(positions, -1, axis)
	c.set(1, positions)
	return c.Gather(c.elementRows(x, positions, axis))
}

// lowest is below or equal to every element of x's type.
func (c *call) lowest(x *ir.Value) *ir.Value {
	if x.DType.IsFloat() {
		return c.Like(x, math.Inf(-1))
	}
	return c.Const(ir.TensorOf(ir.TypeOf(x.DType), int64(-1)<<(8*x.DType.Size()-1)))
}

// selectGreatest takes k rounds, each of which finds the greatest element that is left in each row.
func (c *call) selectGreatest(keys *ir.Value, k int) *ir.Value {
	last := keys.Rank() - 1
	positions, left := c.Iota(ir.TypeOf(ir.I64, keys.Shape...), last), c.Full(ir.TypeOf(ir.Bool, keys.Shape...), 1)
	var found []*ir.Value
	for range k {
		wins := c.Op(ir.OpAnd, left, c.Op(ir.OpEq, keys, c.greatest(c.Select(left, keys, c.lowest(keys)), last)))
		first := c.least(c.Select(wins, positions, c.Like(positions, float64(keys.Dim(-1)-1))), last)
		found, left = append(found, first), c.Op(ir.OpAnd, left, c.Op(ir.OpNe, positions, first))
	}
	return c.join(last, found)
}

// sortDescending gives the order of each row, by a bitonic network: (log₂ n)²/2 rounds of elementwise exchanges.
func (c *call) sortDescending(keys *ir.Value) *ir.Value {
	last, n := keys.Rank()-1, keys.Dim(-1)
	width := 1 << bits.Len(uint(max(n, 1)-1))
	shape := keys.Shape.With(last, width)
	keys = c.join(last, []*ir.Value{keys, c.Broadcast(c.lowest(keys), shape.With(last, width-n))})
	order, position := c.Iota(ir.TypeOf(ir.I64, shape...), last), c.count(width)
	even := func(unit int) *ir.Value {
		return c.equals(c.Op(ir.OpRem, c.over(position, float64(unit)), c.Like(position, 2)), 0)
	}
	for run := 2; run <= width; run *= 2 {
		for gap := run / 2; gap > 0; gap /= 2 {
			partner := func(x *ir.Value) *ir.Value {
				pairs := c.Reshape(x, append(shape.With(last, width/gap/2), 2, gap)...)
				return c.Reshape(c.stride(pairs, last+1, 1, -1, 2), shape...)
			}
			otherKeys, otherOrder := partner(keys), partner(order)
			ahead := c.Select(c.Op(ir.OpEq, keys, otherKeys), c.Op(ir.OpLt, order, otherOrder), c.Op(ir.OpLt, otherKeys, keys))
			stays := c.Op(ir.OpEq, ahead, c.Op(ir.OpEq, even(gap), even(run)))
			// Without the copies, fusion would work each round out again for every read of it.
			keys, order = c.Op(ir.OpCopy, c.Select(stays, keys, otherKeys)), c.Op(ir.OpCopy, c.Select(stays, order, otherOrder))
		}
	}
	return order
}
