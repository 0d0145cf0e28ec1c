package spmd

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// layout is how the ranks of one mesh axis hold a value. The zero value says that each holds all of it.
type layout struct {
	partial bool // it is the sum of what they hold
	axis    int
	ir.Deal // in its coarsest spelling; it has no units unless the axis is split
}

var (
	whole   = layout{}
	partial = layout{partial: true}
)

// along deals out an axis of n positions in some units of equal width.
func along(axis, n, units, ranks int) layout {
	return layout{axis: axis, Deal: ir.Deal{Units: units, Widths: []int{n / units}}.Coarsest(ranks)}
}

func (l layout) isSplit() bool { return l.Units > 0 }

func (l layout) is(other layout) bool {
	return l.partial == other.partial && l.axis == other.axis && l.Equal(other.Deal)
}

// isPadded reports whether some rank has room for more than it holds.
func (l layout) isPadded(ranks int) bool { return l.Units%ranks != 0 }

// isPlain reports whether each rank holds one run of an axis of n positions.
func (l layout) isPlain(n int) bool { return len(l.Widths) == 1 && l.Period() == n }

// share is the part of a value that a rank has room for.
func (l layout) share(ranks int) float64 { return float64(l.Share(ranks)) / float64(l.Units) }

// local is the shape of what a rank holds.
func (l layout) local(shape ir.Shape, ranks int) ir.Shape {
	if !l.isSplit() {
		return shape
	}
	return shape.With(l.axis, l.Extent(shape[l.axis], ranks))
}

func (l layout) on(axis int) layout { return layout{axis: axis, Deal: l.Deal} }

// reshaped is the layout that gives each rank the same elements under another shape, if one does.
func (l layout) reshaped(from, to ir.Shape) (layout, bool) {
	unit, strides := from[l.axis+1:].Size(), to.Strides()
	period := l.Period() * unit
	axis := slices.IndexFunc(strides, func(stride int) bool { return stride < period })
	if axis < 0 || to[axis:].Size()%period != 0 {
		return whole, false
	}
	out := layout{axis: axis, Deal: ir.Deal{Units: l.Units}}
	for _, width := range l.Widths {
		if width*unit%strides[axis] != 0 {
			return whole, false
		}
		out.Widths = append(out.Widths, width*unit/strides[axis])
	}
	return out, true
}

// sharding says the same of a global.
func (l layout) sharding(shape ir.Shape, group string, ranks int) ir.Sharding {
	s := ir.Sharding{Whole: shape, Split: make([]string, len(shape))}
	if s.Split[l.axis] = group; !l.isPlain(shape[l.axis]) || l.isPadded(ranks) && l.Widths[0] > 1 {
		s.Deals = make([]ir.Deal, len(shape))
		s.Deals[l.axis] = l.Deal
	}
	return s
}
