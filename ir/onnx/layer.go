package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// alongAxis converts an op that the IR applies to the last axis.
func alongAxis(rowwise func(*call, *ir.Value) *ir.Value) converter {
	return func(c *call) *ir.Value {
		axis := c.intAttr("axis", -1)
		return c.moveAxis(rowwise(c, c.moveAxis(c.in(0), axis, -1)), -1, axis)
	}
}

func (c *call) logSoftmax(x *ir.Value) *ir.Value { return c.Op(ir.OpLogSoftmax, x) }

// epsilon reads the attributes that every norm has.
func (c *call) epsilon() float64 {
	c.precision("stash_type")
	return c.floatAttr("epsilon", 1e-5)
}

// precision reads an attribute that names the float type of an op's inner sums.
func (c *call) precision(name string) {
	e := elementType(c.intAttr(name, int(typeFloat)))
	if !e.isFloat() {
		ir.Fail("%s is %v, which is not a float type", name, e)
	}
	c.noteWidened(e)
}

// affine multiplies by a scale and adds a bias, which may be nil.
func (c *call) affine(x, scale, bias *ir.Value) *ir.Value {
	y := c.Mul(x, scale)
	if bias != nil {
		y = c.Add(y, bias)
	}
	return c.Broadcast(y, x.Shape) // refuses a scale or a bias that is larger than x
}

func layerNorm(c *call) *ir.Value {
	x := c.in(0)
	axis := c.axisAttr(x, -1)
	rows := c.asRows(x, axis)
	norm := c.LayerNorm(rows, c.epsilon())
	if c.wants(1) || c.wants(2) {
		shape := slices.Concat(x.Shape[:axis], ones(x.Rank()-axis))
		_, factor := c.NormParts(norm)
		c.set(1, c.Reshape(c.Mean(rows, -1), shape...))
		c.set(2, c.Reshape(factor, shape...))
	}
	return c.affine(c.Reshape(norm, x.Shape...), c.in(1), c.optional(2))
}

func rmsNorm(c *call) *ir.Value {
	x := c.in(0)
	return c.affine(c.Reshape(c.RMSNorm(c.asRows(x, c.axisAttr(x, -1)), c.epsilon()), x.Shape...), c.in(1), nil)
}

func groupNorm(c *call) *ir.Value {
	groups := int(c.required("num_groups", kindInt).integer)
	return c.scaleChannels(c.normInGroups(c.in(0), groups, c.epsilon()), groups)
}

// normInGroups normalises [batch, channels, ...] over each group of channels.
func (c *call) normInGroups(x *ir.Value, groups int, epsilon float64) *ir.Value {
	if channels := x.Dim(1); groups < 1 || channels%groups != 0 {
		ir.Fail("%d channels do not divide into %d groups", channels, groups)
	}
	return c.Reshape(c.LayerNorm(c.Reshape(x, x.Dim(0), groups, x.Shape[1:].Size()/groups), epsilon), x.Shape...)
}

// scaleChannels applies operands 1 and 2, which have a number for each channel or, before opset 21, for each group.
func (c *call) scaleChannels(x *ir.Value, groups int) *ir.Value {
	channels := x.Dim(1)
	perChannel := func(v *ir.Value) *ir.Value {
		if v.Shape.Equal(ir.Shape{groups}) {
			v = c.repeat(v, 0, 1, channels/groups)
		}
		return c.Reshape(v, ir.Shape(ones(x.Rank()-1)).With(0, channels)...)
	}
	return c.affine(x, perChannel(c.in(1)), perChannel(c.in(2)))
}

func lpNorm(c *call) *ir.Value {
	x, measure := c.in(0), c.normL2
	if c.intChoice("p", 2, 1) == 1 {
		measure = c.normL1
	}
	norm := measure(x, c.axisAttr(x, -1))
	return c.Div(x, c.Select(c.equals(norm, 0), c.Like(norm, 1), norm))
}
