package runtime

import (
	"cmp"
	"context"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// These return copies, under the model's names and in the model's shapes, whatever the sharding.

// Names lists the program's tensors that have a role. Those of [ir.Grad] are the parameters that are trained.
func (e *Engine) Names(role ir.Role) (names []string) {
	for _, t := range e.catalogue {
		if t.Role == role {
			names = append(names, t.Name)
		}
	}
	return names
}

// Parameter returns a parameter in float32. In mixed precision that is its master, or if it is frozen the value that was
// loaded. Under SlowMo it is this rank's own.
func (e *Engine) Parameter(ctx context.Context, name string) (*ir.Tensor, error) {
	return e.Tensor(ctx, ir.Param, name)
}

// Saved is [Engine.Tensor], except that a parameter of which each rank trains its own is their mean.
func (e *Engine) Saved(ctx context.Context, role ir.Role, name string) (*ir.Tensor, error) {
	return e.read(ctx, Key{role, name}, e.averaged)
}

// Weights returns every parameter, frozen or not, and every buffer, as they should be saved.
func (e *Engine) Weights(ctx context.Context) (map[string]*ir.Tensor, error) {
	all := map[string]*ir.Tensor{}
	for _, t := range e.catalogue {
		if t.Role == ir.Param || t.Role == ir.Buffer {
			var err error
			if all[t.Name], err = e.Saved(ctx, t.Role, t.Name); err != nil {
				return nil, err
			}
		}
	}
	return all, nil
}

// Output returns one of the model's outputs for this rank's last micro-batch. In evaluation mode all are
// there, until the next call. Training keeps only those that the job names.
func (e *Engine) Output(name string) (*ir.Tensor, error) {
	t, err := e.find(Key{ir.Output, name})
	if err != nil {
		return nil, err
	}
	return e.clone(context.Background(), e.tensors[t.key()])
}

// Gradient returns a parameter's gradient as Step would now find it: in float32, averaged over the
// ranks, unscaled, and not yet clipped. The gradients must be reduced.
func (e *Engine) Gradient(ctx context.Context, name string) (*ir.Tensor, error) {
	if err := e.checkTrained(name); err != nil {
		return nil, err
	}
	if err := e.call(ctx, program.Inspect); err != nil {
		return nil, err
	}
	if err := e.fetch(ctx, program.GradFactor); err != nil {
		return nil, err
	}
	stored, err := e.Tensor(ctx, ir.Grad, name)
	if err != nil {
		return nil, err
	}
	return scaled(stored, e.scalar(program.GradFactor)), nil
}

// LocalGradient returns what this rank's own backward passes have added to a gradient, in float32 and
// unscaled, while the gradients are not reduced. Of a split parameter, the other ranks' parts are zero. It does not communicate.
func (e *Engine) LocalGradient(name string) (*ir.Tensor, error) {
	if err := e.checkTrained(name); err != nil {
		return nil, err
	}
	own, pending := e.tensors[Key{ir.Pending, name}]
	if !pending {
		own = e.tensors[Key{ir.Grad, name}]
	}
	if own.layout == nil {
		return nil, badinput.Errorf("parameter %q is not in stage %d; call Gradient", name, e.Stage())
	}
	reduced := transition(e.program, e.state, program.Update) != nil
	if own.layout.Group != "" || reduced && !pending && e.group.Size() > 1 {
		return nil, badinput.Errorf("this rank's own part of the gradient of %q is already summed with the others; call Gradient", name)
	}
	part, err := e.unsharded(context.Background(), own)
	if err != nil {
		return nil, err
	}
	stored, err := weights.Copy(part)
	if err != nil {
		return nil, err
	}
	return scaled(stored, cmp.Or(e.program.Settings.GradUnit, 1/e.progress.Scaler.Scale)), nil
}

// OptimizerState returns what the optimizer keeps for a parameter, under PyTorch's names, such as exp_avg.
func (e *Engine) OptimizerState(ctx context.Context, name string) (map[string]*ir.Tensor, error) {
	if err := e.checkTrained(name); err != nil {
		return nil, err
	}
	state := map[string]*ir.Tensor{}
	for _, t := range e.catalogue {
		if t.Role == ir.Optimizer && t.Of == name {
			var err error
			if state[string(t.Kind)], err = e.Tensor(ctx, t.Role, t.Name); err != nil {
				return nil, err
			}
		}
	}
	return state, nil
}

func (e *Engine) checkTrained(name string) error {
	if _, err := e.find(Key{ir.Param, name}); err != nil {
		return err
	}
	if _, trained := e.named[Key{ir.Grad, name}]; !trained {
		return badinput.Errorf("parameter %q is not trained: it is frozen, or the loss does not depend on it", name)
	}
	return nil
}

func scaled(t *ir.Tensor, factor float64) *ir.Tensor {
	t = t.Convert(ir.F32)
	for i := range t.Size() {
		t.SetFloat(i, t.Float(i)*factor)
	}
	return t
}
