//go:build cuda

package cuda

import (
	"context"
	"errors"
	"time"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
)

// A wait keeps its core at first, as the driver's own does, since a sleep may last a millisecond too long.
const (
	spinTime  = 100 * time.Millisecond
	sleepTime = 200 * time.Microsecond
)

// work is a stream or an event.
type work interface{ Query() error }

// finish waits for w. It polls, because a collective that another rank has given up would never end.
func (d *device) finish(ctx context.Context, w work) error {
	return d.poll(ctx, func() (bool, error) {
		queried := w.Query()
		if queried != nil && !errors.Is(queried, cu.NotReady) {
			return false, check("running on the GPU", queried)
		}
		for _, c := range d.communicators {
			if err := c.Err(); err != nil {
				return false, err
			}
		}
		return queried == nil, nil
	})
}

// poll waits for something to end, unless ctx does, or another rank fails.
func (d *device) poll(ctx context.Context, ended func() (bool, error)) error {
	for start := time.Now(); ; {
		switch done, err := ended(); {
		case done || err != nil:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case time.Since(start) > spinTime:
			if err := barrier(ctx, d.self); err != nil { // a timeout, too, comes as an abort of the group
				return err
			}
			time.Sleep(sleepTime)
		}
	}
}

// meet returns once the devices of all ranks have called it.
func (d *device) meet(ctx context.Context) error { return barrier(ctx, d.world) }

// barrier is of another kind than the engine's, so that the two cannot be taken for each other. With no group it does nothing.
func barrier(ctx context.Context, group collective.Group) error {
	if group == nil {
		return nil
	}
	return communicate(ctx, group, &collective.Call{Kind: collective.AllMax, DType: ir.I32})
}

func communicate(ctx context.Context, group collective.Group, call *collective.Call) error {
	handle, err := group.Start(call)
	if err != nil {
		return err
	}
	return group.Wait(ctx, handle)
}
