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
	positions int // its sequence length, if the program has several
	routines  map[string][][]instr
	tensors   map[Key]view
	inputs    []program.Tensor
	batch     [][]byte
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
	if next.name != e.entry {
		e.entry, e.routines, e.tensors, e.inputs, e.batch = next.name, next.routines, next.tensors, next.inputs, next.batch
		e.activationsLost, e.last = true, program.Load // the activations and outputs are another entry point's
	}
}

// bindEntryPoints lists the entry points from the shortest to the main one, which the engine is at.
func (e *Engine) bindEntryPoints() error {
	p, main := e.program, entryPoint{tensors: e.tensors, inputs: e.inputs, batch: e.batch, routines: e.routines}
	if err := e.bindRoutines(&main); err != nil {
		return err
	}
	for _, entry := range p.Entries {
		own := entryPoint{name: entry.Name, positions: entry.Positions, routines: maps.Clone(e.routines), tensors: maps.Clone(e.tensors)}
		maps.DeleteFunc(own.tensors, func(key Key, _ view) bool { return key.Role.IsData() })
		for i, t := range entry.Tensors {
			v := e.newView(&entry.Tensors[i])
			if own.tensors[Key{t.Role, t.Name}] = v; t.Role == ir.Input {
				if entry.Positions > 0 && !t.Shape.Equal(main.inputs[len(own.inputs)].Shape) {
					main.positions = main.inputs[len(own.inputs)].Shape[1]
				}
				own.inputs, own.batch = append(own.inputs, t), append(own.batch, v.Data)
			}
		}
		if err := e.bindRoutines(&own); err != nil {
			return err
		}
		e.entryPoints = append(e.entryPoints, own)
	}
	e.entryPoints = append(e.entryPoints, main)
	return nil
}

// bindRoutines binds an entry point's own routines, once for each slot that they run in.
func (e *Engine) bindRoutines(to *entryPoint) (err error) {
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
