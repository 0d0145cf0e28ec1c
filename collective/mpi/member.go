package mpi

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
)

// member is a [collective.Group].
//
// A group's collectives move one at a time, and each begins with a [ballot], so no data moves until all the ranks have
// started it and agree. While they keep up with each other, no rank sends a note. One that is kept waiting tells
// the others how far it has got, so that a rank which gives up can name those that are late.
type member struct {
	world        *World
	parent, root *member
	subgroups    []*member
	children     map[groupID]int // how many subgroups each list has made, by the ID of the first
	id           groupID
	names        []int // by rank: its number in the World
	phase        phase

	next       collective.Handle // the first collective that this rank has not started
	finished   collective.Handle // the first that it has not finished
	open       []collective.Call // those between
	unwaited   []collective.Handle
	needed     collective.Handle // a Wait is blocked until finished gets this far
	progressed time.Time         // when the group last did
	listed     bool              // in the World's busy
	alarm      chan struct{}
	mover

	reached map[int]collective.Handle // by name, this rank included: how many it has said that it has started, if any
	leavers map[int]bool              // likewise
	failure error                     // only a root has one
}

// stall is how long a rank waits in silence.
const stall = 250 * time.Millisecond

func (w *World) newMember(parent *member, id groupID, names []int, add collective.Adder) *member {
	m := &member{
		world: w, parent: parent, children: map[groupID]int{}, id: id, names: names, alarm: make(chan struct{}, 1),
		mover:   newMover(w, communicator{id: id, names: names}, slices.Index(names, w.rank), add),
		reached: map[int]collective.Handle{}, leavers: map[int]bool{}, failure: w.broken,
	}
	if m.root = m; parent != nil {
		m.root, parent.subgroups = parent.root, append(parent.subgroups, m)
	}
	w.members[id] = m
	for _, n := range w.early[id] {
		m.hear(n)
	}
	delete(w.early, id)
	return m
}

func (m *member) Rank() int { return m.self }
func (m *member) Size() int { return m.ranks }

func (m *member) Start(call *collective.Call) (collective.Handle, error) {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := m.usable(); err != nil {
		return 0, err
	}
	h := m.next
	if err := call.Check(m.Size()); err != nil {
		return 0, m.fail(fmt.Errorf("rank %d, in collective %d of ranks %v: %w", w.rank, h, spans(m.names), err))
	}
	m.next, m.open, m.unwaited = h+1, append(m.open, *call), append(m.unwaited, h)
	if !m.listed {
		m.listed, m.progressed, w.busy = true, time.Now(), append(w.busy, m)
	}
	ring(w.wake)
	return h, nil
}

// announce tells the others how many collectives this rank has started, unless they know.
func (m *member) announce() {
	if w := m.world; m.reached[w.rank] < m.next && m.root.failure == nil {
		m.reached[w.rank] = m.next
		w.tell(m.names, note{says: started, group: m.id, count: m.next})
	}
}

func (m *member) hear(n note) {
	switch n.says {
	case started:
		m.reached[n.from] = n.count
	case entered:
		m.enterCreation()
	case left:
		m.leavers[n.from] = true
		m.walk((*member).release)
	case aborted:
		m.root.end(n.reason)
	}
}

// walk visits m and all that came from it.
func (m *member) walk(visit func(*member)) {
	visit(m)
	for _, sub := range m.subgroups {
		sub.walk(visit)
	}
}

// advance takes the group's collectives as far as they can go, and reports whether one is moving data.
func (m *member) advance() (moving bool) {
	rounds := m.done
	for m.root.failure == nil && m.finished < m.next && m.connect() {
		ended, err := m.move(&m.open[0])
		if err != nil {
			_ = m.fail(fmt.Errorf("%w: in collective %d of ranks %v, %w", collective.ErrMismatch, m.finished, spans(m.names), err))
		}
		if !ended {
			break
		}
		m.open = slices.Delete(m.open, 0, 1)
		m.finished++
		ring(m.alarm)
	}
	switch {
	case m.root.failure != nil || m.finished == m.next:
		return false
	case m.done != rounds:
		m.progressed = time.Now()
	case time.Since(m.progressed) > stall:
		m.announce()
	}
	if !m.agreed() && m.mayHaveLostRanks() {
		m.checkAbsentees()
	}
	return m.agreed()
}

// checkAbsentees fails the next collective if a rank has gone without starting it. Before it goes, a rank says how far it has got.
func (m *member) checkAbsentees() {
	for _, name := range m.names {
		if m.reached[name] <= m.finished {
			if err := m.gone(name); err != nil {
				_ = m.fail(err)
				return
			}
		}
	}
}

// mayHaveLostRanks spares a large group the search for them, each time that the thread polls.
func (m *member) mayHaveLostRanks() bool {
	return len(m.leavers)+len(m.world.farewells) > 0 || m.parent != nil && m.parent.mayHaveLostRanks()
}

var errLeft = errors.New("it has left the group")

// gone says why a rank takes no more part in the group, or is nil.
func (m *member) gone(name int) error {
	why, ended := m.world.farewells[name]
	switch {
	case why != nil:
		return stoppedBy(name, why)
	case ended || m.hasLeft(name):
		return stoppedBy(name, errLeft)
	}
	return nil
}

func (m *member) hasLeft(name int) bool {
	return m.leavers[name] || m.parent != nil && m.parent.hasLeft(name)
}

func stoppedBy(name int, cause error) error {
	return fmt.Errorf("%w by rank %d: %w", collective.ErrAborted, name, cause)
}

func (m *member) usable() error {
	if m.root.failure != nil {
		return m.root.failure
	}
	return m.gone(m.world.rank)
}

func (m *member) Wait(ctx context.Context, h collective.Handle) error {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.Index(m.unwaited, h)
	for i >= 0 && h >= m.finished && m.root.failure == nil && ctx.Err() == nil {
		m.needed = h + 1
		w.mu.Unlock()
		ring(w.wake)
		select {
		case <-m.alarm:
		case <-ctx.Done():
		}
		w.mu.Lock()
	}
	if i >= 0 && h < m.finished { // it stands even if the group has failed since
		m.unwaited = slices.Delete(m.unwaited, i, i+1)
		return nil
	}
	if err := m.usable(); err != nil {
		return err
	}
	if i < 0 {
		return m.fail(fmt.Errorf("rank %d waits for collective %d, which it does not have in flight", w.rank, h))
	}
	return m.fail(fmt.Errorf("%w%s", stoppedBy(w.rank, context.Cause(ctx)), m.unstarted()))
}

// unstarted is a clause for an error whose cause may be a rank that is late. It names those that this one is waiting for, if any.
func (m *member) unstarted() string {
	if m.finished == m.next {
		return ""
	}
	silent := slices.DeleteFunc(slices.Clone(m.names), func(name int) bool { return name == m.world.rank || m.reached[name] > m.finished })
	switch kind := nameOf(m.open[0].Kind); {
	case m.agreed() || len(silent) == 0:
		return fmt.Sprintf("; it was in the middle of %s with ranks %v", kind, spans(m.names))
	case len(silent) > 1 && time.Since(m.progressed) < 2*stall: // those that are on time may not have said so yet
		return fmt.Sprintf("; it had just started %s with ranks %v", kind, spans(m.names))
	default:
		return fmt.Sprintf("; it had started %s, which ranks %v had not started", kind, spans(silent))
	}
}

func (m *member) Subgroup(ranks []int) (collective.Group, error) {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := m.usable(); err != nil {
		return nil, err
	}
	if err := collective.CheckSubgroup(ranks, m.self, m.Size()); err != nil {
		return nil, m.fail(fmt.Errorf("rank %d asks for a subgroup of ranks %v, but %w", w.rank, ranks, err))
	}
	names, first := make([]int, len(ranks)), m.id.child(ranks, 0)
	for i, rank := range ranks {
		names[i] = m.names[rank]
	}
	m.children[first]++
	return w.newMember(m, m.id.child(ranks, m.children[first]-1), names, m.add), nil
}

func (m *member) Abort(cause error) {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	clause := ""
	if i := slices.IndexFunc(w.busy, func(other *member) bool { return other.root == m.root && other.unstarted() != "" }); i >= 0 {
		clause = w.busy[i].unstarted()
	}
	_ = m.fail(fmt.Errorf("%w%s", stoppedBy(w.rank, cause), clause))
}

// fail ends every group that shares this one's fate, on all ranks, unless they have ended already. It returns the first reason.
func (m *member) fail(err error) error {
	if root := m.root; root.failure == nil {
		root.end(err)
		if !errors.Is(err, collective.ErrAborted) { // to the others, any failure here is an abort
			err = stoppedBy(m.world.rank, err)
		}
		m.world.tell(root.names, note{says: aborted, group: root.id, reason: reasonOf(err)})
	}
	return m.root.failure
}

// end is a root's part of fail on one rank. The thread copies only while it holds mu, so it is now done with the callers' memory.
func (m *member) end(err error) {
	if m.failure != nil {
		return
	}
	m.failure, m.world.troubled = err, true
	for _, other := range m.world.members {
		ring(other.alarm)
	}
}

// Close aborts the group if a collective of this rank's is unfinished, since the others cannot finish it alone.
func (m *member) Close() error {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if m.usable() != nil {
		return nil
	}
	m.walk(func(g *member) {
		if g.finished < g.next {
			_ = g.fail(stoppedBy(w.rank, errLeft))
		}
		g.announce()
	})
	if n := (note{says: left, from: w.rank, group: m.id}); m.root.failure == nil {
		w.tell(m.names, n)
		m.hear(n)
	}
	return nil
}

// spans writes a list of ranks with each long run shortened, as in [0-511 514].
func spans(ranks []int) []string {
	var words []string
	for i := 0; i < len(ranks); i++ {
		last := i
		for last+1 < len(ranks) && ranks[last+1] == ranks[last]+1 {
			last++
		}
		if words = append(words, fmt.Sprint(ranks[i])); last-i > 3 {
			words[len(words)-1], i = fmt.Sprint(ranks[i], "-", ranks[last]), last
		}
	}
	return words
}
