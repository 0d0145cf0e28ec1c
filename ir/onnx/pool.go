package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// pool reduces the windows of an image one axis after another, which gives the same as all at once, for less work.
// The last axis goes first, so that among equal elements a maximum finds the first in row-major order.
func (c *call) pool(x *ir.Value, reduce func(x *ir.Value, axis int, s ir.Sweep, g geometry) *ir.Value) *ir.Value {
	g := c.geometry(x, make([]int, max(x.Rank()-2, 0)))
	sweeps := g.sweeps(x.Shape[2:], c.flag("ceil_mode"))
	x = c.ChannelsLast(x)
	for i, s := range slices.Backward(sweeps) {
		x = reduce(x, i+1, s, g)
	}
	return c.ChannelsFirst(x)
}

func maxPool(c *call) *ir.Value {
	c.intChoice("storage_order", 0, 1) // which concerns only the indices
	return c.pool(c.in(0), func(x *ir.Value, axis int, s ir.Sweep, _ geometry) *ir.Value { return c.MaxPool(x, axis, s) })
}

func averagePool(c *call) *ir.Value {
	countsPadding := c.flag("count_include_pad")
	return c.pool(c.in(0), func(x *ir.Value, axis int, s ir.Sweep, g geometry) *ir.Value {
		counted, extent := s, x.Shape[axis]
		switch {
		case countsPadding && c.fromTorch: // which does not count what ceil_mode adds, though ONNX does
			counted.Start, extent = 0, g.before[axis-1]+extent+g.after[axis-1]
		case countsPadding:
			counted.Start, extent = 0, s.Span()
		}
		line := c.Full(ir.TypeOf(x.DType, ir.Shape(ones(x.Rank())).With(axis, extent)...), 1)
		return c.Div(c.SumPool(x, axis, s), c.SumPool(line, axis, counted))
	})
}

func lpPool(c *call) *ir.Value {
	x := c.in(0)
	p := c.Like(x, float64(c.intAttr("p", 2)))
	sums := c.pool(c.Op(ir.OpPow, c.Op(ir.OpAbs, x), p), func(x *ir.Value, axis int, s ir.Sweep, _ geometry) *ir.Value {
		return c.SumPool(x, axis, s)
	})
	zero := c.equals(sums, 0) // is kept from the root, whose slope there is infinite
	return c.zeroWhere(zero, c.Op(ir.OpPow, c.Select(zero, c.Like(x, 1), sums), c.Div(c.Like(x, 1), p)))
}

func globalAveragePool(c *call) *ir.Value {
	return c.Mean(c.in(0), ir.AxisRange(2, c.in(0).Rank())...)
}

func globalMaxPool(c *call) *ir.Value {
	x := c.in(0)
	flat := c.Reshape(c.ChannelsLast(x), x.Dim(0), x.Shape[2:].Size(), x.Dim(1))
	greatest := c.MaxPool(flat, 1, ir.Sweep{Step: flat.Dim(1), Dilation: 1, Positions: 1, Taps: flat.Dim(1)})
	return c.Reshape(greatest, slices.Concat(x.Shape[:2], ones(x.Rank()-2))...)
}
