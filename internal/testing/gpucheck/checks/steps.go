package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// smoke is the least that must work, by the path that a user's first run takes.
func (s *suite) smoke() check {
	c := s.step("a small dense layer in float32, as a user's first run", subject{name: "smoke", model: dense(8, 16, 8), loss: passes.MSE}, inFloat32)
	run := c.run
	c.run = func(ctx context.Context) error { return errors.Join(os.Unsetenv(driver.KernelCheckVariable), run(ctx)) }
	return c
}

// step compares one step with the CPU's, and with itself. If it is wrong, it goes on to find the kernel.
func (s *suite) step(about string, b subject, tolerance float64) check {
	return check{
		Check: protocol.Check{Name: b.name, About: "a step against the CPU's: " + about},
		parts: []part{s.compiled(b, s.target), s.compiled(b, cpuTarget())},
		run: func(ctx context.Context) error {
			onGPU, onCPU, err := s.pair(b)
			if err != nil {
				return err
			}
			want, err := s.takeStep(ctx, onCPU)
			if err != nil {
				return err
			}
			got, unsteady := s.repeatStep(ctx, onGPU, s.size(3, 1))
			if got == nil {
				return unsteady
			}
			if wrong := got.compare(want, tolerance); wrong != nil {
				return errors.Join(wrong, unsteady, s.compareKernels(ctx, b, onGPU))
			}
			return unsteady
		},
	}
}

// repeats looks for races where they are likeliest to show: at a real size, with every processor busy.
func (s *suite) repeats(b subject) check {
	runs := s.size(4, 2)
	return check{
		Check: protocol.Check{Name: "repeat-" + b.name, About: fmt.Sprintf("%d runs of a step give the same bits", runs)},
		parts: []part{s.compiled(b, s.target)},
		run: func(ctx context.Context) error {
			p, err := s.seeded(b, s.target)
			if err == nil {
				_, err = s.repeatStep(ctx, p, runs)
			}
			return err
		},
	}
}

// outcome is what one step gives.
type outcome struct {
	loss                     float64
	gradients, before, after map[string]*ir.Tensor
}

// repeatStep returns the first outcome, if every run ends, and an error too if another has other bits.
func (s *suite) repeatStep(ctx context.Context, p *driver.Program, runs int) (first *outcome, err error) {
	for run := range runs {
		var o *outcome
		if err := s.turnFor(p).InTurn(func() (err error) { o, err = s.takeStep(ctx, p); return err }); err != nil {
			return nil, err
		}
		if run == 0 {
			first = o
		} else if what := first.firstDifference(o); what != "" {
			return first, fmt.Errorf("run %d gives other bits than the first, in %s", run+1, what)
		}
	}
	return first, nil
}

func (s *suite) takeStep(ctx context.Context, p *driver.Program) (*outcome, error) {
	o, batch := &outcome{gradients: map[string]*ir.Tensor{}}, noise(p.Inputs())
	return o, s.runEngine(ctx, p, func(ctx context.Context, e *runtime.Engine) (err error) {
		if o.before, err = e.Weights(ctx); err != nil {
			return err
		}
		protocol.Doing.Send("the forward pass")
		if o.loss, err = e.Forward(ctx, batch); err != nil {
			return err
		}
		protocol.Doing.Send("the backward pass")
		err = e.Backward(ctx)
		for _, name := range e.Names(ir.Grad) {
			if err == nil {
				o.gradients[name], err = e.Gradient(ctx, name)
			}
		}
		if err == nil {
			protocol.Doing.Send("the update")
			_, err = e.Step(ctx)
		}
		if err == nil {
			o.after, err = e.Weights(ctx)
		}
		return err
	})
}

func (o *outcome) firstDifference(other *outcome) string {
	if math.Float64bits(o.loss) != math.Float64bits(other.loss) {
		return "the loss"
	}
	var gradients, weights []string
	for _, name := range slices.Sorted(maps.Keys(o.gradients)) {
		if !bytes.Equal(o.gradients[name].Data, other.gradients[name].Data) {
			gradients = append(gradients, name)
		} else if !bytes.Equal(o.after[name].Data, other.after[name].Data) {
			weights = append(weights, name)
		}
	}
	switch {
	case len(gradients) > 0:
		return fmt.Sprintf("%d of %d gradients, such as that of %s", len(gradients), len(o.gradients), gradients[len(gradients)-1])
	case len(weights) > 0:
		return "the update of " + weights[0]
	}
	return ""
}

// compare holds each gradient to its own size, unless that is negligible, and the update as a whole to its size.
func (o *outcome) compare(want *outcome, tolerance float64) error {
	var all, missed, moved, gradient float64
	for name, g := range want.gradients {
		all = math.Hypot(all, distance(g, nil))
		missed = math.Hypot(missed, distance(o.after[name], want.after[name]))
		moved = math.Hypot(moved, distance(want.after[name], want.before[name]))
	}
	var wrong []string
	for _, name := range slices.Sorted(maps.Keys(want.gradients)) {
		g := want.gradients[name]
		off := distance(o.gradients[name], g) / max(distance(g, nil), all/100)
		if gradient = max(gradient, off); !(off <= tolerance) {
			wrong = append(wrong, fmt.Sprintf("%s %.1e", name, off))
		}
	}
	loss, update := math.Abs(o.loss/want.loss-1), missed/moved
	protocol.Figures.Send("relative errors: loss %.1e, worst gradient %.1e, update %.1e", loss, gradient, update)
	if len(wrong) > 0 {
		protocol.Detail.Send("wrong gradients: %q", wrong)
	}
	if !(max(loss, gradient, update) <= tolerance) {
		return fmt.Errorf("the limit is %.0e", tolerance)
	}
	return nil
}
