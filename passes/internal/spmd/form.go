package spmd

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// form is a way to run an op: the layouts that it takes, and the one that it gives.
type form struct {
	operands []layout
	result   layout
}

// wholeForm runs an op whole on every rank.
func wholeForm(v *ir.Value) form { return form{operands: make([]layout, len(v.Operands()))} }

// theResult stands for an op's result where an operand's number is expected.
const theResult = -1

// follow finds the form of v in which one operand, or the result, is split in a given way.
func follow(v *ir.Value, at int, l layout) (f form, ok bool) {
	if from, to, isReshape := reshapeOf(v); isReshape {
		return followReshape(from, to, at, l)
	}
	rule := v.Factors()
	factor := rule.Result
	if at != theResult {
		factor = rule.Operands[at]
	}
	if factor[l.axis] == ir.Unsplit {
		return f, false
	}
	place := func(factors []ir.Factor, otherwise layout) layout {
		if axis := slices.Index(factors, factor[l.axis]); axis >= 0 {
			return l.on(axis)
		}
		return otherwise
	}
	f.result = place(rule.Result, partial)
	for _, factors := range rule.Operands {
		f.operands = append(f.operands, place(factors, whole))
	}
	if v.Grouped == ir.Rows && f.result.isSplit() && f.result.axis == 0 {
		f.operands[2] = partial // the ends of the rank's own rows
	}
	return f, v.Op != ir.OpGather || !f.result.partial || l.isPlain(v.Args[0].Dim(0))
}

// side is a shape that a reshape takes or gives. A collective's has an axis in front, for the ranks of another group.
type side struct {
	shape ir.Shape
	skip  int
}

// reshapeOf reports whether v keeps the order of its operand's elements, as a flat collective does within each rank's block.
func reshapeOf(v *ir.Value) (from, to side, ok bool) {
	start := v.Collective()
	if v.Op != ir.OpReshape && start == nil {
		return from, to, false
	}
	from, to = side{shape: v.Operands()[0].Shape}, side{shape: v.Shape}
	switch {
	case start == nil:
	case start.Op == ir.OpAllGather && v.Rank() > 0:
		to = side{v.Shape[1:], 1}
	case start.Op == ir.OpReduceScatter && len(from.shape) > 0:
		from = side{from.shape[1:], 1}
	default:
		return from, to, false
	}
	return from, to, from.shape.Size() == to.shape.Size()
}

func followReshape(from, to side, at int, l layout) (form, bool) {
	if at == theResult {
		from, to = to, from
	}
	if l.axis < from.skip {
		return form{}, false
	}
	other, ok := l.on(l.axis-from.skip).reshaped(from.shape, to.shape)
	if other.axis += to.skip; at == theResult {
		return form{[]layout{other}, l}, ok
	}
	return form{[]layout{l}, other}, ok
}

// joinSlices gives the layout of a value that some slices cut into pieces along one axis, as they cut a fused projection into
// queries, keys and values. It needs every piece to be split along that axis, into as many units.
func joinSlices(x *ir.Value, pieces []*ir.Value, layouts map[*ir.Value]layout, ranks int) (joined layout, ok bool) {
	joined = layouts[pieces[0]]
	if !joined.isSplit() || slices.ContainsFunc(pieces, func(v *ir.Value) bool { return v.Op != ir.OpSlice }) {
		return whole, false
	}
	axis, end := joined.axis, 0
	joined.Widths = nil
	for _, v := range slices.SortedFunc(slices.Values(pieces), func(a, b *ir.Value) int { return a.Start[axis] - b.Start[axis] }) {
		l, cuts := layouts[v], v.Shape.With(axis, x.Shape[axis]).Equal(x.Shape) && !slices.ContainsFunc(v.Step, func(step int) bool { return step != 1 })
		if !cuts || v.Start[axis] != end || l.axis != axis || l.Units != joined.Units {
			return whole, false
		}
		joined.Widths = append(joined.Widths, slices.Repeat(l.Widths, v.Shape[axis]/l.Period())...)
		end += v.Shape[axis]
	}
	joined.Deal = joined.Coarsest(ranks)
	return joined, end == x.Shape[axis]
}
