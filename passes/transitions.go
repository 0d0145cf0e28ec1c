package passes

import (
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// transitions is the state machine of a training step. A state says what the gradients hold and
// whether activations are waiting for a backward pass. Its name is written to read well in a message.
func transitions(m *ir.Module) []program.Transition {
	const (
		empty   = "gradients empty"
		local   = "gradients not reduced"
		reduced = "gradients reduced"
		held    = ", activations held"
	)
	var all []program.Transition
	// A call runs the first of its routines that exists: one rank has no variant without reductions.
	allow := func(from string, call program.Call, to string, routines ...string) {
		t := program.Transition{From: from, Call: call, To: to}
		for _, name := range routines {
			if t.Run == nil && m.Func(name) != nil {
				t.Run = []string{name}
			}
		}
		all = append(all, t)
	}
	allow(program.Start, program.Load, empty, loadFunc)
	for _, gradients := range []string{empty, local, reduced} {
		for _, from := range []string{gradients, gradients + held} {
			allow(from, program.Load, gradients, loadFunc)
			allow(from, program.Forward, gradients+held, forwardFunc)
			if gradients == reduced {
				allow(from, program.Update, empty, updateFunc)
			}
		}
		// Adding to reduced gradients and reducing again would count them once for each rank.
		if gradients != reduced {
			allow(gradients+held, program.Backward, reduced, backwardFunc)
			allow(gradients+held, program.BackwardNoSync, local, noSyncFunc, backwardFunc)
		}
	}
	return all
}
