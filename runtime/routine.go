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
	handle  *collective.Handle // shared by a collective and its wait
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

func bind(p *program.Program, r *program.Routine, device Device) ([]instr, error) {
	var bound []instr
	handles := map[int]*collective.Handle{}
	for i := 0; i < len(r.Instrs); i++ {
		in := instr{Instr: &r.Instrs[i]}
		for _, span := range in.Buffers {
			in.buffers = append(in.buffers, Bytes(device.Arena(), span))
		}
		switch in.Op {
		case program.Launch:
			var err error
			launches := batch(p, r.Instrs[i:])
			if in.launch, err = device.Bind(launches...); err != nil {
				return nil, err
			}
			i += len(launches) - 1
		case program.AllReduce:
			in.handle = new(collective.Handle)
			handles[in.Ticket] = in.handle
		case program.Wait:
			in.handle = handles[in.Ticket]
		}
		bound = append(bound, in)
	}
	return bound, nil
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
		case program.AllReduce:
			*in.handle, err = e.group.StartAllReduce(in.DType, in.buffers)
			e.traffic.count(in.Instr)
		case program.Wait:
			err = e.group.Wait(ctx, *in.handle)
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

// backwardCall is the backward pass for a micro-batch: only a step's last one reduces gradients.
func backwardCall(s *program.Settings, micro int) program.Call {
	if micro == s.Accumulation-1 {
		return program.Backward
	}
	return program.BackwardNoSync
}
