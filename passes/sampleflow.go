package passes

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// sampleFlow follows the samples of a micro-batch through a model. A value has sample axes (sampleaxes.go), or is a
// statistic of the micro-batch, or does not depend on the data.
type sampleFlow struct {
	batch      int
	exact      bool // the model knows its batch size by its extents alone
	axes       map[*ir.Value][]sampleAxis
	combined   map[*ir.Value][][]sampleAxis
	statistics map[*ir.Value]statistic
	sortedBy   map[*ir.Value]*ir.Value // of the values whose rows a permute has moved: an op that sorts by the same keys
	divisors   map[*ir.Value]statistic // of the values that were divided by a count before they are summed
	batchSizes map[*ir.Value]bool      // the integers that are computed from the extent of a sample axis
	folder     interp.Folder
	active     map[*ir.Value]bool // has a gradient
	live       map[*ir.Value]bool // reaches the loss or a buffer

	coupling   string // why the result depends on how the batch is cut into micro-batches, if it does
	unmaskable string // why padding rows cannot be left out, if they cannot
	compares   string // the first op that has a result for each pair of samples, as in-batch negatives do
}

// followSamples analyses f, whose roots are the values that training depends on.
func followSamples(f *ir.Func, batch int, exact bool, roots []*ir.Value) *sampleFlow {
	s := &sampleFlow{
		batch: batch, exact: exact, axes: map[*ir.Value][]sampleAxis{}, combined: map[*ir.Value][][]sampleAxis{},
		statistics: map[*ir.Value]statistic{}, divisors: map[*ir.Value]statistic{}, batchSizes: map[*ir.Value]bool{},
		sortedBy: map[*ir.Value]*ir.Value{}, active: f.Downstream((*ir.Value).LoadsParam, (*ir.Value).PassesGradient), live: f.Upstream(nil, roots...),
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
	stat := s.followDivisor(v, s.summarize(v, m))
	if m.kept == nil {
		s.statistics[v] = stat
	}
	if len(m.kept) > 1 || m.kept != nil && stat.kind != none && !s.folder.IsConstant(v) {
		s.couple(v, "lets one sample see the others")
	}
	if len(m.kept) > 1 && s.live[v] && s.active[v] {
		s.compares = cmp.Or(s.compares, describe(v)+" compares samples with each other")
	}
	if stat.kind == nonlinear && stat.shared == nil || m.kept != nil && !s.dividesEachByCount(v) {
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
