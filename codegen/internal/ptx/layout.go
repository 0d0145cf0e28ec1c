package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// layout says where the elements of an affine view lie in an argument. A position on one of the view's axes is a
// number in a mixed radix, and each digit, or mode, has a stride. So [batch·tokens, heads·64] may be four modes.
type layout struct {
	argument *ir.Value
	offset   int      // in elements, as strides are
	axes     [][]mode // outermost first. An axis of extent 1 has no modes
}

// mode is one digit of a position.
type mode struct {
	size, stride int
	padding      *padding // if it is a part of an axis that ends in zeros
}

// padding is an axis that ends in zeros. A reshape may cut it into several modes, as split-K does, which then share it.
type padding struct{ extent, stride int }

// layoutOf follows a chain of views down to an argument. It is nil if the elements are computed, or lie in no such pattern.
func layoutOf(v *ir.Value) *layout {
	if v.Op == ir.OpArg {
		l := &layout{argument: v, axes: [][]mode{{{size: v.Size(), stride: 1}}}}
		if v.Size() == 0 || v.DType.IsQuantized() || !l.reshape(v.Shape) {
			return nil
		}
		return l
	}
	if v.Op.Class() != ir.View || v.Size() == 0 {
		return nil
	}
	if l := layoutOf(v.Args[0]); l != nil && l.follow(v) {
		return l
	}
	return nil
}

// follow turns the layout of a view's operand into the view's, and reports whether it could.
func (l *layout) follow(view *ir.Value) bool {
	from := view.Args[0].Shape
	switch view.Op {
	case ir.OpReshape:
		return l.reshape(view.Shape)
	case ir.OpTranspose:
		before := slices.Clone(l.axes)
		for i, axis := range view.Axes {
			l.axes[i] = before[axis]
		}
	case ir.OpBroadcast:
		l.axes = append(make([][]mode, view.Rank()-len(from)), l.axes...)
		for axis, n := range view.Shape {
			if len(l.axes[axis]) == 0 && n > 1 {
				l.axes[axis] = []mode{{size: n}}
			}
		}
	case ir.OpSlice, ir.OpPad:
		change := map[ir.Op]func(axis, start, step, n int) bool{ir.OpSlice: l.slice, ir.OpPad: l.pad}[view.Op]
		for axis, n := range view.Shape {
			kept := view.Start[axis] == 0 && view.Step[axis] == 1 && n == from[axis]
			if !kept && !change(axis, view.Start[axis], view.Step[axis], n) {
				return false
			}
		}
	default:
		return false
	}
	return true
}

// coalesced joins the neighbours among some modes that step through memory as one would.
func coalesced(modes []mode) (joined []mode) {
	for _, m := range modes {
		if last := len(joined) - 1; last >= 0 && joined[last].padding == m.padding && joined[last].stride == m.size*m.stride {
			joined[last].size, joined[last].stride = joined[last].size*m.size, m.stride
		} else if m.size > 1 {
			joined = append(joined, m)
		}
	}
	return joined
}

func (l *layout) reshape(shape ir.Shape) bool {
	modes := coalesced(slices.Concat(l.axes...))
	l.axes = make([][]mode, len(shape))
	for axis, n := range shape {
		for n > 1 {
			taken := modes[0]
			switch {
			case n%taken.size == 0:
				modes = modes[1:]
			case taken.size%n == 0:
				modes[0].size /= n
				taken.size, taken.stride = n, taken.stride*modes[0].size
			default:
				return false
			}
			l.axes[axis], n = append(l.axes[axis], taken), n/taken.size
		}
	}
	return true
}

// outermost returns an axis's first mode, and how many positions one step of it spans. Only that mode can be cut or extended.
func (l *layout) outermost(axis int) (m *mode, unit int) {
	if len(l.axes[axis]) == 0 {
		return nil, 0
	}
	unit = 1
	for _, inner := range l.axes[axis][1:] {
		unit *= inner.size
	}
	return &l.axes[axis][0], unit
}

func (l *layout) slice(axis, start, step, n int) bool {
	m, unit := l.outermost(axis)
	if m == nil || step < 1 || start%unit != 0 || n%unit != 0 || step > 1 && unit > 1 {
		return false
	}
	skipped := start / unit * m.stride
	if p := m.padding; p != nil {
		if p.extent -= skipped / p.stride; p.extent <= 0 {
			return false
		}
	}
	l.offset, m.size, m.stride = l.offset+skipped, n/unit, m.stride*step
	l.axes[axis] = coalesced(l.axes[axis])
	return true
}

func (l *layout) pad(axis, start, step, n int) bool {
	m, unit := l.outermost(axis)
	if m == nil || m.stride == 0 || start != 0 || step != 1 || n%unit != 0 || n/unit < m.size || !m.endsInZeros() {
		return false
	}
	if m.padding == nil {
		m.padding = &padding{m.size, m.stride}
	}
	m.size = n / unit
	return true
}

// endsInZeros reports whether a tensor map's extent can make zeros of all that lies past the mode's last digit.
func (m mode) endsInZeros() bool {
	return m.padding == nil || m.size*m.stride >= m.padding.extent*m.padding.stride
}
