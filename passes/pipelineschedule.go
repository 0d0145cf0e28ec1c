package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// The functions that join a stage to its neighbours.
const (
	receiveFunc     = "receive"
	sendFunc        = "send"
	receiveGradFunc = "receive.grad"
	sendGradFunc    = "send.grad"
)

// addPipelineSchedule gives a stage its sends and receives, and the schedules that order them among its passes.
// Every reduction that can wait is left to @reduce, after the last of them.
//
// Training is 1F1B, on DeepSpeed's clock: of P stages, stage s runs forward i at tick 2i+s and backward i
// at tick 2i+2P-1-s. Each tick begins by trading gradients and then activations, so neighbours always
// meet, and at most P-s micro-batches are between their two passes.
func addPipelineSchedule(c *compilation) {
	if !c.staged() {
		return
	}
	if noSync := c.Func(noSyncFunc); noSync != nil {
		c.Funcs = slices.DeleteFunc(c.Funcs, func(f *ir.Func) bool { return f.Name == backwardFunc })
		noSync.Name = backwardFunc
	}
	s, stages, n := c.stage, c.Strategy.Pipeline.Stages, c.Strategy.Accumulation
	c.addTransfers(receiveFunc, ir.OpRecv, ir.Activation, ir.Inbound, s-1)
	c.addTransfers(sendFunc, ir.OpSend, ir.Boundary, ir.Outbound, s)
	c.addTransfers(receiveGradFunc, ir.OpRecv, ir.Cotangent, ir.Outbound, s)
	c.addTransfers(sendGradFunc, ir.OpSend, ir.Cotangent, ir.Inbound, s-1)

	calls := func(names ...string) []string {
		return slices.DeleteFunc(names, func(name string) bool { return c.Func(name) == nil })
	}
	train, lag := ir.Schedule{Name: string(program.TrainBatch)}, stages-1-s
	for i := range n + lag + 1 { // a forward tick, and the backward tick after it
		sent, forward, backward := 0 < i-lag, i < n, lag <= i && i-lag < n
		train.Append(calls(only(sent, sendGradFunc), only(forward, receiveFunc), only(forward, forwardFunc),
			only(backward, receiveGradFunc), only(forward, sendFunc), only(backward, backwardFunc))...)
	}
	evaluate := ir.Loop{Times: n, Funcs: calls(receiveFunc, evaluateFunc, sendFunc)}
	c.Schedules = []ir.Schedule{train, {Name: string(program.EvalBatch), Loops: []ir.Loop{evaluate}}}
}

// slots is the number of micro-batches whose activations this stage holds at once.
func (c *compilation) slots() int {
	if !c.staged() {
		return 1
	}
	return min(c.Strategy.Pipeline.Stages-c.stage, c.Strategy.Accumulation)
}

// addTransfers adds a function that sends or receives some globals, over the link after a stage.
func (c *compilation) addTransfers(name string, op ir.Op, role ir.Role, kind ir.Kind, stage int) {
	globals := slices.DeleteFunc(c.WithRole(role), func(g *ir.Global) bool { return g.Kind != kind })
	if len(globals) == 0 {
		return
	}
	b, link := c.NewFunc(name), ir.Attrs{Group: c.acrossStages("link", stage, stage+1), Purpose: ir.ForActivations}
	for _, g := range globals {
		if start := b.Emit(ir.Value{Op: op, Args: []*ir.Value{b.Load(g)}, Attrs: link}); op == ir.OpRecv {
			b.Store(g, b.Await(start)[0])
		} else {
			b.Op(ir.OpWait, start)
		}
	}
}
