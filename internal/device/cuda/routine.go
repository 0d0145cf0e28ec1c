//go:build cuda

package cuda

import (
	"context"
	"fmt"
	"slices"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// action queues an instruction, and does whatever part of it is the host's. The GPU's context is current.
type action func(context.Context) error

func sequence(actions ...action) action {
	return func(ctx context.Context) error {
		for _, a := range actions {
			if err := a(ctx); err != nil {
				return err
			}
		}
		return nil
	}
}

// labelled puts an action inside a range on a profiler's timeline.
func labelled(name string, a action) action {
	l := newLabel(name)
	return func(ctx context.Context) error {
		l.push()
		defer l.pop()
		return a(ctx)
	}
}

// flight is a collective or a transfer, which runs beside the kernels from its start until its wait.
type flight struct {
	lane      stream
	start     action // queues it on the lane
	land      action // if not nil, does the host's part at the wait, and may queue more
	eager     bool   // no graph can hold it
	hostWaits bool   // the host, too, must see it end
	block     []byte // of staging memory, which it holds
}

func (d *device) BindRoutine(r *program.Routine) (run func(context.Context) error, err error) {
	var queue action
	err = d.do(func() error {
		steps, err := d.bindInstrs(r.Instrs)
		if err == nil {
			queue, err = d.record(steps)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("preparing %s: %w", r.Name, err)
	}
	queue = labelled(r.Name, queue)
	return func(ctx context.Context) error { return d.do(func() error { return queue(ctx) }) }, nil
}

func (d *device) bindInstrs(instrs []program.Instr) (steps []step, err error) {
	hostComputes := slices.ContainsFunc(instrs, runsOnHost)
	if hostComputes {
		steps = append(steps, step{action: d.drain, eager: true}) // earlier routines may still be copying
	}
	counts, flights := planCounts(instrs), map[int]flight{}
	for i := range instrs {
		for _, span := range counts.fetches[i] {
			fetch, err := d.bindFetch(span, i == 0)
			if err != nil {
				return nil, err
			}
			steps = append(steps, step{fetch, true, len(flights)})
		}
		var next step
		switch in := &instrs[i]; {
		case runsOnHost(*in):
			next.eager = true
			next.action, err = d.bindOnHost(*in)
		case in.Op == ir.OpCall:
			next.action, err = d.bindLaunch(in.Kernel, in.Buffers, d.compute)
		case in.Op == ir.OpCopy:
			src, dst := d.locate(in.Buffers[0]), d.locate(in.Buffers[1])
			next.action = func(context.Context) error { return d.compute.Copy(dst, src) }
		case in.Op == ir.OpWait:
			next.action, err = d.bindWait(flights[in.Ticket], in.Ticket)
			d.unstage(flights[in.Ticket].block)
			delete(flights, in.Ticket)
		default:
			var f flight
			if f, err = d.bindFlight(in, hostComputes); err == nil {
				next.action, err = d.bindStart(f, in.Ticket)
			}
			flights[in.Ticket], next.eager = f, f.eager
		}
		if err != nil {
			return nil, err
		}
		if scope := instrs[i].Scope; scope != "" && d.NoGraphs {
			next.action = labelled(scope, next.action)
		}
		next.inFlight = len(flights)
		steps = append(steps, next)
	}
	return append(steps, step{action: d.bindOutdating(counts), eager: true}), nil
}

func (d *device) bindFlight(in *program.Instr, hostComputes bool) (flight, error) {
	switch c := d.channels[in.Group]; {
	case in.Op.IsTransfer():
		return d.bindTransfer(in, hostComputes), nil
	case in.Op == ir.OpRaggedAllToAll:
		return d.bindRagged(c, in)
	default:
		return d.bindCollective(c, in, d.callOf(c, in))
	}
}

func (d *device) bindCollective(c *channel, in *program.Instr, call collective.Call) (flight, error) {
	if c.nccl == nil {
		return d.bindStaged(c, in, call.Rows)
	}
	// NCCL wants the ranks of a captured collective to launch graphs that they captured together. Two stages have different graphs.
	return flight{lane: c.stream, start: func(ctx context.Context) error { return c.nccl.Queue(ctx, &call) }, eager: !d.withinStage(in.Group)}, nil
}

// bindStart has a flight begin once the kernels before it have ended.
func (d *device) bindStart(f flight, ticket int) (action, error) {
	ended, err := d.joinEvent(ticket)
	return sequence(
		d.compute.marking(d.fork),
		func(context.Context) error { return f.lane.await(d.fork) },
		f.start,
		f.lane.marking(ended),
	), err
}

// bindWait holds back the kernels after it until a flight has ended.
func (d *device) bindWait(f flight, ticket int) (action, error) {
	ended, err := d.joinEvent(ticket)
	var actions []action
	if f.land != nil {
		actions = append(actions, f.land, f.lane.marking(ended))
	}
	if f.hostWaits {
		actions = append(actions, func(ctx context.Context) error { return d.finish(ctx, ended) })
	}
	return sequence(append(actions, func(context.Context) error { return d.compute.await(ended) })...), err
}

// joinEvent is the event that ends a ticket's flight. Routines share them, since none overlaps another.
func (d *device) joinEvent(ticket int) (event cu.Event, err error) {
	event, made := d.joins[ticket]
	if !made {
		event, err = d.newEvent(cu.DisableTiming)
		d.joins[ticket] = event
	}
	return event, err
}
