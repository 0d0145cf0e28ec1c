package mpi

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// departure is how far the processes have got with ending.
type departure struct {
	farewells map[int]*reason // by rank; nil for one that succeeded
	news      chan struct{}
	troubled  bool  // a group has failed, so some process may never answer
	broken    error // MPI itself has
	lost      error // MPI cannot reach some process
	closing   bool
}

// grace is how long the processes wait for each other once a group has failed.
const grace = 3 * time.Second

// Leave tells the other processes that this one has ended, and with what error if any. Collectives that it
// never started then fail. It waits for the others to do the same, and returns the outcome of the whole job:
// the error that began a failure, and whether this is the one process that should report it.
func (w *World) Leave(ctx context.Context, own error) (reports bool, outcome error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	everyone := ir.AxisRange(0, w.size)
	for _, m := range w.members {
		m.announce()
	}
	w.tell(everyone, note{says: bye, reason: reasonOf(own)})
	w.hearFarewell(w.rank, reasonOf(own))
	w.awaitFarewells(ctx)

	heard := slices.Sorted(maps.Keys(w.farewells))
	outcome = w.firstCause(heard, own)
	if silent := slices.DeleteFunc(everyone, func(rank int) bool { _, ok := w.farewells[rank]; return ok }); len(silent) > 0 {
		if outcome == nil {
			outcome = fmt.Errorf("rank %d has finished: %w", w.rank, cmp.Or(w.broken, w.lost, context.Cause(ctx), collective.ErrAborted))
		}
		outcome = fmt.Errorf("%w; ranks %v do not answer", outcome, spans(silent))
	}
	return heard[0] == w.rank, outcome
}

func (w *World) hearFarewell(rank int, why *reason) {
	w.farewells[rank] = why
	w.troubled = w.troubled || why != nil && why.Is(collective.ErrAborted)
	ring(w.news)
}

// awaitFarewells lets go of mu meanwhile.
func (w *World) awaitFarewells(ctx context.Context) {
	var late <-chan time.Time
	for waiting := true; waiting && len(w.farewells) < w.size && w.broken == nil; {
		if w.troubled && late == nil {
			late = time.After(grace)
		}
		w.mu.Unlock()
		select {
		case <-w.news:
		case <-late:
			waiting = false
		case <-ctx.Done():
			waiting = false
		}
		w.mu.Lock()
	}
}

// firstCause prefers an error of a rank's own to one that followed from another's, and then the lowest rank.
func (w *World) firstCause(heard []int, own error) error {
	for _, followed := range []bool{false, true} {
		for _, rank := range heard {
			switch why := w.farewells[rank]; {
			case why == nil || why.Is(collective.ErrAborted) != followed:
			case rank == w.rank && (followed || rank == 0):
				return own
			case followed || rank == 0:
				return why
			case rank == w.rank:
				return fmt.Errorf("rank %d: %w", rank, own)
			default:
				return fmt.Errorf("rank %d: %w", rank, why)
			}
		}
	}
	return nil
}

// Close ends MPI, after [World.Leave]. It returns only once every process has called it, so none is
// killed by its launcher before it has reported. If some never answered, it does nothing.
func (w *World) Close(ctx context.Context) error {
	w.mu.Lock()
	troubled, complete := w.troubled, len(w.farewells) == w.size
	w.closing = complete
	w.mu.Unlock()
	if !complete {
		return nil
	}
	var late <-chan time.Time
	if ring(w.wake); troubled {
		late = time.After(grace)
	}
	select {
	case err := <-w.closed:
		return err
	case <-late:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("rank %d is still in MPI_Finalize: %w", w.rank, context.Cause(ctx))
	}
}
