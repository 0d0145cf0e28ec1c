package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// Front ends lower x.gather(1, i) and x[arange(n), i] to a gather from all of x, flattened. Such a lookup crosses
// samples only in form: the bounds of each index show that it stays within one.

func (s *sampleFlow) followGather(v *ir.Value) (m sampleMove) {
	table, indices := v.Args[0], v.Args[1]
	m.keep(s.axes[indices]...)
	for _, a := range s.axes[table] {
		if a.axis > 0 {
			m.keep(sampleAxis{a.axis + indices.Rank() - 1, a.inner})
		} else if picked, ok := s.pickedSamples(indices, a.inner); ok {
			m.keep(picked)
		} else {
			m.lost = true
		}
	}
	return m
}

func (s *sampleFlow) followScatter(v *ir.Value) (m sampleMove) {
	table, indices, updates := v.Args[0], v.Args[1], v.Args[2]
	m.keep(s.axes[table]...)
	for _, a := range slices.Concat(s.axes[indices], s.axes[updates]) {
		if a.axis >= indices.Rank() {
			m.keep(sampleAxis{a.axis - indices.Rank() + 1, a.inner})
		} else if inner, ok := s.ownRows(table, indices, a); ok {
			m.keep(sampleAxis{0, inner})
		} else if s.axes[table] == nil && s.sharesTable(indices) { // a histogram, or a sum by segments
			m.combine(v, 2, a)
		} else {
			m.lost = true
		}
	}
	return m
}

// ownRows reports whether each sample along an axis of the indices writes to rows of its own, and how many are in a run.
func (s *sampleFlow) ownRows(table, indices *ir.Value, a sampleAxis) (inner int, ok bool) {
	inner = table.Dim(0) / s.batch
	if known := s.axes[table]; known != nil && known[0].axis == 0 {
		inner = known[0].inner
	}
	if inner == 0 || table.Dim(0)%(inner*s.batch) != 0 {
		return 0, false
	}
	picked, ok := s.pickedSamples(indices, inner)
	return inner, ok && picked == a
}

// sharesTable reports whether the data alone decides which rows the indices pick.
func (s *sampleFlow) sharesTable(indices *ir.Value) bool {
	low := s.bound(indices, false)
	return low == nil || low.Within(0, 1)
}

// pickedSamples finds the sample axis of some indices into rows that come in runs of inner for each sample.
func (s *sampleFlow) pickedSamples(indices *ir.Value, inner int) (_ sampleAxis, ok bool) {
	least, greatest := s.bound(indices, false), s.bound(indices, true)
	if least == nil || greatest == nil {
		return sampleAxis{}, false
	}
	for axis := range indices.Shape {
		if s.stepsBySample(least, axis, inner) && s.stepsBySample(greatest, axis, inner) {
			return sampleAxis{axis, 1}, true
		}
	}
	low, high := least.Dense(), greatest.Dense() // a rarer form, which only its elements can show
	if low == nil || high == nil {
		return sampleAxis{}, false
	}
	sampleOf := func(t *ir.Tensor, i int) int { return int(t.Int(i)) / inner % s.batch }
	run := 0
	for run < low.Size() && sampleOf(low, run) == 0 {
		run++
	}
	for i := range low.Size() {
		if run == 0 || sampleOf(low, i) != i/run%s.batch || sampleOf(high, i) != sampleOf(low, i) {
			return sampleAxis{}, false
		}
	}
	for axis, step := range indices.Shape.Strides() {
		if run > 0 && run%step == 0 && indices.Shape[axis]*step%(run*s.batch) == 0 {
			return sampleAxis{axis, run / step}, true
		}
	}
	return sampleAxis{}, false
}

// stepsBySample reports whether some indices move on by one sample's rows along an axis, and otherwise stay within them.
func (s *sampleFlow) stepsBySample(indices *interp.Constant, axis, inner int) bool {
	first := *indices
	first.Shape = indices.Shape.With(axis, 1)
	return s.batch > 1 && indices.Shape[axis] == s.batch && indices.Slopes[axis] == int64(inner) && first.Within(0, inner)
}

// bound is the least or the greatest that each index can be, or nil if that is not known.
func (s *sampleFlow) bound(indices *ir.Value, greatest bool) *interp.Constant {
	b := &ir.Builder{Func: &ir.Func{}}
	var build func(v *ir.Value) *ir.Value
	build = func(v *ir.Value) *ir.Value {
		switch {
		case s.folder.IsConstant(v):
			return v
		case v.Op == ir.OpGather && v.Args[0].Op == ir.OpIota && greatest: // how front ends limit an index
			return b.Full(v.Type, float64(v.Args[0].Dim(0)-1))
		case v.Op == ir.OpGather && v.Args[0].Op == ir.OpIota:
			return b.Full(v.Type, 0)
		case v.Op != ir.OpAdd && v.Op != ir.OpMul && (v.Op.Class() != ir.View || len(v.Args) > 1):
			return v
		}
		dup := *v
		dup.Args = nil
		for _, arg := range v.Args {
			dup.Args = append(dup.Args, build(arg))
		}
		return b.Emit(dup)
	}
	return s.folder.Fold(build(indices))
}
