package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// benchmark is a subject to time: a forward pass if it has no loss, and otherwise a whole step.
type benchmark struct {
	subject
	work float64 // of one run
	unit string  // of work in a second
	peer []any   // the arguments that make peer.py time the same
}

func (s *suite) benchmarks() []benchmark {
	n, products := s.size(4096, 256), s.size(16, 1)
	c := nn.GPTConfig{Batch: 8, Context: 1024, Vocab: 50257, Width: 768, Heads: 12, Layers: 12}
	name := "gpt2-124m"
	if s.tiny {
		name, c = "gpt2-tiny", nn.GPTConfig{Batch: 1, Context: 16, Vocab: 37, Width: 16, Heads: 1, Layers: 1}
	}
	return []benchmark{
		{subject{fmt.Sprint("matmul-", n), chain(n, products), "", bf16}, 2 * math.Pow(float64(n), 3) * float64(products) / 1e12,
			"TFLOP/s", []any{"matmul", n, products}},
		{subject{name, transformer(c), passes.CausalLM, bf16 + "optimizer.params.lr=1e-4 optimizer.params.eps=1e-8"}, float64(c.Batch * c.Context),
			"tokens/s", []any{"gpt", c.Batch, c.Context, c.Vocab, c.Width, c.Heads, c.Layers}},
	}
}

// chain multiplies a matrix by another's transpose several times, and sums the result. Its input is only a scalar.
func chain(n, products int) func() (*ir.Module, error) {
	return func() (*ir.Module, error) {
		return nn.Build(1, func(b *nn.Builder) {
			x, w := b.Param("x", nn.Normal(1), n, n), b.Param("w", nn.Normal(1/math.Sqrt(float64(n))), n, n)
			for range products {
				x = b.MatMul(x, b.SwapAxes(w, 0, 1))
			}
			b.Output("loss", b.Mul(b.Total(x), b.Total(b.Input("scale", ir.F32, 1))))
		})
	}
}

// race times a benchmark, and then PyTorch's version of it. Only dscc's own failure is one.
func (s *suite) race(ctx context.Context, b benchmark) (string, error) {
	own, err := s.time(ctx, b)
	if err != nil {
		return "", err
	}
	figures := fmt.Sprintf("dscc %.6g %s", b.work/own, b.unit)
	peer, err := s.timePeer(ctx, b)
	if err != nil {
		return fmt.Sprintf("%s; no figure for PyTorch: %v", figures, err), nil
	}
	return fmt.Sprintf("%s, torch.compile %.6g: %.0f%% of its speed", figures, b.work/peer, 100*peer/own), nil
}

// time gives the median seconds of a run, after some to warm up. Each ends by reading the loss, and so waits for the GPU.
func (s *suite) time(ctx context.Context, b benchmark) (float64, error) {
	p, err := s.open(b.subject, s.target)
	if err != nil {
		return 0, err
	}
	defer p.Close()
	warmUp, runs, batch := s.size(5, 0), s.size(20, 1), noise(p)
	var seconds []float64
	err = p.Run(ctx, s.options, func(ctx context.Context, e *runtime.Engine) (err error) {
		for len(seconds) < warmUp+runs && err == nil {
			var result runtime.StepResult
			start := time.Now()
			if b.loss == "" {
				e.Eval()
				result.Loss, err = e.Forward(ctx, batch)
			} else {
				result, err = e.TrainBatch(ctx, func(int) runtime.Batch { return batch })
			}
			if seconds = append(seconds, time.Since(start).Seconds()); result.Skipped || math.IsNaN(result.Loss) {
				return errors.New("the results are not finite")
			}
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return slices.Sorted(slices.Values(seconds[warmUp:]))[runs/2], nil
}

// peerTime bounds PyTorch's compiling and running, so that the whole check stays within ten minutes.
const peerTime = 3 * time.Minute

func (s *suite) timePeer(ctx context.Context, b benchmark) (float64, error) {
	if s.python == "" {
		return 0, errors.New("it was left out")
	}
	ctx, cancel := context.WithTimeout(ctx, peerTime)
	defer cancel()
	command := exec.CommandContext(ctx, s.python, append([]string{filepath.Join(s.home, peerFile)}, strings.Fields(fmt.Sprintln(b.peer...))...)...)
	var complaints strings.Builder
	command.Stderr, command.WaitDelay = &complaints, time.Second
	out, err := command.Output()
	switch lines := strings.Split(strings.TrimSpace(complaints.String()), "\n"); {
	case ctx.Err() != nil:
		return 0, fmt.Errorf("it took over %v", peerTime)
	case err != nil:
		return 0, fmt.Errorf("%s (%w; -python names another Python)", lines[len(lines)-1], err)
	}
	return strconv.ParseFloat(strings.TrimSpace(string(out)), 64)
}
