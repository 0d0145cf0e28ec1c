package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir/program"
)

// What the gradients may hold, in words that read well in a message.
const (
	empty     = "gradients empty"
	unreduced = "gradients not reduced"
	reduced   = "gradients reduced"
)

// state is a state of a training step.
type state struct {
	gradients string
	held      bool // activations are waiting for a backward pass
}

func (s state) String() string {
	if s.held {
		return s.gradients + ", activations held"
	}
	return s.gradients
}

// writeTransitions gives the program its state machine: the calls that each state allows.
func writeTransitions(c *compilation) {
	p := &c.program
	if stage := c.Config.Sharding.Stage; stage >= 2 {
		p.Refusals = map[program.Call]string{program.BackwardNoSync: fmt.Sprintf("no_sync context manager is incompatible with "+
			"ZeRO stage %d, where no rank has room for a whole gradient; use stage 0 or 1, or gradient_accumulation_steps", stage)}
	}
	add := func(from string, call program.Call, to state, routines ...string) {
		routines = slices.DeleteFunc(routines, func(name string) bool { return c.Func(name) == nil })
		if p.Refusals[call] == "" {
			p.Transitions = append(p.Transitions, program.Transition{From: from, Call: call, Run: routines, To: to.String()})
		}
	}
	add(program.Start, program.Load, state{gradients: empty}, loadFunc)
	for _, gradients := range []string{empty, unreduced, reduced} {
		for _, from := range []state{{gradients, false}, {gradients, true}} {
			c.allowCalls(from, func(call program.Call, to state, routines ...string) { add(from.String(), call, to, routines...) })
		}
	}
}

// allowCalls lists what can be done in a state. A routine that the program lacks has nothing to do.
func (c *compilation) allowCalls(from state, allow func(call program.Call, to state, routines ...string)) {
	allow(program.Load, state{from.gradients, false}, loadFunc)
	allow(program.Forward, state{from.gradients, true}, forwardFunc)
	allow(program.Evaluate, state{from.gradients, false}, evaluateFunc)
	allow(program.Clear, state{empty, from.held}, clearFunc)
	if from.gradients == unreduced {
		allow(program.Reduce, state{reduced, from.held}, reduceFunc)
	} else {
		allow(program.Reduce, from)
		allow(program.Inspect, from, inspectFunc)
	}
	if from.gradients == reduced {
		allow(program.Update, state{empty, false}, updateFunc)
	}
	if !from.held {
		return
	}

	reopen, local, accumulated := "", noSyncFunc, state{unreduced, false}
	if from.gradients == reduced {
		reopen = reopenFunc
	}
	if c.Func(noSyncFunc) == nil {
		if local = backwardFunc; c.Config.Ranks > 1 { // no reduction can wait
			accumulated.gradients = reduced
		}
	}
	allow(program.Backward, state{reduced, false}, reopen, backwardFunc)
	allow(program.Accumulate, accumulated, reopen, local)
	allow(program.BackwardNoSync, accumulated, reopen, local)
}
