package driver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/collective/mpi"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/runtime"
)

// Session keeps this process in its launcher's job while body runs. If body fails in any process, Session
// returns the first cause in all of them, and calls report with it in just one, before any can exit.
// With no launcher, it calls body, and then report if that failed. report may be nil.
//
// MPI can start only once in a process. So a program that calls [Program.Run], [Program.Train] or
// [Program.Evaluate] more than once must do so inside one Session, in the same order in every process.
// Outside a Session, each of them is one.
func Session(body func() error, report func(error)) error {
	if report == nil {
		report = func(error) {}
	}
	session.enter()
	err := body()
	world, patience := session.exit(err)
	if world == nil {
		if err != nil {
			report(err)
		}
		return err
	}
	ctx, cancel := withPatience(context.Background(), patience)
	defer cancel()
	reports, err := world.Leave(ctx, err)
	if err != nil && reports {
		report(err)
	}
	if closeErr := world.Close(ctx); err == nil && closeErr != nil {
		report(closeErr)
		return closeErr
	}
	return err
}

// session is this process's tie to the others. It joins them only when it needs to, by which time a config has said how long to wait.
var session membership

type membership struct {
	mu       sync.Mutex
	depth    int // of calls of Session
	world    *mpi.World
	patience time.Duration
	barred   error // why it cannot join, or join again
}

var errSessionOver = errors.New("MPI cannot start a second time in one process; make all runs inside one dscc.Session")

func (m *membership) enter() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.depth++
}

func (m *membership) join(ctx context.Context, patience time.Duration) (*mpi.World, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.open(ctx, patience)
	return m.world, m.barred
}

func (m *membership) open(ctx context.Context, patience time.Duration) {
	if m.patience = patience; m.world == nil && m.barred == nil {
		ctx, cancel := withPatience(ctx, patience)
		defer cancel()
		m.world, m.barred = mpi.Open(ctx)
	}
}

// exit returns the world that the outermost Session must leave, if there is one.
func (m *membership) exit(failure error) (*mpi.World, time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.depth--; m.depth > 0 {
		return nil, 0
	}
	// A mistake in a flag or a file is usually every process's. They join briefly, so that it is reported once.
	const briefly = 10 * time.Second
	if failure != nil && m.world == nil && launch.Several() {
		m.open(context.Background(), briefly)
	}
	world := m.world
	if world != nil {
		m.world, m.barred = nil, errSessionOver
	}
	return world, m.patience
}

// withPatience limits a wait for other processes that no engine watches. Zero is no limit.
func withPatience(ctx context.Context, patience time.Duration) (context.Context, context.CancelFunc) {
	if patience == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, patience, fmt.Errorf("%w: it has waited %v for the other processes (dscc.collective_timeout)", runtime.ErrStuck, patience))
}
