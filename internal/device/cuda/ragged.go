//go:build cuda

package cuda

import (
	"context"
	"slices"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Only the GPU knows how many rows a ragged all-to-all moves, and only the host can tell NCCL or a group. So the counts are
// copied to the host as soon as they are made, and it waits for that copy alone, while the GPU goes on with the kernels
// in between. The copy is good until the counts are overwritten, so it also serves the trip back, and the backward pass.

// mirror is the host's copy of some counts.
type mirror struct {
	span    program.Span
	pinned  []byte
	copied  cu.Event
	current bool // between routines: the last copy that was queued has what the arena has
}

func (d *device) mirrorOf(span program.Span) (m *mirror, err error) {
	if i := slices.IndexFunc(d.mirrors, func(m *mirror) bool { return m.span == span }); i >= 0 {
		return d.mirrors[i], nil
	}
	m = &mirror{span: span}
	if m.pinned, err = d.newPinned(span.Bytes); err == nil {
		m.copied, err = d.newEvent(cu.DisableTiming)
	}
	d.mirrors = append(d.mirrors, m)
	return m, err
}

// outdate notes a write to the arena that is no part of a routine.
func (d *device) outdate(written program.Span) {
	for _, m := range d.mirrors {
		m.current = m.current && !overlap(m.span, written)
	}
}

func overlap(a, b program.Span) bool {
	return max(a.Offset, b.Offset) < min(a.Offset+a.Bytes, b.Offset+b.Bytes)
}

// countPlan says where a routine copies counts to the host.
type countPlan struct {
	writes  [][]program.Span       // of each instruction; a flight's are those of its wait
	fetches map[int][]program.Span // by the instruction that they come before
	last    map[program.Span]int   // each one's last fetch
}

func planCounts(instrs []program.Instr) *countPlan {
	p := &countPlan{writes: make([][]program.Span, len(instrs)), fetches: map[int][]program.Span{}, last: map[program.Span]int{}}
	landing := map[int][]program.Span{}
	for i, in := range instrs {
		switch in.Op {
		case ir.OpCall, ir.OpCopy:
			p.writes[i] = in.Written()
		case ir.OpWait:
			p.writes[i] = landing[in.Ticket]
		default:
			landing[in.Ticket] = in.Written()
		}
		if in.Op != ir.OpRaggedAllToAll {
			continue
		}
		counts := in.Buffers[1:3]
		ready := max(p.settled(counts[0], i), p.settled(counts[1], i)) // together they cut the routine only once
		for _, span := range counts {
			if at, fetched := p.last[span]; !fetched || at < p.settled(span, i) {
				p.fetches[ready], p.last[span] = append(p.fetches[ready], span), ready
			}
		}
	}
	return p
}

// settled is the first instruction from which none writes a span, up to some end.
func (p *countPlan) settled(span program.Span, end int) int {
	for end > 0 && !slices.ContainsFunc(p.writes[end-1], func(w program.Span) bool { return overlap(w, span) }) {
		end--
	}
	return end
}

// bindFetch queues a copy of some counts. At the start of a routine, an earlier one's may do.
func (d *device) bindFetch(span program.Span, atStart bool) (action, error) {
	m, err := d.mirrorOf(span)
	return func(context.Context) error {
		if atStart && m.current {
			return nil
		}
		m.current = true
		if err := d.compute.download(m.pinned, d.locate(span)); err != nil {
			return err
		}
		return d.compute.mark(m.copied)
	}, err
}

// bindOutdating notes, at the end of a routine, which counts it has overwritten since it last fetched them.
func (d *device) bindOutdating(p *countPlan) action {
	var outdated []*mirror
	known := 0 // routines that are bound later may add mirrors
	return func(context.Context) error {
		for _, m := range d.mirrors[known:] {
			if p.settled(m.span, len(p.writes)) > p.last[m.span] {
				outdated = append(outdated, m)
			}
		}
		known = len(d.mirrors)
		for _, m := range outdated {
			m.current = false
		}
		return nil
	}
}

// bindRagged starts a ragged all-to-all once the host has its counts, and has made sure that they fit its buffers.
func (d *device) bindRagged(c *channel, in *program.Instr) (flight, error) {
	sent, err := d.mirrorOf(in.Buffers[1])
	if err != nil {
		return flight{}, err
	}
	received, err := d.mirrorOf(in.Buffers[2])
	if err != nil {
		return flight{}, err
	}
	call := d.callOf(c, in)
	call.Sent, call.Received = sent.pinned, received.pinned
	f, err := d.bindCollective(c, in, call)
	f.eager, f.start = true, sequence(
		func(ctx context.Context) error { return d.finish(ctx, sent.copied) },
		func(ctx context.Context) error { return d.finish(ctx, received.copied) },
		func(context.Context) error { return call.Check(c.group.Size()) },
		f.start,
	)
	return f, err
}

// inEqualBlocks is a call that connects the same ranks as a ragged one may, whatever its counts.
func inEqualBlocks(call collective.Call, ranks int) collective.Call {
	size := min(len(call.In[0]), len(call.Out[0])) / ranks * ranks
	return collective.Call{Kind: call.Kind, DType: call.DType, In: [][]byte{call.In[0][:size]}, Out: [][]byte{call.Out[0][:size]}}
}
