package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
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
	gathered  bool // the weights that forward gathers and keeps are still there
	unchecked bool // the ranks have yet to compare their programs
	backedUp  bool // @backup has run for this step
}

func (s state) String() string {
	text := s.gradients
	for i, is := range []bool{s.held, s.gathered, s.unchecked, s.backedUp} {
		if is {
			text += []string{", activations held", ", weights gathered", ", order unchecked", ", state backed up"}[i]
		}
	}
	return text
}

// writeTransitions gives the program its state machine: each state that calls can reach, and what they do there.
func writeTransitions(c *compilation, p *program.Program) {
	if reason := c.whyNoSyncIsRefused(); reason != "" {
		p.Refusals = map[program.Call]string{program.BackwardNoSync: "no_sync context manager is incompatible with " + reason}
	}
	if c.staged() {
		const reason = "a pipeline orders its own passes; call TrainBatch or EvalBatch"
		p.Refusals = map[program.Call]string{
			program.Forward: reason, program.Evaluate: reason, program.Backward: reason, program.Accumulate: reason, program.BackwardNoSync: reason,
		}
	}
	var states []state
	from := program.Start
	allow := func(call program.Call, to state, routines ...string) {
		if p.Refusals[call] != "" {
			return
		}
		routines = slices.DeleteFunc(routines, func(name string) bool { return c.Func(name) == nil })
		p.Transitions = append(p.Transitions, program.Transition{From: from, Call: call, Run: routines, To: to.String()})
		if !slices.Contains(states, to) {
			states = append(states, to)
		}
	}
	allow(program.Load, state{gradients: empty, unchecked: c.Func(checkOrderFunc) != nil}, loadFunc)
	for i := 0; i < len(states); i++ {
		from = states[i].String()
		c.allowGathering(states[i], allow)
		c.allowPasses(states[i], allow)
		c.allowUpdates(states[i], allow)
	}
}

func (c *compilation) whyNoSyncIsRefused() string {
	if reason := c.Strategy.WhyNotNoSync; reason != "" {
		return reason
	}
	if slices.ContainsFunc(c.WithRole(ir.Grad), func(g *ir.Global) bool { return isFlatShard(g) && c.Global(ir.Pending, g.Name) == nil }) {
		return "this program, which has no room for whole gradients; set dscc.no_sync to true, and see the cost with dscc plan"
	}
	return ""
}

// allower records that a call is legal. A routine that the program lacks has nothing to do.
type allower func(call program.Call, to state, routines ...string)

// only is a routine that runs only under some condition.
func only(condition bool, routine string) string {
	if condition {
		return routine
	}
	return ""
}

func (c *compilation) allowPasses(from state, allow allower) {
	check, replicate := only(from.unchecked, checkOrderFunc), only(from.gradients != unreduced, replicateFunc)
	backup, backedUp := only(!from.backedUp, backupFunc), c.Func(backupFunc) != nil
	if idle := from; c.root.Facts.Counts > 0 {
		idle.held = false
		allow(program.CountLabels, idle, countFunc)
	}
	if c.staged() {
		allow(program.TrainBatch, state{gradients: unreduced, backedUp: backedUp}, only(from.gradients == reduced, reopenFunc), backup, replicate)
		allow(program.EvalBatch, from, replicate)
		return
	}
	keeps := c.Func(gatheredFunc) != nil
	allow(program.Forward, state{gradients: from.gradients, held: true, gathered: keeps, backedUp: backedUp},
		check, backup, replicate, only(!from.gathered, forwardFunc), only(from.gathered, gatheredFunc))
	allow(program.Evaluate, state{gradients: from.gradients, gathered: from.gathered, backedUp: from.backedUp}, check, replicate, evaluateFunc)
	if !from.held {
		return
	}
	reopen, local, accumulated := only(from.gradients == reduced, reopenFunc), noSyncFunc, state{gradients: unreduced, gathered: keeps, backedUp: backedUp}
	if c.Func(noSyncFunc) == nil {
		if local = backwardFunc; c.dataParallelGroup() != "" { // no reduction can wait
			accumulated.gradients = reduced
		}
	}
	allow(program.Backward, state{gradients: reduced, backedUp: backedUp}, reopen, backwardFunc)
	allow(program.Accumulate, accumulated, reopen, local)
	allow(program.BackwardNoSync, accumulated, reopen, local)
}

func (c *compilation) allowUpdates(from state, allow allower) {
	with := func(gradients string) state {
		return state{gradients, from.held, from.gathered, from.unchecked, from.backedUp}
	}
	allow(program.Load, state{gradients: from.gradients, unchecked: from.unchecked}, loadFunc)
	allow(program.Clear, with(empty), clearFunc)
	if from.gradients == unreduced {
		allow(program.Reduce, with(reduced), reduceFunc)
		return
	}
	allow(program.Reduce, from)
	allow(program.Inspect, from, inspectFunc)
	if from.gradients == reduced {
		allow(program.Update, state{gradients: empty}, updateFunc)
	}
}
