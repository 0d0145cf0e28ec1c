package mpi

import (
	"math/bits"
	"slices"
)

// post is the messages on their way in and out, and the memory for them.
type post struct {
	outbox []request // for the thread to give the link

	inbox    [16]envelope // a ring of receives, since notes must be read in the order they were matched
	nextNote int
	sent     []*envelope
	spare    []*envelope

	// No buffer ever goes back to Go: a library may keep pages registered with the network card,
	// and would not see the collector replace them.
	buffers [][]byte
	free    [bits.UintSize][][]byte // by the logarithm of their capacity
}

type envelope struct {
	data    []byte
	pending int
}

func (p *post) take(size int) []byte {
	class := bits.Len(uint(size - 1))
	if free := p.free[class]; len(free) > 0 {
		p.free[class] = free[:len(free)-1]
		return free[len(free)-1][:size]
	}
	b := make([]byte, size, 1<<class)
	p.buffers = append(p.buffers, b)
	return b
}

func (p *post) give(b []byte) {
	class := bits.Len(uint(cap(b) - 1))
	p.free[class] = append(p.free[class], b)
}

func (p *post) queue(r request) {
	*r.pending++
	p.outbox = append(p.outbox, r)
}

// tell sends a note to each of some ranks but this one.
func (w *World) tell(ranks []int, n note) {
	if len(w.spare) == 0 {
		w.spare = append(w.spare, new(envelope))
	}
	e := w.spare[len(w.spare)-1]
	w.spare, w.sent = w.spare[:len(w.spare)-1], append(w.sent, e)
	n.from, e.data = w.rank, w.take(n.size())
	n.encode(e.data)
	for _, rank := range ranks {
		if rank != w.rank {
			w.queue(request{op: send, data: e.data, peer: rank, pending: &e.pending})
		}
	}
	ring(w.wake)
}

// readNotes acts on those that have come, and listens for as many more.
func (w *World) readNotes() {
	for e := &w.inbox[w.nextNote]; e.pending == 0; e = &w.inbox[w.nextNote] {
		if e.data == nil {
			e.data = w.take(maxNote)
		} else {
			w.hear(decode(e.data))
		}
		w.queue(request{op: receive, data: e.data, pending: &e.pending})
		w.nextNote = (w.nextNote + 1) % len(w.inbox)
	}
}

func (w *World) hear(n note) {
	if n.says == bye {
		w.hearFarewell(n.from, n.reason)
	} else if m := w.members[n.group]; m != nil {
		m.hear(n)
	} else {
		w.early[n.group] = append(w.early[n.group], n)
	}
}

// recycle takes back the notes that have gone out.
func (p *post) recycle() {
	p.sent = slices.DeleteFunc(p.sent, func(e *envelope) bool {
		if e.pending == 0 {
			p.give(e.data)
			p.spare = append(p.spare, e)
		}
		return e.pending == 0
	})
}
