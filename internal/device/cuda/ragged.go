//go:build cuda

package cuda

import (
	"context"
	"errors"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
)

// Only the GPU knows how many rows a ragged all-to-all moves, and only the host can tell NCCL or a group.
// So the host waits there for the kernels before it, and the routine cannot be a graph.

// fetchCounts copies those of a call on the GPU to a call on the host, and makes sure that they fit its buffers.
func (d *device) fetchCounts(ctx context.Context, c *channel, call *collective.Call, onGPU collective.Rows) error {
	if err := errors.Join(d.compute.download(call.Sent, onGPU.Sent), d.compute.download(call.Received, onGPU.Received)); err != nil {
		return err
	}
	if err := d.finish(ctx, d.compute); err != nil {
		return err
	}
	return call.Check(c.group.Size())
}

// bindRagged has NCCL carry a ragged all-to-all. It returns the block of staging memory that holds the counts.
func (d *device) bindRagged(c *channel, in *program.Instr) (_ flight, block []byte, err error) {
	call := d.callOf(c, in)
	onGPU, size := call.Rows, len(call.Sent)
	if block, err = d.stage(2 * size); err != nil {
		return flight{}, nil, err
	}
	call.Sent, call.Received = block[:size], block[size:2*size]
	start := func(ctx context.Context) error {
		if err := d.fetchCounts(ctx, c, &call, onGPU); err != nil {
			return err
		}
		return c.nccl.Queue(&call)
	}
	return flight{lane: c.stream, start: start, needsHost: true}, block, nil
}

// inEqualBlocks is a call that connects the same ranks as a ragged one may, whatever its counts.
func inEqualBlocks(call collective.Call, ranks int) collective.Call {
	size := min(len(call.In[0]), len(call.Out[0])) / ranks * ranks
	return collective.Call{Kind: call.Kind, DType: call.DType, In: [][]byte{call.In[0][:size]}, Out: [][]byte{call.Out[0][:size]}}
}
