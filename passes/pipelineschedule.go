package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// weightsFunc is the part of @backward that the zero-bubble schedule puts off.
const weightsFunc = "backward.weights"

// actionFuncs names the function that does each action in training.
var actionFuncs = map[strategy.Action]string{
	strategy.ForwardPass: forwardFunc, strategy.BackwardPass: backwardFunc, strategy.WeightPass: weightsFunc,
	strategy.Receive: "receive", strategy.Send: "send", strategy.ReceiveGrad: "receive.grad", strategy.SendGrad: "send.grad",
}

// addPipelineSchedule gives a stage its sends and receives, and the schedules that order them among its passes,
// as [strategy.Pipeline.Training] says. Every reduction that can wait is left to @reduce, after the last of them.
func addPipelineSchedule(c *compilation) {
	if !c.staged() {
		return
	}
	for chunk, view := range c.entries() {
		if noSync := view.Func(noSyncFunc); noSync != nil {
			backward := view.Func(backwardFunc)
			c.Funcs = slices.DeleteFunc(c.Funcs, func(f *ir.Func) bool { return f == backward })
			noSync.Name = backwardFunc
		}
		handsOn := writtenBy(view.Func(forwardFunc))
		view.addTransfers(strategy.Receive, chunk, ir.OpRecv, view.edges(ir.Activation, ir.Inbound))
		view.addTransfers(strategy.Send, chunk, ir.OpSend, slices.DeleteFunc(view.edges(ir.Boundary, ir.Outbound), func(g *ir.Global) bool { return !handsOn[g] }))
		view.addTransfers(strategy.ReceiveGrad, chunk, ir.OpRecv, view.edges(ir.Cotangent, ir.Outbound))
		view.addTransfers(strategy.SendGrad, chunk, ir.OpSend, view.edges(ir.Cotangent, ir.Inbound))
	}
	c.joinChunks()
	c.writeSchedules()
}

// edges lists some of the globals through which values cross between stages. An empty one need not.
func (c *compilation) edges(role ir.Role, kind ir.Kind) []*ir.Global {
	return slices.DeleteFunc(c.WithRole(role), func(g *ir.Global) bool { return g.Kind != kind || g.Size() == 0 })
}

// addTransfers adds a chunk's function that sends or receives some globals.
func (c *compilation) addTransfers(action strategy.Action, chunk int, op ir.Op, globals []*ir.Global) {
	if len(globals) == 0 {
		return
	}
	peer, _, _ := c.Strategy.Pipeline.Peer(c.stage, strategy.Task{Action: action, Chunk: chunk})
	link := ir.Attrs{Group: c.acrossStages("link", min(c.stage, peer), max(c.stage, peer)), Purpose: ir.ForActivations}
	b := c.NewFunc(actionFuncs[action])
	b.Func.Entry = c.entry
	for _, g := range globals {
		if start := b.Emit(ir.Value{Op: op, Args: []*ir.Value{b.Load(g)}, Attrs: link}); op == ir.OpRecv {
			b.Store(g, b.Await(start)[0])
		} else {
			b.Op(ir.OpWait, start)
		}
	}
}

// writeSchedules restates the strategy's order of tasks as calls. A task that has no function has nothing to do.
func (c *compilation) writeSchedules() {
	write := func(call program.Call, ticks [][]strategy.Task, forward string) ir.Schedule {
		s := ir.Schedule{Name: string(call)}
		for _, tick := range ticks {
			var calls []string
			for _, task := range tick {
				name := actionFuncs[task.Action]
				if task.Action == strategy.ForwardPass {
					name = forward
				}
				if name = ofChunk(name, chunkEntry(task.Chunk)); c.Func(name) != nil {
					calls = append(calls, name)
				}
			}
			s.Append(calls...)
		}
		return s
	}
	p, n := c.Strategy.Pipeline, c.Strategy.Accumulation
	forwards := p.Evaluation(c.stage, n)
	c.Schedules = []ir.Schedule{write(program.TrainBatch, p.Training(c.stage, n), forwardFunc), write(program.EvalBatch, forwards, evaluateFunc)}
	if c.hasTables() {
		c.Schedules = append(c.Schedules, write(program.Embed, forwards, embedFunc), write(program.EmbedEval, forwards, embedEvalFunc))
	}
}

// slots is the most forward passes that a stage runs from a micro-batch's own up to its backward pass, or a bound on that.
func (c *compilation) slots() int {
	switch p := c.Strategy.Pipeline; {
	case !c.staged():
		return 1
	case p.ChunksPerStage() > 1:
		return p.Chunks * c.Strategy.Accumulation
	default:
		return min(p.Stages-c.stage, c.Strategy.Accumulation)
	}
}
