package local

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/internal/spin"
)

// world is what a group shares with all its subgroups: the work to be done, and their fate.
// Throughout the package, unexported methods need mu held unless they say otherwise.
type world struct {
	Options

	mu       sync.Mutex
	queue    []*exchange // those that are ready and have unclaimed chunks, oldest first
	groups   []*group
	members  int // of any group, that are not closed
	failure  error
	workers  int       // goroutines that are inside a chunk
	idle     sync.Cond // signalled when workers falls to zero after a failure
	sleepers []alarm
}

// alarm wakes one goroutine. Unlike a condition variable, it can be polled, and selected on.
type alarm chan struct{}

func newAlarm() alarm { return make(alarm, 1) }

// sleep lets go of mu until there is news or ctx ends.
func (w *world) sleep(ctx context.Context, a alarm, timeout time.Duration) {
	w.sleepers = append(w.sleepers, a)
	w.mu.Unlock()
	defer w.mu.Lock()
	spin.Until(a, timeout)
	select {
	case <-a:
	case <-ctx.Done():
	}
}

func (w *world) announce() {
	for _, a := range w.sleepers {
		select {
		case a <- struct{}{}:
		default:
		}
	}
	w.sleepers = w.sleepers[:0]
}

// offer publishes an exchange that has just become ready.
func (w *world) offer(x *exchange) {
	if x.unclaimed > 0 {
		w.queue = append(w.queue, x)
	}
	w.announce()
}

// work does one chunk, and reports whether there was one. It takes it from the exchange that the
// caller needs if it can, and otherwise from the oldest. It lets go of mu meanwhile.
func (w *world) work(needed *exchange) bool {
	if len(w.queue) == 0 {
		return false
	}
	i := max(slices.Index(w.queue, needed), 0)
	x := w.queue[i]
	c := x.claim()
	if x.unclaimed == 0 {
		w.queue = slices.Delete(w.queue, i, i+1)
	}
	w.workers++
	w.mu.Unlock()
	c.move(x.calls, w.Add)
	w.mu.Lock()
	w.workers--
	if x.remaining -= c.end - c.begin; x.finished() {
		w.announce()
	}
	if w.failure != nil && w.workers == 0 {
		w.idle.Broadcast()
	}
	return true
}

// fail ends every group, unless they have ended already, and returns the first reason. It waits out
// the chunks in progress, so that the caller may unmap its arena.
func (w *world) fail(reason error) error {
	if w.failure == nil {
		w.failure = reason
		w.announce()
	}
	for w.workers > 0 {
		w.idle.Wait()
	}
	return w.failure
}

// unstarted is a clause for an abort whose cause may be a rank that is late. It names those that the
// aborting rank is waiting for, or will be.
func (w *world) unstarted(name int) string {
	for _, g := range w.groups {
		for _, x := range g.inFlight {
			if rank := slices.Index(g.names, name); rank >= 0 && x.pending[rank] && !x.ready() {
				return fmt.Sprintf("; it had started %s%s", x.calls[rank].Kind, g.absentees(x.handle))
			}
		}
	}
	return ""
}

// serve is the background goroutine. It takes mu itself.
func (w *world) serve() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for a := newAlarm(); w.failure == nil && w.members > 0; {
		if !w.work(nil) {
			w.sleep(context.Background(), a, 0)
		}
	}
}
