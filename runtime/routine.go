package runtime

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir/program"
)

// instr is an instruction with its spans resolved, so that running it allocates nothing.
type instr struct {
	*program.Instr
	launch  Launch
	buffers [][]byte
	flight  *flight // shared by a collective and its wait
}

// flight is a collective, and its handle while it runs.
type flight struct {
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
	for work := 0; n < len(instrs) && instrs[n].Op == program.Launch && work < maxBatchWork; n++ {
		work += min(p.Kernels[instrs[n].Kernel].Work, maxBatchWork)
	}
	return instrs[:n]
}

func (e *Engine) bind(r *program.Routine) ([]instr, error) {
	var bound []instr
	flights := map[int]*flight{}
	for i := 0; i < len(r.Instrs); i++ {
		in := instr{Instr: &r.Instrs[i]}
		switch {
		case in.Op == program.Launch:
			var err error
			launches := batch(e.program, r.Instrs[i:])
			if in.launch, err = e.device.Bind(launches...); err != nil {
				return nil, err
			}
			i += len(launches) - 1
		case in.Op == program.Copy:
			in.buffers = e.resolve(in.Buffers)
		case in.Op.IsCollective():
			read, written := in.Operands()
			call := collective.Call{Kind: collective.Kind(in.Op), DType: in.DType, In: e.resolve(read), Out: e.resolve(written)}
			in.flight = &flight{group: e.groups[in.Group], call: call}
			flights[in.Ticket] = in.flight
		case in.Op == program.Wait:
			in.flight = flights[in.Ticket]
		}
		bound = append(bound, in)
	}
	return bound, nil
}

func (e *Engine) resolve(spans []program.Span) (buffers [][]byte) {
	for _, span := range spans {
		buffers = append(buffers, Bytes(e.device.Arena(), span))
	}
	return buffers
}

// run executes a routine. After an error its collectives may still be in flight.
func (e *Engine) run(ctx context.Context, routine string) error {
	for _, in := range e.routines[routine] {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		var err error
		switch in.Op {
		case program.Launch:
			err = in.launch()
		case program.Copy:
			copy(in.buffers[1], in.buffers[0])
		case program.Wait:
			err = in.flight.group.Wait(ctx, in.flight.handle)
		default:
			in.flight.handle, err = in.flight.group.Start(&in.flight.call)
			e.traffic.count(in.Instr)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", routine, err)
		}
	}
	return nil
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
