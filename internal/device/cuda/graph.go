//go:build cuda

package cuda

import (
	"context"
	"errors"
	"slices"
)

// step is an action of a routine.
type step struct {
	action
	eager    bool // no graph can hold it
	inFlight int  // how many flights have started by its end, and have not been waited for
}

// spreadEagerness makes eager the starts and waits of all flights that overlap an eager step, or one another after that.
// A graph must end whatever it starts, and its collectives keep no order with those on the streams.
func spreadEagerness(steps []step) {
	for len(steps) > 0 {
		busy := steps[:slices.IndexFunc(steps, func(s step) bool { return s.inFlight == 0 })+1]
		if steps = steps[len(busy):]; !slices.ContainsFunc(busy, func(s step) bool { return s.eager }) {
			continue
		}
		before := 0
		for i, s := range busy {
			busy[i].eager, before = s.eager || s.inFlight != before, s.inFlight
		}
	}
}

// record makes a CUDA graph of each run of steps that one can hold, so that one call replays it. Most routines are one such run.
func (d *device) record(steps []step) (action, error) {
	spreadEagerness(steps)
	var pieces []action
	for len(steps) > 0 {
		run := []action{steps[0].action}
		for !d.NoGraphs && !steps[0].eager && len(run) < len(steps) && !steps[len(run)].eager {
			run = append(run, steps[len(run)].action)
		}
		if steps = steps[len(run):]; len(run) == 1 {
			pieces = append(pieces, run[0])
			continue
		}
		g, err := d.compute.capture(func() error { return sequence(run...)(context.Background()) })
		if err != nil {
			return nil, err
		}
		d.graphs = append(d.graphs, g)
		if err := g.upload(d.compute); err != nil {
			return nil, err
		}
		pieces = append(pieces, func(context.Context) error { return g.launch(d.compute) })
	}
	return sequence(pieces...), nil
}

func (d *device) destroyGraphs() error {
	var errs []error
	for _, g := range d.graphs {
		errs = append(errs, g.destroy())
	}
	d.graphs = nil
	return errors.Join(errs...)
}
