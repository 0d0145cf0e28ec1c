package runtime

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// length is all that an engine does differently at one sequence length.
type length struct {
	positions int
	routines  map[string][][]instr
	tensors   map[Key]view
	inputs    []program.Tensor
	batch     [][]byte
}

// SetLength makes the next passes run at the shortest compiled length that holds so many positions, or else
// at the full length, and returns it. Batches must then have inputs of that length. Every rank sets the
// same one, and not between a Forward and its Backward. Without [program.Program.Lengths] it returns 0.
func (e *Engine) SetLength(positions int) int {
	if len(e.program.Lengths) == 0 || e.tensors == nil {
		return 0
	}
	if e.lengths == nil {
		e.lengths = e.prepareLengths()
	}
	next := &e.lengths[len(e.lengths)-1]
	if i := slices.IndexFunc(e.lengths, func(l length) bool { return l.positions >= positions }); i >= 0 {
		next = &e.lengths[i]
	}
	if &next.inputs[0] != &e.inputs[0] {
		e.routines, e.tensors, e.inputs, e.batch = next.routines, next.tensors, next.inputs, next.batch
		e.spoilt, e.last = true, program.Load // the activations and outputs are another length's
	}
	return next.positions
}

// prepareLengths lists the lengths from the shortest to the full one, which the engine is at.
func (e *Engine) prepareLengths() (lengths []length) {
	full := length{routines: e.routines, tensors: e.tensors, inputs: e.inputs, batch: e.batch}
	for _, own := range e.program.Lengths {
		l := length{positions: own.Positions, routines: maps.Clone(e.routines), tensors: maps.Clone(e.tensors)}
		for _, name := range own.Routines {
			l.routines[name] = e.routines[own.Twin(name)]
		}
		for i, t := range own.Tensors {
			v := e.newView(&own.Tensors[i])
			if l.tensors[Key{t.Role, t.Name}] = v; t.Role == ir.Input {
				if whole := e.inputs[len(l.inputs)]; !whole.Equal(t.Type) {
					full.positions = whole.Shape[1]
				}
				l.inputs, l.batch = append(l.inputs, t), append(l.batch, v.Data)
			}
		}
		lengths = append(lengths, l)
	}
	return append(lengths, full)
}

func (v *validator) lengths(*ir.Module) error {
	p := v.program
	for _, l := range p.Lengths {
		inputs := slices.DeleteFunc(slices.Clone(l.Tensors), func(t program.Tensor) bool { return t.Role != ir.Input })
		shrinks := func(own, full program.Tensor) bool {
			return own.Name == full.Name && own.DType == full.DType &&
				(own.Shape.Equal(full.Shape) || full.Rank() > 1 && l.Positions < full.Shape[1] && own.Shape.Equal(full.Shape.With(1, l.Positions)))
		}
		if len(inputs) == 0 || l.Positions < 1 || !slices.EqualFunc(inputs, Inputs(p), shrinks) {
			return fmt.Errorf("the inputs of length %d are not the program's, cut short", l.Positions)
		}
		if slices.ContainsFunc(l.Routines, func(name string) bool { return p.Routine(l.Twin(name)) == nil }) {
			return fmt.Errorf("length %d lacks a routine", l.Positions)
		}
		for _, t := range l.Tensors {
			if err := cmp.Or(t.Shape.Check(), v.span(program.Span{Offset: t.Offset, Bytes: t.Bytes()})); err != nil {
				return fmt.Errorf("length %d: %v: %w", l.Positions, Key{t.Role, t.Name}, err)
			}
		}
	}
	return nil
}
