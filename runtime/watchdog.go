package runtime

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dscc-dev/dscc/collective"
)

// ErrStuck means that a rank ran no forward pass within the config's heartbeat_timeout.
var ErrStuck = errors.New("the job is stuck")

// Watchdog stops engines that make no progress. An engine's first forward pass arms it, and each
// later one resets it. Engines in one process share a Watchdog, so that its error can say where each
// of them is: the rank that times out first is often only waiting for the one at fault.
type Watchdog struct {
	// OnStuck, if not nil, hears of the error first. It is for stopping whatever the engines cannot.
	OnStuck func(error)

	mu      sync.Mutex
	engines []*Engine
	fired   bool
}

// pulse is what a watchdog may read of an engine while it runs.
type pulse struct {
	watchdog *Watchdog
	timer    *time.Timer
	step     atomic.Int64
	at       atomic.Pointer[instr]           // nil between calls
	aside    atomic.Pointer[collective.Call] // one that is no part of the program, while it runs
	verdict  atomic.Pointer[error]
}

func (w *Watchdog) watch(e *Engine) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.engines, e.pulse.watchdog = append(w.engines, e), w
}

func (w *Watchdog) forget(e *Engine) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.engines = slices.DeleteFunc(w.engines, func(other *Engine) bool { return other == e })
	if e.pulse.timer != nil {
		e.pulse.timer.Stop()
	}
}

// beat gives the engine another heartbeat_timeout.
func (e *Engine) beat() {
	timeout := time.Duration(e.program.Settings.Heartbeat * float64(time.Second))
	switch p := &e.pulse; {
	case timeout <= 0:
	case p.timer == nil:
		p.timer = time.AfterFunc(timeout, func() { p.watchdog.fire(e, timeout) })
	default:
		p.timer.Reset(timeout)
	}
}

func (w *Watchdog) fire(late *Engine, timeout time.Duration) {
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
		if in := e.pulse.at.Load(); in != nil {
			where = in.describe(e.program)
		} else if call := e.pulse.aside.Load(); call != nil {
			where = fmt.Sprintf("waiting for %s, outside the program (in Barrier, or reading or loading state)", call.Kind)
		}
		places = append(places, fmt.Sprintf("rank %d is in step %d, %s", e.Rank(), e.pulse.step.Load()+1, where))
	}
	err := fmt.Errorf("%w: no forward pass for %v (dscc.heartbeat_timeout): %s", ErrStuck, timeout, strings.Join(places, "; "))
	if w.OnStuck != nil {
		w.OnStuck(err)
	}
	for _, e := range w.engines {
		e.pulse.verdict.Store(&err)
		e.group.Abort(err)
	}
}
