package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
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
	written := map[*ir.Global]bool{}
	for _, v := range f.Values {
		written[v.Global] = written[v.Global] || v.Op == ir.OpStore
	}
	varies := f.Downstream(func(v *ir.Value) bool {
		draws := v.Op == ir.OpUniform || v.Op == ir.OpDropout || v.Op == ir.OpIfTraining
		return draws || v.LoadsParam() || v.Op == ir.OpLoad && written[v.Global] || v.Op.Class() == ir.Collective
	}, nil)
	t, reached := lossTerms{exact: true}, f.Upstream(s.addsUp, loss)
	for _, v := range f.Values {
		switch stat := s.statistics[v]; {
		case !reached[v] || stat.kind == none:
		case s.addsUp(v):
			t.sums = append(t.sums, v)
		case stat.kind != mean || stat.count != nil && (stat.count.Size() != 1 || varies[stat.count]):
			t.exact = false
		case stat.count != nil && !s.folder.IsConstant(stat.count) && v != loss: // the loss's own weight sees to a lone mean
			t.counted = append(t.counted, v)
		}
	}
	return t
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
	for i, term := range t.counted {
		count, density := m.labels(m.statistics[term].count), m.Load(m.c.control(program.LabelDensity(i), ir.F32))
		total, rows := m.c.control(program.LabelTotal(i), ir.F32), m.Like(count, float64(m.batch))
		if totals[total] = true; m.on {
			rows = m.rows(ir.F32)
		}
		m.Store(total, count)
		uncounted := m.Op(ir.OpEq, density, m.Like(density, 0))
		factor := m.Select(uncounted, m.Like(count, 1), m.Div(count, m.Mul(rows, nonzero(m.Builder, density))))
		scaled[term] = m.Mul(m.rebuilt[term], m.Cast(factor, term.DType))
	}
	for _, old := range t.sums {
		twin := *m.rebuilt[old]
		twin.Args = slices.Clone(twin.Args)
		for i, arg := range old.Args {
			if scaled[arg] != nil {
				twin.Args[i] = scaled[arg]
			}
		}
		scaled[old] = m.Emit(twin)
	}
	count := m.Func.Clone(countFunc)
	dropStores(count, func(g *ir.Global) bool { return !totals[g] })
	m.c.Funcs, m.c.program.Settings.Counts = append(m.c.Funcs, count), len(t.counted)

	at := storeTo(m.Func, output)
	m.Func.Values = slices.Delete(m.Func.Values, at, at+1)
	m.Store(output, scaled[t.sums[len(t.sums)-1]])
	dropStores(m.Func, func(g *ir.Global) bool { return totals[g] })
}
