package runtime

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// accumulation decides where optimizer steps end.
type accumulation struct {
	stepped  int  // backward passes in this optimizer step, as of the last call of Step
	fresh    int  // those since
	unsynced bool // the last of them was inside NoSync
	closed   bool // and AllReduceGradients followed it

	overridden, boundary bool // see SetAccumulationBoundary
}

func (a *accumulation) passes() int { return a.stepped + a.fresh }

// ends reports whether a step that usually has some number of passes ends after n of them.
func (a *accumulation) ends(n, usual int) bool {
	if a.overridden {
		return a.boundary
	}
	return n >= usual
}

func (a *accumulation) restart() { *a = accumulation{overridden: a.overridden, boundary: a.boundary} }

// SetAccumulationBoundary says whether each micro-batch from now on ends an optimizer step, whatever
// their count. Call it before Backward, which reduces the gradients only at a boundary.
func (e *Engine) SetAccumulationBoundary(boundary bool) { e.overridden, e.boundary = true, boundary }

// ResetAccumulationBoundary goes back to counting micro-batches.
func (e *Engine) ResetAccumulationBoundary() { e.overridden = false }

// Backward adds the last Forward's gradients to those of this step. On the step's last micro-batch,
// and outside NoSync, it also sums them over the ranks.
func (e *Engine) Backward(ctx context.Context) error { return e.BackwardFrom(ctx, nil) }

// BackwardFrom is Backward for a program whose loss is left to the caller. It takes the gradient of
// this micro-batch's loss with respect to the model's first output, neither scaled nor divided.
func (e *Engine) BackwardFrom(ctx context.Context, gradient *ir.Tensor) error {
	call := program.Accumulate
	if e.noSync {
		call = program.BackwardNoSync
	} else if e.ends(e.passes()+1, e.program.Settings.Accumulation) {
		call = program.Backward
	}
	return e.backward(ctx, call, gradient)
}

func (e *Engine) backward(ctx context.Context, call program.Call, gradient *ir.Tensor) error {
	t, err := e.next(call)
	if err != nil {
		return err
	}
	if e.activationsLost {
		return fmt.Errorf("%w: Backward after a Forward that failed", ErrOrder)
	}
	if err := e.feedGradient(gradient); err != nil {
		return err
	}
	e.fresh, e.unsynced, e.closed = e.fresh+1, e.noSync, false
	return e.take(ctx, t)
}

func (e *Engine) feedGradient(gradient *ir.Tensor) error {
	want := e.cotangent
	switch {
	case want == nil && gradient == nil:
		return nil
	case want == nil:
		return badinput.Errorf("this program computes its own loss; call Backward, or compile it with the loss OutputGradient")
	case gradient == nil:
		return badinput.Errorf("this program has no loss of its own; call BackwardFrom with the gradient of output %q", want.Name)
	case !gradient.Type.Equal(want.Type) || len(gradient.Data) != want.Bytes():
		return badinput.Errorf("output %q is %v, and the gradient given for it is %v", want.Name, want.Type, gradient.Type)
	}
	e.writeDevice(want.Offset, gradient.Data)
	return nil
}

// NoSync runs body, in which Backward only accumulates on this rank. The next Backward outside it that
// ends a step reduces the whole sum, and so does AllReduceGradients. A refusal inside body leaves NoSync active.
func (e *Engine) NoSync(body func() error) error {
	switch reason := e.program.Refusals[program.BackwardNoSync]; {
	case e.failure != nil:
		return e.failure
	case reason != "":
		return fmt.Errorf("%w: %s", ErrNoSyncIncompatible, reason)
	case e.noSync:
		return ErrNoSyncReentry
	}
	e.noSync = true
	defer func() { e.noSync = false }()
	return body()
}

// AllReduceGradients sums over the ranks, in buckets, whatever Backward has not. If nothing is left to
// sum it does nothing. After passes inside NoSync it also ends the step: the next Step updates.
func (e *Engine) AllReduceGradients(ctx context.Context) error {
	if err := e.call(ctx, program.Reduce); err != nil {
		return err
	}
	e.closed = e.unsynced
	return nil
}

// ZeroGrad drops the gradients of this step so far. Step does that itself after an update.
// The micro-batches that Step has counted still count towards the boundary, as in DeepSpeed.
func (e *Engine) ZeroGrad(ctx context.Context) error {
	if err := e.call(ctx, program.Clear); err != nil {
		return err
	}
	e.fresh, e.unsynced, e.closed = 0, false, false
	return nil
}
