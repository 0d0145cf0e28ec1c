package onnx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

func batchNorm(c *call) *ir.Value {
	x, scale, bias := c.in(0), c.in(1), c.in(2)
	n := ir.BatchNorm{
		Mean: c.in(3), Variance: c.in(4), Epsilon: c.floatAttr("epsilon", 1e-5), Momentum: 1 - c.floatAttr("momentum", 0.9),
		Unbiased: c.fromTorch, // which the file cannot say
	}
	if !c.flag("training_mode") && !c.node.tracedInTraining() && len(c.node.outputs) == 1 { // before opset 14, the outputs told the mode
		c.warn("a batch norm was exported in evaluation mode, so its statistics stay fixed; to train them, export after model.train()")
		factor := c.Div(scale, c.Op(ir.OpSqrt, c.plus(n.Variance, n.Epsilon)))
		return c.affine(c.Sub(x, c.PerChannel(n.Mean, x)), c.PerChannel(factor, x), c.PerChannel(bias, x))
	}
	// A module that is called twice moves its statistics twice.
	n.Mean, n.Variance = c.latest(n.Mean), c.latest(n.Variance)
	y, mean, variance := c.BatchNorm(x, n)
	c.update(c.in(3), mean)
	c.update(c.in(4), variance)
	c.set(1, mean)
	c.set(2, variance)
	return c.affine(y, c.PerChannel(scale, x), c.PerChannel(bias, x))
}

// latest is v, or if v is a buffer that an earlier node has updated, its new value, which evaluation does not see.
func (im *importer) latest(v *ir.Value) *ir.Value {
	if store := im.updates[v]; store != nil {
		return im.Op(ir.OpIfTraining, store.Args[0], v)
	}
	return v
}

// update stores a buffer's next value. It ignores a statistic that is no buffer.
func (im *importer) update(v, next *ir.Value) {
	if v.Op != ir.OpLoad || v.Global.Role != ir.Buffer {
		return
	}
	im.Func.Values = slices.DeleteFunc(im.Func.Values, func(old *ir.Value) bool { return old == im.updates[v] })
	im.updates[v] = im.Store(v.Global, next)
}
