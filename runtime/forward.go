package runtime

import (
	"context"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// Train puts the engine in training mode, in which it starts.
func (e *Engine) Train() { e.evaluate = false }

// Eval puts the engine in evaluation mode: Forward applies no dropout, changes no buffer, computes
// every output, and cannot be followed by Backward.
func (e *Engine) Eval() { e.evaluate = true }

// Forward runs the model on one micro-batch, and returns that micro-batch's own mean loss, which is
// neither scaled nor divided by the accumulation steps.
func (e *Engine) Forward(ctx context.Context, batch Batch) (loss float64, err error) {
	call := program.Forward
	if e.evaluate {
		call = program.Evaluate
	}
	t, err := e.next(call)
	if err != nil {
		return 0, err
	}
	e.beat()
	samples, err := e.feed(batch)
	if e.spoilt = err != nil; e.spoilt {
		return 0, err
	}
	// Passes beyond a step's usual number go round its places again, under another key.
	steps := e.program.Settings.Accumulation
	round, place := e.passes()/steps, e.passes()%steps
	e.setInt(program.Samples, int64(samples))
	e.setInt(ir.RandomKey, int64(mix(mix(e.seed+uint64(round)<<32)+uint64(e.progress.Steps))))
	e.setInt(ir.MicroBatch, int64(e.Rank()*steps+place))
	if err := e.take(ctx, t); err != nil {
		return 0, err
	}
	if check := int(e.scalar(program.BadIndex)); check != 0 {
		return 0, e.fail(e.badIndex(check))
	}
	return e.scalar(program.Loss), nil
}

func (e *Engine) badIndex(check int) error {
	lookup := "a lookup"
	if checks := e.program.Settings.IndexChecks; 0 < check && check <= len(checks) {
		lookup = checks[check-1]
	}
	return badinput.Errorf("an index that the model computes from the data is out of range: %s; correct the data, or use a model with a larger table", lookup)
}

// mix is a step of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
