package onnx

import (
	"math"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// drop is dropout at any rate up to 1.
func (c *call) drop(x *ir.Value, rate float64) *ir.Value {
	if rate == 1 {
		return c.Op(ir.OpIfTraining, c.Scale(x, 0), x)
	}
	return c.Dropout(x, rate)
}

func dropout(c *call) *ir.Value {
	x, given, rate := c.in(0), c.optional(1), 0.0
	if c.optional(2) != nil && c.scalar(2).Int(0) != 0 {
		if rate = 0.5; given != nil {
			rate = c.scalar(1).Float(0)
		}
	}
	if rate == 0 {
		c.attribute("seed", kindInt)
	}
	c.refuseSeed()
	y := c.drop(x, rate)
	c.dropouts[c.traced.name] = y != x
	if c.wants(1) && y != x && y.Op == ir.OpDropout { // the same stream draws the same numbers
		c.set(1, c.above(c.Emit(ir.Value{Op: ir.OpDropout, Args: []*ir.Value{c.Full(x.Type, 1)}, Attrs: y.Attrs}), 0))
	} else {
		c.set(1, c.Full(ir.TypeOf(ir.Bool, x.Shape...), 1-rate))
	}
	return y
}

func (c *call) refuseSeed() {
	if c.attributes["seed"] != nil {
		ir.Fail("attribute \"seed\" is not supported, since one seed decides all of a run's random numbers; export without it")
	}
}

// draw is uniform in [0, 1), and shaped as operand 0 or else by the attribute "shape".
func (c *call) draw() *ir.Value {
	c.refuseSeed()
	if len(c.operands) == 0 {
		shape := c.intsAttr("shape", nil)
		c.operands, c.read = []*object{{tensor: c.Full(ir.TypeOf(ir.F32, checked(shape)...), 0)}}, []bool{true}
	}
	return c.drawLike(c.in(0))
}

func (c *call) drawLike(x *ir.Value) *ir.Value {
	if x.Rank() == 0 {
		return c.Uniform(nil)
	}
	return c.RowsLike(c.Uniform(x.Shape), x, 0)
}

// noise gives evaluation the mean of a draw, if its module is known to draw nothing then.
func (c *call) noise(drawn *ir.Value, mean float64) *ir.Value {
	c.precision("dtype")
	if _, rests := c.facts.drawsInEvaluation(c.node); rests {
		return c.Op(ir.OpIfTraining, drawn, c.Full(drawn.Type, mean))
	}
	return drawn
}

func randomUniform(c *call) *ir.Value {
	low, high := c.floatAttr("low", 0), c.floatAttr("high", 1)
	return c.noise(c.plus(c.times(c.draw(), high-low), low), (low+high)/2)
}

// randomNormal is the Box–Muller transform: √(-2 ln(1 - u))·cos 2πv.
func randomNormal(c *call) *ir.Value {
	u, v, mean := c.draw(), c.draw(), c.floatAttr("mean", 0)
	radius := c.Op(ir.OpSqrt, c.Scale(c.Op(ir.OpLog, c.Sub(c.Like(u, 1), u)), -2))
	standard := c.Mul(radius, c.Op(ir.OpCos, c.Scale(v, 2*math.Pi)))
	return c.noise(c.plus(c.times(standard, c.floatAttr("scale", 1)), mean), mean)
}

func bernoulli(c *call) *ir.Value {
	dtype := c.in(0).DType
	if a := c.attribute("dtype", kindInt); a != nil {
		dtype = elementType(a.integer).dtype()
	}
	return c.Cast(c.Op(ir.OpLt, c.draw(), c.in(0)), dtype)
}

// multinomial counts the classes whose cumulative probability is below a draw.
func multinomial(c *call) *ir.Value {
	logits, samples := c.in(0), c.intAttr("sample_size", 1)
	if logits.Rank() != 2 {
		ir.Fail("%v is not [batch, classes]", logits.Type)
	}
	if samples > 1 && c.traced.op == "multinomial" && !c.traced.flag(2, "replacement") {
		ir.Fail("multinomial without replacement is not supported; take the topk of the log-probabilities plus Gumbel noise")
	}
	c.refuseSeed()
	cumulative := c.addAxes(c.prefixSums(c.Softmax(c.detach(logits)), 1, false), 1)
	draws := c.RowsLike(c.Uniform(checked(ir.Shape{logits.Dim(0), samples, 1})), logits, 0)
	draws = c.Mul(draws, c.Narrow(cumulative, 2, logits.Dim(1)-1, 1)) // the total has been rounded
	passed := c.Cast(c.Op(ir.OpLe, cumulative, draws), elementType(c.intAttr("dtype", int(typeInt32))).dtype())
	return c.dropAxes(c.Op(ir.OpMin, c.Sum(passed, 2), c.Like(passed, float64(logits.Dim(1)-1))), 2)
}

// keepMask is a mask of zeros and ones with a constant probability, as in stochastic depth and Dropout2d. In evaluation
// it is replaced by that probability, which cancels the layer's own scaling, so that the layer does nothing.
type keepMask struct {
	draw        *node
	probability string
}

// findKeepMasks finds Bernoulli(p), Cast(Less(draw, p)) and Floor(Add(draw, p)), by their last nodes.
func findKeepMasks(g *graph) map[*node]keepMask {
	producers, scalars := map[string]*node{}, map[string]bool{}
	for _, t := range g.initializers {
		scalars[t.name] = t.shape.Size() == 1
	}
	producer := func(name string, ops ...string) *node {
		if n := producers[name]; n != nil && slices.Contains(ops, n.op.String()) {
			return n
		}
		return nil
	}
	constant := func(name string) bool {
		for n := producer(name, "Cast", "CastLike", "Expand", "Identity"); n != nil && len(n.inputs) > 0; n = producer(name, "Cast", "CastLike", "Expand", "Identity") {
			name = n.inputs[0]
		}
		return scalars[name] || producer(name, "Constant", "ConstantOfShape") != nil
	}
	isDraw := func(name string) bool {
		n := producer(name, "RandomUniformLike", "RandomUniform")
		return n != nil && !slices.ContainsFunc(n.attributes, func(a *attribute) bool { return a.name == "low" && a.float != 0 || a.name == "high" && a.float != 1 })
	}
	masks := map[*node]keepMask{}
	for _, n := range g.nodes {
		if len(n.inputs) > 0 {
			less, sum := producer(n.inputs[0], "Less"), producer(n.inputs[0], "Add")
			switch op := n.op.String(); {
			case op == "Bernoulli" && constant(n.inputs[0]):
				masks[n] = keepMask{n, n.inputs[0]}
			case castsToFloat(n) && less != nil && len(less.inputs) == 2 && isDraw(less.inputs[0]) && constant(less.inputs[1]):
				masks[n] = keepMask{producers[less.inputs[0]], less.inputs[1]}
			case op == "Floor" && sum != nil && len(sum.inputs) == 2:
				if i := slices.IndexFunc(sum.inputs, isDraw); i >= 0 && constant(sum.inputs[1-i]) {
					masks[n] = keepMask{producers[sum.inputs[i]], sum.inputs[1-i]}
				}
			}
		}
		for _, name := range n.outputs {
			if producers[name] == nil && !slices.Contains(n.inputs, name) {
				producers[name] = n
			}
		}
	}
	return masks
}

// trainingMasks finds the masks that are for training alone.
func (im *importer) trainingMasks(g *graph) map[*node]keepMask {
	masks := findKeepMasks(g)
	for _, n := range g.nodes {
		if mask, ok := masks[n]; !ok {
			continue
		} else if draws, _ := im.facts.drawsInEvaluation(mask.draw); draws { // as a masked autoencoder's does
			delete(masks, n)
		} else if im.options.Inference && strings.HasSuffix(n.class(), "AlphaDropout") {
			ir.Fail("%v: no constant mask undoes an alpha dropout; export the model after model.eval(), and give that your weights with %v", n, option.Weights)
		}
	}
	return masks
}

func castsToFloat(n *node) bool {
	toFloat := func(a *attribute) bool { return a.name == "to" && elementType(a.integer).isFloat() }
	return n.op.String() == "CastLike" || n.op.String() == "Cast" && slices.ContainsFunc(n.attributes, toFloat)
}
