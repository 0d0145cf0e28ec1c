package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// causalBound is a mask that holds for only the head of each row, as a causal one does. The tail gets loops of its own,
// in which the mask is false. Most of their work is then the same for every element, and leaves the loop.
type causalBound struct {
	mask  *ir.Value // le(column, limit), with one limit for each row
	shape ir.Shape  // of its users
	head  *loop.Value
}

// findCausalBound returns nil if a rows kernel has no such mask, or rows that are not several whole steps.
func (k *kernel) findCausalBound() *causalBound {
	columns, users, inStep := k.Func.Domain[1], k.Func.Users(), element.InStep(k.Func)
	if step := k.rowStep(); columns == step || columns%step != 0 {
		return nil
	}
	for _, v := range k.Func.Values {
		if v.Op != ir.OpLe || len(users[v]) == 0 || slices.Contains(k.Func.Results, v) {
			continue
		}
		column, limit, shape := v.Args[0], v.Args[1], users[v][0].Shape
		strays := func(user *ir.Value) bool { return user.Op != ir.OpSelect || !inStep[user] || !user.Shape.Equal(shape) }
		if column.Op == ir.OpIota && column.DType.IsInt() && column.Axis == column.Rank()-1 && column.Dim(-1) == columns &&
			limit.Rank() > 0 && limit.Dim(-1) == 1 && !slices.ContainsFunc(users[v], strays) {
			return &causalBound{mask: v, shape: shape}
		}
	}
	return nil
}

// measure finds where the tail of a row begins, which is after a whole number of steps.
func (c *causalBound) measure(k *kernel, row index.Index) {
	columns, limit := k.Func.Domain[1], c.mask.Args[1]
	last := k.At(limit, index.Flatten(row.Times(columns).Unflatten(k.Builder, c.shape), limit.Shape))
	last = k.Min(k.Max(k.Convert(last, loop.I64), k.Index(0)), k.Index(columns-1))
	c.head = k.Imm(loop.And, k.Imm(loop.Add, last, int64(k.rowStep())), int64(-k.rowStep()))
}

// alongRow folds over the whole steps of size elements in n. Without tail, it may stop at the row's causal bound.
func (k *kernel) alongRow(n, size int, tail bool, first []*loop.Value, body func(start index.Index, carried []*loop.Value) []*loop.Value) []*loop.Value {
	if k.bound == nil || n != k.Func.Domain[1] {
		return index.Fold(k.Builder, n/size, first, func(i index.Index, carried []*loop.Value) []*loop.Value { return body(i.Times(size), carried) })
	}
	step := func(i *loop.Value, carried []*loop.Value) []*loop.Value {
		return body(index.Of(i, n/size).Times(size), carried)
	}
	head := k.Imm(loop.DivUnsigned, k.bound.head, int64(size))
	last := k.Fold(k.Index(0), head, 1, first, step)
	if tail {
		k.Assuming(k.bound.mask, k.Int(loop.I1, 0), func() { last = k.Fold(head, k.Index(n/size), 1, last, step) })
	}
	return last
}
