package runtime

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// entryPoint is all that an engine does differently at one of the program's entry points.
type entryPoint struct {
	name      string
	positions int                  // its sequence length, if the program has several
	routines  map[string][][]instr // bound once for each slot that they run in
	tensors   map[Key]view         // nil once the arena is gone
	named     map[Key]namedTensor
	cotangent *program.Tensor // of the output whose gradient the caller gives, if there is one
	inputs    []program.Tensor
	batch     [][]byte // the bytes of each input
}

// SetEntry makes the next passes run at one of the model's entry points, or with "" at the main one. Batches must
// then have its inputs. Every rank sets the same one, and not between a Forward and its Backward.
func (e *Engine) SetEntry(name string) error {
	i := slices.IndexFunc(e.entryPoints, func(p entryPoint) bool { return p.name == name })
	if e.tensors == nil {
		return ErrClosed
	} else if i < 0 {
		return badinput.Errorf("the model has no entry point %q", name)
	}
	e.enter(&e.entryPoints[i])
	return nil
}

// SetLength makes the next passes run at the shortest compiled length that holds so many positions, or else
// at the full length, and returns it. It is [Engine.SetEntry] for that length. If the program has only one, it returns 0.
func (e *Engine) SetLength(positions int) int {
	next := &e.entryPoints[len(e.entryPoints)-1]
	if next.positions == 0 || e.tensors == nil {
		return 0
	}
	if i := slices.IndexFunc(e.entryPoints, func(p entryPoint) bool { return p.positions >= max(positions, 1) }); i >= 0 {
		next = &e.entryPoints[i]
	}
	e.enter(next)
	return next.positions
}

func (e *Engine) enter(next *entryPoint) {
	if next.name != e.entryPoint.name {
		e.entryPoint, e.activationsLost, e.last = *next, true, program.Load // the activations and outputs are another entry point's
	}
}

// bindEntryPoints lists the entry points from the shortest to the main one, which the engine starts at.
func (e *Engine) bindEntryPoints() error {
	main := &e.entryPoint
	if err := e.bindEntryPoint(main, e.program.Tensors); err != nil {
		return err
	}
	for _, other := range e.program.Entries {
		own := entryPoint{
			name: other.Name, positions: other.Positions, routines: maps.Clone(main.routines), tensors: maps.Clone(main.tensors), named: maps.Clone(main.named),
		}
		maps.DeleteFunc(own.tensors, func(key Key, _ view) bool { return key.Role.IsData() })
		maps.DeleteFunc(own.named, func(key Key, _ namedTensor) bool { return key.Role.IsData() })
		for i, t := range other.Tensors {
			own.named[Key{t.Role, t.Name}] = namedTensor{Tensor: &other.Tensors[i], inStage: []*program.Tensor{&other.Tensors[i]}}
		}
		if err := e.bindEntryPoint(&own, other.Tensors); err != nil {
			return err
		}
		for i := 0; i < len(own.inputs) && own.positions > 0; i++ {
			if full := main.inputs[i].Shape; !full.Equal(own.inputs[i].Shape) {
				main.positions = full[1]
			}
		}
		e.entryPoints = append(e.entryPoints, own)
	}
	e.entryPoints = append(e.entryPoints, *main)
	return nil
}

// bindEntryPoint gives an entry point its own tensors, and its own routines, once for each slot that they run in.
func (e *Engine) bindEntryPoint(to *entryPoint, tensors []program.Tensor) (err error) {
	for i, t := range tensors {
		v := e.newView(&tensors[i])
		if to.tensors[Key{t.Role, t.Name}] = v; t.Role == ir.Input {
			to.inputs, to.batch = append(to.inputs, t), append(to.batch, v.Data)
		} else if t.Role == ir.Cotangent && to.cotangent == nil {
			to.cotangent = &tensors[i]
		}
	}
	p := e.program
	for i, r := range p.Routines {
		if r.Entry != to.name {
			continue
		}
		to.routines[r.Name] = make([][]instr, slotsOf(p, r.Name))
		for slot := range to.routines[r.Name] {
			if to.routines[r.Name][slot], err = e.bind(inSlot(&p.Routines[i], p.Slots, slot)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (v *validator) entries(*ir.Module) error {
	p, named := v.program, map[string]bool{"": true}
	for _, entry := range p.Entries {
		inputs := Inputs(&program.Program{Tensors: entry.Tensors})
		shrinks := func(own, full program.Tensor) bool {
			return own.Name == full.Name && own.DType == full.DType &&
				(own.Shape.Equal(full.Shape) || full.Rank() > 1 && entry.Positions < full.Shape[1] && own.Shape.Equal(full.Shape.With(1, entry.Positions)))
		}
		if named[entry.Name] {
			return fmt.Errorf("entry point %q is defined twice", entry.Name)
		} else if entry.Positions < 0 || entry.Positions > 0 && !slices.EqualFunc(inputs, Inputs(p), shrinks) {
			return fmt.Errorf("the inputs of length %d are not the program's, cut short", entry.Positions)
		}
		for _, t := range entry.Tensors {
			if err := cmp.Or(t.Shape.Check(), v.span(program.Span{Offset: t.Offset, Bytes: t.Bytes()})); err != nil {
				return fmt.Errorf("entry point %q: %v: %w", entry.Name, Key{t.Role, t.Name}, err)
			}
		}
		named[entry.Name] = true
	}
	for _, r := range p.Routines {
		if !named[r.Entry] || p.Routine(r.Name) == nil {
			return fmt.Errorf("routine %q of entry point %q stands in for none", r.Name, r.Entry)
		}
	}
	return nil
}
