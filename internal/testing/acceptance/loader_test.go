package acceptance

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

func bigram(length int) job {
	return job{Job: dscc.Job{Loss: passes.CausalLM}, define: func(b *nn.Builder, batch int) {
		x := b.Embedding("embed", b.Input("input_ids", ir.I64, batch, length), 16, 8)
		b.Output("logits", b.Linear("head", b.ReLU(b.Linear("hidden", x, 8)), 16))
	}}
}

func sourceOf(t *testing.T, tensors runtime.Tensors) *data.Source {
	path := filepath.Join(t.TempDir(), "data.safetensors")
	check(dscc.Weights(tensors).Save(path))
	source := must(data.Open(path))
	t.Cleanup(func() { check(source.Close()) })
	return source
}

// Two epochs of 19 samples each end in a short batch.
func TestALoaderFeedsALoopAsTrainDoes(t *testing.T) {
	t.Parallel()
	const steps = 6
	j, order := bigram(6).on(2, 2, 2), data.Order{Shuffle: true, Seed: 5}
	source := sourceOf(t, samples(j.compile(t).Inputs(), 0, 19))
	passesOf := func(ctx context.Context, engine *runtime.Engine, loader *data.Loader) {
		for range 2 {
			must(engine.Forward(ctx, loader))
			check(engine.Backward(ctx))
			must(engine.Step(ctx))
		}
	}
	whole := func(ctx context.Context, engine *runtime.Engine, loader *data.Loader) {
		batches := loader.Batches(engine.Progress().Steps)
		must(engine.EvalBatch(ctx, batches))
		must(engine.TrainBatch(ctx, batches))
	}
	for name, c := range map[string]struct {
		job
		step func(context.Context, *runtime.Engine, *data.Loader)
	}{
		"Forward": {j, passesOf}, "TrainBatch": {j, whole}, "a pipeline": {j.inStages(2), whole},
		"a new loader for each step": {j, func(ctx context.Context, engine *runtime.Engine, _ *data.Loader) {
			passesOf(ctx, engine, must(source.Loader(engine, order)))
		}},
	} {
		options := dscc.TrainOptions{Steps: steps}
		options.Seed = order.Seed
		want := must(c.compile(t).Train(t.Context(), source, options)).Weights
		check(c.compile(t).Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
			loader := must(source.Loader(engine, order))
			for range steps {
				c.step(ctx, engine, loader)
			}
			wantSame(t, name, dscc.Weights(must(engine.Weights(ctx))), want)
			return nil
		}))
	}
}

func TestALoaderFollowsTheLengthAndAllocatesNothing(t *testing.T) {
	const full, short = 6, 3
	ids := samples(bigram(full).compile(t).Inputs(), 0, 2)["input_ids"]
	source := sourceOf(t, runtime.Tensors{"input_ids": ids, "attention_mask": ir.TensorOf(ir.TypeOf(ir.I64, 2, full), 1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0)})
	p := must(dscc.Compile(bigram(full).model(), bigram(full).Job, bigram(short).model()))
	defer p.Close()
	check(p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		engine.SetLength(short)
		loader := must(source.Loader(engine, data.Order{}))
		want := must(engine.EvalBatch(ctx, loader.Batches(0)))
		wantSame(t, "the lengths", []int{loader.FitLength(engine, 1), loader.FitLength(engine, 0)}, []int{full, short})
		wantSame(t, "the loss at the shorter length", must(engine.EvalBatch(ctx, loader.Batches(0))), want)

		step := 0
		wantSame(t, "allocations in a step", testing.AllocsPerRun(10, func() {
			loader.FitLength(engine, step)
			must(engine.TrainBatch(ctx, loader.Batches(step)))
			step++
		}), 0)

		other := bigram(full + 1).compile(t).Inputs()
		if _, err := loader.Fill(other, make([][]byte, len(other))); !errors.Is(err, dscc.ErrBadInput) {
			t.Errorf("filling the inputs of another program gave %v", err)
		}
		return nil
	}))
}
