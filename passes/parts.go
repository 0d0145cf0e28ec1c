package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// joinParts spares a GPU the pass over memory that joins the gradients of a projection's parts, such as its queries, keys and values.
// Autodiff pads each and adds them up. They become a stack instead, which costs nothing, for memory lays them end to end.
// The projection's own gradients read it through a view.
//
//	add(pad(dq), pad(dk), pad(dv))  →  reshape(transpose(copy(concat(dq, dk, dv))))
func joinParts(c *compilation) {
	if !c.Target.Loops().StacksParts {
		return
	}
	for _, f := range c.Funcs {
		var operands []*ir.Value
		for _, v := range f.Values {
			if v.Op == ir.OpMatMul {
				operands = append(operands, v.Args[:2]...)
			}
		}
		multiplied, changed := f.Upstream(func(v *ir.Value) bool { return v.Op == ir.OpCast || isRearrangement(v) }, operands...), false
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if v.Op != ir.OpAdd || !multiplied[v] {
				return nil
			}
			parts, axis := partsOf(v)
			if parts == nil {
				return nil
			}
			changed = true
			joined := b.Transpose(stack(b, parts), slices.Insert(ir.AxisRange(1, parts[0].Rank()+1), axis, 0)...)
			return b.Cast(b.Reshape(joined, v.Shape...), v.DType)
		})
		if changed {
			simplifyFunc(c.Module, f)
		}
	}
}

func isRearrangement(v *ir.Value) bool { return v.Op == ir.OpReshape || v.Op == ir.OpTranspose }

// partsOf gives the equal parts that a sum of pads lays side by side along an axis, or nil.
func partsOf(sum *ir.Value) (parts []*ir.Value, axis int) {
	pads := []*ir.Value{sum}
	for i := 0; i < len(pads); {
		switch v := pads[i]; {
		case v.Size() != sum.Size() || len(pads) > maxMembers:
			return nil, 0
		case v.Op == ir.OpPad:
			i++
		case v.Op == ir.OpAdd || v.Op == ir.OpReshape || isWidening(v):
			pads = slices.Replace(pads, i, i+1, v.Args...)
		default:
			return nil, 0
		}
	}
	slices.SortFunc(pads, func(a, b *ir.Value) int { return slices.Compare(a.Start, b.Start) })
	whole, part := pads[0].Type, pads[0].Args[0].Shape
	if axis = slices.IndexFunc(pads[1].Start, func(start int) bool { return start > 0 }); axis < 0 || axis >= len(part) || !whole.Shape.Equal(part.With(axis, len(pads)*part[axis])) {
		return nil, 0
	}
	for i, pad := range pads {
		if !pad.Type.Equal(whole) || !pad.Args[0].Shape.Equal(part) || pad.Start[axis] != i*part[axis] || slices.ContainsFunc(pad.Step, func(step int) bool { return step != 1 }) {
			return nil, 0
		}
		parts = append(parts, pad.Args[0])
	}
	return parts, axis
}

// stack joins equal parts along a new first axis. It stores them beneath the views that they all have.
func stack(b *ir.Builder, parts []*ir.Value) *ir.Value {
	first := parts[0]
	differs := func(v *ir.Value) bool {
		return v.Signature() != first.Signature() || !v.Args[0].Shape.Equal(first.Args[0].Shape)
	}
	beneath := make([]*ir.Value, len(parts))
	if !isRearrangement(first) || slices.ContainsFunc(parts, differs) {
		for i, part := range parts {
			beneath[i] = b.Reshape(part, slices.Concat([]int{1}, part.Shape)...)
		}
		return b.Op(ir.OpCopy, b.Concat(0, beneath...))
	}
	for i, part := range parts {
		beneath[i] = part.Args[0]
	}
	if first.Op == ir.OpReshape {
		return b.Reshape(stack(b, beneath), slices.Concat([]int{len(parts)}, first.Shape)...)
	}
	axes := []int{0}
	for _, axis := range first.Axes {
		axes = append(axes, axis+1)
	}
	return b.Transpose(stack(b, beneath), axes...)
}

// onlyStacks reports whether all that a kernel does is to lay its arguments end to end.
func onlyStacks(k *ir.Func) bool {
	v := k.Results[0]
	if len(k.Results) > 1 || v.Op != ir.OpCopy || v.Args[0].Op != ir.OpConcat || v.Args[0].Axis != 0 {
		return false
	}
	return slices.EqualFunc(v.Args[0].Args, k.Args(), func(part, arg *ir.Value) bool { return part.Op == ir.OpReshape && part.Args[0] == arg })
}
