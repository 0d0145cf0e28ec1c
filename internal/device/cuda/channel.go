//go:build cuda

package cuda

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/nccl"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// channel carries the collectives of one group.
type channel struct {
	group  collective.Group
	stream stream
	nccl   *nccl.Communicator // nil if they pass through the host
}

// closeChannels ends the communicators. Closing one may wait for its other ranks to do the same, so if any rank
// has failed they are aborted. An abort waits for the whole GPU, which another of them may hold up, so all go at once.
func (d *device) closeChannels() error {
	failed := d.failure != nil || d.checkPeers(context.Background()) != nil
	errs := make([]error, len(d.channels))
	var aborts sync.WaitGroup
	for i, name := range slices.Sorted(maps.Keys(d.channels)) {
		switch c := d.channels[name]; {
		case c.nccl == nil:
		case failed:
			aborts.Go(func() { errs[i] = d.inContext(c.nccl.Abort) })
		default:
			errs[i] = c.nccl.Close()
		}
	}
	aborts.Wait()
	return errors.Join(errs...)
}

func (d *device) callOf(c *channel, in *program.Instr) collective.Call {
	return runtime.CallOf(in, c.group.Rank(), d.locate)
}

func (d *device) Join(name string, group collective.Group) error {
	c := &channel{group: group}
	calls := d.distinctCalls(c, name)
	if len(calls) == 0 {
		return nil
	}
	return d.do(func() (err error) {
		if c.stream, err = d.streamFor(name); err != nil {
			return err
		}
		if d.channels[name] = c; !d.NCCL {
			return nil
		}
		if d.self == nil {
			if d.self, err = group.Subgroup([]int{group.Rank()}); err != nil {
				return err
			}
		}
		adders, err := d.adders(c, name)
		if err != nil {
			return err
		}
		if c.nccl, err = nccl.Join(context.Background(), group, c.stream, adders); err != nil {
			return err
		}
		return d.warmUp(c, calls)
	})
}

// streamFor gives the groups within a stage one stream. NCCL may deadlock unless every rank runs the collectives of its
// communicators in one order, and the program's is such an order. Two stages of a pipeline share none, so a group that joins them has its own.
func (d *device) streamFor(group string) (stream, error) {
	withinStage := func(name string) bool { return len(d.program.Mesh.StagesOf(name)) <= 1 }
	for name, c := range d.channels {
		if withinStage(name) && withinStage(group) {
			return c.stream, nil
		}
	}
	return d.newStream(urgent)
}

// distinctCalls lists one collective of each shape that a group has, in an order that all its ranks share.
func (d *device) distinctCalls(c *channel, name string) (calls []collective.Call) {
	byShape := map[string]collective.Call{}
	for _, r := range d.program.Routines {
		for i := range r.Instrs {
			if in := &r.Instrs[i]; in.Op.IsCollective() && in.Group == name {
				call := d.callOf(c, in)
				if call.Ragged() {
					call = inEqualBlocks(call, c.group.Size())
				}
				shape := fmt.Sprintln(call.Kind, call.DType, call.Root, call.Distance)
				for _, span := range in.Buffers {
					shape += fmt.Sprintln(span.Bytes)
				}
				byShape[shape] = call
			}
		}
	}
	for _, shape := range slices.Sorted(maps.Keys(byShape)) {
		calls = append(calls, byShape[shape])
	}
	return calls
}

// warmUp runs a group's collectives on the arena, which is still all zeros and stays so. NCCL connects ranks
// and takes memory when a collective first needs it to, and blocks until the other ranks do the same. In a step,
// that could hang on a rank that has failed, or find the memory gone.
func (d *device) warmUp(c *channel, calls []collective.Call) error {
	ctx := context.Background()
	if err := d.drain(ctx); err != nil {
		return err
	}
	for i := range calls {
		if err := c.nccl.Queue(&calls[i]); err != nil {
			return err
		}
	}
	return d.finish(ctx, c.stream)
}

// adders finds the kernels that the program has for a group's 8-bit sums.
func (d *device) adders(c *channel, name string) (map[ir.DType]nccl.Adder, error) {
	adders := map[ir.DType]nccl.Adder{}
	for _, dtype := range ir.DTypes() {
		if r := d.program.Routine(program.SumRoutine(name, dtype)); r != nil {
			in := &r.Instrs[0]
			launch, err := d.bindLaunch(in.Kernel, in.Buffers, c.stream)
			if err != nil {
				return nil, err
			}
			adders[dtype] = nccl.Adder{
				Terms: d.locate(in.Buffers[0]), Sums: d.locate(in.Buffers[1]), Launch: func() error { return launch(context.Background()) },
			}
		}
	}
	return adders, nil
}
