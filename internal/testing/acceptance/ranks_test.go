package acceptance

import (
	"context"
	"fmt"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// rank is an engine inside a test. Its own methods, like check and must, end the run on an error.
type rank struct {
	*runtime.Engine
	ctx    context.Context
	inputs []program.Tensor
}

// failure carries an error from check to the top of a rank's goroutine.
type failure struct{ error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func drive(ctx context.Context, e *runtime.Engine, inputs []program.Tensor, body func(r rank)) (err error) {
	defer func() {
		switch thrown := recover().(type) {
		case nil:
		case failure:
			err = fmt.Errorf("rank %d: %w", e.Rank(), thrown.error)
		default:
			panic(thrown)
		}
	}()
	body(rank{e, ctx, inputs})
	return nil
}

func tryRun(ctx context.Context, p *dscc.Program, body func(r rank)) error {
	return p.Run(ctx, dscc.RunOptions{Threads: 1, KeepInitialWeights: true}, func(ctx context.Context, e *runtime.Engine) error {
		return drive(ctx, e, p.Inputs(), body)
	})
}

// run calls body on each of p's ranks.
func run(t *testing.T, p *dscc.Program, body func(r rank)) {
	t.Helper()
	if err := tryRun(t.Context(), p, body); err != nil {
		t.Fatal(err)
	}
}

// runThrough is run with something of the test's between each engine and its group.
func runThrough[G collective.Group](t *testing.T, p *dscc.Program, wrap func(collective.Group) G, body func(r rank, group G)) {
	t.Helper()
	members := local.New(p.Settings().Ranks, local.Options{Background: true})
	err := runtime.RunRanks(t.Context(), members, func(ctx context.Context, member collective.Group) error {
		group := wrap(member)
		e, err := p.OpenEngine(ctx, group, dscc.RunOptions{Threads: 1})
		if err != nil {
			return err
		}
		defer e.Close()
		return drive(ctx, e, p.Inputs(), func(r rank) { body(r, group) })
	})
	if err != nil {
		t.Fatal(err)
	}
}

// batch is this rank's share of a step's samples, for one micro-batch. Both count from 0.
func (r rank) batch(step, micro int) runtime.Tensors {
	s := r.Settings()
	return samples(r.inputs, step*s.GlobalBatch()+(r.Replica()*s.Accumulation+micro)*s.MicroBatch, s.MicroBatch)
}

// pass is a forward and a backward pass.
func (r rank) pass(batch runtime.Batch) (loss float64) {
	loss = must(r.Forward(r.ctx, batch))
	check(r.Backward(r.ctx))
	return loss
}

func (r rank) noSync(body func()) {
	check(r.NoSync(func() error {
		body()
		return nil
	}))
}

// passAndStep is one micro-batch, in DeepSpeed's calling pattern.
func (r rank) passAndStep(batch runtime.Batch) runtime.StepResult {
	r.pass(batch)
	return must(r.Step(r.ctx))
}

// callingPattern is a way to take the next optimizer step.
type callingPattern func(r rank) runtime.StepResult

func deepSpeedPattern(r rank) (result runtime.StepResult) {
	step := r.Progress().Steps
	for micro := range r.Settings().Accumulation {
		result = r.passAndStep(r.batch(step, micro))
	}
	return result
}

func paddlePattern(r rank) runtime.StepResult {
	r.noSync(func() {
		for micro := range r.Settings().Accumulation {
			r.pass(r.batch(r.Progress().Steps, micro))
		}
	})
	check(r.AllReduceGradients(r.ctx))
	return must(r.Step(r.ctx))
}

// batches is this replica's share of the next step.
func (r rank) batches() runtime.Batches {
	step := r.Progress().Steps
	return func(micro int) runtime.Batch { return r.batch(step, micro) }
}

func batchPattern(r rank) runtime.StepResult { return must(r.TrainBatch(r.ctx, r.batches())) }

// history is what a rank saw of some steps.
type history struct {
	Losses, Norms []float64
	Weights       dscc.Weights
}

func (r rank) train(steps int, step callingPattern) (h history) {
	for range steps {
		result := step(r)
		h.Losses, h.Norms = append(h.Losses, result.Loss), append(h.Norms, result.GradNorm)
	}
	h.Weights = must(r.Weights(r.ctx))
	return h
}

// agreed runs body on each of p's ranks, which must all return the same bits.
func agreed[T any](t *testing.T, p *dscc.Program, body func(r rank) T) T {
	t.Helper()
	results := make([]T, p.Settings().Ranks)
	run(t, p, func(r rank) { results[r.Rank()] = body(r) })
	for i, result := range results[1:] {
		wantSame(t, fmt.Sprintf("rank %d beside rank 0", i+1), result, results[0])
	}
	return results[0]
}

func train(t *testing.T, p *dscc.Program, steps int, step callingPattern) history {
	t.Helper()
	return agreed(t, p, func(r rank) history { return r.train(steps, step) })
}
