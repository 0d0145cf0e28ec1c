package runtime

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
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

// persists reports whether tensors with this role carry training from one step to the next.
func persists(role ir.Role) bool {
	return role == ir.Param || role == ir.Buffer || role == ir.Optimizer
}

// Tensor returns a copy of a tensor, whole: if it is sharded, the ranks gather it. A parameter or a scaled
// tensor comes in float32. Activations are not available, since their memory is reused.
func (e *Engine) Tensor(ctx context.Context, role ir.Role, name string) (*ir.Tensor, error) {
	return e.read(ctx, Key{role, name}, e.gathered)
}

// read copies a tensor from the source that form gives for it.
func (e *Engine) read(ctx context.Context, key Key, form func(context.Context, namedTensor) (ir.Source, error)) (*ir.Tensor, error) {
	t, err := e.find(key)
	switch {
	case err != nil:
		return nil, err
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case key.Role == ir.Constant && e.tensors[key].layout != nil:
		return e.clone(ctx, e.tensors[key])
	case t.stage != e.Stage() && !isModelState(key.Role):
		return nil, badinput.Errorf("%v belongs to stage %d", key, t.stage)
	}
	source, err := form(ctx, t)
	if err != nil {
		return nil, err
	}
	return weights.Copy(source)
}

func (e *Engine) find(key Key) (namedTensor, error) {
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
