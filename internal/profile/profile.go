// Package profile times the kernels and collectives of a run on CPUs. It wraps each rank's device
// and group, so an engine that is not profiled pays nothing for it.
package profile

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// maxEvents bounds a rank's part of the trace to what viewers open. The table counts the whole run.
const maxEvents = 100_000

// Profile is the record of one run. Its zero value is ready for use. Read it once the run has ended.
type Profile struct {
	mu      sync.Mutex
	origin  time.Time
	peak    cpu.Peak
	kernels []*ir.Func
	tracks  []*track
}

// track is what one rank did. Only that rank writes to it.
type track struct {
	rank, threads int
	events        []event
	kernels       []tally
	waits         map[collective.Kind]tally
}

type event struct {
	lane        lane
	name, scope string
	begin, end  time.Time
}

type lane int

const (
	computing lane = iota
	waiting
	inFlight
)

type tally struct {
	calls int
	time  time.Duration
	scope string // of the first call
}

func (t tally) plus(u tally) tally {
	return tally{t.calls + u.calls, t.time + u.time, cmp.Or(t.scope, u.scope)}
}

func (t *track) record(e event) tally {
	if len(t.events) < maxEvents {
		t.events = append(t.events, e)
	}
	return tally{1, e.end.Sub(e.begin), e.scope}
}

// Watch returns stand-ins for a rank's device and group, which record what they do. The first rank
// to call it measures the peak rates of library's code, while the others wait.
func (p *Profile) Watch(final *ir.Module, library *cpu.Library, threads int, d runtime.HostDevice, g collective.Group) (runtime.Device, collective.Group, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tracks == nil {
		peak, err := library.Peak()
		if err != nil {
			return nil, nil, err
		}
		p.peak, p.kernels, p.origin = peak, final.Kernels, time.Now()
	}
	t := &track{rank: g.Rank(), threads: threads, kernels: make([]tally, len(p.kernels)), waits: map[collective.Kind]tally{}}
	p.tracks = append(p.tracks, t)
	slices.SortFunc(p.tracks, func(a, b *track) int { return a.rank - b.rank })
	return device{d, t, p.kernels}, watchGroup(g, t), nil
}

type device struct {
	runtime.HostDevice
	track   *track
	kernels []*ir.Func
}

func (d device) Bind(instrs ...program.Instr) (runtime.Launch, error) {
	launches := make([]runtime.Launch, len(instrs))
	for i, in := range instrs {
		var err error
		if launches[i], err = d.HostDevice.Bind(in); err != nil {
			return nil, err
		}
	}
	return func() error {
		for i, in := range instrs {
			begin := time.Now()
			if err := launches[i](); err != nil {
				return err
			}
			spent := d.track.record(event{computing, d.kernels[in.Kernel].Name, in.Scope, begin, time.Now()})
			d.track.kernels[in.Kernel] = d.track.kernels[in.Kernel].plus(spent)
		}
		return nil
	}, nil
}

type group struct {
	collective.Group
	track   *track
	started map[collective.Handle]event
}

func watchGroup(g collective.Group, t *track) group {
	return group{g, t, map[collective.Handle]event{}}
}

func (g group) Start(call *collective.Call) (collective.Handle, error) {
	begin := time.Now()
	h, err := g.Group.Start(call)
	name := string(call.Kind)
	if len(call.In) == 0 {
		name = "barrier"
	}
	g.started[h] = event{lane: inFlight, name: name, begin: begin}
	return h, err
}

func (g group) Wait(ctx context.Context, h collective.Handle) error {
	begin := time.Now()
	err := g.Group.Wait(ctx, h)
	flight := g.started[h]
	delete(g.started, h)
	flight.end = time.Now()
	g.track.record(flight)
	kind := collective.Kind(flight.name)
	g.track.waits[kind] = g.track.waits[kind].plus(g.track.record(event{waiting, flight.name, "", begin, flight.end}))
	return err
}

func (g group) Subgroup(ranks []int) (collective.Group, error) {
	sub, err := g.Group.Subgroup(ranks)
	if err != nil {
		return nil, err
	}
	return watchGroup(sub, g.track), nil
}
