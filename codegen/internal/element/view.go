package element

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// view finds where an element comes from. Every index it passes on is in bounds, even for an
// element that is then not chosen.
func (l *Lowerer) view(v *ir.Value, at index.Index) *loop.Value {
	x := v.Args[0]
	switch v.Op {
	case ir.OpReshape, ir.OpBroadcast:
		return l.Stretched(x, v.Shape, at)
	case ir.OpGather:
		width := x.Shape[1:].Size()
		i, column := at.DivMod(l.Builder, width)
		return l.At(x, l.row(v, i).Times(width).Add(column))
	}
	return l.move(v, at.Unflatten(l.Builder, v.Shape))
}

// atPosition is [Lowerer.At] for a position on each axis. It hands that down a chain of views as it is, since a flat
// index forgets the bounds of its parts, and would have to be divided into them again.
func (l *Lowerer) atPosition(v *ir.Value, position []index.Index) *loop.Value {
	if slices.Contains([]ir.Op{ir.OpTranspose, ir.OpSlice, ir.OpPad, ir.OpWindow}, v.Op) && l.provided[v] == nil {
		return l.move(v, position)
	}
	return l.At(v, index.Flatten(position, v.Shape))
}

// move is view for the ops that work axis by axis. It may change position.
func (l *Lowerer) move(v *ir.Value, position []index.Index) *loop.Value {
	source := slices.Clone(position)
	switch v.Op {
	case ir.OpConcat:
		return l.concat(v, position)
	case ir.OpPad:
		return l.pad(v, position)
	case ir.OpTranspose:
		for i, axis := range v.Axes {
			source[axis] = position[i]
		}
	case ir.OpWindow:
		along := position[v.Axis].Times(v.Step[0]).Add(position[v.Axis+1].Times(v.Step[1]))
		source = slices.Replace(source, v.Axis, v.Axis+2, along)
	case ir.OpSlice:
		for axis, i := range position {
			source[axis] = i.Times(v.Step[axis]).Plus(v.Start[axis])
		}
	}
	return l.atPosition(v.Args[0], source)
}

// row is index i of a gather or scatter, clamped to its table.
func (l *Lowerer) row(v *ir.Value, i index.Index) index.Index {
	rows := v.Args[0].Dim(0)
	chosen := l.Convert(l.At(v.Args[1], i), loop.I64)
	return index.Of(l.Min(l.Max(chosen, l.Index(0)), l.Index(rows-1)), rows)
}

func (l *Lowerer) concat(v *ir.Value, position []index.Index) (result *loop.Value) {
	along := position[v.Axis]
	for _, part := range v.Args {
		if n := part.Dim(v.Axis); !along.Misses(n) {
			var inside *loop.Value
			position[v.Axis], inside = along.Confine(l.Builder, n)
			element := l.At(part, index.Flatten(position, part.Shape))
			if result != nil && inside != nil {
				element = l.Select(inside, element, result)
			}
			result = element
		}
		along = along.Plus(-part.Dim(v.Axis))
	}
	return result
}

func (l *Lowerer) pad(v *ir.Value, position []index.Index) *loop.Value {
	x, zero := v.Args[0], l.Int(registerKind(v.DType), 0)
	var conditions []*loop.Value
	for axis, step := range v.Step {
		distance := position[axis].Plus(-v.Start[axis])
		if step < 0 {
			distance, step = distance.Times(-1), -step
		}
		i, between := distance.DivMod(l.Builder, step)
		if i.Misses(x.Shape[axis]) {
			return zero
		}
		var inside *loop.Value
		if position[axis], inside = i.Confine(l.Builder, x.Shape[axis]); inside != nil {
			conditions = append(conditions, inside)
		}
		if step > 1 {
			conditions = append(conditions, l.Imm(loop.Eq, between.Value(l.Builder, loop.I64), 0))
		}
	}
	element := l.atPosition(x, position)
	if l.margins != nil {
		l.margins(conditions)
	}
	for _, cond := range conditions {
		element = l.Select(cond, element, zero)
	}
	return element
}
