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

func instanceNorm(c *call) *ir.Value { return c.normInGroups(c.in(0).Dim(1)) }
func groupNorm(c *call) *ir.Value {
	return c.normInGroups(int(c.required("num_groups", kindInt).integer))
}

// normInGroups normalises [batch, channels, ...] over each group of channels.
func (c *call) normInGroups(groups int) *ir.Value {
	x := c.in(0)
	channels := x.Dim(1)
	if groups < 1 || channels%groups != 0 {
		ir.Fail("%d channels do not divide into %d groups", channels, groups)
	}
	perChannel := func(v *ir.Value) *ir.Value {
		if v.Shape.Equal(ir.Shape{groups}) { // as before opset 21
			v = c.repeat(v, 0, 1, channels/groups)
		}
		return c.Reshape(v, ir.Shape(ones(x.Rank()-1)).With(0, channels)...)
	}
	norm := c.LayerNorm(c.Reshape(x, x.Dim(0), groups, x.Shape[1:].Size()/groups), c.epsilon())
	return c.affine(c.Reshape(norm, x.Shape...), perChannel(c.in(1)), perChannel(c.in(2)))
}

func lpNorm(c *call) *ir.Value {
	x, measure := c.in(0), c.normL2
	if c.intChoice("p", 2, 1) == 1 {
		measure = c.normL1
	}
	norm := measure(x, c.axisAttr(x, -1))
	return c.Div(x, c.Select(c.equals(norm, 0), c.Like(norm, 1), norm))
}

func dropout(c *call) *ir.Value {
	x, given, rate := c.in(0), c.optional(1), 0.0
	seed := c.attribute("seed", kindInt)
	if c.optional(2) != nil && c.scalar(2).Int(0) != 0 {
		if rate = 0.5; given != nil {
			rate = c.scalar(1).Float(0)
		}
	}
	if seed != nil && rate != 0 {
		ir.Fail("attribute \"seed\" is not supported, since one seed decides all of a run's random numbers; export without it")
	}
	mask := ir.TypeOf(ir.Bool, x.Shape...)
	if rate == 0 || rate == 1 {
		c.set(1, c.Full(mask, 1-rate))
		if rate == 1 {
			return c.Scale(x, 0)
		}
		return x
	}
	y := c.Dropout(x, rate)
	if c.wants(1) { // the same stream draws the same numbers
		c.set(1, c.above(c.Emit(ir.Value{Op: ir.OpDropout, Args: []*ir.Value{c.Full(x.Type, 1)}, Attrs: y.Attrs}), 0))
	}
	return y
}

// bernoulli draws as dropout does. Evaluation gets its mean.
func bernoulli(c *call) *ir.Value {
	x := c.in(0)
	chances := c.constant(0).Floats()
	if len(slices.Compact(chances)) != 1 || !(0 < chances[0] && chances[0] <= 1) {
		ir.Fail("only one chance for all elements, above 0 and up to 1, is supported")
	}
	kept := c.Dropout(c.Full(x.Type, 1), 1-chances[0])
	return c.Op(ir.OpIfTraining, c.Cast(c.above(kept, 0), x.DType), x)
}

func softmaxCrossEntropy(c *call) *ir.Value {
	logits := c.moveAxis(c.in(0), 1, -1)
	if c.wants(1) {
		c.set(1, c.moveAxis(c.logSoftmax(logits), -1, 1))
	}
	return c.classLoss(logits, c.CrossEntropy)
}

func negativeLogLikelihood(c *call) *ir.Value {
	scores := c.moveAxis(c.in(0), 1, -1)
	if scores.Op == ir.OpLogSoftmax {
		return c.classLoss(scores.Args[0], c.CrossEntropy)
	}
	return c.classLoss(scores, func(scores, labels *ir.Value) *ir.Value {
		if !labels.Shape.Equal(scores.Shape[:scores.Rank()-1]) {
			ir.Fail("%v needs one label for each row, not %v", scores.Type, labels.Type)
		}
		counted, classes := c.Counted(labels), scores.Dim(-1)
		picked := c.Sum(c.Where(c.OneHot(c.limited(c.Where(counted, labels), classes), classes), scores), -1)
		return c.Where(counted, c.Op(ir.OpNeg, c.Reshape(picked, labels.Shape...)))
	})
}

// classLoss weighs and reduces the loss of each row of scores, which is zero for [ir.IgnoreLabel].
func (c *call) classLoss(scores *ir.Value, rowLoss func(scores, labels *ir.Value) *ir.Value) *ir.Value {
	labels := c.in(1)
	if ignored := c.intAttr("ignore_index", ir.IgnoreLabel); ignored != ir.IgnoreLabel {
		labels = c.Select(c.equals(labels, float64(ignored)), c.Like(labels, ir.IgnoreLabel), labels)
	}
	losses, counted := rowLoss(scores, labels), c.Counted(labels)
	shares := c.Cast(counted, ir.F32)
	if classWeights := c.optional(2); classWeights != nil {
		if !classWeights.Shape.Equal(ir.Shape{scores.Dim(-1)}) {
			ir.Fail("%d classes need one weight each, not %v", scores.Dim(-1), classWeights.Type)
		}
		shares = c.Where(counted, c.Gather(classWeights, c.Where(counted, labels)))
		losses = c.Mul(losses, shares)
	}
	switch c.choice("reduction", "mean", "sum", "none") {
	case "mean":
		return c.Div(c.Total(losses), c.Total(shares))
	case "sum":
		return c.Total(losses)
	}
	return losses
}
