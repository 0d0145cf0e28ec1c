package runtime

import (
	"bytes"
	"context"
	"fmt"
	"slices"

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

// State is the values of some of a program's tensors.
type State map[Key]*ir.Tensor

// Load writes tensors, and then derives what follows from them, such as 16-bit copies. An engine's
// first Load must give every parameter and constant. Every rank must load the same parameters.
// If any tensor is refused, none is written.
func (e *Engine) Load(ctx context.Context, state State) error {
	t, err := e.next(program.Load)
	if err != nil {
		return err
	}
	for key, value := range state {
		switch place := e.tensors[key]; {
		case place == nil:
			return badinput.Errorf("the program has no %v", key)
		case value == nil || len(value.Data) != value.Bytes():
			return badinput.Errorf("the value given for %v is incomplete", key)
		case !place.Type.Equal(value.Type):
			return badinput.Errorf("%v is %v, and the value given is %v", key, place.Type, value.Type)
		}
	}
	for _, t := range e.program.Tensors {
		needed := e.state == program.Start && (t.Role == ir.Param || t.Role == ir.Constant)
		if key := (Key{t.Role, t.Name}); needed && state[key] == nil {
			return badinput.Errorf("%v has no first value", key)
		}
	}
	for key, value := range state {
		copy(e.tensors[key].Data, value.Data)
	}
	return e.take(ctx, t)
}

// Tensor returns a copy of a tensor, whole: a parameter, its gradient, an output of the last
// Forward, and so on. Activations are not available, since their memory is reused.
func (e *Engine) Tensor(ctx context.Context, role ir.Role, name string) (*ir.Tensor, error) {
	t := e.tensors[Key{role, name}]
	switch {
	case e.tensors == nil:
		return nil, ErrClosed
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case t == nil || role == ir.Activation:
		return nil, badinput.Errorf("the program keeps no %v", Key{role, name})
	}
	return &ir.Tensor{Type: ir.TypeOf(t.DType, slices.Clone(t.Shape)...), Data: bytes.Clone(t.Data)}, nil
}

// Weights returns a copy of every parameter, frozen or not, and every buffer, under the model's names.
func (e *Engine) Weights(ctx context.Context) (map[string]*ir.Tensor, error) {
	weights := map[string]*ir.Tensor{}
	for _, t := range e.program.Tensors {
		if t.Role == ir.Param || t.Role == ir.Buffer {
			var err error
			if weights[t.Name], err = e.Tensor(ctx, t.Role, t.Name); err != nil {
				return nil, err
			}
		}
	}
	return weights, nil
}
