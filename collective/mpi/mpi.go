// Package mpi joins ranks that are processes, through the system's MPI library, which it loads at run time.
//
// Each group has a communicator, and its data moves by MPI's own non-blocking collectives. MPI also does the arithmetic
// of maxima and integer sums, and of float sums in groups that are larger than [OrderedRanksVariable] says. For the other sums,
// an all-to-all gives each rank every term of its share, which it adds in rank order, so the bits are those of package local.
//
// One thread makes every MPI call, and keeps data moving while the rank computes. MPI sees only that
// thread's own buffers, and never a caller's, since it cannot give one back from a collective that has failed.
//
// Errors call a rank by its number in the [World].
package mpi

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/launch/launcher"
	"github.com/dscc-dev/dscc/ir"
)

// World is this process's rank among those that a launcher started. It is safe for concurrent use.
// Throughout the package, unexported methods need mu held unless they say otherwise.
type World struct {
	rank, size   int
	orderedRanks int
	wake         chan struct{} // gets the thread's attention
	closed       chan error    // what came of the thread's last act

	mu      sync.Mutex
	members map[groupID]*member
	roots   int                // groups that Group has made
	early   map[groupID][]note // for groups that this rank has yet to make
	busy    []*member          // those with a collective that this rank has started and not finished
	post
	departure
}

var opened atomic.Bool

// Open loads the MPI library that goes with this process's launcher, and waits for the other processes
// to do the same. MPI can start only once in a process.
//
// The environment variable DSCC_MPI_LIBRARY, if set, is the path of the library.
func Open(ctx context.Context) (*World, error) {
	launch, err := launcher.Detect()
	ordered, unreadable := orderedRanks()
	if err = errors.Join(err, launch.Usable(), unreadable); err != nil {
		return nil, err
	}
	if opened.Swap(true) {
		return nil, errors.New("MPI cannot start a second time in one process")
	}
	return open(ctx, launch.Rank, max(launch.Size, 1), ordered, func() (link, error) { return connect(launch) })
}

func open(ctx context.Context, rank, size, orderedRanks int, connect func() (link, error)) (*World, error) {
	w := &World{
		rank: rank, size: size, orderedRanks: orderedRanks, wake: make(chan struct{}, 1), closed: make(chan error, 1),
		members: map[groupID]*member{}, early: map[groupID][]note{},
		departure: departure{farewells: map[int]*reason{}, news: make(chan struct{}, 1)},
	}
	connected := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // for good: the library may have state in this thread
		l, err := connect()
		if connected <- err; err == nil {
			w.closed <- w.serve(l)
		}
	}()
	select {
	case err := <-connected:
		if err != nil {
			return nil, err
		}
		return w, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("rank %d is still in MPI_Init, which needs all %d processes: %w", rank, size, context.Cause(ctx))
	}
}

// Group returns this process's membership of a new group of all the processes, which shares no fate with
// earlier ones. Every process makes its groups in the same order. With a nil adder, it uses [collective.Add].
func (w *World) Group(add collective.Adder) collective.Group {
	w.mu.Lock()
	defer w.mu.Unlock()
	if add == nil {
		add = collective.Add
	}
	w.roots++
	return w.newMember(nil, groupID(0).child(nil, w.roots), ir.AxisRange(0, w.size), add)
}

func ring(bell chan struct{}) {
	select {
	case bell <- struct{}{}:
	default:
	}
}
