package local

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/collective"
)

// member is a [collective.Group].
type member struct {
	group *group
	rank  int
	next  collective.Handle
	alarm alarm

	children []*member // this rank's memberships of subgroups
	unasked  []*member // the same, of subgroups that only other ranks have asked for so far; oldest first

	gone   error // why it takes no more part in the group
	closed bool  // it is gone from its subgroups too
}

func (m *member) Rank() int { return m.rank }
func (m *member) Size() int { return len(m.group.names) }
func (m *member) name() int { return m.group.names[m.rank] }

func (m *member) Start(call *collective.Call) (collective.Handle, error) {
	g, w := m.group, m.group.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := m.usable(); err != nil {
		return 0, err
	}
	h := m.next
	m.next++
	if h >= g.end {
		return h, nil // Wait reports it, as it would have if the other rank had left a moment later
	}
	x := g.find(h)
	if x == nil {
		x = g.open(h)
	}
	if err := x.join(m.rank, call); err != nil {
		return 0, w.fail(err)
	}
	if x.ready() {
		w.offer(x)
	}
	return h, nil
}

func (m *member) usable() error {
	if w := m.group.world; w.failure != nil {
		return w.fail(nil)
	}
	return m.gone
}

func (m *member) Wait(ctx context.Context, h collective.Handle) error {
	g, w := m.group, m.group.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if x := g.find(h); x != nil && x.pending[m.rank] && m.await(ctx, x) {
		g.release(x, m.rank)
		return nil
	}
	if err := m.usable(); err != nil {
		return err
	}
	switch {
	case g.end <= h && h < m.next:
		m.leave(g.ended) // an error promises that the rank's memory is its own again
		return m.gone
	case ctx.Err() != nil:
		return w.fail(fmt.Errorf("%w: rank %d gave up on collective %d of ranks %v%s: %w",
			collective.ErrAborted, m.name(), h, g.names, g.absentees(h), context.Cause(ctx)))
	}
	return w.fail(fmt.Errorf("rank %d waits for collective %d, which it does not have in flight", m.name(), h))
}

// await works or sleeps until x has finished or there is no hope of it, and reports which.
// A finished collective stands even if the world has failed since.
func (m *member) await(ctx context.Context, x *exchange) bool {
	g, w := m.group, m.group.world
	for !x.finished() && x.handle < g.end && w.failure == nil && ctx.Err() == nil {
		if !w.work(x) {
			w.sleep(ctx, m.alarm, w.Spin)
		}
	}
	return x.finished()
}

func (m *member) Subgroup(ranks []int) (collective.Group, error) {
	g, w := m.group, m.group.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := m.usable(); err != nil {
		return nil, err
	}
	if err := collective.CheckSubgroup(ranks, m.rank, m.Size()); err != nil {
		return nil, w.fail(fmt.Errorf("rank %d asks for a subgroup of ranks %v, but %w", m.name(), ranks, err))
	}
	names := g.pick(ranks)
	i := slices.IndexFunc(m.unasked, func(c *member) bool { return slices.Equal(c.group.names, names) })
	if i < 0 {
		i = len(m.unasked)
		g.split(ranks, names)
	}
	child := m.unasked[i]
	m.unasked = slices.Delete(m.unasked, i, i+1)
	m.children = append(slices.DeleteFunc(m.children, func(c *member) bool { return c.closed }), child)
	return child, nil
}

func (m *member) Abort(cause error) {
	w := m.group.world
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.fail(fmt.Errorf("%w%s", m.aborted(cause), w.unstarted(m.name())))
}

func (m *member) aborted(cause error) error {
	return fmt.Errorf("%w by rank %d: %w", collective.ErrAborted, m.name(), cause)
}

func (m *member) Close() error {
	w := m.group.world
	w.mu.Lock()
	defer w.mu.Unlock()
	m.close()
	return nil
}

var errLeft = errors.New("it has left the group")

func (m *member) close() {
	if m.closed {
		return
	}
	m.closed = true
	m.group.world.members--
	m.leave(m.aborted(errLeft))
	m.group.world.announce() // the background goroutine ends with the last member
	for _, child := range slices.Concat(m.children, m.unasked) {
		child.close()
	}
}

// leave takes the rank's memory out of the group without waiting for any other rank, and without
// failing a collective that it has started: it sees the ready ones through, and leaves the rest a copy.
func (m *member) leave(reason error) {
	if m.gone != nil {
		return
	}
	g, w := m.group, m.group.world
	m.gone = reason
	if m.next < g.end {
		g.end, g.ended = m.next, reason
	}
	w.announce()
	var ready []*exchange
	for _, x := range g.inFlight {
		switch {
		case !x.pending[m.rank] || x.handle >= g.end || w.failure != nil:
		case x.ready():
			ready = append(ready, x)
		default:
			x.detach(m.rank)
		}
	}
	for _, x := range ready {
		m.await(context.Background(), x)
	}
	if w.failure != nil {
		_ = w.fail(nil)
	}
}
