package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	goruntime "runtime"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// cpuTarget is one that every host of a GPU runs.
func cpuTarget() string {
	if goruntime.GOARCH == "arm64" {
		return "neon"
	}
	return "avx2"
}

// outcome is what one step gives.
type outcome struct {
	loss                     float64
	gradients, before, after map[string]*ir.Tensor
}

func (s *suite) step(ctx context.Context, b subject, target string) (o outcome, err error) {
	p, err := s.open(b, target)
	if err != nil {
		return o, err
	}
	defer p.Close()
	o.gradients = map[string]*ir.Tensor{}
	err = p.Run(ctx, s.options, func(ctx context.Context, e *runtime.Engine) (err error) {
		if o.before, err = e.Weights(ctx); err != nil {
			return err
		}
		if o.loss, err = e.Forward(ctx, noise(p)); err != nil {
			return err
		}
		err = e.Backward(ctx)
		for _, name := range e.Names(ir.Grad) {
			if err == nil {
				o.gradients[name], err = e.Gradient(ctx, name)
			}
		}
		if err == nil {
			_, err = e.Step(ctx)
		}
		if err == nil {
			o.after, err = e.Weights(ctx)
		}
		return err
	})
	return o, err
}

// compare holds each gradient to its own size, unless that is negligible, and the update as a whole to its size.
func (s *suite) compare(ctx context.Context, f family) (string, error) {
	got, onGPU := s.step(ctx, f.subject, s.target)
	want, onCPU := s.step(ctx, f.subject, cpuTarget())
	if err := errors.Join(onGPU, onCPU); err != nil {
		return "", err
	}
	var all, missed, moved, gradient float64
	for name, g := range want.gradients {
		all = math.Hypot(all, distance(g, nil))
		missed = math.Hypot(missed, distance(got.after[name], want.after[name]))
		moved = math.Hypot(moved, distance(want.after[name], want.before[name]))
	}
	for name, g := range want.gradients {
		gradient = max(gradient, distance(got.gradients[name], g)/max(distance(g, nil), all/100))
	}
	loss, update := math.Abs(got.loss/want.loss-1), missed/moved
	figures := fmt.Sprintf("loss %.1e, worst gradient %.1e, update %.1e", loss, gradient, update)
	if !(max(loss, gradient, update) <= f.tolerance) {
		return figures, fmt.Errorf("the limit is %.0e", f.tolerance)
	}
	return figures, nil
}
