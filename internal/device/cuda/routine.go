//go:build cuda

package cuda

import (
	"context"
	"fmt"
	"slices"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// action queues an instruction, and does whatever part of it is the host's. The GPU's context is current.
type action func(context.Context) error

func sequence(actions ...action) action {
	actions = slices.DeleteFunc(actions, func(a action) bool { return a == nil })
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
	needsHost bool   // the host has a part in it, so no graph can hold it
	hostWaits bool   // the host, too, must see it end
}

// BindRoutine records a routine as a CUDA graph, so that one call replays it, unless the host has a part in it.
func (d *device) BindRoutine(r *program.Routine) (run func(context.Context) error, err error) {
	var queue action
	err = d.do(func() (err error) {
		var needsHost bool
		if queue, needsHost, err = d.bindInstrs(r.Instrs); err == nil && !needsHost && !d.NoGraphs && len(r.Instrs) > 0 {
			queue, err = d.record(queue)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("preparing %s: %w", r.Name, err)
	}
	queue = labelled(r.Name, queue)
	return func(ctx context.Context) error { return d.do(func() error { return queue(ctx) }) }, nil
}

func (d *device) record(queue action) (replay action, err error) {
	g, err := d.compute.capture(func() error { return queue(context.Background()) })
	if err != nil {
		return nil, err
	}
	d.graphs = append(d.graphs, g)
	return func(context.Context) error { return g.launch(d.compute) }, g.upload(d.compute)
}

func (d *device) bindInstrs(instrs []program.Instr) (queue action, needsHost bool, err error) {
	var actions []action
	hostComputes := slices.ContainsFunc(instrs, runsOnHost)
	if needsHost = hostComputes; hostComputes {
		actions = append(actions, d.drain) // earlier routines may still be copying
	}
	flights, blocks := map[int]flight{}, map[int][]byte{}
	for i := range instrs {
		var next action
		switch in := &instrs[i]; {
		case runsOnHost(*in):
			next, err = d.bindOnHost(*in)
		case in.Op == ir.OpCall:
			next, err = d.bindLaunch(in.Kernel, in.Buffers, d.compute)
		case in.Op == ir.OpCopy:
			src, dst := d.locate(in.Buffers[0]), d.locate(in.Buffers[1])
			next = func(context.Context) error { return d.compute.Copy(dst, src) }
		case in.Op == ir.OpWait:
			next, err = d.bindWait(flights[in.Ticket], in.Ticket)
			d.unstage(blocks[in.Ticket])
		default:
			var f flight
			if f, blocks[in.Ticket], err = d.bindFlight(in, hostComputes); err == nil {
				next, err = d.bindStart(f, in.Ticket)
			}
			flights[in.Ticket], needsHost = f, needsHost || f.needsHost
		}
		if err != nil {
			return nil, false, err
		}
		if scope := instrs[i].Scope; scope != "" && d.NoGraphs {
			next = labelled(scope, next)
		}
		actions = append(actions, next)
	}
	return sequence(actions...), needsHost, nil
}

// bindFlight also returns the block of staging memory that the flight holds, if any.
func (d *device) bindFlight(in *program.Instr, hostComputes bool) (_ flight, block []byte, err error) {
	switch c := d.channels[in.Group]; {
	case in.Op.IsTransfer():
		return d.bindTransfer(in, hostComputes), nil, nil
	case c.nccl != nil && in.Op == ir.OpRaggedAllToAll:
		return d.bindRagged(c, in)
	case c.nccl != nil:
		call := d.callOf(c, in)
		return flight{lane: c.stream, start: func(context.Context) error { return c.nccl.Queue(&call) }}, nil, nil
	default:
		return d.bindStaged(c, in)
	}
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
