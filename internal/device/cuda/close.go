//go:build cuda

package cuda

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/nccl"
	"github.com/dscc-dev/dscc/ir"
)

// Closing a communicator may wait for its other ranks, and freeing memory for a collective on any GPU of the process.
// Yet a rank may close long before the others, or just before it tells them of its failure. So it only finishes its work,
// and the last of a run's ranks in the process frees what all of them have.

// cohort is the devices of this process that have joined one world.
type cohort struct {
	id      uint64
	devices []*device
	open    int
}

var (
	cohortsMu sync.Mutex
	cohorts   = map[uint64]*cohort{}
)

// enrol finds the device's cohort, by a random number that all ranks of the world agree on.
func (d *device) enrol(ctx context.Context) error {
	number := binary.LittleEndian.AppendUint64(nil, rand.Uint64())
	if err := communicate(ctx, d.world, &collective.Call{Kind: collective.AllMax, DType: ir.I64, In: [][]byte{number}}); err != nil {
		return err
	}
	id := binary.LittleEndian.Uint64(number)
	cohortsMu.Lock()
	defer cohortsMu.Unlock()
	d.cohort = cmp.Or(cohorts[id], &cohort{id: id})
	cohorts[id], d.cohort.devices = d.cohort, append(d.cohort.devices, d)
	d.cohort.open++
	return nil
}

// leave returns the devices to free, which is none while others of the cohort are open.
func (d *device) leave() []*device {
	if d.cohort == nil {
		return []*device{d}
	}
	cohortsMu.Lock()
	defer cohortsMu.Unlock()
	if d.cohort.open--; d.cohort.open > 0 {
		d.world, d.self = nil, nil // their owner may close them now
		return nil
	}
	delete(cohorts, d.cohort.id)
	return d.cohort.devices
}

// Close waits for whatever is queued, and then frees everything, or leaves that to the last of its cohort.
// That one may wait for the ranks of other processes to close, unless a rank has failed.
func (d *device) Close() error {
	if d.hangs() {
		return nil // only the end of the process ends the kernel, and frees the rest
	}
	ctx, failed := context.Background(), d.failure != nil
	unfinished := d.do(func() error {
		if err := d.drain(ctx); err != nil || barrier(ctx, d.self) == nil {
			return err
		}
		return d.abort() // another rank has failed
	})
	err := free(ctx, d.leave())
	if failed {
		return nil // the failure has been reported
	}
	return cmp.Or(unfinished, err)
}

// free ends the communicators of some devices, all at once, and only then frees the rest.
func free(ctx context.Context, devices []*device) error {
	aborts := slices.ContainsFunc(devices, func(d *device) bool { return d.aborted })
	ends, ctx := errgroup.WithContext(ctx)
	for _, d := range devices {
		switch {
		case d.failure != nil: // it has aborted
		case aborts:
			ends.Go(func() error { return d.do(d.abort) })
		default:
			ends.Go(func() error { return d.do(func() error { return d.disconnect(ctx) }) })
		}
	}
	errs := []error{ends.Wait()}
	for _, d := range devices {
		err := errors.Join(d.inContext(d.release), check("cuDevicePrimaryCtxRelease", d.gpu.ReleasePrimaryCtx()), d.closeHost())
		if d.failure == nil { // after a fault in a kernel, every call repeats it
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// disconnect closes the communicators of a device that has finished its work. NCCL waits for the graphs that use them to go.
func (d *device) disconnect(ctx context.Context) error {
	if err := d.destroyGraphs(); err != nil {
		return err
	}
	for _, c := range d.communicators {
		if err := c.Close(ctx); err != nil {
			return err
		}
	}
	return nil
}

// abort is disconnect for collectives that may never end.
func (d *device) abort() error {
	d.aborted = true
	return errors.Join(d.destroyGraphs(), nccl.Abort(d.communicators, d.inContext))
}

// release frees all but the communicators, which have ended by then, since freeing waits for the GPU.
func (d *device) release() error {
	errs := []error{d.destroyGraphs()}
	if d.failure != nil {
		errs = append(errs, check("cuCtxSynchronize", cu.Synchronize())) // copies may still be using the host's memory
	}
	for _, release := range slices.Backward(d.releases) {
		errs = append(errs, release())
	}
	return errors.Join(errs...)
}
