//go:build cuda

package cuda

import (
	"context"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// This file serves a program that offloads: its host arena, the kernels that run there, and the copies to and from it.

func (d *device) openHost() (err error) {
	if d.Host == nil {
		return nil
	}
	if err := pin(d.Host.Arena()); err != nil {
		return err
	}
	d.onClose(func() error { return unpin(d.Host.Arena()) })
	for _, op := range []ir.Op{ir.OpToHost, ir.OpToDevice} {
		if d.transfers[op], err = d.newStream(ordinary); err != nil {
			return err
		}
	}
	return nil
}

func (d *device) closeHost() error {
	if d.Host == nil {
		return nil
	}
	return d.Host.Close()
}

// locate finds a span in whichever arena it lies in.
func (d *device) locate(s program.Span) []byte {
	if s.OnHost() {
		return runtime.Bytes(d.Host.Arena(), inHostArena(s))
	}
	return runtime.Bytes(d.arena, s)
}

func inHostArena(s program.Span) program.Span {
	s.Offset -= program.HostBase
	return s
}

func (d *device) copyOnHost(ctx context.Context, dst, src []byte) error {
	err := d.drain(ctx)
	if err == nil {
		copy(dst, src)
	}
	return err
}

// runsOnHost reports whether an instruction is work for the host's own processor.
func runsOnHost(in program.Instr) bool {
	return (in.Op == ir.OpCall || in.Op == ir.OpCopy) && in.Buffers[0].OnHost()
}

func (d *device) bindOnHost(in program.Instr) (action, error) {
	if in.Op == ir.OpCopy {
		src, dst := d.locate(in.Buffers[0]), d.locate(in.Buffers[1])
		return func(context.Context) error { copy(dst, src); return nil }, nil
	}
	in.Buffers = slices.Clone(in.Buffers)
	for i, span := range in.Buffers {
		in.Buffers[i] = inHostArena(span)
	}
	launch, err := d.Host.Bind(in)
	return func(ctx context.Context) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return launch()
	}, err
}

// bindTransfer gives a copy between the arenas its stream. Where the host computes too, it waits for the copy itself.
func (d *device) bindTransfer(in *program.Instr, hostComputes bool) flight {
	lane, move := d.transfers[in.Op], stream.upload
	if in.Op == ir.OpToHost {
		move = stream.download
	}
	from, to := in.Operands()
	return flight{lane: lane, eager: hostComputes, hostWaits: hostComputes, start: func(context.Context) error {
		for i := range from {
			if err := move(lane, d.locate(to[i]), d.locate(from[i])); err != nil {
				return err
			}
		}
		return nil
	}}
}
