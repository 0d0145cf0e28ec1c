package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// Loss is a loss to attach to a model's first output.
type Loss string

// The losses.
const (
	LossInGraph  Loss = ""              // the first output is the loss already
	CrossEntropy Loss = "cross_entropy" // against classes or their probabilities
	CausalLM     Loss = "causal_lm"     // position t predicts the label at t+1
	MSE          Loss = "mse"
	BCE          Loss = "bce" // binary cross-entropy of each logit, against a label from 0 to 1
	// OutputGradient leaves the loss to the caller, who gives each backward pass the first output's gradient.
	OutputGradient Loss = "output_gradient"
	// NoLoss is for a job that only predicts, so that its data needs no labels.
	NoLoss Loss = "none"
)

// Labels names the input that an attached loss compares the output with.
const Labels = "labels"

// Globals that carry the loss from this pass to autodiff and the optimizer.
const (
	objective  = "objective"      // control: the scalar to differentiate
	lossSum    = "loss_sum"       // control: summed over the step, as gradients are
	labelCount = "label_count"    // control: likewise
	correctSum = "correct_sum"    // control: likewise, for a classifier
	gradedSum  = "graded_sum"     // control: likewise
	passCount  = "pass_count"     // control: likewise, but on this rank alone
	capacity   = "label_capacity" // constant: the count if every label of the global batch counted
)

// attachLoss adds the loss, and the objective that autodiff starts from: this rank's mean over a
// step, times the loss scale if there is one.
//
// The loss is the mean over the counted labels of the global batch, a number that no micro-batch
// knows. So the objective divides by the capacity for labels, the real count is accumulated beside
// the gradients, and the optimizer corrects by the ratio of the two. A loss in the model has a
// capacity of 1, and its count is the weight that [maskPadding] gave it.
func attachLoss(c *compilation) {
	b := c.extend(ir.Model)
	outputs := c.modelOutputs()
	for _, in := range c.WithRole(ir.Input) {
		if in.Rank() == 0 || in.Shape[0] != c.Strategy.MicroBatch {
			refuse("%v is %v, but the micro-batch is %d; its first axis must count samples, so set train_micro_batch_size_per_gpu to match",
				in, in.Type, c.Strategy.MicroBatch)
		}
	}
	c.checkKeptOutputs()
	l := lossBuilder{c, b, outputs[0]}
	sum, count, slots := l.build(storedTo(b.Func, outputs[0]))
	sum = l.penalize(sum, count)

	slots = c.labelCapacity(slots * c.Strategy.Accumulation)
	divisor := slots
	if c.Strategy.Reproducible.On { // the global batch's mean, which no plan changes
		divisor *= c.Strategy.Replicas()
	}
	goal := b.Scale(sum, 1/float64(divisor))
	if c.Strategy.LossScale.Initial != 0 {
		goal = b.Mul(goal, b.Load(c.control(program.Scale, ir.F32)))
	}
	b.Store(c.control(objective, ir.F32), goal)
	if c.Loss == OutputGradient {
		sum = b.Like(sum, 0) // it has no meaning, and no value until the gradient is given
	}
	b.Store(c.control(program.Loss, ir.F32), b.Div(sum, nonzero(b, count)))
	b.Store(c.control(program.Count, ir.F32), count)
	l.accumulate(lossSum, sum)
	l.accumulate(labelCount, count)
	if c.countsPasses() {
		l.accumulate(passCount, b.Like(count, 1))
	}
	b.Func.Prune()
}

// labelCapacity is how many labels a replica's step has room for. One update serves every entry point, so the main one's counts.
func (c *compilation) labelCapacity(own int) int {
	if c.Loss == OutputGradient {
		return own
	}
	g := c.Declare(ir.Constant, capacity, ir.TypeOf(ir.F32))
	if c.isMain() {
		g.Init = ir.TensorOf(g.Type, own*c.Strategy.Replicas())
		return own
	}
	return int(g.Literal().Float(0)) / c.Strategy.Replicas()
}

// countsPasses reports whether the gradient depends on how many passes a step has. A pipeline's steps are all alike.
func (c *compilation) countsPasses() bool {
	return c.Loss == LossInGraph && c.Strategy.Pipeline.Stages <= 1
}

func (c *compilation) checkKeptOutputs() {
	var names []string
	for _, view := range c.entries() {
		names = append(names, namesOf(view.WithRole(ir.Output))...)
	}
	for _, name := range c.Outputs {
		if !slices.Contains(names, name) {
			refuse("the model has no output %q to keep; it has %s", name, show.Names(names))
		}
	}
}

// nonzero is a count to divide by: 1 in place of 0.
func nonzero(b *ir.Builder, count *ir.Value) *ir.Value {
	return b.Select(b.Op(ir.OpEq, count, b.Like(count, 0)), b.Like(count, 1), count)
}

type lossBuilder struct {
	c *compilation
	*ir.Builder
	output *ir.Global
}

// accumulate adds a micro-batch's term to one of the step's tallies.
func (l lossBuilder) accumulate(name string, term *ir.Value) {
	tally := l.c.tally(name, ir.TypeOf(ir.F32))
	l.Store(tally, l.Add(l.Load(tally), term))
}

// build returns the summed loss of a micro-batch, how many terms it has, and how many it could have.
func (l lossBuilder) build(y *ir.Value) (sum, count *ir.Value, slots int) {
	if l.c.Loss == NoLoss {
		return l.Scalar(ir.F32, 0), l.Scalar(ir.F32, 0), 1
	}
	if !y.DType.IsFloat() || y.Size() == 0 {
		refuse("the first output, %q, is %v; a loss needs floats, so export the model up to its logits", l.output.Name, y.Type)
	}
	y = l.Cast(y, ir.F32)
	switch l.c.Loss {
	case LossInGraph:
		if y.Size() != 1 {
			refuse("the first output, %q, is %v and not a scalar loss; attach one with %v %s, %s, %s or %s",
				l.output.Name, y.Type, option.Loss, CrossEntropy, CausalLM, MSE, BCE)
		}
		l.measureOwnLoss(y)
		weight := l.Like(y, 1)
		if g := l.c.Global(ir.Control, lossWeight); g != nil {
			weight = l.c.takeStore(l.Func, g)
		}
		return l.Mul(l.Reshape(y), weight), weight, 1
	case OutputGradient:
		return l.Total(l.Mul(y, l.Load(l.c.Declare(ir.Cotangent, l.output.Name, y.Type)))), l.Like(y, 1), 1
	case CrossEntropy:
		l.requireShape(y, y.Rank() >= 2, "[batch, ..., classes]")
		logits, moved := l.classesLast(y)
		if given := l.c.LabelShape; len(given) > 0 && slices.Equal(given[1:], y.Shape[1:]) && logits.Dim(-1) > 1 {
			probabilities := l.Load(l.labels(y.Type))
			if moved {
				probabilities = l.ChannelsLast(probabilities)
			}
			return l.softCrossEntropy(logits, probabilities)
		}
		labels := l.ignorePadding(l.classLabels(logits))
		sum, count, slots = l.crossEntropy(logits, labels)
		l.measure(logits, labels)
		return sum, count, slots
	case CausalLM:
		l.requireShape(y, y.Rank() == 3 && y.Dim(1) > 1, "[batch, at least 2 positions, vocabulary]")
		return l.crossEntropy(y, l.ignorePadding(l.nextTokens(y)))
	case MSE:
		l.requireShape(y, y.Rank() >= 1, "[batch, ...]")
		miss := l.Where(l.realRows(y.Shape), l.Sub(y, l.Load(l.labels(y.Type))))
		return l.Total(l.Mul(miss, miss)), l.realCount(y.Shape), y.Size()
	case BCE:
		l.requireShape(y, y.Rank() >= 1, "[batch, ...]")
		return l.binaryCrossEntropy(l.beneathSigmoid(y))
	}
	refuse("unknown loss %q; use %s, %s, %s or %s", l.c.Loss, CrossEntropy, CausalLM, MSE, BCE)
	return nil, nil, 0
}

func (l lossBuilder) requireShape(y *ir.Value, ok bool, want string) {
	if !ok || y.Dim(0) != l.c.Strategy.MicroBatch {
		refuse("%v %s needs a first output of %s with a batch of %d, and %q is %v; choose another loss, or none if that output is the loss",
			option.Loss, l.c.Loss, want, l.c.Strategy.MicroBatch, l.output.Name, y.Type)
	}
}

// labels returns the model's own input of labels if it has one, and otherwise adds one.
func (l lossBuilder) labels(t ir.Type) *ir.Global {
	g := l.c.Global(ir.Input, Labels)
	if g == nil {
		g = l.c.Declare(ir.Input, Labels, t)
		g.LossOnly = true
	}
	if !g.Shape.Equal(t.Shape) || g.DType != t.DType && (!g.DType.IsInt() || !t.DType.IsInt()) {
		refuse("%v %s needs labels of %v, but the model's own input %q is %v; rename that input, or leave %[1]v out",
			option.Loss, l.c.Loss, t, Labels, g.Type)
	}
	return g
}

func (l lossBuilder) classLabels(logits *ir.Value) *ir.Value {
	g := l.labels(ir.Type{DType: ir.I64, Shape: logits.Shape[:logits.Rank()-1]})
	limitInput(g, logits.Dim(-1), true)
	return l.Load(g)
}

// nextTokens shifts the labels and not the logits, which are far larger.
func (l lossBuilder) nextTokens(logits *ir.Value) *ir.Value {
	labels, length := l.classLabels(logits), logits.Dim(1)
	tokens := slices.DeleteFunc(l.c.WithRole(ir.Input), func(g *ir.Global) bool {
		return g == labels.Global || !g.DType.IsInt() || !g.Shape.Equal(labels.Shape)
	})
	// A mask has the same type as the tokens, but indexes no table.
	if i := slices.IndexFunc(tokens, func(g *ir.Global) bool { return g.Limit > 0 }); len(tokens) > 0 {
		labels.Global.Default = tokens[max(i, 0)].Name
	}
	l.c.Facts.Tokens = cmp.Or(l.c.Facts.Tokens, length)
	last := l.Full(ir.TypeOf(labels.DType, logits.Dim(0), 1), ir.IgnoreLabel)
	return l.Concat(1, l.Narrow(labels, 1, 1, length-1), last)
}

func (l lossBuilder) ignorePadding(labels *ir.Value) *ir.Value {
	return l.Select(l.realRows(labels.Shape), labels, l.Like(labels, ir.IgnoreLabel))
}

func (l lossBuilder) crossEntropy(logits, labels *ir.Value) (sum, count *ir.Value, slots int) {
	return l.Total(l.CrossEntropy(logits, labels)), l.Total(l.Cast(l.Counted(labels), ir.F32)), labels.Size()
}

// softCrossEntropy is -Σ p·log softmax(logits) for each row. A class of probability 0 may have a logit of -inf.
func (l lossBuilder) softCrossEntropy(logits, probabilities *ir.Value) (sum, count *ir.Value, slots int) {
	rows := logits.Shape[:logits.Rank()-1]
	counted := l.Op(ir.OpAnd, l.realRows(logits.Shape), l.Op(ir.OpNe, probabilities, l.Like(logits, 0)))
	terms := l.Where(counted, l.Mul(probabilities, l.Op(ir.OpLogSoftmax, logits)))
	l.gradeClasses(logits, l.ignorePadding(l.Cast(argmax(l.Builder, probabilities), ir.I32)))
	return l.Op(ir.OpNeg, l.Total(terms)), l.realCount(rows), rows.Size()
}

// binaryCrossEntropy is x·([x > 0] - y) + log(1 + exp(-|x|)) for each logit x and label y, in which nothing overflows.
// Both terms take the same side of 0, so the gradient is sigmoid(x) - y there too.
func (l lossBuilder) binaryCrossEntropy(logits *ir.Value) (sum, count *ir.Value, slots int) {
	labels := l.labels(logits.Type)
	labels.Limit = 2
	real, one := l.realRows(logits.Shape), l.Like(logits, 1)
	x, y := l.Where(real, logits), l.Load(labels)
	positive := l.Op(ir.OpLt, l.Like(x, 0), x)
	tail := l.Op(ir.OpExp, l.Select(positive, l.Op(ir.OpNeg, x), x))
	rounded := l.Add(one, tail)
	lost := l.Op(ir.OpDetach, l.Div(l.Sub(tail, l.Sub(rounded, one)), rounded)) // what that sum rounded away, which is all of a small loss
	terms := l.Add(l.Mul(x, l.Sub(l.Cast(positive, ir.F32), y)), l.Add(l.Op(ir.OpLog, rounded), lost))

	count = l.realCount(x.Shape)
	agree := l.Op(ir.OpAnd, real, l.Op(ir.OpEq, positive, l.Op(ir.OpLt, l.Like(y, 0.5), y)))
	l.grade(l.Total(l.Cast(agree, ir.F32)), count)
	return l.Total(l.Where(real, terms)), count, x.Size()
}

// beneathSigmoid is the logits of an output. A model that ends in a sigmoid would otherwise get it twice.
func (l lossBuilder) beneathSigmoid(y *ir.Value) *ir.Value {
	v := y
	for v.Op == ir.OpReshape || v.Op == ir.OpCast {
		v = v.Args[0]
	}
	if v.Op != ir.OpLogistic {
		return y
	}
	l.c.warn("output %q ends in a sigmoid, so %s takes the logits before it", l.output.Name, BCE)
	return l.Reshape(l.Cast(v.Args[0], ir.F32), y.Shape...)
}

// realCount counts the elements of a shape that are not padding.
func (l lossBuilder) realCount(shape ir.Shape) *ir.Value {
	return l.Scale(l.Total(l.Cast(l.realRows(shape), ir.F32)), float64(shape[1:].Size()))
}

// realRows is false for the rows that only pad a short batch. It broadcasts to shape.
func (l lossBuilder) realRows(shape ir.Shape) *ir.Value {
	column := ir.Shape(slices.Repeat([]int{1}, len(shape))).With(0, shape[0])
	return l.Op(ir.OpLt, l.Iota(ir.Type{DType: ir.I32, Shape: column}, 0), l.Load(l.c.control(program.Samples, ir.I32)))
}
