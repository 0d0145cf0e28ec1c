//go:build cuda

package cuda

import (
	"context"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// mailbox is the pinned memory through which the host writes and reads the arena. Writes take one piece
// of it after another, so that the host can queue a step's micro-batches without waiting for the GPU.
type mailbox struct {
	memory []byte
	used   int // bytes that queued copies may still be using
}

// mailboxBytes is room for the inputs of a step, within bounds.
func mailboxBytes(p *program.Program) int {
	const slack, most = 4 << 20, 1 << 30
	batch := 0
	for _, in := range runtime.Inputs(p) {
		batch += in.Bytes()
	}
	return slack + min(batch, most/p.Settings.Accumulation)*p.Settings.Accumulation
}

// drain waits for all that is queued. The mailbox is then free, and so is the host arena.
func (d *device) drain(ctx context.Context) error {
	d.mailbox.used = 0
	return d.finish(ctx, d.compute)
}

// reserve returns a piece of the mailbox, of up to size bytes.
func (d *device) reserve(ctx context.Context, size int) ([]byte, error) {
	m := &d.mailbox
	if m.used >= len(m.memory) {
		if err := d.drain(ctx); err != nil {
			return nil, err
		}
	}
	piece := m.memory[m.used:min(m.used+size, len(m.memory))]
	m.used += aligned(len(piece))
	return piece, nil
}

func aligned(size int) int {
	return (size + program.Alignment - 1) / program.Alignment * program.Alignment
}

func (d *device) Write(offset int, data []byte) {
	ctx, span := context.Background(), program.Span{Offset: offset, Bytes: len(data)}
	_ = d.do(func() error { // the next routine or Read reports it
		if span.OnHost() {
			return d.copyOnHost(ctx, d.locate(span), data)
		}
		d.outdate(span)
		for place := d.locate(span); len(data) > 0; {
			piece, err := d.reserve(ctx, len(data))
			if err != nil {
				return err
			}
			n := copy(piece, data)
			if err := d.compute.upload(place, piece); err != nil {
				return err
			}
			place, data = place[n:], data[n:]
		}
		return nil
	})
}

func (d *device) Read(ctx context.Context, offset int, data []byte) error {
	span := program.Span{Offset: offset, Bytes: len(data)}
	return d.do(func() error {
		if span.OnHost() {
			return d.copyOnHost(ctx, data, d.locate(span))
		}
		for place := d.locate(span); len(data) > 0; {
			piece, err := d.reserve(ctx, len(data))
			if err == nil {
				err = d.compute.download(piece, place)
			}
			if err == nil {
				err = d.drain(ctx)
			}
			if err != nil {
				return err
			}
			n := copy(data, piece)
			place, data = place[n:], data[n:]
		}
		return nil
	})
}
