package driver

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// compileRegression compiles one dense layer, of so many rows, inputs and outputs.
func compileRegression(t *testing.T, job Job, size int) *Program {
	t.Helper()
	m, err := nn.Build(1, func(b *nn.Builder) { b.Output("y", b.Linear("fc", b.Input("x", ir.F32, size, size), size)) })
	check(t, err)
	job.Loss = passes.MSE
	p, err := Compile(m, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

// trainedBytes is the weights after a few steps, in which each rank has data of its own.
func trainedBytes(t *testing.T, p *Program) []byte {
	t.Helper()
	check(t, p.Run(t.Context(), RunOptions{Threads: 2}, func(ctx context.Context, e *runtime.Engine) error {
		batch, numbers := runtime.Tensors{}, rand.New(rand.NewPCG(1, uint64(e.Rank())))
		for _, in := range e.Inputs() {
			batch[in.Name] = ir.NewTensor(in.Type)
			for i := range in.Size() {
				batch[in.Name].SetFloat(i, numbers.NormFloat64())
			}
		}
		for range 3 {
			if _, err := e.TrainBatch(ctx, func(int) runtime.Batch { return batch }); err != nil {
				return err
			}
		}
		return nil
	}))
	w := weightsOf(p)
	return append(w["fc.weight"].Data, w["fc.bias"].Data...)
}

func TestCommonStateChangesNoBit(t *testing.T) {
	const size = 70
	for _, setting := range []string{"gradient_clipping=0.1", "bf16.enabled=true", "fp16.enabled=true"} {
		job := Job{Ranks: 3, Set: []string{setting, "fp16.initial_scale_power=4"}}
		joint, apart := compileRegression(t, job, size), compileRegression(t, job, size)
		if weightsAndMoments := 3 * 4 * size * size; joint.layout.CommonBytes < weightsAndMoments {
			t.Errorf("with %s, %d bytes are common, and not %d", setting, joint.layout.CommonBytes, weightsAndMoments)
		}
		apart.layout.CommonBytes = 0
		before := bytes.Clone(weightsOf(joint)["fc.weight"].Data)
		if got := trainedBytes(t, joint); !bytes.Equal(got, trainedBytes(t, apart)) || bytes.HasPrefix(got, before) {
			t.Errorf("with %s, the weights in a joint arena differ from the others, or did not move", setting)
		}
	}
	if p := compileRegression(t, Job{Ranks: 3, Set: []string{"zero_optimization.stage=1"}}, size); p.layout.CommonBytes != 0 {
		t.Errorf("sharded state has %d common bytes", p.layout.CommonBytes)
	}
}
