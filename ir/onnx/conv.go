package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// geometry is the attributes that convolutions and pools share, with an entry for each extent of the image.
type geometry struct {
	taps, steps, dilations []int
	before, after          []int
	autoPad                string
}

func (c *call) geometry(x *ir.Value, taps []int) geometry {
	n := x.Rank() - 2
	if n < 1 || n > 3 {
		ir.Fail("the input is %v; it must be [batch, channels] and 1 to 3 more axes", x.Type)
	}
	pads := c.extentsAttr("pads", make([]int, 2*n), 0)
	g := geometry{
		taps: c.extentsAttr("kernel_shape", taps, 1), steps: c.extentsAttr("strides", ones(n), 1), dilations: c.extentsAttr("dilations", ones(n), 1),
		before: pads[:n], after: pads[n:], autoPad: c.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
	}
	if len(g.taps) != n {
		ir.Fail("a kernel of %v does not suit %v", g.taps, x.Type)
	}
	return g
}

// extentsAttr reads a list as long as its default. Its numbers are small enough to multiply.
func (c *call) extentsAttr(name string, absent []int, least int) []int {
	const most = 1 << 22
	list := c.intsAttr(name, absent)
	if len(list) != len(absent) || slices.ContainsFunc(list, func(n int) bool { return n < least || n > most }) {
		ir.Fail("%s is %v; it must be %d numbers from %d to %d", name, list, len(absent), least, most)
	}
	return list
}

// reach is how much of extent i one window covers.
func (g geometry) reach(i int) int { return (g.taps[i]-1)*g.dilations[i] + 1 }

func (g geometry) same() bool { return g.autoPad == "SAME_UPPER" || g.autoPad == "SAME_LOWER" }

// share pads both ends of extent i alike. Only SAME_UPPER has the odd one at the end.
func (g geometry) share(i, padding int) {
	if g.autoPad != "SAME_UPPER" {
		g.before[i] = (padding + 1) >> 1
	} else {
		g.before[i] = padding >> 1
	}
	g.after[i] = padding - g.before[i]
}

func (g geometry) sweep(i, positions int) ir.Sweep {
	return ir.Sweep{Start: -g.before[i], Step: g.steps[i], Dilation: g.dilations[i], Positions: positions, Taps: g.taps[i]}
}

// sweeps fits windows to the extents of an image. With ceil, the last may hang over the padding, but not start in it.
func (g geometry) sweeps(image ir.Shape, ceil bool) (sweeps []ir.Sweep) {
	for i, n := range image {
		step := g.steps[i]
		if g.same() {
			g.share(i, max((n-1)/step*step+g.reach(i)-n, 0))
		}
		room := g.before[i] + n + g.after[i] - g.reach(i)
		if ceil && g.autoPad == "NOTSET" {
			room = min(room+step-1, max(room, g.before[i]+n-1))
		}
		if room < 0 {
			ir.Fail("a window that covers %d does not fit in an extent of %d; use larger inputs", g.reach(i), n)
		}
		sweeps = append(sweeps, g.sweep(i, room/step+1))
	}
	return sweeps
}

// kernel reads the weights and the geometry of a convolution.
func (c *call) kernel(x *ir.Value) (*ir.Value, geometry) {
	w := c.in(1)
	if w.Rank() != x.Rank() || w.Rank() < 3 {
		ir.Fail("weights of %v do not suit %v", w.Type, x.Type)
	}
	g := c.geometry(x, w.Shape[2:])
	if !w.Shape[2:].Equal(g.taps) {
		ir.Fail("kernel_shape is %v, but the weights are %v", g.taps, w.Type)
	}
	return w, g
}

func conv(c *call) *ir.Value {
	x := c.in(0)
	w, g := c.kernel(x)
	if groups := c.intAttr("group", 1); groups < 1 || x.Dim(1)/groups != w.Dim(1) {
		ir.Fail("weights of %v in %d groups do not suit %v", w.Type, groups, x.Type)
	}
	return c.biased(c.Conv(c.ChannelsLast(x), w, g.sweeps(x.Shape[2:], false)))
}

func convTranspose(c *call) *ir.Value {
	x := c.in(0)
	w, g := c.kernel(x)
	extra, wanted := c.extentsAttr("output_padding", make([]int, len(g.taps)), 0), c.intsAttr("output_shape", nil)
	if wanted != nil && len(checked(wanted)) != len(g.taps) {
		ir.Fail("output_shape is %v; it must be %d numbers", wanted, len(g.taps))
	}
	image, sweeps := ir.Shape{x.Dim(0)}, []ir.Sweep{}
	for i, n := range x.Shape[2:] {
		whole := (n-1)*g.steps[i] + g.reach(i) + extra[i]
		extent := whole - g.before[i] - g.after[i]
		switch {
		case wanted != nil:
			extent = wanted[i]
		case g.same():
			extent = n * g.steps[i]
		}
		if wanted != nil || g.same() {
			g.share(i, max(whole-extent, 0))
		}
		image, sweeps = append(image, extent), append(sweeps, g.sweep(i, n))
	}
	channels := checked(ir.Shape{w.Dim(1), c.intAttr("group", 1)}).Size()
	return c.biased(c.ConvTranspose(c.ChannelsLast(x), w, sweeps, append(image, channels)))
}

// biased finishes a convolution, whose channels come last.
func (c *call) biased(y *ir.Value) *ir.Value {
	if bias := c.optional(2); bias != nil {
		if !bias.Shape.Equal(ir.Shape{y.Dim(-1)}) {
			ir.Fail("%d channels need one bias each, not %v", y.Dim(-1), bias.Type)
		}
		y = c.Add(y, bias)
	}
	return c.ChannelsFirst(y)
}
