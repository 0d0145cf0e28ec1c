//go:build cuda

package cuda

import (
	"context"
	"slices"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// bindStaged has the group itself carry a collective, on copies in pinned memory. That is slower than NCCL,
// but lets ranks share a GPU. The rows of a ragged one are counted in host memory.
func (d *device) bindStaged(c *channel, in *program.Instr, rows collective.Rows) (flight, error) {
	size := 0
	for _, span := range in.Buffers {
		size += aligned(span.Bytes)
	}
	block, err := d.stage(size)
	if err != nil {
		return flight{}, err
	}
	rest := block
	onGPU, staged := d.callOf(c, in), runtime.CallOf(in, c.group.Rank(), func(s program.Span) (piece []byte) {
		piece, rest = rest[:s.Bytes], rest[aligned(s.Bytes):]
		return piece
	})
	staged.Rows = rows
	reads, results, places := onGPU.In, staged.Out, onGPU.Out
	switch root := staged.Kind == collective.Broadcast && staged.Root == c.group.Rank(); {
	case staged.Kind == collective.Broadcast && !root:
		reads, results, places = nil, staged.In, onGPU.In
	case in.Op.InPlace() && !root:
		results, places = staged.In, onGPU.In
	}

	var handle collective.Handle
	start := func(ctx context.Context) (err error) {
		if staged.Ragged() { // only the rows in use cross to the host and back
			sent, received := staged.InUse()
			reads, results = [][]byte{onGPU.In[0][:sent]}, [][]byte{staged.Out[0][:received]}
			if err := c.stream.Clear(places[0][received:]); err != nil {
				return err
			}
		}
		for i, read := range reads {
			if err := c.stream.download(staged.In[i][:len(read)], read); err != nil {
				return err
			}
		}
		if err = d.finish(ctx, c.stream); err == nil {
			handle, err = c.group.Start(&staged)
		}
		return err
	}
	land := func(ctx context.Context) error {
		err := c.group.Wait(ctx, handle)
		for i := 0; i < len(results) && err == nil; i++ {
			err = c.stream.upload(places[i], results[i])
		}
		return err
	}
	return flight{lane: c.stream, start: start, land: land, eager: true, block: block}, nil
}

// stage returns the smallest free block that is large enough, or a new one.
func (d *device) stage(size int) ([]byte, error) {
	i := slices.IndexFunc(d.staging, func(block []byte) bool { return len(block) >= size })
	if i < 0 {
		return d.newPinned(max(size, 1))
	}
	block := d.staging[i]
	d.staging = slices.Delete(d.staging, i, i+1)
	return block, nil
}

// unstage frees a block for collectives that start later. Each of those first waits for all the GPU's work before it.
func (d *device) unstage(block []byte) {
	if block != nil {
		d.staging = append(d.staging, block)
		slices.SortFunc(d.staging, func(a, b []byte) int { return len(a) - len(b) })
	}
}
