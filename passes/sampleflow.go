package passes

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/interp"
)

// sampleFlow follows the samples of a micro-batch through a model. A value has sample axes (sampleaxes.go), or is a
// statistic of the micro-batch, or does not depend on the data.
type sampleFlow struct {
	batch      int
	exact      bool // the model knows its batch size by its extents alone
	axes       map[*ir.Value][]sampleAxis
	combined   map[*ir.Value][][]sampleAxis
	statistics map[*ir.Value]statistic
	batchSizes map[*ir.Value]bool // the integers that are computed from the extent of a sample axis
	folder     interp.Folder
	active     map[*ir.Value]bool // has a gradient
	live       map[*ir.Value]bool // reaches the loss or a buffer

	coupling   string // why the result depends on how the batch is cut into micro-batches, if it does
	unmaskable string // why padding rows cannot be left out, if they cannot
}

// statistic describes a value that is computed from all samples of a micro-batch.
type statistic struct {
	kind statisticKind

	// Of a total, count is the sum beneath any clamp, epsilon or factor. Of a mean, it is the total that it was divided by.
	// It is nil where that is the number of samples.
	count *ir.Value
	// A total that is a bare sum has so many terms, over so many sample axes.
	terms, order int
}

type statisticKind uint8

const (
	none      statisticKind = iota
	total                   // a sum over the samples, or their number
	mean                    // a total over a count, or a linear function of means over one count
	nonlinear               // any other
)

// followSamples analyses f, whose roots are the values that training depends on.
func followSamples(f *ir.Func, batch int, exact bool, roots []*ir.Value) *sampleFlow {
	s := &sampleFlow{
		batch: batch, exact: exact, axes: map[*ir.Value][]sampleAxis{}, combined: map[*ir.Value][][]sampleAxis{},
		statistics: map[*ir.Value]statistic{}, batchSizes: map[*ir.Value]bool{},
		active: f.Downstream((*ir.Value).LoadsParam, (*ir.Value).PassesGradient), live: f.Upstream(nil, roots...),
	}
	for _, v := range f.Values {
		s.visit(v)
	}
	return s
}

func (s *sampleFlow) visit(v *ir.Value) {
	if v.Op == ir.OpLoad && v.Global.Role == ir.Input && v.Rank() > 0 && v.Shape[0] == s.batch {
		s.axes[v] = []sampleAxis{{0, 1}}
		return
	}
	sized := slices.ContainsFunc(v.DataArgs(), func(x *ir.Value) bool { return s.batchSizes[x] })
	s.batchSizes[v] = s.samplesAlong(v) > 0 || sized && v.DType.IsInt() && s.folder.IsConstant(v)
	if sized && v.Op == ir.OpCast && v.DType.IsFloat() {
		s.statistics[v] = statistic{kind: total}
		return
	}

	m := s.follow(v)
	switch {
	case m.lost && s.folder.IsConstant(v):
		return
	case m.lost:
		s.cannotMask(v, "rearranges samples")
		s.statistics[v] = statistic{kind: nonlinear}
		return
	}
	s.axes[v], s.combined[v] = m.kept, m.combined
	stat := s.summarize(v, m)
	if m.kept == nil {
		s.statistics[v] = stat
	}
	if len(m.kept) > 1 || m.kept != nil && stat.kind != none && !s.folder.IsConstant(v) {
		s.couple(v, "lets one sample see the others")
	}
	if stat.kind == nonlinear || m.kept != nil {
		for _, x := range v.DataArgs() {
			s.useAsIs(x)
		}
	}
}

// samplesAlong counts the sample axes within the axis that v is the extent of.
func (s *sampleFlow) samplesAlong(v *ir.Value) (n int) {
	if v.Op == ir.OpExtent {
		for _, a := range s.axes[v.Args[0]] {
			if a.axis == v.Axis && s.batch > 1 {
				n++
			}
		}
	}
	return n
}

// useAsIs notes that x is used without being made a mean. A constant beside it may then be the batch size in disguise.
func (s *sampleFlow) useAsIs(x *ir.Value) {
	if stat := s.statistics[x]; stat.kind == total && stat.count != nil && !s.exact && s.batch > 1 {
		s.cannotMask(x, "sums over a batch whose size the model has fixed")
	}
}

func (s *sampleFlow) couple(v *ir.Value, what string) {
	if s.live[v] {
		s.coupling = cmp.Or(s.coupling, describe(v)+" "+what)
	}
}

func (s *sampleFlow) cannotMask(v *ir.Value, what string) {
	if s.couple(v, what); s.live[v] {
		s.unmaskable = cmp.Or(s.unmaskable, describe(v)+" "+what)
	}
}

func describe(v *ir.Value) string {
	if v.Scope == "" {
		return fmt.Sprintf("the model's %v", v.Op)
	}
	return fmt.Sprintf("the %v in %q", v.Op, v.Scope)
}

// summarize says what kind of statistic v is, apart from the sample axes that it keeps.
func (s *sampleFlow) summarize(v *ir.Value, m sampleMove) statistic {
	if v.Op == ir.OpResult {
		if start := startOf(v); s.combined[start] != nil {
			return statistic{kind: nonlinear}
		}
		return s.statistics[startOf(v).Args[v.Index]]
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
	stat, scaled := from[0], statistic{kind: from[0].kind, count: from[0].count}
	switch {
	case v.Op == ir.OpReshape, v.Op == ir.OpCast, v.Op == ir.OpDetach, v.Op == ir.OpCopy:
		return stat
	case v.Op == ir.OpReduceSum && stat.kind == total && stat.count != nil:
		return statistic{kind: total, count: v, terms: stat.terms * v.Args[0].Size() / max(v.Size(), 1), order: stat.order}
	case v.Op == ir.OpReduceSum && stat.count != nil: // a mean of means, each with its own count
	case s.dividesByTerms(v):
		return statistic{kind: mean}
	case s.dividesByCount(v):
		return statistic{kind: mean, count: s.statistics[v.Args[1]].count}
	case len(from) == 1 && isLinear(v, s.statistics[v.Args[0]].kind != none):
		return scaled
	case stat.kind == total && (v.Op == ir.OpLt || v.Op == ir.OpLe || v.Op == ir.OpEq) && len(from) == 1: // on the way to a clamp
		return scaled
	case stat.kind == total && (v.Op == ir.OpMax || v.Op == ir.OpSelect) && s.clamps(v):
		return scaled
	case (v.Op == ir.OpAdd || v.Op == ir.OpSub) && stat.kind == total && from[1].kind == total:
		return statistic{kind: total, count: when(stat.count != nil || from[1].count != nil, v)}
	case (v.Op == ir.OpAdd || v.Op == ir.OpSub) && stat.kind == mean && from[1].kind == mean && sameValue(stat.count, from[1].count):
		return scaled
	}
	return statistic{kind: nonlinear}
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
	if t, err := s.folder.Value(v.Args[1]); err == nil && t.Size() == 1 {
		n, constant = t.Float(0), true
	}
	return constant && float32(n) == float32(s.statistics[v.Args[0]].terms)
}

// dividesByCount reports whether v is one total over another that has no gradient.
func (s *sampleFlow) dividesByCount(v *ir.Value) bool {
	return v.Op == ir.OpDiv && s.statistics[v.Args[0]].kind == total && s.statistics[v.Args[1]].kind == total && !s.active[v.Args[1]]
}

// clamps reports whether v only keeps a count away from zero.
func (s *sampleFlow) clamps(v *ir.Value) bool {
	choices := v.Args[len(v.Args)-2:]
	return slices.ContainsFunc(choices, func(x *ir.Value) bool {
		t, err := s.folder.Value(x)
		return err == nil && t.Size() == 1 && math.Abs(t.Float(0)) <= 1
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
