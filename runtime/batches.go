package runtime

import (
	"context"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Batches gives a replica's micro-batches of one step, which count from 0. In a pipeline, every stage
// of a replica gives the same ones. An interleaved stage asks for each again in each of its chunks.
type Batches func(micro int) Batch

// TrainBatch runs one whole optimizer step: every micro-batch forward and backward, the reduction, and
// the update. That is a step's end whatever SetAccumulationBoundary says. A pipeline trains only this way.
func (e *Engine) TrainBatch(ctx context.Context, batches Batches) (StepResult, error) {
	if e.noSync {
		return StepResult{}, ErrStepInNoSync
	}
	if err := e.passAll(ctx, batches); err != nil {
		return StepResult{}, err
	}
	if e.unsynced, e.closed = e.holdsBack, false; e.holdsBack {
		return StepResult{}, nil
	}
	if err := e.call(ctx, program.Reduce); err != nil {
		return StepResult{}, err
	}
	return e.update(ctx)
}

// SetBackwardAllReduce is DeepSpeed's pipeline_enable_backward_allreduce. While it is off, TrainBatch
// stops before the reduction, and so before the update. The gradients then wait for a later TrainBatch,
// or for AllReduceGradients and Step.
func (e *Engine) SetBackwardAllReduce(on bool) { e.holdsBack = !on }

func (e *Engine) passAll(ctx context.Context, batches Batches) error {
	if err := e.gather(ctx, program.Embed, program.Head, batches); err != nil {
		return err
	}
	steps := e.program.Settings.Accumulation
	if e.pipelined() {
		err := e.follow(ctx, program.TrainBatch, batches, nil)
		e.fresh += steps
		return err
	}
	for micro := range steps {
		call := program.Accumulate
		if micro == steps-1 && !e.holdsBack {
			call = program.Backward
		}
		if err := e.forward(ctx, program.Forward, batches(micro)); err != nil {
			return err
		}
		if err := e.backward(ctx, call, nil); err != nil {
			return err
		}
	}
	return nil
}

// EvalBatch runs a step's micro-batches in evaluation mode, and returns their mean loss over all
// replicas, on every rank, or NaN if no label counted. It changes no state.
func (e *Engine) EvalBatch(ctx context.Context, batches Batches) (loss float64, err error) {
	if err := e.gather(ctx, program.EmbedEval, program.HeadEval, batches); err != nil {
		return 0, err
	}
	var sum, count float64
	tally := func() error {
		err := e.fetch(ctx, program.Count, program.Loss)
		n := e.scalar(program.Count)
		sum, count = sum+n*e.scalar(program.Loss), count+n
		return err
	}
	if e.pipelined() {
		err = e.follow(ctx, program.EvalBatch, batches, tally)
	} else {
		for micro := 0; err == nil && micro < e.program.Settings.Accumulation; micro++ {
			if err = e.forwardAhead(ctx, program.Evaluate, batches(micro), micro); err == nil {
				err = tally()
			}
		}
	}
	if err != nil {
		return 0, err
	}
	totals := ir.TensorOf(ir.TypeOf(ir.F64, 2), sum, count)
	err = e.communicate(ctx, ir.World, &collective.Call{Kind: collective.AllReduce, DType: ir.F64, In: [][]byte{totals.Data}})
	return totals.Float(0) / totals.Float(1), err
}

func (e *Engine) pipelined() bool { return len(e.program.Schedules) > 0 }

func scheduleOf(p *program.Program, call program.Call) *program.PipelineSchedule {
	for i := range p.Schedules {
		if t := &p.Schedules[i]; t.Name == string(call) {
			return t
		}
	}
	return &program.PipelineSchedule{}
}

// follow makes a call that has a schedule. The other stages are in the middle of theirs, so any error is final.
func (e *Engine) follow(ctx context.Context, call program.Call, batches Batches, fed func() error) error {
	if err := e.call(ctx, call); err != nil {
		return err
	}
	table := scheduleOf(e.program, call)
	clear(e.calls)
	for routine := range table.Calls() {
		micro, slot := e.calls[routine], 0
		if e.calls[routine]++; call == program.TrainBatch {
			slot = micro % len(e.routines[routine])
		}
		feeds := routine == table.Feeds || slices.Contains(table.AlsoFeeds, routine)
		if feeds {
			if err := e.prepare(batches(micro), e.passes()+micro); err != nil {
				return e.fail(err)
			}
		}
		if err := e.runIn(ctx, routine, slot); err != nil {
			return e.fail(err)
		}
		if feeds {
			err := e.checkLookups(ctx)
			if err == nil && fed != nil && routine == table.Feeds {
				err = fed()
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
