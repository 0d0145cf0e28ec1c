package runtime

import (
	"context"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
)

// gathers reports whether the program's loss needs all of a step's micro-batches before its first pass.
func gathers(p *program.Program) bool {
	return slices.ContainsFunc(p.Transitions, func(t program.Transition) bool { return t.Call == program.Embed })
}

// errGathers is why such a program takes no single Forward.
var errGathers = fmt.Errorf("%w: Forward: with dscc.global_loss, the loss needs all of a step's micro-batches at once; "+
	"call TrainBatch or EvalBatch, or set gradient_accumulation_steps to 1", ErrOrder)

// gather runs the encoder on each micro-batch and then the head on them all, if the program needs that.
// It prepares each as its own pass will, so the two draw the same dropout masks.
func (e *Engine) gather(ctx context.Context, embed, head program.Call, batches Batches) (err error) {
	if !gathers(e.program) {
		return nil
	}
	if e.pipelined() {
		err = e.follow(ctx, embed, batches, nil)
	}
	for micro := 0; err == nil && !e.pipelined() && micro < e.program.Settings.Accumulation; micro++ {
		err = e.forwardAhead(ctx, embed, batches(micro), micro)
	}
	if err != nil {
		return err
	}
	return e.call(ctx, head)
}

// gatherCalls lists the calls with which [Engine.gather] begins a training step.
func gatherCalls(p *program.Program) (calls []program.Call) {
	if !gathers(p) {
		return nil
	}
	for micro := 0; micro == 0 || len(p.Schedules) == 0 && micro < p.Settings.Accumulation; micro++ {
		calls = append(calls, program.Embed)
	}
	return append(calls, program.Head)
}
