package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// layout says where the elements of an affine view lie in an argument. A position on one of the view's axes is a
// number in a mixed radix, and each digit, or mode, has a stride. So [batch·tokens, heads·64] may be four modes.
type layout struct {
	argument *ir.Value
	offset   int      // in elements
	axes     [][]mode // outermost first. An axis of extent 1 has no modes
	joins    []*join  // each after those that it is made of
}

// mode is one digit of a position. Its stride is in elements of memory, or else in positions of a join.
type mode struct {
	size, stride int
	of           *join
}

// join is some modes taken as one axis, so that it can be cut anew where they do not divide, or padded with zeros.
// Split-K does both. A position on it is found first, and then taken apart into their digits.
type join struct {
	modes []mode
	start int
}

func extentOf(modes []mode) int {
	extent := 1
	for _, m := range modes {
		extent *= m.size
	}
	return extent
}

// join makes one mode of some size out of several.
func (l *layout) join(modes []mode, size int) mode {
	l.joins = append(l.joins, &join{modes: slices.Clone(modes)})
	return mode{size, 1, l.joins[len(l.joins)-1]}
}

// modes lists those of all axes and joins.
func (l *layout) modes() []mode {
	all := slices.Concat(l.axes...)
	for _, j := range l.joins {
		all = append(all, j.modes...)
	}
	return all
}

// layoutOf follows a chain of views down to an argument. It is nil if the elements are computed, or lie in no such pattern.
func layoutOf(v *ir.Value) *layout {
	switch {
	case v.Size() == 0 || v.DType.IsQuantized():
		return nil
	case v.Op == ir.OpArg:
		l := &layout{argument: v, axes: [][]mode{{{size: v.Size(), stride: 1}}}}
		l.reshape(v.Shape)
		return l
	case v.Op.Class() != ir.View:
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
		l.reshape(view.Shape)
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

// coalesced merges the neighbours among some modes that step through memory as one would.
func coalesced(modes []mode) (merged []mode) {
	for _, m := range modes {
		if last := len(merged) - 1; last >= 0 && merged[last].of == m.of && merged[last].stride == m.size*m.stride {
			merged[last].size, merged[last].stride = merged[last].size*m.size, m.stride
		} else if m.size > 1 {
			merged = append(merged, m)
		}
	}
	return merged
}

func (l *layout) reshape(shape ir.Shape) {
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
				modes = slices.Replace(modes, 0, 2, l.join(modes[:2], extentOf(modes[:2])))
				continue
			}
			l.axes[axis], n = append(l.axes[axis], taken), n/taken.size
		}
	}
}

func (l *layout) slice(axis, start, step, n int) bool {
	modes := l.axes[axis]
	if len(modes) == 0 || step < 1 {
		return false
	}
	unit := extentOf(modes[1:])
	if unit > 1 && (start%unit != 0 || n%unit != 0 || step > 1) {
		modes, unit = []mode{l.join(modes, extentOf(modes))}, 1
	}
	first := &modes[0]
	if first.of == nil {
		l.offset += start / unit * first.stride
	} else {
		first.of.start += start / unit * first.stride
	}
	first.size, first.stride = n/unit, first.stride*step
	l.axes[axis] = coalesced(modes)
	return true
}

func (l *layout) pad(axis, start, step, n int) bool {
	modes := l.axes[axis]
	if len(modes) == 0 || start != 0 || step != 1 || !modes[0].endsInZeros() {
		return false
	}
	l.axes[axis] = []mode{l.join(modes, n)}
	return true
}

// endsInZeros reports whether every digit past the mode's last is past the extent of some axis of memory, where TMA reads zeros.
func (m mode) endsInZeros() bool {
	if m.of == nil {
		return m.stride > 0
	}
	return m.of.start+m.size*m.stride >= extentOf(m.of.modes) && m.of.modes[0].endsInZeros()
}
