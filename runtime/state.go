package runtime

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Key names a tensor of a program.
type Key struct {
	Role ir.Role
	Name string
}

func (k Key) String() string { return fmt.Sprintf("%v %q", k.Role, k.Name) }

// State is the values of some of a program's tensors, whole.
type State map[Key]*ir.Tensor

// Load writes parameters, buffers, constants or optimizer state, and then derives what follows from
// them, such as 16-bit copies. An engine's first Load must give every parameter and constant.
// Every rank gives the same tensors, and but for constants rank 0's values count. If any is refused, none is written.
func (e *Engine) Load(ctx context.Context, state State) error {
	t, err := e.next(program.Load)
	if err != nil {
		return err
	}
	if err := e.checkState(state, func(r ir.Role) bool { return e.state == program.Start && (r == ir.Param || r == ir.Constant) }); err != nil {
		return err
	}
	for _, t := range e.entries {
		if value := state[t.key()]; value != nil {
			if err := e.write(ctx, t, value); err != nil {
				return err
			}
			mapfile.Shed(value.Data)
		}
	}
	e.loads++
	// What loading sends is no part of a step.
	traffic := e.traffic
	e.traffic = Traffic{}
	defer func() { e.traffic = traffic }()
	return e.take(ctx, t)
}

// persists reports whether tensors with this role carry training from one step to the next.
func persists(role ir.Role) bool {
	return role == ir.Param || role == ir.Buffer || role == ir.Optimizer
}

func (e *Engine) checkState(state State, needed func(ir.Role) bool) error {
	for key, value := range state {
		switch place, ok := e.named[key]; {
		case !ok:
			return badinput.Errorf("the program has no %v", key)
		case !persists(key.Role) && key.Role != ir.Constant:
			return badinput.Errorf("%v is the program's to write; give parameters, buffers and optimizer state", key)
		case value == nil || len(value.Data) != value.Bytes():
			return badinput.Errorf("the value given for %v is incomplete", key)
		case !place.WholeType().Equal(value.Type):
			return badinput.Errorf("%v is %v, and the value given is %v", key, place.WholeType(), value.Type)
		}
	}
	for _, t := range e.entries {
		if key := t.key(); needed(t.Role) && state[key] == nil {
			return badinput.Errorf("%v has no first value", key)
		}
	}
	return nil
}

// Tensor returns a copy of a tensor, whole: if it is sharded, the ranks gather it, and a scaled one
// comes in float32. Activations are not available, since their memory is reused.
func (e *Engine) Tensor(ctx context.Context, role ir.Role, name string) (*ir.Tensor, error) {
	t, err := e.find(Key{role, name})
	switch {
	case err != nil:
		return nil, err
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case role == ir.Constant && e.tensors[t.key()].layout != nil:
		return e.clone(ctx, e.tensors[t.key()])
	case t.stage != e.Stage() && !isModelState(role):
		return nil, badinput.Errorf("%v belongs to stage %d", t.key(), t.stage)
	}
	return e.read(ctx, t)
}

func (e *Engine) find(key Key) (entry, error) {
	t, ok := e.named[key]
	switch {
	case e.tensors == nil:
		return t, ErrClosed
	case !ok || key.Role == ir.Activation:
		return t, badinput.Errorf("the program keeps no %v on this rank", key)
	case t.Transient && e.last != program.Evaluate && e.last != program.EvalBatch:
		return t, fmt.Errorf("%w: %v is there only just after a Forward in evaluation mode; for training to keep it, name it in the job's Outputs", ErrOrder, key)
	}
	return t, nil
}
