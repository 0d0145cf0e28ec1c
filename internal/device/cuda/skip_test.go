//go:build cuda

package cuda_test

import (
	"context"
	"math"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// The host decides to skip, and the buffers are on the GPU.
func TestAnOffloadedUpdateRollsBuffersBack(t *testing.T) {
	model := must(nn.Build(1, func(b *nn.Builder) {
		b.Output("y", b.BatchNorm("norm", b.Linear("fc", b.Input("x", ir.F32, 2, 1), 1)))
	}))
	p := must(dscc.Compile(model, dscc.Job{Device: dscc.CUDA, Loss: passes.MSE, Set: strings.Fields(zero3 + optimizer + weights)}))
	defer p.Close()
	err := p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		for _, x := range []float64{1, 1e30, math.NaN(), 3} {
			before, column := must(e.Snapshot(ctx)).State, ir.TensorOf(ir.TypeOf(ir.F32, 2, 1), 2, x)
			result := must(e.TrainBatch(ctx, func(int) runtime.Batch { return runtime.Tensors{"x": column, "labels": ir.NewTensor(column.Type)} }))
			after, variance := must(e.Snapshot(ctx)).State, runtime.Key{Role: ir.Buffer, Name: "norm.running_var"}
			if ordinary := x < 10; result.Skipped == ordinary || cmp.Equal(after[variance], before[variance]) == ordinary {
				t.Errorf("with a sample of %g the step is %+v, and the variance goes from %v to %v", x, result, before[variance].Floats(), after[variance].Floats())
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
