package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file is the part of the loss pass that finds what to report beside the loss. A language model's perplexity follows
// from the loss. A classifier's accuracy takes two more tallies, which travel in the collective that sums the loss.

// measure adds the metrics of a cross-entropy. Accuracy would cost a language model two more passes over its largest tensor.
func (l lossBuilder) measure(logits, labels *ir.Value) {
	predictsTokens := l.predictsTokens(logits)
	if l.c.Facts.Perplexity = predictsTokens; !predictsTokens || logits.Dim(-1) < manyClasses {
		l.gradeClasses(logits, labels)
	}
}

// measureOwnLoss is measure for a loss in the model, if that has one cross-entropy, against labels from the data.
func (l lossBuilder) measureOwnLoss(loss *ir.Value) {
	reached := l.Func.Upstream((*ir.Value).PassesGradient, loss)
	terms := slices.DeleteFunc(slices.Clone(l.Func.Values), func(v *ir.Value) bool { return v.Op != ir.OpCrossEntropy || !reached[v] })
	if len(terms) != 1 {
		return
	}
	switch logits, labels := terms[0].Args[0], terms[0].Args[1]; {
	case l.predictsTokens(logits):
		l.c.Facts.Perplexity = l.isMeanOf(loss, terms[0])
	case !hasManyClasses(terms[0]) && l.keepsSampleOrder(labels):
		bySample := l.Reshape(labels, l.c.Strategy.MicroBatch, labels.Size()/l.c.Strategy.MicroBatch)
		l.gradeClasses(l.Cast(logits, ir.F32), l.Reshape(l.ignorePadding(bySample), labels.Shape...))
	}
}

// predictsTokens reports whether there are logits for each position of a sample, over a vocabulary: very many classes,
// or as many as the largest table that the model looks its input up in has rows.
func (l lossBuilder) predictsTokens(logits *ir.Value) bool {
	vocabulary, classes := 0, logits.Dim(-1)
	fromData := l.Func.Downstream(loadsInput, nil)
	for _, v := range l.Func.Values {
		if v.Op == ir.OpGather && weightBeneath(v.Args[0]) != nil && fromData[v.Args[1]] {
			vocabulary = max(vocabulary, v.Args[0].Dim(0))
		}
	}
	return logits.Size() > l.c.Strategy.MicroBatch*classes && (classes >= manyClasses || classes == vocabulary)
}

// isMeanOf reports whether a loss is the sum of some terms over a count from the data.
func (l lossBuilder) isMeanOf(loss, terms *ir.Value) bool {
	beneathSums := func(v *ir.Value) *ir.Value {
		for {
			switch v.Op {
			case ir.OpReshape, ir.OpCast, ir.OpReduceSum:
				v = v.Args[0]
			case ir.OpSelect: // the mask of padding
				v = v.Args[1]
			default:
				return v
			}
		}
	}
	mean := beneathSums(loss)
	return mean.Op == ir.OpDiv && mean.Size() == 1 && beneathSums(mean.Args[0]) == terms && l.Func.Downstream(loadsInput, nil)[mean.Args[1]]
}

func loadsInput(v *ir.Value) bool { return v.Op == ir.OpLoad && v.Global.Role == ir.Input }

// keepsSampleOrder reports whether labels come from the data with each sample's together, and the samples in order.
func (l lossBuilder) keepsSampleOrder(labels *ir.Value) bool {
	fromData, reached := l.Func.Downstream(loadsInput, nil), l.Func.Upstream(nil, labels)
	hasRows := func(v *ir.Value) bool { return v.Rank() > 0 && v.Dim(0) == l.c.Strategy.MicroBatch }
	return fromData[labels] && !slices.ContainsFunc(l.Func.Values, func(v *ir.Value) bool {
		switch {
		case !reached[v] || !fromData[v] || loadsInput(v) || v.Op == ir.OpReshape:
			return false
		case v.Op == ir.OpSlice:
			return !hasRows(v) || !hasRows(v.Args[0])
		}
		return v.Op.Class() != ir.Elementwise || slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return fromData[arg] && !arg.Shape.Equal(v.Shape) })
	})
}

func (l lossBuilder) gradeClasses(logits, labels *ir.Value) {
	l.grade(countCorrect(l.Builder, logits, labels), l.Total(l.Cast(l.Counted(labels), ir.F32)))
}

// grade records how many of a micro-batch's labels the model predicted, and of how many.
func (l lossBuilder) grade(correct, graded *ir.Value) {
	l.c.Facts.Accuracy = true
	l.Store(l.c.control(program.Correct, ir.F32), correct)
	l.Store(l.c.control(program.Graded, ir.F32), graded)
	l.accumulate(correctSum, correct)
	l.accumulate(gradedSum, graded)
}

// countCorrect counts the labels that are their row's likeliest class. [ir.IgnoreLabel] never is.
func countCorrect(b *ir.Builder, logits, labels *ir.Value) *ir.Value {
	return b.Total(b.Cast(b.Op(ir.OpEq, argmax(b, logits), b.Cast(labels, ir.F32)), ir.F32))
}

// argmax is the first position of each row's maximum, as a float.
func argmax(b *ir.Builder, x *ir.Value) *ir.Value {
	n := b.Like(x, float64(x.Dim(-1)))
	fromEnd := b.Sub(n, b.Cast(b.Iota(ir.TypeOf(ir.I32, x.Dim(-1)), 0), x.DType))
	first := b.Reduce(ir.OpReduceMax, b.Where(b.Op(ir.OpEq, x, b.Reduce(ir.OpReduceMax, x, -1)), fromEnd), -1)
	return b.Reshape(b.Sub(n, first), x.Shape[:x.Rank()-1]...)
}

// gradedLoss finds the cross-entropy that f also grades, and the count of its correct labels. Both are nil if there is none.
func gradedLoss(f *ir.Func) (loss, correct *ir.Value) {
	at := slices.IndexFunc(f.Values, func(v *ir.Value) bool {
		return v.Op == ir.OpStore && v.Global.Role == ir.Control && v.Global.Name == program.Correct
	})
	if at < 0 {
		return nil, nil
	}
	correct = f.Values[at].Args[0]
	read := f.Upstream(nil, correct)
	for _, v := range f.Values {
		if v.Op == ir.OpCrossEntropy && !read[v] && read[v.Args[0]] && read[v.Args[1]] {
			return v, correct
		}
	}
	return nil, nil
}
