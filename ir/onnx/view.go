package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

func ones(n int) []int { return slices.Repeat([]int{1}, n) }

// bound counts a position on an axis of n from the start, and keeps it within [low, high].
func bound(position, n, low, high int) int {
	if position < 0 {
		position += n
	}
	return min(max(position, low), high)
}

// otherAxes lists, in order, the axes that are not among those given.
func otherAxes(rank int, axes ...int) []int {
	return slices.DeleteFunc(ir.AxisRange(0, rank), func(axis int) bool { return slices.Contains(axes, axis) })
}

// extents lists the extents of some axes of x.
func extents(x *ir.Value, axes []int) ir.Shape {
	shape := make(ir.Shape, len(axes))
	for i, axis := range axes {
		shape[i] = x.Shape[axis]
	}
	return shape
}

// dropAxes removes axes of extent 1.
func (c *call) dropAxes(x *ir.Value, axes ...int) *ir.Value {
	for _, axis := range axes {
		if x.Shape[axis] != 1 {
			ir.Fail("axis %d of %v cannot be removed: its extent is not 1", axis, x.Type)
		}
	}
	return c.Reshape(x, extents(x, otherAxes(x.Rank(), axes...))...)
}

// addAxes inserts axes of extent 1, at these positions in the result.
func (c *call) addAxes(x *ir.Value, axes ...int) *ir.Value {
	shape := checked(ones(x.Rank() + len(axes)))
	for i, axis := range otherAxes(len(shape), axesOf(axes, len(shape))...) {
		shape[axis] = x.Shape[i]
	}
	return c.Reshape(x, shape...)
}

// moveAxis puts one axis in another position, and keeps the order of the rest. It looks through a
// transpose, so that a move there and back leaves nothing behind.
func (c *call) moveAxis(x *ir.Value, from, to int) *ir.Value {
	from, to = axisOf(from, x.Rank()), axisOf(to, x.Rank())
	axes := slices.Insert(otherAxes(x.Rank(), from), to, from)
	if x.Op == ir.OpTranspose && from != to {
		for i, axis := range axes {
			axes[i] = x.Axes[axis]
		}
		x = x.Args[0]
	}
	return c.Transpose(x, axes...)
}

// asRows joins the axes from first on into one.
func (c *call) asRows(x *ir.Value, first int) *ir.Value {
	return c.Reshape(x, append(slices.Clone(x.Shape[:first]), x.Shape[first:].Size())...)
}

// stride keeps n positions of one axis, from first on, step apart.
func (c *call) stride(x *ir.Value, axis, first, step, n int) *ir.Value {
	return c.Slice(x, make(ir.Shape, x.Rank()).With(axis, first), ir.Shape(ones(x.Rank())).With(axis, step), x.Shape.With(axis, n))
}

func reshape(c *call) *ir.Value {
	x, shape := c.in(0), ir.Shape(c.ints(1))
	if !c.flag("allowzero") {
		for axis, n := range shape {
			if n == 0 {
				shape[axis] = x.Dim(axis)
			}
		}
	}
	if free := slices.Index(shape, -1); free >= 0 {
		rest := checked(shape.With(free, 1)).Size()
		if rest == 0 || x.Size()%rest != 0 {
			ir.Fail("%v cannot take the shape %v", x.Type, shape)
		}
		shape[free] = x.Size() / rest
	}
	if checked(shape).Size() != x.Size() {
		ir.Fail("%v cannot take the shape %v; if the export fixed a size that should vary, use that size or export again", x.Type, shape)
	}
	return c.Reshape(x, shape...)
}

func flatten(c *call) *ir.Value {
	x, axis := c.in(0), c.intAttr("axis", 1)
	if axis != x.Rank() {
		axis = axisOf(axis, x.Rank())
	}
	return c.Reshape(x, x.Shape[:axis].Size(), x.Shape[axis:].Size())
}

func squeeze(c *call) *ir.Value {
	x := c.in(0)
	units := slices.DeleteFunc(ir.AxisRange(0, x.Rank()), func(axis int) bool { return x.Shape[axis] != 1 })
	return c.dropAxes(x, axesOf(c.intsOr(1, units), x.Rank())...)
}

func unsqueeze(c *call) *ir.Value { return c.addAxes(c.in(0), c.ints(1)...) }

func transpose(c *call) *ir.Value {
	x := c.in(0)
	reversed := ir.AxisRange(0, x.Rank())
	slices.Reverse(reversed)
	return c.Transpose(x, axesOf(c.intsAttr("perm", reversed), x.Rank())...)
}

func expand(c *call) *ir.Value {
	x, wanted := c.in(0), checked(c.ints(1))
	shape, ok := ir.BroadcastShapes(x.Shape, wanted)
	if !ok {
		ir.Fail("%v does not stretch to %v", x.Type, wanted)
	}
	return c.stretch(x, shape, c.in(1))
}

func tile(c *call) *ir.Value {
	x, repeats := c.in(0), c.ints(1)
	if len(repeats) != x.Rank() {
		ir.Fail("%v needs one count for each axis, not %d", x.Type, len(repeats))
	}
	for axis, n := range repeats {
		x = c.repeat(x, axis, axis, n)
	}
	return x
}

// repeat makes an axis n times as long, by a new axis that it stretches and merges with it.
// At axis, the new one repeats the whole; at axis+1, it repeats each element.
func (c *call) repeat(x *ir.Value, axis, at, n int) *ir.Value {
	if n == 1 {
		return x
	}
	spread := c.addAxes(x, at)
	return c.Reshape(c.Broadcast(spread, spread.Shape.With(at, n)), x.Shape.With(axis, x.Shape[axis]*n)...)
}

func concat(c *call) *ir.Value { return c.join(int(c.required("axis", kindInt).integer), c.all()) }

// join leaves out empty parts, which PyTorch lets have any shape.
func (c *call) join(axis int, parts []*ir.Value) *ir.Value {
	filled := slices.DeleteFunc(slices.Clone(parts), func(part *ir.Value) bool { return part.Size() == 0 })
	switch len(filled) {
	case 0:
		return c.Concat(axis, parts...)
	case 1:
		axisOf(axis, filled[0].Rank())
		return filled[0]
	}
	return c.Concat(axis, filled...)
}

func slice(c *call) *ir.Value {
	x, starts, ends := c.in(0), c.ints(1), c.ints(2)
	axes, steps := axesOf(c.intsOr(3, ir.AxisRange(0, len(starts))), x.Rank()), c.intsOr(4, ones(len(starts)))
	if len(ends) != len(starts) || len(axes) != len(starts) || len(steps) != len(starts) || slices.Contains(steps, 0) {
		ir.Fail("each axis needs one start, one end and a step that is not zero")
	}
	start, step, shape := make([]int, x.Rank()), ones(x.Rank()), slices.Clone(x.Shape)
	for i, axis := range axes {
		n := x.Shape[axis]
		by := min(max(steps[i], -n-1), n+1) // a longer step takes one element too, and might overflow
		first, end, toward := bound(starts[i], n, 0, n), bound(ends[i], n, 0, n), 1
		if by < 0 {
			first, end, toward = bound(starts[i], n, 0, n-1), bound(ends[i], n, -1, n-1), -1
		}
		if shape[axis] = max((end-first+by-toward)/by, 0); shape[axis] > 0 {
			start[axis] = first
		}
		if shape[axis] > 1 {
			step[axis] = by
		}
	}
	if shape.Equal(x.Shape) && !slices.Contains(step, -1) {
		return x
	}
	return c.pickExtents(c.Slice(x, start, step, shape))
}

func split(c *call) *ir.Value {
	x, count := c.in(0), len(c.node.outputs)
	axis, sizes := c.axisAttr(x, 0), c.intsOr(1, nil)
	if c.intAttr("num_outputs", count) != count || count == 0 || sizes != nil && len(sizes) != count {
		ir.Fail("the number of parts is not the number of outputs, %d", count)
	}
	if sizes == nil {
		sizes = make([]int, count)
		copy(sizes, c.chunks(x.Shape[axis], max((x.Shape[axis]+count-1)/count, 1)))
	}
	for i, part := range c.cut(x, axis, sizes) {
		c.set(i, part)
	}
	return nil
}

// chunks divides n into parts of one size, but for a shorter last one.
func (c *call) chunks(n, size int) []int {
	if size < 1 {
		ir.Fail("cannot split into parts of %d", size)
	}
	c.reserve(n / size)
	sizes := slices.Repeat([]int{size}, n/size)
	if n%size != 0 {
		sizes = append(sizes, n%size)
	}
	return sizes
}

func (c *call) cut(x *ir.Value, axis int, sizes []int) []*ir.Value {
	parts, first := make([]*ir.Value, len(sizes)), 0
	for i, n := range sizes {
		parts[i] = c.Narrow(x, axis, first, n)
		first += n
	}
	if first != x.Shape[axis] {
		ir.Fail("parts that add up to %d do not cover axis %d of %v", first, axis, x.Type)
	}
	return parts
}

func pad(c *call) *ir.Value {
	x, pads, fill := c.in(0), c.ints(1), c.optional(2)
	axes, mode := axesOf(c.intsOr(3, ir.AxisRange(0, x.Rank())), x.Rank()), c.choice("mode", "constant", "edge", "reflect", "wrap")
	if len(pads) != 2*len(axes) || slices.ContainsFunc(pads, func(n int) bool { return n < -ir.MaxElements || n > ir.MaxElements }) {
		ir.Fail("each of %d axes needs two amounts, within the limit of %d", len(axes), ir.MaxElements)
	}
	start, shape := make([]int, x.Rank()), slices.Clone(x.Shape)
	for i, axis := range axes {
		before, after := pads[i], pads[len(axes)+i]
		start[axis], shape[axis] = max(before, 0), shape[axis]+before+after
		x = c.Narrow(x, axis, max(-before, 0), max(x.Shape[axis]+min(before, 0)+min(after, 0), 0)) // a negative amount crops
		if mode != "constant" && x.Shape[axis] != shape[axis] {
			x = c.take(x, axis, c.mirrored(mode, c.plus(c.count(shape[axis]), float64(-start[axis])), x.Shape[axis]))
		}
	}
	if x.Shape.Equal(shape) {
		return x
	}
	padded := c.Pad(x, start, ones(x.Rank()), shape)
	if fill == nil || fill.Size() == 0 {
		return padded
	}
	if k, ok := fill.Splat(); ok && k == 0 {
		return padded
	}
	inside := c.Pad(c.Full(ir.TypeOf(ir.Bool, x.Shape...), 1), start, ones(x.Rank()), shape)
	return c.Select(inside, padded, c.Reshape(fill))
}

// mirrored maps positions beyond the ends of an axis of n to those that a padding mode copies.
func (c *call) mirrored(mode string, positions *ir.Value, n int) *ir.Value {
	switch {
	case mode == "edge" || n == 1:
		return c.Op(ir.OpMin, c.Op(ir.OpMax, positions, c.Like(positions, 0)), c.Like(positions, float64(n-1)))
	case mode == "wrap":
		return c.floorMod(positions, c.Like(positions, float64(n)))
	}
	period := c.Like(positions, float64(2*(n-1)))
	phase := c.floorMod(positions, period)
	return c.Op(ir.OpMin, phase, c.Sub(period, phase))
}

func trilu(c *call) *ir.Value {
	x, k := c.in(0), 0.0
	if c.optional(1) != nil {
		k = c.scalar(1).Float(0)
	}
	diagonals := c.diagonals(x.Dim(-2), x.Dim(-1))
	if c.intAttr("upper", 1) != 0 {
		return c.Where(c.atLeast(diagonals, k), x)
	}
	return c.Where(c.atMost(diagonals, k), x)
}
