package onnx

import "github.com/dscc-dev/dscc/ir"

func softmaxCrossEntropy(c *call) *ir.Value {
	logits, smoothing := c.moveAxis(c.in(0), min(1, c.in(0).Rank()-1), -1), 0.0
	if c.wants(1) {
		c.set(1, c.moveAxis(c.logSoftmax(logits), -1, 1))
	}
	if c.traced.op == "cross_entropy_loss" {
		smoothing = c.traced.number(5, "label_smoothing", 0)
	}
	if c.in(1).DType.IsFloat() {
		return c.softLoss(logits, smoothing)
	}
	losses, shares, counted := c.classLoss(logits, c.CrossEntropy)
	if smoothing != 0 { // that share of each label is spread over all classes
		spread := c.Where(counted, c.weightedLogLoss(logits, c.Like(logits, smoothing/float64(logits.Dim(-1)))))
		losses = c.Add(c.Scale(losses, 1-smoothing), spread)
	}
	return c.reduceLoss(losses, c.Total(shares))
}

// softLoss is for labels that are probabilities. ONNX has no such loss, but the exporter writes the node anyway.
func (c *call) softLoss(logits *ir.Value, smoothing float64) *ir.Value {
	c.intAttr("ignore_index", 0) // which applies only to classes
	labels := c.moveAxis(c.in(1), min(1, logits.Rank()-1), -1)
	losses := c.weightedLogLoss(logits, c.plus(c.times(labels, 1-smoothing), smoothing/float64(logits.Dim(-1))))
	return c.reduceLoss(losses, c.Like(losses, float64(losses.Size())))
}

// weightedLogLoss is -Σ p·w·log softmax(logits) for each row, where w is any class weights.
func (c *call) weightedLogLoss(logits, p *ir.Value) *ir.Value {
	if weights := c.classWeights(logits); weights != nil {
		p = c.Mul(p, weights)
	}
	return c.Op(ir.OpNeg, c.dropAxes(c.Sum(c.Mul(p, c.logSoftmax(logits)), -1), logits.Rank()-1))
}

func negativeLogLikelihood(c *call) *ir.Value {
	scores, rowLoss := c.moveAxis(c.in(0), 1, -1), c.negativePicked
	if scores.Op == ir.OpLogSoftmax {
		scores, rowLoss = scores.Args[0], c.CrossEntropy
	}
	losses, shares, _ := c.classLoss(scores, rowLoss)
	return c.reduceLoss(losses, c.Total(shares))
}

func (c *call) negativePicked(scores, labels *ir.Value) *ir.Value {
	if !labels.Shape.Equal(scores.Shape[:scores.Rank()-1]) {
		ir.Fail("%v needs one label for each row, not %v", scores.Type, labels.Type)
	}
	counted, classes := c.Counted(labels), scores.Dim(-1)
	picked := c.Sum(c.Where(c.OneHot(c.limited(c.Where(counted, labels), classes), classes), scores), -1)
	return c.Where(counted, c.Op(ir.OpNeg, c.Reshape(picked, labels.Shape...)))
}

// classLoss weighs the loss of each row of scores, which is zero for [ir.IgnoreLabel], and gives each row's weight.
func (c *call) classLoss(scores *ir.Value, rowLoss func(scores, labels *ir.Value) *ir.Value) (losses, shares, counted *ir.Value) {
	labels := c.in(1)
	if ignored := c.intAttr("ignore_index", ir.IgnoreLabel); ignored != ir.IgnoreLabel {
		labels = c.Select(c.equals(labels, float64(ignored)), c.Like(labels, ir.IgnoreLabel), labels)
	}
	losses, counted = rowLoss(scores, labels), c.Counted(labels)
	weights := c.classWeights(scores)
	if weights == nil {
		return losses, c.Cast(counted, ir.F32), counted
	}
	shares = c.Where(counted, c.Gather(weights, c.Where(counted, labels)))
	return c.Mul(losses, shares), shares, counted
}

func (c *call) classWeights(scores *ir.Value) *ir.Value {
	weights := c.optional(2)
	if weights != nil && !weights.Shape.Equal(ir.Shape{scores.Dim(-1)}) {
		ir.Fail("%d classes need one weight each, not %v", scores.Dim(-1), weights.Type)
	}
	return weights
}

func (c *call) reduceLoss(losses *ir.Value, count *ir.Value) *ir.Value {
	switch c.choice("reduction", "mean", "sum", "none") {
	case "mean":
		return c.Div(c.Total(losses), count)
	case "sum":
		return c.Total(losses)
	}
	return losses
}
