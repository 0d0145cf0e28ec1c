package runtime

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dscc-dev/dscc/collective"
)

// ErrStuck means that a rank waited for the others for longer than the config's collective_timeout, or ran
// no forward pass within its heartbeat_timeout.
var ErrStuck = collective.ErrStuck

// Watchdog stops engines that make no progress, whatever their transport. It times each wait for other
// ranks, and each gap between forward passes. Engines in one process share a Watchdog, so that its error
// can say where each of them is: the rank that times out first is often only waiting for the one at fault.
type Watchdog struct {
	// OnStuck, if not nil, hears of the error first. It is for stopping whatever the engines cannot.
	OnStuck func(error)

	mu      sync.Mutex
	engines []*Engine
	fired   bool
}

// monitor is what a watchdog may read of an engine while it runs.
type monitor struct {
	watchdog *Watchdog
	timer    *time.Timer // since the last forward pass
	blocked  *time.Timer // since the wait under way began
	step     atomic.Int64
	at       atomic.Pointer[instr]           // nil between calls
	aside    atomic.Pointer[collective.Call] // one that is no part of the program, while it runs
	stuck    atomic.Pointer[error]
}

func (w *Watchdog) watch(e *Engine) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.engines, e.monitor.watchdog = append(w.engines, e), w
}

func (w *Watchdog) forget(e *Engine) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.engines = slices.DeleteFunc(w.engines, func(other *Engine) bool { return other == e })
	if e.monitor.timer != nil {
		e.monitor.timer.Stop()
	}
}

// beat gives the engine another heartbeat_timeout.
func (e *Engine) beat() {
	timeout := time.Duration(e.program.Settings.Heartbeat * float64(time.Second))
	switch p := &e.monitor; {
	case timeout <= 0:
	case p.timer == nil:
		p.timer = time.AfterFunc(timeout, func() { p.watchdog.fire(e, fmt.Sprintf("no forward pass for %v (dscc.heartbeat_timeout)", timeout)) })
	default:
		p.timer.Reset(timeout)
	}
}

// block and unblock go around whatever may wait for another rank.
func (e *Engine) block() {
	timeout := e.program.Settings.Timeout()
	switch p := &e.monitor; {
	case timeout == 0 || e.group.Size() == 1:
	case p.blocked == nil:
		p.blocked = time.AfterFunc(timeout, func() {
			p.watchdog.fire(e, fmt.Sprintf("a collective has not ended in %v (dscc.collective_timeout)", timeout))
		})
	default:
		p.blocked.Reset(timeout)
	}
}

func (e *Engine) unblock() {
	if e.monitor.blocked != nil {
		e.monitor.blocked.Stop()
	}
}

func (e *Engine) wait(ctx context.Context, group collective.Group, h collective.Handle) error {
	e.block()
	defer e.unblock()
	return group.Wait(ctx, h)
}

// readDevice is a wait too: an accelerator first finishes its routines, and their collectives.
func (e *Engine) readDevice(ctx context.Context, offset int, data []byte) error {
	e.block()
	defer e.unblock()
	return e.device.Read(ctx, offset, data)
}

func (w *Watchdog) fire(late *Engine, symptom string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.fired || !slices.Contains(w.engines, late) {
		return
	}
	w.fired = true
	slices.SortFunc(w.engines, func(a, b *Engine) int { return a.Rank() - b.Rank() })
	var places []string
	for _, e := range w.engines {
		where := "outside the engine"
		if in := e.monitor.at.Load(); in != nil {
			where = in.describe(e.program)
		} else if call := e.monitor.aside.Load(); call != nil {
			where = fmt.Sprintf("waiting for %s, outside the program (in Barrier or Any, or reading or loading state)", call.Kind)
		}
		places = append(places, fmt.Sprintf("rank %d is in step %d, %s", e.Rank(), e.monitor.step.Load()+1, where))
	}
	err := fmt.Errorf("%w: %s: %s", ErrStuck, symptom, strings.Join(places, "; "))
	if w.OnStuck != nil {
		w.OnStuck(err)
	}
	for _, e := range w.engines {
		e.monitor.stuck.Store(&err)
		e.group.Abort(err)
	}
}
