//go:build cuda

package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"gorgonia.org/cu"

	"github.com/dscc-dev/dscc/internal/program"
)

// NewBench loads some kernels, whose code is in ptx, beside an arena of zeros. There may be none.
func NewBench(card Card, ptx []byte, kernels []program.Kernel, arenaBytes int) (Bench, error) {
	p := &program.Program{Kernels: kernels, ArenaBytes: arenaBytes, Settings: program.Settings{Accumulation: 1}}
	d, err := newDevice(ptx, p, Options{Card: card})
	if err != nil {
		return nil, err
	}
	return d, nil
}

func (d *device) Load(ptx []byte, k program.Kernel) (index int, err error) {
	err = d.inContext(func() (err error) {
		index, err = d.loadKernels(ptx, []program.Kernel{k})
		return err
	})
	return index, err
}

func (d *device) Copy(dst, src program.Span) error {
	if err := cmp.Or(d.checkSpan(dst), d.checkSpan(src)); err != nil {
		return err
	} else if dst.Bytes != src.Bytes {
		return fmt.Errorf("%d bytes cannot be copied to %d", src.Bytes, dst.Bytes)
	}
	d.outdate(dst)
	return d.do(func() error { return d.compute.Copy(d.locate(dst), d.locate(src)) })
}

func (d *device) Run(ctx context.Context, kernel int, buffers []program.Span) error {
	err := d.try(ctx, func() error {
		launch, err := d.bindAlone(kernel, buffers)
		if err != nil {
			return err
		}
		return launch(ctx)
	})
	if err != nil {
		return fmt.Errorf("kernel %q: %w", d.kernel(kernel).Name, err)
	}
	return nil
}

func (d *device) Time(ctx context.Context, launches []program.Instr, cold bool) ([]time.Duration, error) {
	err := d.try(ctx, func() error {
		if err := d.prepareTiming(len(launches), cold); err != nil {
			return err
		}
		var actions []action // all are bound first, so that the host stays ahead of the GPU
		for i, in := range launches {
			launch, err := d.bindAlone(in.Kernel, in.Buffers)
			if err != nil {
				return fmt.Errorf("kernel %q: %w", d.kernel(in.Kernel).Name, err)
			}
			if cold {
				actions = append(actions, func(context.Context) error { return d.compute.Clear(d.evictor) })
			}
			actions = append(actions, d.compute.marking(d.timers[2*i]), launch, d.compute.marking(d.timers[2*i+1]))
		}
		return sequence(actions...)(ctx)
	})
	if err != nil {
		return nil, err
	}
	times := make([]time.Duration, len(launches))
	return times, d.do(func() (err error) {
		for i := 0; i < len(times) && err == nil; i++ {
			times[i], err = elapsed(d.timers[2*i], d.timers[2*i+1])
		}
		return err
	})
}

func (d *device) prepareTiming(launches int, cold bool) error {
	for len(d.timers) < 2*launches {
		event, err := d.newEvent(cu.DefaultEvent)
		if err != nil {
			return err
		}
		d.timers = append(d.timers, event)
	}
	if !cold || d.evictor != nil {
		return nil
	}
	cache, err := d.gpu.Attribute(cu.L2CacheSize)
	if err != nil {
		return check("cuDeviceGetAttribute", err)
	}
	d.evictor, err = d.allocate(4 * cache)
	return err
}

// try queues some work and waits for it. Work that is refused leaves the device usable, unlike a fault or a wait that is given up.
func (d *device) try(ctx context.Context, queue func() error) error {
	var refusal error
	err := d.do(func() error {
		refusal = queue()
		err := d.drain(ctx)
		d.mayHang = err != nil && ctx.Err() != nil
		return err
	})
	return cmp.Or(err, refusal)
}

// bindAlone is bindLaunch for buffers that no validation of a program has seen.
func (d *device) bindAlone(kernel int, buffers []program.Span) (action, error) {
	k := d.kernel(kernel)
	if k.Host {
		return nil, errors.New("it is for the host")
	}
	sizes := make([]int, len(buffers))
	for i, span := range buffers {
		if err := d.checkSpan(span); err != nil {
			return nil, err
		}
		sizes[i] = span.Bytes
		d.outdate(span)
	}
	if err := k.CheckTensorMaps(sizes); err != nil {
		return nil, err
	}
	return d.bindLaunch(kernel, buffers, d.compute)
}

func (d *device) checkSpan(s program.Span) error {
	if s.Offset < 0 || s.Bytes < 0 || s.Bytes > len(d.arena)-s.Offset {
		return fmt.Errorf("%d bytes at %d are not inside the arena of %d", s.Bytes, s.Offset, len(d.arena))
	}
	return nil
}

// hangs reports whether a kernel that was given up on is running still, although it has had time to end after a mere interrupt.
// Nothing can stop it, and whatever frees memory would wait for it.
func (d *device) hangs() bool {
	if !d.mayHang {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return errors.Is(d.inContext(func() error { return d.finish(ctx, d.compute) }), context.DeadlineExceeded)
}
