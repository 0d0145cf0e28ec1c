package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// lossWeight is the control global that carries, to the loss pass, how much a loss in the model counts in its step.
// It is 1 for a micro-batch that has no padding and no ignored label.
const lossWeight = "loss_weight"

// realSamples is the control global that stands, until the global-loss pass, for which rows of the global batch are not padding.
const realSamples = "real_samples"

// maskPadding keeps the rows that fill out a short batch from every sum, maximum and softmax over samples, and makes
// each mean divide by the real rows. Where it cannot, the program takes only whole batches. It runs before fold, which
// would blur means into products, and it leaves no extent or rows_like behind.
//
//	div(reduce_sum(x), 8)  →  div(reduce_sum(select(lt(iota, samples), x, 0)), samples)
func maskPadding(c *compilation) {
	f, outputs, facts := c.Func(ir.Model), c.modelOutputs(), &c.Facts
	s, terms := c.findCoupling(c.builtBatch())
	loss := storedTo(f, outputs[0])
	if c.Strategy.GlobalLoss && s.batch > 1 && s.batch == c.globalBatch() && (s.coupling != "" || s.batch != c.Strategy.MicroBatch) {
		facts.GlobalLoss, s.coupling, terms = true, "", lossTerms{} // every count is then the global batch's own
	}
	c.checkCoupling(s)
	masks := s.unmaskable == "" && c.Loss != OutputGradient
	facts.Padding = masks && (c.isMain() || facts.Padding)
	facts.Coupling = cmp.Or(facts.Coupling, s.unmaskable, s.coupling)

	m := masker{sampleFlow: s, c: c, on: masks && len(c.WithRole(ir.Input)) > 0, rebuilt: map[*ir.Value]*ir.Value{}, real: map[*ir.Value]*ir.Value{}}
	m.fromData = f.Downstream(func(v *ir.Value) bool { return s.axes[v] != nil || s.statistics[v].kind != none }, nil)
	m.shared = f.Downstream(func(v *ir.Value) bool { return v.Op == ir.OpAllReduce }, nil)
	originals := slices.Clone(f.Values)
	f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		old := originals[0]
		m.Builder, originals = b, originals[1:]
		m.rebuilt[old] = m.rewrite(old, v)
		return m.rebuilt[old]
	})
	if c.Loss == LossInGraph {
		if m.Builder = c.extend(ir.Model); terms.counted != nil {
			m.weighTerms(terms, outputs[0])
		}
		m.Store(c.control(lossWeight, ir.F32), m.weight(loss))
	}
	f.Prune()
}

// builtBatch is the number of samples that the model was built for: the micro-batch, or for a global loss perhaps the global batch.
func (c *compilation) builtBatch() int {
	inputs := c.WithRole(ir.Input)
	differs := func(in *ir.Global) bool { return in.Rank() == 0 || in.Shape[0] != c.globalBatch() }
	if c.Strategy.GlobalLoss && len(inputs) > 0 && !slices.ContainsFunc(inputs, differs) {
		return c.globalBatch()
	}
	return c.Strategy.MicroBatch
}

// findCoupling follows a batch of samples to all that training depends on.
func (c *compilation) findCoupling(batch int) (s *sampleFlow, terms lossTerms) {
	f, outputs := c.Func(ir.Model), c.modelOutputs()
	var roots []*ir.Value
	for _, v := range f.Values {
		if v.Op == ir.OpStore && (v.Global.Role == ir.Buffer || v.Global == outputs[0] || v.Global == c.Global(ir.Control, ir.Penalty) || c.Loss == NoLoss) {
			roots = append(roots, v)
		}
	}
	s = followSamples(f, batch, c.Global(ir.Control, ir.Samples) != nil, roots)
	if c.Loss == LossInGraph {
		terms = s.findTerms(f, storedTo(f, outputs[0]))
	}
	for _, store := range roots {
		x := store.Args[0]
		s.useAsIs(x)
		switch stat := s.statistics[x]; {
		case store.Global.Role == ir.Buffer && (stat.kind != none || s.axes[x] != nil):
			s.coupling = cmp.Or(s.coupling, "each micro-batch updates "+store.Global.String())
		case stat.kind == total || stat.kind == nonlinear && !terms.exact:
			s.coupling = cmp.Or(s.coupling, "the loss is not a sum of means over samples or labels")
		}
	}
	return s, terms
}

// checkCoupling speaks up if samples meet only within their micro-batch, where the job wants more or seems to.
func (c *compilation) checkCoupling(s *sampleFlow) {
	switch batch := c.globalBatch(); {
	case s.batch >= batch || s.coupling == "" || c.Loss == NoLoss:
	case c.Strategy.GlobalLoss:
		refuse("dscc.global_loss needs the model for all %d samples of the global batch, since %s, and it is built for only %d; "+
			"give it a first axis of %[1]d or a dynamic one, or set train_batch_size to %[3]d", batch, s.coupling, s.batch)
	case s.compares != "":
		c.warn("%s, but only the %d of its micro-batch, so the loss depends on the ranks and the accumulation; "+
			"set dscc.global_loss to true for all %d of the batch", s.compares, s.batch, batch)
	}
}

type masker struct {
	*sampleFlow
	*ir.Builder
	c        *compilation
	on       bool
	fromData map[*ir.Value]bool
	shared   map[*ir.Value]bool      // depends on other ranks
	rebuilt  map[*ir.Value]*ir.Value // from the analysed values to the new ones
	real     map[*ir.Value]*ir.Value // likewise, for batch sizes that leave the padding out

	realRows, counted *ir.Value // of a global batch: which rows are samples, and how many
}

// rewrite emits v, which is old with rebuilt operands.
func (m *masker) rewrite(old, v *ir.Value) *ir.Value {
	if v.Op == ir.OpExtent || v.Op == ir.OpRowsLike {
		return m.Decompose(v)
	}
	if (m.dividesByCount(old) || m.dividesEachByCount(old)) && !m.folder.IsConstant(old.Args[1]) { // a count of zero has a sum of zero, and no weight
		v.Args[1] = nonzero(m.Builder, v.Args[1])
	}
	if !m.on {
		return m.Emit(*v)
	}
	for i, axes := range m.combined[old] {
		for _, a := range axes {
			v.Args[i] = m.mask(v.Args[i], a, neutral(v.Op))
		}
	}
	switch {
	case v.Op == ir.OpCast && v.DType.IsFloat() && m.batchSizes[old.Args[0]]:
		v.Args[0] = m.withoutPadding(old.Args[0])
	case m.dividesByTerms(old):
		v.Args[1] = m.shrink(v.Args[1], m.statistics[old.Args[0]].order)
	case v.Op == ir.OpAllReduce:
		for i, x := range v.Args {
			if m.fromData[old.Args[i]] {
				v.Args[i] = m.Where(m.hasSamples(), x)
			}
		}
	case v.Op == ir.OpStore && v.Global.Role == ir.Buffer && !m.shared[old]:
		v.Args[0] = m.Select(m.hasSamples(), v.Args[0], m.Load(v.Global))
	}
	return m.Emit(*v)
}

// neutral is the element that an op over samples takes no notice of. That of a softmax is finite, so that its
// logarithm times a gradient of zero is zero.
func neutral(op ir.Op) float64 {
	switch op {
	case ir.OpReduceMax:
		return math.Inf(-1)
	case ir.OpSoftmax, ir.OpLogSoftmax, ir.OpLogSumExp, ir.OpCrossEntropy:
		return -1e30
	}
	return 0
}

// isReal says which rows of the global batch are samples, since any of its micro-batches may be short. It costs a gather, so there is one.
func (m *masker) isReal() *ir.Value {
	if m.realRows == nil {
		m.realRows = m.Load(m.c.Declare(ir.Control, realSamples, ir.TypeOf(ir.Bool, m.batch)))
	}
	return m.realRows
}

func (m *masker) samples() *ir.Value {
	if !m.c.Facts.GlobalLoss {
		return m.Load(m.c.control(ir.Samples, ir.I32))
	} else if m.counted == nil { // likewise
		m.counted = m.Total(m.Cast(m.isReal(), ir.I32))
	}
	return m.counted
}

func (m *masker) hasSamples() *ir.Value { return m.Op(ir.OpLt, m.Scalar(ir.I32, 0), m.samples()) }

// rows is how many rows count. A micro-batch of nothing but padding counts its first, so that all its values are
// finite, and then has no weight.
func (m *masker) rows(dtype ir.DType) *ir.Value {
	return m.Cast(m.Op(ir.OpMax, m.samples(), m.Scalar(ir.I32, 1)), dtype)
}

// mask fills the padding along one sample axis of x.
func (m *masker) mask(x *ir.Value, a sampleAxis, fill float64) *ir.Value {
	if m.batch == 1 {
		return x
	}
	line := ir.Shape(slices.Repeat([]int{1}, x.Rank())).With(a.axis, x.Shape[a.axis])
	var isReal *ir.Value
	if n := line.Size(); m.c.Facts.GlobalLoss {
		isReal = m.Reshape(m.Broadcast(m.Reshape(m.isReal(), m.batch, 1), ir.Shape{n / (m.batch * a.inner), m.batch, a.inner}), line...)
	} else if n == m.batch {
		isReal = m.Op(ir.OpLt, m.Iota(ir.Type{DType: ir.I32, Shape: line}, a.axis), m.rows(ir.I32))
	} else { // the samples get an axis of their own, since a division would be folded into a table that grows with the batch
		runs := ir.TypeOf(ir.I32, (n-1)/(m.batch*a.inner)+1, m.batch, a.inner)
		isReal = m.Reshape(m.Narrow(m.Reshape(m.Op(ir.OpLt, m.Iota(runs, 1), m.rows(ir.I32)), runs.Size()), 0, 0, n), line...)
	}
	return m.Select(isReal, x, m.Like(x, fill))
}

// shrink takes the padding out of a number that has the micro-batch as a factor so many times.
func (m *masker) shrink(n *ir.Value, order int) *ir.Value {
	for i := 0; i < order && m.batch > 1; i++ {
		n = m.Mul(m.Div(n, m.Like(n, float64(m.batch))), m.rows(n.DType))
	}
	return n
}

// withoutPadding computes a batch size again, from the real rows.
func (m *masker) withoutPadding(old *ir.Value) *ir.Value {
	switch {
	case !m.batchSizes[old]:
		return m.rebuilt[old]
	case m.real[old] != nil:
	case old.Op == ir.OpExtent:
		m.real[old] = m.shrink(m.rebuilt[old], m.samplesAlong(old))
	case old.Op == ir.OpRowsLike:
		m.real[old] = m.withoutPadding(old.Args[0])
	default:
		dup := *old
		dup.Args = nil
		for _, arg := range old.Args {
			dup.Args = append(dup.Args, m.withoutPadding(arg))
		}
		m.real[old] = m.Emit(dup)
	}
	return m.real[old]
}

// weight is the share of its labels that a loss counts, if it is a mean over them, and otherwise the share of real rows.
// Weighted so, the means of the micro-batches average to the mean of the global batch.
func (m *masker) weight(loss *ir.Value) *ir.Value {
	one := m.Scalar(ir.F32, 1)
	if count := m.countOf(loss); count != nil && count.Size() == 1 {
		return m.Div(m.Reshape(m.labels(count)), m.Like(one, float64(max(m.statistics[count].terms, 1))))
	} else if m.on {
		return m.Div(m.Cast(m.samples(), ir.F32), m.Like(one, float64(m.batch)))
	}
	return one
}

// labels is the counts of a mean as floats, and 0 for a micro-batch of nothing but padding.
func (m *masker) labels(count *ir.Value) *ir.Value {
	n := m.Op(ir.OpAbs, m.Cast(m.rebuilt[count], ir.F32))
	if m.on {
		return m.Where(m.hasSamples(), n)
	}
	return n
}
