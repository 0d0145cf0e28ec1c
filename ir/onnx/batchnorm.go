package onnx

import (
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// Operands that buffers.go adds to the nodes of norms.
const (
	meanOperand     = 3
	varianceOperand = 4
	batchesOperand  = 5 // of a batch norm with no momentum
)

// trainsNorm reports whether n is a batch norm in training mode. torch.export's node always says that it is not.
func trainsNorm(n *node) bool {
	flagged := slices.ContainsFunc(n.attributes, func(a *attribute) bool { return a.name == "training_mode" && a.integer != 0 })
	traced := strings.Contains(n.call.op, "batch_norm") && slices.Contains(n.call.args, "True")
	return flagged || traced || len(n.outputs) > 1 // before opset 14, the outputs told the mode
}

func batchNorm(c *call) *ir.Value {
	x, scale, bias := c.in(0), c.in(1), c.in(2)
	n := ir.BatchNorm{
		Mean: c.in(meanOperand), Variance: c.in(varianceOperand), Epsilon: c.floatAttr("epsilon", 1e-5), Momentum: 1 - c.floatAttr("momentum", 0.9),
		Unbiased: c.fromTorch, Sync: c.node.class() == "SyncBatchNorm",
	}
	if flagged := c.flag("training_mode"); !flagged && !trainsNorm(c.node) {
		if !c.facts.recorded() && !c.options.Inference {
			c.warn("a batch norm was exported in evaluation mode, so its statistics stay fixed; to update them, export after model.train()")
		}
		factor := c.Div(scale, c.Op(ir.OpSqrt, c.plus(n.Variance, n.Epsilon)))
		return c.affine(c.Sub(x, c.PerChannel(n.Mean, x)), c.PerChannel(factor, x), c.PerChannel(bias, x))
	}
	// A module that is called twice moves its statistics twice.
	n.Mean, n.Variance = c.latest(n.Mean), c.latest(n.Variance)
	if seen := c.optional(batchesOperand); seen != nil {
		n.Batches = c.plus(c.latest(seen), 1)
		c.update(seen, n.Batches)
	}
	y, mean, variance := c.BatchNorm(x, n)
	c.updateStatistic(c.in(meanOperand), mean)
	c.updateStatistic(c.in(varianceOperand), variance)
	c.set(1, mean)
	c.set(2, variance)
	return c.affine(y, c.PerChannel(scale, x), c.PerChannel(bias, x))
}

// updateStatistic stores a batch norm's next statistic. TorchScript lowers an instance norm to a batch norm
// of every sample's channels, whose statistics are the buffer repeated.
func (c *call) updateStatistic(old, next *ir.Value) {
	buffer := old
	for buffer.Op == ir.OpReshape || buffer.Op == ir.OpBroadcast {
		buffer = buffer.Args[0]
	}
	if buffer != old && buffer.Size() > 0 {
		next = c.Reshape(c.Mean(c.Reshape(next, next.Size()/buffer.Size(), buffer.Size()), 0), buffer.Shape...)
	}
	c.update(buffer, next)
}

// instanceNorm with running statistics moves them toward the mean of the samples' own, and evaluates with them.
func instanceNorm(c *call) *ir.Value {
	x, epsilon := c.in(0), c.epsilon()
	y := c.normInGroups(x, x.Dim(1), epsilon)
	if c.optional(meanOperand) != nil {
		rows, momentum := c.asRows(x, 2), c.traced.number(6, "momentum", 0.1)
		mean, n := c.Mean(rows, 2), float64(rows.Dim(2))
		variance := c.over(c.sumOfSquares(c.Sub(rows, mean), 2), max(n-1, 1))
		for i, own := range []*ir.Value{mean, variance} {
			running := c.in(meanOperand + i)
			c.update(running, c.Add(c.Scale(c.latest(running), 1-momentum), c.Scale(c.Reshape(c.Mean(own, 0), running.Shape...), momentum)))
		}
		spread := c.Op(ir.OpSqrt, c.plus(c.in(varianceOperand), epsilon))
		y = c.Op(ir.OpIfTraining, y, c.Div(c.Sub(x, c.PerChannel(c.in(meanOperand), x)), c.PerChannel(spread, x)))
	}
	return c.scaleChannels(y, x.Dim(1))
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
	if earlier := im.updates[v]; earlier != nil {
		im.Func.Values = slices.DeleteFunc(im.Func.Values, func(old *ir.Value) bool { return old == earlier })
	}
	im.updates[v] = im.Store(v.Global, next)
}
