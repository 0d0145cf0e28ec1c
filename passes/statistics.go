package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This file tells, of a value that is computed from all samples, whether it is a mean, and over which count.

// statistic describes a value that is computed from all samples of a micro-batch.
type statistic struct {
	kind statisticKind

	// Of a total, count is the sum beneath any clamp, epsilon or factor. Of a mean, it is the total that it was divided by.
	// It is nil where that is the number of samples.
	count *ir.Value
	// A total that is a bare sum has so many terms, over so many sample axes.
	terms, order int
	// Of a bare mean over the samples, sum is the total beneath it. Such a mean may stand for a count, as mask.mean() does.
	sum *ir.Value
	// Of a nonlinear statistic, shared is the count of all those that it comes from, if they have the same.
	shared *ir.Value
}

type statisticKind uint8

const (
	none      statisticKind = iota
	total                   // a sum over the samples, or their number
	mean                    // a total over a count, or a linear function of means over one count
	nonlinear               // any other
)

// asCount is the total that dividing by s amounts to dividing by.
func (s statistic) asCount() *ir.Value { return cmp.Or(s.sum, when(s.kind == total, s.count)) }

// summarize says what kind of statistic v is, apart from the sample axes that it keeps.
func (s *sampleFlow) summarize(v *ir.Value, m sampleMove) statistic {
	if v.Op == ir.OpResult {
		if start := v.Collective(); s.combined[start] != nil {
			return statistic{kind: nonlinear}
		}
		return s.statistics[v.Operands()[0]]
	}
	var from []statistic
	for _, x := range v.DataArgs() {
		if stat := s.statistics[x]; stat.kind != none {
			from = append(from, stat)
		}
	}
	switch {
	case m.combined != nil && from == nil && v.Op == ir.OpReduceSum:
		return statistic{kind: total, count: v, terms: v.Args[0].Size() / max(v.Size(), 1), order: len(m.combined[0])}
	case m.combined != nil && from == nil && (v.Op == ir.OpMatMul || v.Op == ir.OpScatterAdd):
		return statistic{kind: total, count: v}
	case m.combined != nil:
		return statistic{kind: nonlinear}
	case from == nil || v.DType == ir.Void:
		return statistic{}
	}
	return s.transform(v, from)
}

// transform gives the statistic that v makes of those among its operands.
func (s *sampleFlow) transform(v *ir.Value, from []statistic) statistic {
	stat, scaled := from[0], statistic{kind: from[0].kind, count: from[0].count, shared: from[0].shared}
	switch {
	case v.Op == ir.OpReshape, v.Op == ir.OpCast, v.Op == ir.OpDetach, v.Op == ir.OpCopy:
		return stat
	case v.Op == ir.OpReduceSum && stat.kind == total && stat.count != nil:
		return statistic{kind: total, count: v, terms: stat.terms * v.Args[0].Size() / max(v.Size(), 1), order: stat.order}
	case v.Op == ir.OpReduceSum && stat.count != nil: // a mean of means, each with its own count
	case s.dividesByTerms(v):
		return statistic{kind: mean, sum: s.statistics[v.Args[0]].asCount()}
	case s.dividesByCount(v):
		return statistic{kind: mean, count: s.statistics[v.Args[1]].asCount()}
	case stat.sum != nil && len(from) == 1 && (v.Op == ir.OpBroadcast || v.Op == ir.OpAdd && s.hasConstant(v.Args, epsilon)):
		return stat
	case len(from) == 1 && isLinear(v, s.statistics[v.Args[0]].kind != none):
		return scaled
	case stat.kind == total && (v.Op == ir.OpLt || v.Op == ir.OpLe || v.Op == ir.OpEq) && len(from) == 1: // on the way to a clamp
		return scaled
	case stat.kind == total && from[len(from)-1].kind == total && (v.Op == ir.OpMax || v.Op == ir.OpSelect) && s.hasConstant(v.Args[len(v.Args)-2:], 1): // it keeps a count from zero
		return scaled
	case (v.Op == ir.OpAdd || v.Op == ir.OpSub) && stat.kind == total && from[1].kind == total:
		return statistic{kind: total, count: when(stat.count != nil || from[1].count != nil, v)}
	case (v.Op == ir.OpAdd || v.Op == ir.OpSub) && stat.kind == mean && from[1].kind == mean && sameValue(stat.count, from[1].count):
		return scaled
	}
	return statistic{kind: nonlinear, shared: s.sharedCount(from)}
}

// epsilon is the most that a model adds to a share of its labels to keep it from zero.
const epsilon = 1e-3

// sharedCount finds the one count behind a guarded mean, such as where(n > 0, sum / n, 0).
func (s *sampleFlow) sharedCount(from []statistic) *ir.Value {
	count := cmp.Or(from[0].count, from[0].shared)
	differs := func(other statistic) bool { return !sameValue(count, cmp.Or(other.count, other.shared)) }
	return when(count != nil && !s.active[count] && !slices.ContainsFunc(from, differs), count)
}

// countOf is the count that v is a mean over, or that the means inside it are. It is nil for the number of samples.
func (s *sampleFlow) countOf(v *ir.Value) *ir.Value {
	if stat := s.statistics[v]; stat.kind == mean {
		return stat.count
	} else if !s.addsUp(v) {
		return stat.shared
	}
	return nil
}

// followDivisor finds a mean whose division comes before its sum, as in sum(x · mask / sum(mask)).
func (s *sampleFlow) followDivisor(v *ir.Value, stat statistic) statistic {
	if s.dividesEachByCount(v) {
		s.divisors[v] = s.statistics[v.Args[1]]
		return stat
	}
	args := v.DataArgs()
	isDivided := func(x *ir.Value) bool { return s.divisors[x].kind != none }
	at := slices.IndexFunc(args, isDivided)
	if at < 0 || slices.ContainsFunc(args[at+1:], isDivided) || v.Op == ir.OpAdd || v.Op == ir.OpSub || !isLinear(v, at == 0) && v.Op != ir.OpCast {
		return stat
	}
	if divisor := s.divisors[args[at]]; s.axes[v] == nil && stat.kind == divisor.kind && (stat.kind == total || stat.count == nil) {
		return statistic{kind: mean, count: divisor.asCount(), terms: stat.terms, order: stat.order}
	} else if stat.kind == none || stat.kind == total && s.axes[v] == nil {
		s.divisors[v] = divisor
	}
	return stat
}

// isLinear reports whether v is a linear function of one of its operands, which is the first or else another.
func isLinear(v *ir.Value, first bool) bool {
	switch v.Op {
	case ir.OpNeg, ir.OpAdd, ir.OpSub, ir.OpMul, ir.OpReduceSum, ir.OpMatMul:
		return true
	case ir.OpDiv, ir.OpGather:
		return first
	}
	return v.Op.Class() == ir.View
}

// dividesByTerms reports whether v is a sum over the samples, divided by a constant that counts its terms.
func (s *sampleFlow) dividesByTerms(v *ir.Value) bool {
	if v.Op != ir.OpDiv || s.statistics[v.Args[0]].terms == 0 || s.statistics[v.Args[1]].kind != none {
		return false
	}
	n, constant := v.Args[1].Splat()
	if known := s.folder.Fold(v.Args[1]); known != nil && known.Size() == 1 {
		n, constant = known.Tile.Float(0), true
	}
	return constant && float32(n) == float32(s.statistics[v.Args[0]].terms)
}

// dividesByCount reports whether v is one total over another that has no gradient, or likewise of two means over the samples.
func (s *sampleFlow) dividesByCount(v *ir.Value) bool {
	if v.Op != ir.OpDiv || s.active[v.Args[1]] {
		return false
	}
	x, n := s.statistics[v.Args[0]], s.statistics[v.Args[1]]
	return x.kind == total && n.kind == total || x.kind == mean && x.count == nil && n.sum != nil
}

// dividesEachByCount reports whether v divides what each sample has by one count, which has no gradient.
func (s *sampleFlow) dividesEachByCount(v *ir.Value) bool {
	if v.Op != ir.OpDiv || s.axes[v] == nil || s.active[v.Args[1]] || s.divisors[v.Args[0]].kind != none {
		return false
	}
	count := s.statistics[v.Args[1]].asCount()
	return count != nil && count.Size() == 1
}

// hasConstant reports whether one of some values is a number of at most some size.
func (s *sampleFlow) hasConstant(values []*ir.Value, most float64) bool {
	return slices.ContainsFunc(values, func(x *ir.Value) bool {
		if x.Size() != 1 {
			return false
		}
		t, err := s.folder.Value(x)
		return err == nil && math.Abs(t.Float(0)) <= most
	})
}

// sameValue reports whether two values, which may be nil, are computed in the same way from the same globals.
func sameValue(a, b *ir.Value) bool {
	equal := map[[2]*ir.Value]bool{}
	var same func(a, b *ir.Value) bool
	same = func(a, b *ir.Value) bool {
		if pair := [2]*ir.Value{a, b}; a != b && !equal[pair] {
			equal[pair] = a != nil && b != nil && a.Signature() == b.Signature() && slices.EqualFunc(a.Args, b.Args, same)
			return equal[pair]
		}
		return true
	}
	return same(a, b)
}
