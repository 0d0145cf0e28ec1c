package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// A loss may add up means over different counts, such as one over tokens and one over sentences. No one weight for each
// micro-batch makes them all the global batch's, so their counts must be known before the first backward pass.
// @count computes them from the data alone. The runtime adds them up over a step, and hands back each one's density,
// in labels for each sample. Each mean is then scaled by how much denser its own micro-batch is.
//
//	add(mean, rest)  →  add(mul(mean, div(count, mul(samples, load control label_density.0))), rest)

// lossTerms is a loss seen as a linear function of some statistics.
type lossTerms struct {
	sums    []*ir.Value // the ops of that function, in order
	counted []*ir.Value // the terms that are means over a count that the data gives
	exact   bool        // every other term is a mean over the samples
}

func (s *sampleFlow) findTerms(f *ir.Func, loss *ir.Value) lossTerms {
	written := writtenBy(f)
	varies := f.Downstream(func(v *ir.Value) bool {
		draws := v.Op == ir.OpUniform || v.Op == ir.OpDropout || v.Op == ir.OpIfTraining
		return draws || v.LoadsParam() || v.Op == ir.OpLoad && written[v.Global] || v.Op.Class() == ir.Collective
	}, nil)
	t, reached := lossTerms{exact: true}, f.Upstream(s.addsUp, loss)
	for _, v := range f.Values {
		switch stat, count := s.statistics[v], s.countOf(v); {
		case !reached[v] || stat.kind == none:
		case s.addsUp(v):
			t.sums = append(t.sums, v)
		case count == nil || varies[count] || count.Size() != 1 && !s.hasCountForEach(v):
			t.exact = t.exact && stat.kind == mean && count == nil
		default:
			if t.exact = t.exact && stat.kind == mean; !s.folder.IsConstant(count) && v != loss { // the loss's own weight sees to a lone mean
				t.counted = append(t.counted, v)
			}
		}
	}
	return t
}

// maxTasks is the most means with counts of their own that one tensor may hold. Each costs a control.
const maxTasks = 1024

// hasCountForEach reports whether v holds means whose counts lie in the same positions, as a mean for each task does.
func (s *sampleFlow) hasCountForEach(v *ir.Value) bool {
	count := s.statistics[v].count
	if s.statistics[v].kind != mean || count == nil || count.Size() != v.Size() || !slices.Contains(count.Shape, v.Size()) || v.Size() > maxTasks {
		return false
	}
	keepsPositions := slices.Contains([]ir.Op{ir.OpMul, ir.OpDiv, ir.OpNeg, ir.OpReshape, ir.OpCast, ir.OpCopy}, v.Op)
	return s.dividesByCount(v) || keepsPositions && slices.ContainsFunc(v.Args, s.hasCountForEach)
}

// addsUp reports whether v is no mean itself, but is linear in the statistics among its operands.
func (s *sampleFlow) addsUp(v *ir.Value) bool {
	if s.statistics[v].kind != nonlinear || s.combined[v] != nil {
		return false
	}
	switch v.Op {
	case ir.OpAdd, ir.OpSub, ir.OpConcat, ir.OpCast, ir.OpCopy:
		return true
	}
	isStatistic := func(x *ir.Value) bool { return s.statistics[x].kind != none }
	first := slices.IndexFunc(v.Args, isStatistic)
	return first >= 0 && !slices.ContainsFunc(v.Args[first+1:], isStatistic) && isLinear(v, first == 0)
}

// weighTerms adds @count, and stores to output a loss whose terms are scaled.
func (m *masker) weighTerms(t lossTerms, output *ir.Global) {
	scaled, totals := map[*ir.Value]*ir.Value{}, map[*ir.Global]bool{}
	for _, term := range t.counted {
		count := m.labels(m.countOf(term))
		count = m.Reshape(count, count.Size())
		var densities []*ir.Value
		for i := range count.Size() {
			densities = append(densities, m.Reshape(m.Load(m.c.control(program.LabelDensity(len(totals)), ir.F32)), 1))
			total := m.c.control(program.LabelTotal(len(totals)), ir.F32)
			totals[total] = true
			m.Store(total, m.Reshape(m.Narrow(count, 0, i, 1)))
		}
		density, rows := m.Concat(0, densities...), m.Like(count, float64(m.batch))
		if m.on {
			rows = m.rows(ir.F32)
		}
		uncounted := m.Op(ir.OpEq, density, m.Like(density, 0))
		factor := m.Select(uncounted, m.Like(count, 1), m.Div(count, m.Mul(rows, nonzero(m.Builder, density))))
		var shape ir.Shape
		if count.Size() > 1 {
			shape = term.Shape
		}
		scaled[term] = m.Mul(m.rebuilt[term], m.Cast(m.Reshape(factor, shape...), term.DType))
	}
	for _, old := range t.sums {
		dup := *m.rebuilt[old]
		dup.Args = slices.Clone(dup.Args)
		for i, arg := range old.Args {
			if scaled[arg] != nil {
				dup.Args[i] = scaled[arg]
			}
		}
		scaled[old] = m.Emit(dup)
	}
	count := m.Func.Clone(countFunc)
	dropStores(count, func(g *ir.Global) bool { return !totals[g] })
	if !m.c.isMain() && m.c.Facts.Counts != len(totals) {
		refuse("the loss has %d counted means in entry point %q, and %d in the main one; leave it out", len(totals), m.c.entry, m.c.Facts.Counts)
	}
	m.c.Funcs, m.c.Facts.Counts = append(m.c.Funcs, count), len(totals)

	at := storeTo(m.Func, output)
	m.Func.Values = slices.Delete(m.Func.Values, at, at+1)
	m.Store(output, scaled[t.sums[len(t.sums)-1]])
	dropStores(m.Func, func(g *ir.Global) bool { return totals[g] })
}
