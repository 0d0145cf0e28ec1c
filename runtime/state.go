package runtime

import (
	"bytes"
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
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
	for _, t := range e.program.Tensors {
		if key := (Key{t.Role, t.Name}); state[key] != nil {
			if err := e.write(ctx, e.tensors[key], state[key].Data); err != nil {
				return err
			}
		}
	}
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
		switch place, ok := e.tensors[key]; {
		case !ok:
			return badinput.Errorf("the program has no %v", key)
		case !persists(key.Role) && key.Role != ir.Constant:
			return badinput.Errorf("%v is the program's to write; give parameters, buffers and optimizer state", key)
		case value == nil || len(value.Data) != value.Bytes():
			return badinput.Errorf("the value given for %v is incomplete", key)
		case !place.layout.WholeType().Equal(value.Type):
			return badinput.Errorf("%v is %v, and the value given is %v", key, place.layout.WholeType(), value.Type)
		}
	}
	for _, t := range e.program.Tensors {
		if key := (Key{t.Role, t.Name}); needed(t.Role) && state[key] == nil {
			return badinput.Errorf("%v has no first value", key)
		}
	}
	return nil
}

// write gives a tensor this rank's part of rank 0's value. A constant is part of this rank's program
// and stays its own, or ranks that compare their programs would all compare rank 0's.
func (e *Engine) write(ctx context.Context, place view, value []byte) error {
	if place.layout.Role == ir.Constant {
		copy(place.Data, value)
		return nil
	}
	whole := place.Data
	if place.layout.Sharded() {
		whole = make([]byte, len(value))
	}
	if e.Rank() == 0 {
		copy(whole, value)
	}
	err := e.communicate(ctx, ir.World, &collective.Call{Kind: collective.Broadcast, DType: place.DType, In: [][]byte{whole}})
	if err == nil && place.layout.Sharded() {
		first := e.groups[place.layout.Group].Rank() * len(place.Data)
		clear(place.Data[copy(place.Data, whole[min(first, len(whole)):]):])
	}
	return err
}

// Tensor returns a copy of a tensor as the program stores it, but whole: if it is sharded, the ranks
// gather it. Activations are not available, since their memory is reused.
func (e *Engine) Tensor(ctx context.Context, role ir.Role, name string) (*ir.Tensor, error) {
	place, err := e.find(Key{role, name})
	switch {
	case err != nil:
		return nil, err
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case !place.layout.Sharded():
		return place.clone(), nil
	}
	whole := ir.NewTensor(ownType(place.layout.WholeType()))
	gather := &collective.Call{Kind: collective.AllGather, DType: place.DType, In: [][]byte{place.Data}, Out: [][]byte{whole.Data}}
	if err := e.communicate(ctx, place.layout.Group, gather); err != nil {
		return nil, err
	}
	return whole, nil
}

func (e *Engine) find(key Key) (view, error) {
	place, ok := e.tensors[key]
	switch {
	case e.tensors == nil:
		return view{}, ErrClosed
	case !ok || key.Role == ir.Activation:
		return view{}, badinput.Errorf("the program keeps no %v", key)
	case place.layout.Transient && e.last != program.Evaluate:
		return view{}, fmt.Errorf("%w: %v is there only just after a Forward in evaluation mode; for training to keep it, name it in the job's Outputs", ErrOrder, key)
	}
	return place, nil
}

func (v view) clone() *ir.Tensor { return &ir.Tensor{Type: ownType(v.Type), Data: bytes.Clone(v.Data)} }

// ownType is a copy of t that a caller may change.
func ownType(t ir.Type) ir.Type { return ir.TypeOf(t.DType, append([]int(nil), t.Shape...)...) }
