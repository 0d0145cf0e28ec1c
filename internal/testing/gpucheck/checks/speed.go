package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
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

func (s *suite) gpt2() benchmark {
	c := nn.GPTConfig{Batch: 32, Context: 1024, Vocab: 50257, Width: 768, Heads: 12, Layers: 12}
	if s.tiny {
		c = nn.GPTConfig{Batch: 1, Context: 16, Vocab: 37, Width: 16, Heads: 1, Layers: 1}
	} else if s.target == "sm_89" { // most of those cards have 24 GB
		c.Batch = 8
	}
	b := subject{name: "gpt2", model: transformer(c), loss: passes.CausalLM, must: tma,
		settings: bf16 + "optimizer.params.lr=1e-4 optimizer.params.eps=1e-8 optimizer.params.weight_decay=0.01"}
	return benchmark{b, float64(c.Batch * c.Context), "tokens/s", []any{"gpt", c.Batch, c.Context, c.Vocab, c.Width, c.Heads, c.Layers}}
}

func (s *suite) products() benchmark {
	n, products := s.size(4096, 64), s.size(64, 1)
	b := subject{name: "matmul", model: chain(n, products), settings: bf16, must: tma}
	return benchmark{b, 2 * math.Pow(float64(n), 3) * float64(products) / 1e12, "TFLOP/s", []any{"matmul", n, products}}
}

func (b benchmark) describe(prefix, about string) protocol.Check {
	arguments := strings.TrimSpace(fmt.Sprintln(b.peer...))
	return protocol.Check{Name: prefix + b.name, About: fmt.Sprintf("%s: %s", about, arguments), Benchmark: arguments, Work: b.work, Unit: b.unit}
}

func (s *suite) peerOf(b benchmark) check {
	c := b.describe("torch-", "torch.compile's speed in bf16")
	c.Peer, c.Args = true, strings.Fields(c.Benchmark)
	return check{Check: c, ownOnly: true}
}

func (s *suite) speed(b benchmark) check {
	return check{Check: b.describe("speed-", "speed in bf16"), parts: []part{s.compiled(b.subject, s.target)}, run: func(ctx context.Context) error {
		p, err := s.seeded(b.subject, s.target)
		if err != nil {
			return err
		}
		batch := noise(p.Inputs())
		return protocol.Reserve.InTurn(func() error {
			protocol.Loading.Send("opening the engine")
			return p.RunOnBench(ctx, s.options, func(ctx context.Context, e *runtime.Engine, bench cuda.Bench) error {
				seconds, wrong, err := s.time(ctx, b, e, batch)
				if err != nil {
					return err
				}
				if protocol.Seconds.Send("%g", seconds); b.loss != "" {
					err = s.profile(ctx, p, bench, batch, seconds, !s.older && !b.withoutTMA)
				}
				return errors.Join(wrong, err)
			})
		})
	}}
}

// time gives the median seconds of a run, after some to warm up, as peer.py does. Each ends by reading the loss, and so waits for the GPU.
// It times wrong results too, and says what is wrong with them.
func (s *suite) time(ctx context.Context, b benchmark, e *runtime.Engine, batch runtime.Batch) (median float64, wrong, err error) {
	warmUp, runs := s.size(10, 1), s.size(30, 1)
	var seconds, losses []float64
	for run := range warmUp + runs {
		protocol.Doing.Send("run %d", run+1)
		var result runtime.StepResult
		start := time.Now()
		if b.loss == "" {
			e.Eval()
			result.Loss, err = e.Forward(ctx, batch)
		} else {
			result, err = e.TrainBatch(ctx, func(int) runtime.Batch { return batch })
		}
		if seconds, losses = append(seconds, time.Since(start).Seconds()), append(losses, result.Loss); err != nil {
			return 0, nil, err
		}
		if result.Skipped || math.IsNaN(result.Loss-result.Loss) {
			wrong = errors.New("the results are not finite")
		}
	}
	if first, last := losses[0], losses[len(losses)-1]; b.loss != "" {
		if protocol.Figures.Send("the loss goes from %.4f to %.4f", first, last); last >= first {
			wrong = errors.New("it does not learn its one batch")
		}
	}
	seconds = slices.Sorted(slices.Values(seconds[warmUp:]))
	protocol.Figures.Send("runs took from %.2f to %.2f ms", 1000*seconds[0], 1000*seconds[runs-1])
	return seconds[runs/2], wrong, nil
}
