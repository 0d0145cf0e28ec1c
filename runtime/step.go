package runtime

import (
	"context"
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
)

// StepResult describes a call of [Engine.Step]. Between accumulation boundaries it is zero.
type StepResult struct {
	Boundary  bool    // this call ended an optimizer step
	Step      int     // optimizer steps so far, skipped ones included
	Loss      float64 // the mean over the global batch; 0 if the loss is left to the caller
	GradNorm  float64 // unscaled, and before clipping
	LR        float64
	LossScale float64 // that this step used
	Skipped   bool    // no label counted, or the gradient or a buffer was not finite, so no weight, buffer or moment changed
	Overflow  bool    // the gradient was not finite
	BadBuffer bool    // the forward passes made a buffer infinite or NaN
	Traffic   Traffic // this rank's; the next optimizer step reuses the map
	Metrics           // over the global batch
}

// Progress is all that an engine knows of training so far, beside its tensors.
type Progress struct {
	Steps   int // optimizer steps finished, skipped or not
	Updates int // those that were applied; the schedule counts these
	Skips   int // those skipped since the last that was applied
	Scaler  program.Scaler

	FixedLR bool // SetLR has replaced the schedule with LR
	LR      float64
}

// Progress tells how far training has come.
func (e *Engine) Progress() Progress { return e.progress }

// LR is the learning rate that the next update will use.
func (e *Engine) LR() float64 {
	if e.progress.FixedLR {
		return e.progress.LR
	}
	return e.program.Settings.Schedule.LR(e.progress.Updates + 1)
}

// SetLR replaces the config's schedule with a rate, until it is called again. Every rank must set the same one.
func (e *Engine) SetLR(rate float64) error {
	if !(rate >= 0 && rate <= math.MaxFloat32) {
		return badinput.Errorf("the learning rate is %v; it must be a finite number, and not negative", rate)
	}
	e.progress.FixedLR, e.progress.LR = true, rate
	return nil
}

// Step ends a micro-batch. At an accumulation boundary it runs the optimizer and clears the gradients.
// If it returns an [ErrNoProgress], the result still describes the step.
func (e *Engine) Step(ctx context.Context) (StepResult, error) {
	switch {
	case e.failure != nil:
		return StepResult{}, e.failure
	case e.noSync:
		return StepResult{}, ErrStepInNoSync
	case e.pipelined() && e.passes() == 0:
		return StepResult{}, fmt.Errorf("%w: Step: %s", ErrOrder, e.program.Refusals[program.Backward])
	case e.fresh == 0 && (e.stepped == 0 || !e.ends(0, 1)): // only a boundary that is set by hand can end the passes before
		return StepResult{}, fmt.Errorf("%w: Step needs a Backward before it", ErrOrder)
	case e.ends(e.passes(), e.program.Settings.Accumulation) || e.closed && !e.overridden:
		return e.update(ctx)
	}
	e.stepped, e.fresh = e.passes(), 0
	return StepResult{}, nil
}

func (e *Engine) update(ctx context.Context) (StepResult, error) {
	t, err := e.next(program.Update)
	if err != nil {
		return StepResult{}, err
	}
	for _, s := range e.program.Settings.Scalars(e.progress.Updates + 1) {
		e.setFloat(s.Name, s.Value)
	}
	e.setFloat(program.LR, e.LR())
	e.setInt(program.RoundingKey, int64(mix(uint64(e.progress.Updates))))
	if err = e.doChore(ctx, true); err == nil {
		err = e.take(ctx, t)
	}
	if err == nil {
		err = e.fetch(ctx, program.Skipped, program.Overflow, program.BadBuffer, program.StepLoss, program.GradNorm, program.StepCorrect, program.StepGraded)
	}
	if err == nil && e.scalar(program.Skipped) == 0 {
		err = e.doChore(ctx, false)
	}
	if err != nil {
		return StepResult{}, err
	}
	e.monitor.step.Add(1)
	e.restart()
	e.ForgetLabels()
	e.traffic, e.reported = e.reported, e.traffic
	clear(e.traffic)
	result := StepResult{
		Boundary: true, Step: e.progress.Steps + 1, Loss: e.scalar(program.StepLoss), GradNorm: e.scalar(program.GradNorm),
		LR: e.LR(), LossScale: e.progress.Scaler.Scale, Traffic: e.reported,
		Skipped: e.scalar(program.Skipped) != 0, Overflow: e.scalar(program.Overflow) != 0, BadBuffer: e.scalar(program.BadBuffer) != 0,
	}
	result.Metrics = e.Metrics(Tally{Sum: result.Loss, Count: 1, Correct: e.scalar(program.StepCorrect), Graded: e.scalar(program.StepGraded)})
	return result, e.progress.advance(result, e.program.Settings.LossScale)
}

// doChore runs the routine, if any, that is due before or after the update under way.
func (e *Engine) doChore(ctx context.Context, before bool) error {
	for _, hook := range e.program.Hooks {
		if hook.Before == before && hook.Due(e.progress.Updates+1) {
			if err := e.run(ctx, hook.Routine); err != nil {
				return e.fail(err)
			}
			break
		}
	}
	return nil
}

func (p *Progress) advance(r StepResult, scaling program.LossScale) error {
	p.Steps, p.Skips = r.Step, p.Skips+1
	if !r.Skipped {
		p.Updates, p.Skips = p.Updates+1, 0
	}
	ok := true
	if r.Overflow || !r.Skipped { // a step that is skipped for another reason says nothing of the scale
		p.Scaler, ok = scaling.Next(p.Scaler, r.Overflow)
	}
	switch {
	case !ok:
		return fmt.Errorf("%w of %v, in step %d; check the data and the weights, or train in bf16", ErrMinLossScale, r.LossScale, r.Step)
	case p.Skips >= MaxSkips:
		return NoProgress(p.Skips)
	}
	return nil
}
