//go:build cuda

package cuda

import (
	"context"
	"fmt"
	"maps"
	"slices"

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

// overlapDriver is the first with which NCCL can order launches and still let them overlap.
const overlapDriver = 12030

func (d *device) callOf(c *channel, in *program.Instr) collective.Call {
	return runtime.CallOf(in, c.group.Rank(), d.locate)
}

// withinStage reports whether all a group's ranks run the same routines.
func (d *device) withinStage(group string) bool { return len(d.program.Mesh.StagesOf(group)) <= 1 }

func (d *device) Join(groups map[string]collective.Group) error {
	return d.do(func() (err error) {
		if d.NCCL {
			d.world = groups[ir.World]
			if d.self, err = d.world.Subgroup([]int{d.world.Rank()}); err != nil {
				return err
			}
		}
		if err := d.openChannels(groups); err != nil || !d.NCCL {
			return err
		}
		return d.connect(context.Background())
	})
}

// openChannels gives the groups their streams. NCCL may deadlock unless all ranks launch the collectives of their communicators in one
// order, and [runtime.CheckLaunchOrder] proves that the program's is such an order. One stream keeps to it. So does NCCL itself, if it
// can be asked to, and then an activation's collective need not wait for a gradient's.
func (d *device) openChannels(groups map[string]collective.Group) (err error) {
	used, overlapping := map[string]bool{}, 0
	for _, r := range d.program.Routines {
		for _, in := range r.Instrs {
			if in.Op.IsCollective() && !used[in.Group] {
				if used[in.Group] = true; d.withinStage(in.Group) {
					overlapping++
				}
			}
		}
	}
	apart := !d.NCCL || nccl.OrdersLaunches(overlapping > 1 && d.Card.Driver >= overlapDriver)
	var lane stream
	for name := range used {
		if apart || len(d.channels) == 0 {
			if lane, err = d.newStream(urgent); err != nil {
				return err
			}
		}
		d.channels[name] = &channel{group: groups[name], stream: lane}
	}
	return nil
}

// connect makes the communicators, and warms them up. A call that takes or frees memory may wait for every GPU of the process,
// and so for another rank's collective, which waits for the caller. Barriers keep such calls and collectives apart.
func (d *device) connect(ctx context.Context) error {
	if err := sequence(d.drain, d.enrol)(ctx); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(d.channels)) {
		if err := d.openCommunicator(ctx, name); err != nil {
			return err
		}
	}
	names := []string{ir.World} // of all ranks' groups
	for _, g := range d.program.Mesh.Groups {
		names = append(names, g.Name)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if err := d.meet(ctx); err != nil {
			return err
		}
		if err := d.warmUp(ctx, name); err != nil {
			return err
		}
	}
	return d.meet(ctx)
}

func (d *device) openCommunicator(ctx context.Context, name string) error {
	c := d.channels[name]
	adders, err := d.adders(c, name)
	if err != nil {
		return err
	}
	c.nccl = &nccl.Communicator{Stream: c.stream, Adders: adders, Poll: d.poll}
	d.communicators = append(d.communicators, c.nccl)
	return c.nccl.Join(ctx, c.group)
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

// warmUp runs a group's collectives, if this rank has any, on the arena, which is still all zeros and stays so. NCCL connects
// ranks and takes memory when a collective first needs it to. In a step, that could find the memory gone.
func (d *device) warmUp(ctx context.Context, name string) error {
	c := d.channels[name]
	if c == nil {
		return nil
	}
	for _, call := range d.distinctCalls(c, name) {
		if err := c.nccl.Queue(ctx, &call); err != nil {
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
			adders[dtype] = nccl.Adder{Terms: d.locate(in.Buffers[0]), Sums: d.locate(in.Buffers[1]), Launch: launch}
		}
	}
	return adders, nil
}
