//go:build cuda

package cuda_test

import (
	"context"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// hashAfter goes on from any checkpoint in dir up to a step, saves another, and returns the hash of the weights.
func hashAfter(t *testing.T, p *dscc.Program, dir string, steps int) (hash string) {
	t.Helper()
	err := p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		must(e.Resume(ctx, dir))
		for e.Progress().Steps < steps {
			must(e.TrainBatch(ctx, func(micro int) runtime.Batch {
				tokens, place := ir.NewTensor(ir.TypeOf(ir.I64, small.Batch, small.Context)), e.Replica()*e.Settings().Accumulation+micro
				for i := range tokens.Size() {
					tokens.SetInt(i, int64((i*i+7*place+11*e.Progress().Steps)%small.Vocab))
				}
				return runtime.Tensors{"input_ids": tokens}
			}))
		}
		must(e.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{}))
		if sum := must(e.SaveWeights(ctx, "", nil)); e.Rank() == 0 {
			hash = sum
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return hash
}

func TestAReproducibleJobMovesBetweenPlans(t *testing.T) {
	const job = bf16 + "dscc.reproducible=true gradient_accumulation_steps="
	want, dir := hashAfter(t, compile(t, dscc.CUDA, 1, job+"3"), t.TempDir(), 3), t.TempDir()
	hashAfter(t, compile(t, dscc.CUDA, 3, job+"1 "+zero3), dir, 1)
	hashAfter(t, compile(t, dscc.CUDA, 1, job+"3 zero_optimization.stage=1 "+optimizer), dir, 2)
	if got := hashAfter(t, compile(t, dscc.CUDA, 2, job+"3 pipeline.stages=2"), dir, 3); got != want {
		t.Errorf("a step each under ZeRO-3, offload and a pipeline gives %s, and one GPU %s", got, want)
	}
}
