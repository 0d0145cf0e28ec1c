package mpi

import "slices"

// MPI_Comm_create_group blocks the thread until every rank of the group has called it, and two ranks may come to two groups in
// opposite orders. So none calls it until all have started the group's first collective. They then enter in the order of their names,
// each when the one before tells it to. A rank that is inside thus waits only for ranks with greater names, and no cycle can form.

// phase is how far a group's communicator has got.
type phase int

const (
	unmade phase = iota
	made         // or will be by the time that the link comes to the next request
	freed
)

// connect reports whether the group has its communicator, and otherwise does what it can toward one.
func (m *member) connect() bool {
	if w := m.world; m.phase == unmade {
		m.announce()
		_, leaving := w.farewells[w.rank] // the others may end MPI before their turn comes
		if len(m.reached) == m.ranks && w.rank == slices.Min(m.names) && !leaving {
			m.enterCreation()
		}
	}
	return m.phase == made
}

// enterCreation takes this rank's turn. It does so even if the group has failed, since the ranks before it are waiting inside MPI.
func (m *member) enterCreation() {
	w, order := m.world, slices.Sorted(slices.Values(m.names))
	if later := order[slices.Index(order, w.rank)+1:]; len(later) > 0 {
		w.tell(later[:1], note{says: entered, group: m.id})
	}
	w.queue(request{op: create, comm: &m.comm, pending: new(int)})
	m.phase = made
}

// release frees the communicator, of which MPI has only so many, once every rank has left the group.
// Any sooner, a stray message could reach the next one to get its number.
func (m *member) release() {
	stays := func(name int) bool { return !m.hasLeft(name) }
	if m.phase == made && !slices.ContainsFunc(m.names, stays) {
		m.world.queue(request{op: free, comm: &m.comm, pending: new(int)})
		m.phase = freed
	}
}

// windDown reports whether the groups that have not been released are done with MPI. It is for when every process has said farewell.
func (w *World) windDown() (done bool) {
	done = true
	for _, m := range w.members {
		done = (m.phase != made || m.windDown(m.open)) && done
	}
	return done
}
