package mpi

import (
	"fmt"
	"time"
)

// link is what is asked of MPI. Only the thread that made one may use it.
type link interface {
	// exchange starts some requests in order, and appends the counter of each that has ended since the last call.
	// Notes between two ranks arrive in the order they were sent. After an [unreachable], the link still works.
	exchange(start []request, ended []*int) ([]*int, error)
	// pause sleeps for a time, which may be none. Go's timers are too coarse for it.
	pause(time.Duration)
	// finish discards the notes that are still under way, and returns once every process has called it.
	finish() error
}

// request is one call of MPI.
type request struct {
	op           operation
	comm         *communicator // nil for a note, which goes between ranks of the World
	data, result []byte        // of a collective: its blocks
	block        int           // the size of one
	peer         int           // the hearer of a note, or the root of a broadcast
	reduction
	layout
	pending *int // counts it until it is done
}

type operation int

const (
	send    operation = iota // a note
	receive                  // one, from any rank
	create                   // the communicator. It alone blocks the thread, until all the ranks have come to it
	free
	allReduce
	reduceScatter
	allGather
	bcast // in place
	allToAll
	allToAllV
)

// blocks is how many a collective among so many ranks takes, and how many it gives.
func (op operation) blocks(ranks int) (data, result int) {
	switch op {
	case reduceScatter:
		return ranks, 1
	case allGather:
		return 1, ranks
	case allToAll, allToAllV:
		return ranks, ranks
	}
	return 1, 1
}

// reduction is a sum or a maximum, of floats or signed integers of some size.
type reduction struct {
	max, float bool
	size       int
}

// layout says, in bytes and by rank, where the blocks of an allToAllV lie and how much of each is in use.
type layout struct{ offsets, sent, received []int32 }

// communicator is MPI's side of a group.
type communicator struct {
	id     groupID
	names  []int   // by rank: its number in the World
	handle uintptr // the link's own
}

// unreachable is a send that MPI would not start, as when the peer has died. That request never ends.
type unreachable struct {
	peer  int
	cause error
}

func (u *unreachable) Error() string {
	return fmt.Sprintf("rank %d cannot be reached: %v", u.peer, u.cause)
}
