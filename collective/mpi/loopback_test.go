package mpi

import (
	"errors"
	"slices"
	"sync"
	"time"
)

// loopback stands in for MPI among goroutines. It takes the least that the standard allows: a send ends
// only when it has been received.
type loopback struct {
	mu       sync.Mutex
	sends    []posted
	receives []posted
	ended    map[int][]*int
	cut      map[int]bool
	refuses  bool // to start a send to a rank that is cut off
	finished sync.WaitGroup
}

type posted struct {
	transfer
	rank int
}

type loopbackEnd struct {
	*loopback
	rank int
}

func (l loopbackEnd) exchange(start []transfer, ended []*int) (_ []*int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range start {
		this := posted{t, l.rank}
		if l.cut[l.rank] || l.cut[t.peer] {
			if l.refuses && !t.receives {
				err = &unreachable{t.peer, errors.New("refused")}
			}
			continue
		}
		own, others := &l.sends, &l.receives
		if t.receives {
			own, others = others, own
		}
		i := slices.IndexFunc(*others, func(other posted) bool { return delivers(this, other) || delivers(other, this) })
		if i < 0 {
			*own = append(*own, this)
			continue
		}
		send, receive := this, (*others)[i]
		if *others = slices.Delete(*others, i, i+1); t.receives {
			send, receive = receive, send
		}
		copy(receive.data[:len(send.data):len(receive.data)], send.data)
		l.ended[send.rank] = append(l.ended[send.rank], send.pending)
		l.ended[receive.rank] = append(l.ended[receive.rank], receive.pending)
	}
	ended = append(ended, l.ended[l.rank]...)
	l.ended[l.rank] = l.ended[l.rank][:0]
	return ended, err
}

func delivers(send, receive posted) bool {
	return !send.receives && send.peer == receive.rank && send.tag == receive.tag && (receive.peer == anyPeer || receive.peer == send.rank)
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
