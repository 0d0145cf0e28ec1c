package mpi

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// loopback stands in for MPI among goroutines. It takes the least that the standard allows: a send ends only when it has been
// received, a collective only when all have started it, and floats are not added in rank order.
type loopback struct {
	mu       sync.Mutex
	notes    []mailbox          // by the rank that they are for
	waiting  map[lane][]request // collectives, oldest first
	creating map[groupID]*creation
	ended    map[int][]*int
	calls    map[operation]int // how many the ranks have made
	cut      map[int]bool
	refuses  bool // to start a send to a rank that is cut off
	finished sync.WaitGroup
}

func newLoopback(size int) *loopback {
	l := &loopback{
		notes: make([]mailbox, size), waiting: map[lane][]request{}, creating: map[groupID]*creation{},
		ended: map[int][]*int{}, calls: map[operation]int{}, cut: map[int]bool{},
	}
	l.finished.Add(size)
	return l
}

type mailbox struct{ sends, receives []posted }

type posted struct {
	request
	rank int
}

type lane struct {
	group groupID
	rank  int
}

type creation struct {
	ranks int
	done  chan struct{}
}

type loopbackEnd struct {
	*loopback
	rank int
}

func (l loopbackEnd) exchange(start []request, ended []*int) (_ []*int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range start {
		switch l.calls[r.op]++; {
		case l.cut[l.rank] || r.op == send && l.cut[r.peer]:
			if l.refuses && r.op == send {
				err = &unreachable{r.peer, errors.New("refused")}
			}
		case r.op == send:
			l.notes[r.peer].sends = append(l.notes[r.peer].sends, posted{r, l.rank})
			l.deliver(&l.notes[r.peer])
		case r.op == receive:
			l.notes[l.rank].receives = append(l.notes[l.rank].receives, posted{r, l.rank})
			l.deliver(&l.notes[l.rank])
		case r.op == create:
			l.create(r.comm)
		case r.op != free:
			l.join(r)
		}
	}
	ended = append(ended, l.ended[l.rank]...)
	l.ended[l.rank] = l.ended[l.rank][:0]
	return ended, err
}

func (l *loopback) deliver(box *mailbox) {
	if len(box.sends) > 0 && len(box.receives) > 0 {
		copy(box.receives[0].data, box.sends[0].data)
		for _, p := range []posted{box.sends[0], box.receives[0]} {
			l.ended[p.rank] = append(l.ended[p.rank], p.pending)
		}
		box.sends, box.receives = slices.Delete(box.sends, 0, 1), slices.Delete(box.receives, 0, 1)
	}
}

func (l *loopback) create(comm *communicator) {
	if l.creating[comm.id] == nil {
		l.creating[comm.id] = &creation{done: make(chan struct{})}
	}
	c := l.creating[comm.id]
	if c.ranks++; c.ranks == len(comm.names) {
		close(c.done)
	}
	l.mu.Unlock()
	<-c.done
	l.mu.Lock()
}

func (l loopbackEnd) join(r request) {
	id, all := r.comm.id, make([]request, 0, 16)
	l.waiting[lane{id, l.rank}] = append(l.waiting[lane{id, l.rank}], r)
	for _, name := range r.comm.names {
		if len(l.waiting[lane{id, name}]) == 0 {
			return
		}
		all = append(all, l.waiting[lane{id, name}][0])
	}
	for rank, name := range r.comm.names {
		carry(all, rank)
		l.waiting[lane{id, name}] = slices.Delete(l.waiting[lane{id, name}], 0, 1)
		l.ended[name] = append(l.ended[name], all[rank].pending)
	}
}

// carry gives one rank its result of a collective.
func carry(all []request, rank int) {
	own := all[rank]
	block := func(b []byte, i int) []byte { return b[i*own.block:][:own.block] }
	for from, other := range slices.Backward(all) {
		if other.op != own.op || other.block != own.block || other.reduction != own.reduction {
			panic("the ranks made different calls of MPI")
		}
		switch term := block(other.data, min(rank, len(other.data)/own.block-1)); {
		case own.op == allGather, own.op == allToAll:
			copy(block(own.result, from), term)
		case own.op == allToAllV && other.sent[rank] != own.received[from]:
			panic("a block has two sizes")
		case own.op == allToAllV:
			copy(own.result[own.offsets[from]:], other.data[other.offsets[rank]:][:other.sent[rank]])
		case own.op == bcast:
			copy(own.result, all[own.peer].data)
		case from == len(all)-1:
			copy(own.result, term)
		case own.max:
			raise(own.result, term, own.size)
		default:
			collective.Add(summed[own.reduction], own.result, term)
		}
	}
}

var summed = map[reduction]ir.DType{{size: 4}: ir.I32, {size: 8}: ir.I64, {float: true, size: 4}: ir.F32, {float: true, size: 8}: ir.F64}

// raise takes the maximum of signed integers of any size.
func raise(dst, src []byte, size int) {
	value := func(b []byte) (n int) {
		for i, digit := range b[:size] {
			n |= int(digit) << (64 - 8*(size-i))
		}
		return n
	}
	for at := 0; at < len(dst); at += size {
		if value(src[at:]) > value(dst[at:]) {
			copy(dst[at:], src[at:][:size])
		}
	}
}

func (l loopbackEnd) pause(time.Duration) { time.Sleep(nap) }

func (l loopbackEnd) finish() error {
	l.finished.Done()
	l.finished.Wait()
	return nil
}

func (l *loopback) cutOff(rank int, refuses bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cut[rank], l.refuses = true, refuses
}

func (l *loopback) takeCalls() map[operation]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	calls := l.calls
	l.calls = map[operation]int{}
	return calls
}
