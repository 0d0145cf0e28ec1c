package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Train puts the engine in training mode, in which it starts.
func (e *Engine) Train() { e.evaluate = false }

// Eval puts the engine in evaluation mode: Forward applies no dropout, changes no buffer, computes
// every output, and cannot be followed by Backward.
func (e *Engine) Eval() { e.evaluate = true }

// Forward runs the model on one micro-batch, and returns that micro-batch's own mean loss, which is
// neither scaled nor divided by the accumulation steps.
func (e *Engine) Forward(ctx context.Context, batch Batch) (loss float64, err error) {
	if gathers(e.program) {
		return 0, errGathers
	}
	call := program.Forward
	if e.evaluate {
		call = program.Evaluate
	}
	if err := e.forward(ctx, call, batch); err != nil {
		return 0, err
	}
	if err := e.fetch(ctx, program.Loss); err != nil {
		return 0, err
	}
	return e.scalar(program.Loss), nil
}

func (e *Engine) forward(ctx context.Context, call program.Call, batch Batch) error {
	return e.forwardAhead(ctx, call, batch, 0)
}

// forwardAhead is forward for a micro-batch that comes so many after the next to be trained on.
func (e *Engine) forwardAhead(ctx context.Context, call program.Call, batch Batch, ahead int) error {
	t, err := e.next(call)
	if err != nil {
		return err
	}
	err = e.prepare(batch, e.passes()+ahead)
	if e.activationsLost = err != nil; e.activationsLost {
		return err
	}
	if err := e.take(ctx, t); err != nil {
		return err
	}
	return e.checkLookups(ctx)
}

// prepare writes all that a step's n-th forward pass reads from outside.
func (e *Engine) prepare(batch Batch, n int) error {
	e.beat()
	samples, err := e.feed(batch)
	if err != nil {
		return err
	}
	// Passes beyond a step's usual number go round its positions again, under another key.
	steps := e.program.Settings.Accumulation
	round, place := n/steps, n%steps
	e.setInt(program.Samples, int64(samples))
	e.writeDensities()
	e.setInt(ir.RandomKey, int64(mix(mix(e.seed+uint64(round)<<32)+uint64(e.progress.Steps))))
	e.setInt(ir.MicroBatch, int64(e.Replica()*steps+place))
	return nil
}

// checkLookups fails the engine if the forward pass found an index out of range.
func (e *Engine) checkLookups(ctx context.Context) error {
	if err := e.fetch(ctx, program.BadIndex); err != nil {
		return err
	}
	check := int(e.scalar(program.BadIndex))
	if check == 0 {
		return nil
	}
	lookup := "a lookup"
	if checks := e.program.Settings.IndexChecks; 0 < check && check <= len(checks) {
		lookup = checks[check-1]
	}
	return e.fail(badinput.Errorf("an index that the model computes from the data is out of range: %s; correct the data, or use a model with a larger table", lookup))
}

// mix is a step of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
