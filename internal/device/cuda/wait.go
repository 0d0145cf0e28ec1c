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
	for start := time.Now(); ; {
		queried := w.Query()
		if queried != nil && !errors.Is(queried, cu.NotReady) {
			return check("running on the GPU", queried)
		}
		switch err := d.transportError(); {
		case err != nil || queried == nil:
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case time.Since(start) > spinTime:
			if err := d.checkPeers(ctx); err != nil {
				return err
			}
			time.Sleep(sleepTime)
		}
	}
}

func (d *device) transportError() error {
	for _, c := range d.channels {
		if c.nccl != nil {
			if err := c.nccl.Err(); err != nil {
				return err
			}
		}
	}
	return nil
}

var barrier = collective.Call{Kind: collective.AllReduce, DType: ir.F32}

// checkPeers says why a long wait for NCCL is hopeless, if it is. A timeout, too, comes as an abort of the group.
func (d *device) checkPeers(ctx context.Context) error {
	if d.self == nil {
		return nil
	}
	handle, err := d.self.Start(&barrier)
	if err != nil {
		return err
	}
	return d.self.Wait(ctx, handle)
}
