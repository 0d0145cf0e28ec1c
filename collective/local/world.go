package local

import (
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/collective"
)

// world is what the members of a group share. Its methods need mu held, unless they say otherwise.
type world struct {
	Options
	ranks int

	mu       sync.Mutex
	inFlight []*reduction // oldest first
	spare    []*reduction // finished ones, kept so that a steady step allocates nothing
	failure  error
	reducers int       // goroutines that are inside a chunk
	idle     sync.Cond // signalled when reducers falls to zero after a failure
	sleepers []chan struct{}
}

// subscribe returns a channel that has a token whenever there has been news since it was last read.
func (w *world) subscribe() <-chan struct{} {
	wake := make(chan struct{}, 1)
	w.sleepers = append(w.sleepers, wake)
	return wake
}

func (w *world) announce() {
	for _, wake := range w.sleepers {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
}

func (w *world) find(h collective.Handle) *reduction {
	for _, r := range w.inFlight {
		if r.handle == h {
			return r
		}
	}
	return nil
}

func (w *world) open(h collective.Handle) *reduction {
	if len(w.spare) == 0 {
		w.spare = append(w.spare, &reduction{segments: make([][][]byte, w.ranks), pending: make([]bool, w.ranks)})
	}
	r := w.spare[len(w.spare)-1]
	w.spare = w.spare[:len(w.spare)-1]
	*r = reduction{handle: h, segments: r.segments, pending: r.pending}
	w.inFlight = append(w.inFlight, r)
	return r
}

// release records that a rank has seen r finish. The last rank to do so recycles it.
func (w *world) release(r *reduction, rank int) {
	r.pending[rank] = false
	if !slices.Contains(r.pending, true) {
		clear(r.segments)
		i := slices.Index(w.inFlight, r)
		w.inFlight, w.spare = slices.Delete(w.inFlight, i, i+1), append(w.spare, r)
	}
}

// reduceChunk reduces one chunk of the oldest collective that has any to offer, and reports whether
// there was one. It lets go of mu meanwhile.
func (w *world) reduceChunk() bool {
	for _, r := range w.inFlight {
		c, ok := r.claim()
		if !ok {
			continue
		}
		w.reducers++
		w.mu.Unlock()
		r.reduce(c, w.Add)
		w.mu.Lock()
		w.reducers--
		if r.remaining -= c.end - c.begin; r.finished() {
			w.announce()
		}
		if w.failure != nil && w.reducers == 0 {
			w.idle.Broadcast()
		}
		return true
	}
	return false
}

// fail ends the group, unless it has ended already, and returns the first reason. It waits out the
// chunks in progress, so that the caller may unmap its arena.
func (w *world) fail(reason error) error {
	if w.failure == nil {
		w.failure = reason
		w.announce()
	}
	for w.reducers > 0 {
		w.idle.Wait()
	}
	return w.failure
}

// serve is the background goroutine. It takes mu itself.
func (w *world) serve(wake <-chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.failure == nil {
		if !w.reduceChunk() {
			w.mu.Unlock()
			<-wake
			w.mu.Lock()
		}
	}
}
