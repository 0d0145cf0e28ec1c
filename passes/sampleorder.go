package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// A permute puts the rows of all samples in an order that the data decides, and an unpermute by the same keys puts them
// back. If every op between the two works on each row alone, no sample has seen another, so the rows in between are
// followed as if they had never moved.

// followPermuted is [sampleFlow.follow] for an op that sorts rows by keys, or reads sorted ones. It reports whether v is such an op.
func (s *sampleFlow) followPermuted(v *ir.Value) (m sampleMove, ok bool) {
	at := slices.IndexFunc(v.DataArgs(), func(x *ir.Value) bool { return s.sortedBy[x] != nil })
	switch {
	case at < 0 && v.Op != ir.OpPermute && v.Op != ir.OpUnpermute && v.Op != ir.OpGroupEnds && v.Grouped == "":
		return m, false
	case v.Op == ir.OpGroupEnds: // it is of no sample, and no statistic either while it only cuts the sorted rows
		s.sortedBy[v], m.lost = v, at >= 0
	case v.Op == ir.OpPermute:
		m.keep(slices.Concat(s.axes[v.Args[0]], s.axes[v.Args[1]])...)
		s.sortedBy[v], m.lost = v, at >= 0
	case at < 0:
		m.lost = slices.ContainsFunc(v.Args, func(x *ir.Value) bool { return s.axes[x] != nil })
	case v.Op == ir.OpUnpermute:
		m.kept, m.lost = s.axes[v.Args[0]], !sameSort(s.sortedBy[v.Args[0]], v) || s.sortedBy[v.Args[1]] != nil
	default:
		sort := s.sortedBy[v.Args[at]]
		for i, x := range v.DataArgs() {
			inOrder := sameSort(s.sortedBy[x], sort) && (x.Op == ir.OpGroupEnds) == (v.Grouped != "" && i == 2)
			m.lost = m.lost || !inOrder && (s.sortedBy[x] != nil || s.axes[x] != nil || followsRows(v, i))
			if inOrder {
				m.keep(s.axes[x]...)
			}
		}
		s.sortedBy[v], m.lost = sort, m.lost || !worksOnRows(v) || v.Op == ir.OpMatMul && s.sortedBy[v.Args[1]] != nil
	}
	m.lost = m.lost || slices.ContainsFunc(m.kept, func(a sampleAxis) bool { return a.axis > 0 })
	return m, true
}

// sameSort reports whether two ops, of which the first may be nil, sort by the same keys.
func sameSort(a, b *ir.Value) bool {
	return a != nil && a.Groups == b.Groups && a.Args[len(a.Args)-1] == b.Args[len(b.Args)-1]
}

// worksOnRows reports whether each row of v comes from the same row of its operands.
func worksOnRows(v *ir.Value) bool {
	switch v.Op {
	case ir.OpMatMul:
		return v.Rank() == 2 && v.Triangle == ir.Whole && v.Limited == ir.Unlimited
	case ir.OpReshape, ir.OpSlice:
		return v.Rank() > 0 && v.Dim(0) == v.Args[0].Dim(0) && (v.Op == ir.OpReshape || v.Step[0] == 1)
	}
	return v.Op.Class() == ir.Elementwise
}

// followsRows reports whether operand i tells one row of v from another by its position.
func followsRows(v *ir.Value, i int) bool {
	if v.Op == ir.OpMatMul {
		return i != 1
	}
	x := v.Args[i]
	return x.Rank() == v.Rank() && x.Rank() > 0 && x.Dim(0) > 1
}
