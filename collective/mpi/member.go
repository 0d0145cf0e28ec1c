package mpi

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/collective"
)

// member is a [collective.Group].
//
// A rank that starts a collective tells each of the others, and no data moves until all have. So every
// rank sees a mismatch for itself, and knows who is late. A group's collectives move one at a time.
type member struct {
	world        *World
	parent, root *member
	id           groupID
	names        []int       // by rank: its number in the World
	ranks        map[int]int // the reverse
	rank         int
	children     map[groupID]int // how many subgroups each list has made, by the ID of the first

	next     []collective.Handle // by rank: the first collective that it has not started
	finished collective.Handle   // the first that this rank has not finished
	open     []*exchange         // from that one on, as far as any rank has got
	spare    []*exchange
	unwaited []collective.Handle
	needed   collective.Handle // a Wait is blocked until finished gets this far
	listed   bool              // in the World's busy
	alarm    chan struct{}
	mover

	leavers map[int]bool // by name, this rank included
	failure error        // only a root has one
}

// exchange is a collective that some rank has started.
type exchange struct {
	signature
	first  int // the name of the rank whose signature that is
	joined int
	call   collective.Call // this rank's
}

func (w *World) newMember(parent *member, id groupID, names []int, add collective.Adder) *member {
	m := &member{
		world: w, parent: parent, id: id, names: names, ranks: map[int]int{}, children: map[groupID]int{},
		next: make([]collective.Handle, len(names)), alarm: make(chan struct{}, 1), leavers: map[int]bool{}, failure: w.broken,
	}
	for rank, name := range names {
		m.ranks[name] = rank
	}
	if m.rank, m.root = m.ranks[w.rank], m; parent != nil {
		m.root = parent.root
	}
	w.members[id] = m
	m.mover = newMover(&w.post, names, m.rank, noteTag+len(w.members), add)
	for _, n := range w.early[id] {
		m.hear(n)
	}
	delete(w.early, id)
	return m
}

func (m *member) Rank() int { return m.rank }
func (m *member) Size() int { return len(m.names) }

func (m *member) Start(call *collective.Call) (collective.Handle, error) {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := m.usable(); err != nil {
		return 0, err
	}
	h := m.next[m.rank]
	if err := call.Check(m.Size()); err != nil {
		return 0, m.fail(fmt.Errorf("rank %d, in collective %d of ranks %v: %w", w.rank, h, spans(m.names), err))
	}
	n := note{says: started, from: w.rank, group: m.id, tag: m.tags[m.rank], signature: sign(call)}
	if m.hear(n); m.root.failure != nil {
		return 0, m.root.failure
	}
	w.tell(m.names, n)
	m.open[h-m.finished].call, m.unwaited = *call, append(m.unwaited, h)
	if !m.listed {
		m.listed, w.busy = true, append(w.busy, m)
	}
	return h, nil
}

func (m *member) hear(n note) {
	switch {
	case m.root.failure != nil:
	case n.says == aborted:
		m.root.end(n.reason)
	case n.says == left:
		m.leavers[n.from] = true
	default:
		m.join(n)
	}
}

func (m *member) join(n note) {
	rank := m.ranks[n.from]
	h := m.next[rank]
	m.next[rank], m.tags[rank] = h+1, n.tag
	if int(h-m.finished) == len(m.open) {
		if len(m.spare) == 0 {
			m.spare = append(m.spare, new(exchange))
		}
		x := m.spare[len(m.spare)-1]
		*x = exchange{signature: n.signature, first: n.from}
		m.spare, m.open = m.spare[:len(m.spare)-1], append(m.open, x)
	}
	x := m.open[h-m.finished]
	if x.joined++; x.signature != n.signature {
		what, theirs, ours := x.difference(n.signature)
		_ = m.fail(fmt.Errorf("%w: in collective %d of ranks %v, %s is %v on rank %d and %v on rank %d",
			collective.ErrMismatch, h, spans(m.names), what, theirs, x.first, ours, n.from))
	}
}

// advance takes the group's collectives as far as they can go, and reports whether one is moving data.
func (m *member) advance() bool {
	for m.root.failure == nil && m.finished < m.next[m.rank] {
		x := m.open[0]
		if x.joined < m.Size() {
			m.checkAbsentees()
			return false
		}
		if !m.move(&x.call) {
			return true
		}
		x.call = collective.Call{}
		m.open, m.spare = slices.Delete(m.open, 0, 1), append(m.spare, x)
		m.finished++
		ring(m.alarm)
	}
	return false
}

// checkAbsentees fails the next collective if a rank has gone without starting it.
func (m *member) checkAbsentees() {
	for rank, name := range m.names {
		if m.next[rank] == m.finished {
			if err := m.gone(name); err != nil {
				_ = m.fail(err)
				return
			}
		}
	}
}

var errLeft = errors.New("it has left the group")

// gone says why a rank takes no more part in the group, or is nil.
func (m *member) gone(name int) error {
	why, ended := m.world.farewells[name]
	for g := m; g != nil; g = g.parent {
		ended = ended || g.leavers[name]
	}
	switch {
	case why != nil:
		return stoppedBy(name, why)
	case ended:
		return stoppedBy(name, errLeft)
	}
	return nil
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
	if m.finished == m.next[m.rank] {
		return ""
	}
	var late []int
	for rank, name := range m.names {
		if m.next[rank] == m.finished {
			late = append(late, name)
		}
	}
	if late == nil {
		return fmt.Sprintf("; it was in the middle of %s with ranks %v", m.open[0].name(), spans(m.names))
	}
	return fmt.Sprintf("; it had started %s, which ranks %v had not started", m.open[0].name(), spans(late))
}

func (m *member) Subgroup(ranks []int) (collective.Group, error) {
	w := m.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := m.usable(); err != nil {
		return nil, err
	}
	if err := collective.CheckSubgroup(ranks, m.rank, m.Size()); err != nil {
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
	m.leavers[w.rank] = true
	w.tell(m.names, note{says: left, group: m.id})
	for _, other := range w.busy {
		if err := other.gone(w.rank); err != nil && other.finished < other.next[other.rank] {
			_ = other.fail(err)
		}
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
