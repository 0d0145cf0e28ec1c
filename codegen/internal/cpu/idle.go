package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// findRowCondition looks in a costly kernel for a condition that has one element for each row and chooses
// a constant where it is false, as that of an ignored label does. It returns nil if there is none.
func (k *kernel) findRowCondition(rows int) *ir.Value {
	if !slices.ContainsFunc(k.Func.Values, func(v *ir.Value) bool { return element.IsLong(v.Op) }) {
		return nil
	}
	for _, v := range k.Func.Values {
		if v.Op != ir.OpSelect {
			continue
		}
		_, constant := v.Args[2].Splat()
		if cond := v.Args[0]; constant && rows > 1 && cond.Size() == rows && cond.Dim(-1) == 1 && k.staysInItsRows(cond) {
			return cond
		}
	}
	return nil
}

// staysInItsRows reports whether all that the kernel computes from an element of cond belongs to that element's row.
func (k *kernel) staysInItsRows(cond *ir.Value) bool {
	for v := range k.Func.Downstream(func(v *ir.Value) bool { return v == cond }, nil) {
		inPlace := v == cond || v.Op.Class() == ir.Elementwise || v.Op == ir.OpReshape || v.RowLength() > 0
		if !inPlace || v.Size() > cond.Size() && !v.Shape.With(v.Rank()-1, 1).Equal(cond.Shape) {
			return false
		}
	}
	return true
}

// unlessIdle builds a row's code twice if there is such a condition. Where that is false, most of the work falls away.
func (k *kernel) unlessIdle(row index.Index, rows int, build func(idle bool)) {
	cond := k.findRowCondition(rows)
	if cond == nil {
		build(false)
		return
	}
	k.If(k.At(cond, row), func() { build(false) }, func() { k.Assuming(cond, k.Int(loop.I1, 0), func() { build(true) }) })
}
