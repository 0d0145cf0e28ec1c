package launch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/collective/mpi"
	"github.com/dscc-dev/dscc/runtime"
)

// Session keeps this process in its launcher's job while body runs. If body fails in any process, Session
// returns the first cause in all of them, and calls report with it in just one, before any can exit.
// With no launcher, it calls body, and then report if that failed. report may be nil.
//
// MPI can start only once in a process, so sessions nest, and only the outermost one ends it.
func Session(body func() error, report func(error)) error {
	if report == nil {
		report = func(error) {}
	}
	session.enter()
	err := body()
	world, timeout := session.exit(err)
	if world == nil {
		if err != nil {
			report(err)
		}
		return err
	}
	ctx, cancel := WithTimeout(context.Background(), timeout)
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

// Join returns the job's MPI world, and starts MPI if this is the first call. Call it inside a [Session].
func Join(ctx context.Context, timeout time.Duration) (*mpi.World, error) {
	session.mu.Lock()
	defer session.mu.Unlock()
	session.open(ctx, timeout)
	return session.world, session.refusal
}

// session is this process's connection to the others. It joins them only when it needs to, by which time a config has said how long to wait.
var session membership

type membership struct {
	mu      sync.Mutex
	depth   int // of calls of Session
	world   *mpi.World
	timeout time.Duration
	refusal error // why it cannot join, or join again
}

var errSessionOver = errors.New("MPI cannot start a second time in one process; make all runs inside one dscc.Session")

func (m *membership) enter() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.depth++
}

func (m *membership) open(ctx context.Context, timeout time.Duration) {
	if m.timeout = timeout; m.world == nil && m.refusal == nil {
		ctx, cancel := WithTimeout(ctx, timeout)
		defer cancel()
		m.world, m.refusal = mpi.Open(ctx)
	}
}

// exit returns the world that the outermost Session must leave, if there is one.
func (m *membership) exit(failure error) (*mpi.World, time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.depth--; m.depth > 0 {
		return nil, 0
	}
	// A mistake in an option or a file is usually every process's. They join briefly, so that it is reported once.
	const briefly = 10 * time.Second
	if failure != nil && m.world == nil && Several() {
		m.open(context.Background(), briefly)
	}
	world := m.world
	if world != nil {
		m.world, m.refusal = nil, errSessionOver
	}
	return world, m.timeout
}

// WithTimeout limits a wait for other processes that no engine watches. Zero is no limit.
func WithTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w: it has waited %v for the other processes (dscc.collective_timeout)", runtime.ErrStuck, timeout))
}
