package mpi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
)

// MPI moves data only inside its calls, and can wait only by spinning. So the thread polls: hard
// while the rank has nothing better to do with its core, and less often the longer nothing happens.
const (
	spinFor  = 100 * time.Microsecond
	nap      = 50 * time.Microsecond
	napFor   = 200 * time.Millisecond
	doze     = time.Millisecond
	idleDoze = 20 * time.Millisecond
)

// serve is the thread's whole life. It takes mu itself, and does not hold it inside MPI, which may block.
func (w *World) serve(l link) (err error) {
	var start []request
	var ended []*int
	timer, lastEvent := time.NewTimer(idleDoze), time.Now()
	for {
		w.mu.Lock()
		for _, pending := range ended {
			*pending--
		}
		if lost, ok := errors.AsType[*unreachable](err); ok {
			w.lose(lost)
			err = nil
		}
		moving := w.advance(err)
		closing := w.closing && w.windDown()
		moving = moving || w.closing
		start, w.outbox = w.outbox, start[:0]
		busy, awaited := len(w.busy)+len(w.sent) > 0, slices.ContainsFunc(w.busy, (*member).awaited)
		w.mu.Unlock()
		switch {
		case err != nil:
			return err
		case closing && len(start) == 0:
			return l.finish()
		}
		if ended, err = l.exchange(start, ended[:0]); err != nil || len(start)+len(ended) > 0 {
			lastEvent = time.Now()
			continue
		}
		switch quiet := time.Since(lastEvent); {
		case awaited && quiet < spinFor:
			l.pause(0)
		case (awaited || moving) && quiet < napFor:
			l.pause(nap)
		default:
			if timer.Reset(idleDoze); busy {
				timer.Reset(doze)
			}
			select {
			case <-w.wake:
				lastEvent = time.Now()
			case <-timer.C:
			}
		}
	}
}

// lose fails every group, and leaves the ranks that are still there able to say farewell.
func (w *World) lose(peer *unreachable) {
	w.lost, w.troubled = cmp.Or(w.lost, stoppedBy(w.rank, peer)), true
	for _, m := range w.members {
		_ = m.fail(w.lost)
	}
	ring(w.news)
}

func (m *member) awaited() bool { return m.finished < m.needed }

// advance does all that can be done without MPI, and reports whether any data is on the move.
func (w *World) advance(linkErr error) (moving bool) {
	if linkErr != nil {
		w.broken = fmt.Errorf("%w: on rank %d, %w", collective.ErrAborted, w.rank, linkErr)
		for _, m := range w.members {
			m.root.end(w.broken)
		}
		ring(w.news)
	}
	w.readNotes()
	w.recycle()
	if w.closing { // the movers are winding down
		w.busy = nil
	}
	for _, m := range w.busy {
		moving = m.advance() || moving
	}
	w.busy = slices.DeleteFunc(w.busy, func(m *member) bool {
		m.listed = m.root.failure == nil && m.finished < m.next
		return !m.listed
	})
	return moving
}
