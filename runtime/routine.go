package runtime

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// instr is an instruction with its spans resolved, so that running it allocates nothing.
type instr struct {
	*program.Instr
	routine string
	index   int // in the routine
	launch  Launch
	buffers [][]byte
	flight  *flight // shared by a collective and its wait

	// An accelerator's routine is one instr, which has these in place of an Instr.
	whole       func(context.Context) error
	collectives []*program.Instr
}

// flight is a collective, and its handle while it runs.
type flight struct {
	start  *program.Instr
	group  collective.Group
	call   collective.Call
	handle collective.Handle
}

// maxBatchWork bounds the launches that a device gets at once, since nothing can stop it among them.
// It is a fraction of a second on one core.
const maxBatchWork = 1 << 34

// batch is the launches at the head of instrs that a device should get at once.
func batch(p *program.Program, instrs []program.Instr) []program.Instr {
	n := 0
	for work := 0; n < len(instrs) && instrs[n].Op == ir.OpCall && work < maxBatchWork; n++ {
		work += min(p.Kernels[instrs[n].Kernel].Work, maxBatchWork)
	}
	return instrs[:n]
}

// slotsOf is the number of slots, or of their combinations, that a routine runs in.
func slotsOf(p *program.Program, routine string) int {
	calls := func(loop ir.Loop) bool { return slices.Contains(loop.Funcs, routine) }
	if slices.ContainsFunc(scheduleOf(p, program.TrainBatch).Loops, calls) {
		return p.Slots.Period(p.Routine(routine), p.Settings.Accumulation)
	}
	return 1
}

// inSlot is a copy of a routine that uses another slot than the first.
func inSlot(r *program.Routine, slots program.Slots, slot int) *program.Routine {
	if slot == 0 {
		return r
	}
	moved := &program.Routine{Name: r.Name, Instrs: slices.Clone(r.Instrs)}
	for i, in := range r.Instrs {
		moved.Instrs[i].Buffers = nil
		for _, span := range in.Buffers {
			moved.Instrs[i].Buffers = append(moved.Instrs[i].Buffers, slots.In(slot, span))
		}
	}
	return moved
}

func (e *Engine) bind(r *program.Routine) ([]instr, error) {
	switch device := e.device.(type) {
	case HostDevice:
		return e.bindEach(device, r)
	case Accelerator:
		return bindWhole(device, r)
	}
	return nil, fmt.Errorf("%T is neither a host device nor an accelerator", e.device)
}

func bindWhole(device Accelerator, r *program.Routine) ([]instr, error) {
	whole, err := device.BindRoutine(r)
	bound := instr{routine: r.Name, whole: whole}
	for i, in := range r.Instrs {
		if in.Op.IsCollective() {
			bound.collectives = append(bound.collectives, &r.Instrs[i])
		}
	}
	return []instr{bound}, err
}

func (e *Engine) bindEach(device HostDevice, r *program.Routine) ([]instr, error) {
	locate := func(span program.Span) []byte { return Bytes(device.Arena(), span) }
	var bound []instr
	flights := map[int]*flight{}
	for i := 0; i < len(r.Instrs); i++ {
		in := instr{Instr: &r.Instrs[i], routine: r.Name, index: i}
		switch {
		case in.Op == ir.OpCall:
			var err error
			launches := batch(e.program, r.Instrs[i:])
			if in.launch, err = device.Bind(launches...); err != nil {
				return nil, err
			}
			i += len(launches) - 1
		case in.Op == ir.OpCopy:
			in.buffers = [][]byte{locate(in.Buffers[0]), locate(in.Buffers[1])}
		case in.Op.IsCollective():
			group := e.groups[in.Group]
			in.flight = &flight{start: in.Instr, group: group, call: CallOf(in.Instr, group.Rank(), locate)}
			flights[in.Ticket] = in.flight
		case in.Op == ir.OpWait:
			in.flight = flights[in.Ticket]
		}
		bound = append(bound, in)
	}
	return bound, nil
}

// run executes a routine. After an error its collectives may still be in flight.
func (e *Engine) run(ctx context.Context, routine string) error { return e.runIn(ctx, routine, 0) }

func (e *Engine) runIn(ctx context.Context, routine string, slot int) error {
	defer e.monitor.at.Store(nil)
	for i := range e.routines[routine][slot] {
		in := &e.routines[routine][slot][i]
		if e.monitor.at.Store(in); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if stuck := e.monitor.stuck.Load(); stuck != nil {
			return *stuck
		}
		var err error
		switch {
		case in.whole != nil:
			e.block()
			err = in.whole(ctx)
			e.unblock()
			for _, start := range in.collectives {
				e.traffic.count(start)
			}
		case in.Op == ir.OpCall:
			err = in.launch()
		case in.Op == ir.OpCopy:
			copy(in.buffers[1], in.buffers[0])
		case in.Op == ir.OpWait:
			err = e.wait(ctx, in.flight.group, in.flight.handle)
		default:
			in.flight.handle, err = in.flight.group.Start(&in.flight.call)
			e.traffic.count(in.Instr)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", routine, err)
		}
	}
	return e.checkAgreement(ctx, e.program.Routine(routine).Agree)
}

func (e *Engine) checkAgreement(ctx context.Context, agreements []program.Agreement) error {
	for _, a := range agreements {
		if err := e.fetch(ctx, a.Control); err != nil {
			return err
		}
		rows := e.tensors[Key{ir.Control, a.Control}].Data
		size := len(rows) / e.group.Size()
		for rank := range e.group.Size() {
			if !bytes.Equal(rows[rank*size:][:size], rows[:size]) {
				return fmt.Errorf("%w: ranks 0 and %d disagree on %s; give every rank the same model and config", collective.ErrMismatch, rank, a.About)
			}
		}
	}
	return nil
}

// describe says what an engine that has reached an instruction is doing.
func (in *instr) describe(p *program.Program) string {
	if in.whole != nil {
		return "in " + in.routine
	}
	doing, scope := string(collective.KindOf(in.Op)), in.Scope
	switch in.Op {
	case ir.OpCall:
		doing = "running kernels from " + p.Kernels[in.Kernel].Name + " on"
	case ir.OpWait:
		doing, scope = "waiting for "+string(collective.KindOf(in.flight.start.Op)), in.flight.start.Scope
	}
	if scope != "" {
		doing += fmt.Sprintf(", for %q", scope)
	}
	return fmt.Sprintf("at instruction %d of %s (%s)", in.index, in.routine, doing)
}

// transition finds what a call does in a state, or returns nil.
func transition(p *program.Program, state string, call program.Call) *program.Transition {
	for i := range p.Transitions {
		if t := &p.Transitions[i]; t.From == state && t.Call == call {
			return t
		}
	}
	return nil
}
