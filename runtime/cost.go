package runtime

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Traffic is what a rank's collectives carried, by kind.
type Traffic map[collective.Kind]Count

// Count is the number of collectives of one kind, and the size of their whole buffers.
type Count struct {
	Calls int `json:"calls"`
	Bytes int `json:"bytes"`
}

func (t Traffic) count(in *program.Instr) {
	kind := collective.KindOf(in.Op)
	total := t[kind]
	t[kind] = Count{total.Calls + 1, total.Bytes + in.Payload()}
}

// Cost is what one rank does in one optimizer step.
type Cost struct {
	Launches int
	Work     float64 // roughly how many arithmetic operations
	Traffic  Traffic
}

// StepCost counts a steady step of one part of a valid program, without running it.
func StepCost(p *program.Program) (Cost, error) {
	routines, err := StepRoutines(p)
	cost := Cost{Traffic: Traffic{}}
	for _, r := range routines {
		cost.add(p, r)
	}
	return cost, err
}

// StepRoutines lists what one part of a valid program runs in a steady step, in order.
func StepRoutines(p *program.Program) ([]*program.Routine, error) {
	calls := []program.Call{program.Load}
	for range p.Settings.Accumulation - 1 {
		calls = append(calls, program.Forward, program.Accumulate)
	}
	calls = append(calls, program.Forward, program.Backward, program.Update)
	if len(p.Schedules) > 0 {
		calls = []program.Call{program.Load, program.TrainBatch, program.Reduce, program.Update}
	}
	calls = slices.Insert(calls, 1, gatherCalls(p)...)

	// The first step may differ from the rest, so the second is the one that counts.
	var routines []*program.Routine
	state := program.Start
	for _, step := range [][]program.Call{calls, calls[1:]} {
		routines = nil
		for _, call := range step {
			t := transition(p, state, call)
			if t == nil {
				return nil, fmt.Errorf("the program cannot train: it has no %s call in state %q", call, state)
			}
			for _, name := range t.Run {
				routines = append(routines, p.Routine(name))
			}
			for name := range scheduleOf(p, call).Calls() {
				routines = append(routines, p.Routine(name))
			}
			state = t.To
		}
	}
	return routines, nil
}

func (c *Cost) add(p *program.Program, r *program.Routine) {
	for i := range r.Instrs {
		switch in := &r.Instrs[i]; {
		case in.Op == ir.OpCall:
			c.Launches++
			c.Work += float64(p.Kernels[in.Kernel].Work)
		case in.Op.IsCollective():
			c.Traffic.count(in)
		}
	}
}
