// Package local joins ranks that are goroutines of one process. It reduces straight between their
// arenas, with no staging buffer.
//
// Each element is summed in rank order, so the bits depend neither on how tensors are bucketed nor
// on who does the adding. That is anyone with nothing better to do: once every rank has started a
// collective, its chunks go to whichever ranks are waiting, and to a background goroutine.
package local

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/spin"
	"github.com/dscc-dev/dscc/ir"
)

// Options tunes a group. No option but Add can change a result.
type Options struct {
	Add        collective.Adder // [collective.Add] if nil
	Background bool             // reduce while the ranks compute; worth it when a core is spare
	Spin       time.Duration    // how long a waiting rank keeps its core before it sleeps
}

// New returns the members of a new group, in rank order. Each must be closed.
func New(ranks int, o Options) []collective.Group {
	if o.Add == nil {
		o.Add = collective.Add
	}
	w := &world{Options: o, ranks: ranks}
	w.idle.L = &w.mu
	members := make([]collective.Group, ranks)
	for rank := range members {
		members[rank] = &member{world: w, rank: rank, wake: w.subscribe()}
	}
	if o.Background && ranks > 1 {
		go w.serve(w.subscribe())
	}
	return members
}

type member struct {
	world *world
	rank  int
	next  collective.Handle
	wake  <-chan struct{}
}

func (m *member) Rank() int { return m.rank }
func (m *member) Size() int { return m.world.ranks }

func (m *member) StartAllReduce(dtype ir.DType, segments [][]byte) (collective.Handle, error) {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.failure != nil {
		return 0, w.fail(nil)
	}
	r := w.find(m.next)
	if r == nil {
		r = w.open(m.next)
	}
	if err := r.join(m.rank, dtype, segments); err != nil {
		return 0, w.fail(err)
	}
	if r.ready() {
		w.announce()
	}
	m.next++
	return r.handle, nil
}

func (m *member) Wait(ctx context.Context, h collective.Handle) error {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.find(h)
	if r == nil || !r.pending[m.rank] {
		return w.fail(fmt.Errorf("rank %d waits for collective %d, which it does not have in flight", m.rank, h))
	}
	// A finished collective stands even if the group has failed since: the first rank to be done may leave.
	for !r.finished() {
		switch {
		case w.failure != nil:
			return w.fail(nil)
		case ctx.Err() != nil:
			return w.fail(fmt.Errorf("%w: rank %d gave up on all-reduce %d%s: %w",
				collective.ErrAborted, m.rank, h, r.absentees(), context.Cause(ctx)))
		case !w.reduceChunk():
			w.mu.Unlock()
			m.sleep(ctx)
			w.mu.Lock()
		}
	}
	w.release(r, m.rank)
	return nil
}

func (m *member) sleep(ctx context.Context) {
	spin.Until(m.wake, m.world.Spin)
	select {
	case <-m.wake:
	case <-ctx.Done():
	}
}

func (m *member) Abort(cause error) {
	m.world.mu.Lock()
	defer m.world.mu.Unlock()
	_ = m.world.fail(fmt.Errorf("%w by rank %d: %w", collective.ErrAborted, m.rank, cause))
}

var errLeft = errors.New("it has left the group")

func (m *member) Close() error {
	m.Abort(errLeft)
	return nil
}
