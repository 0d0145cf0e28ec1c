package meshes

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// onEachRank runs body with the engines of a draw, and the batch of one sample that each chooses.
func onEachRank(t *testing.T, choices string, body func(ctx context.Context, e *runtime.Engine, sample func(int) runtime.Batch)) error {
	return ir.Try(func() {
		d := parseDraw(choices)
		m, loss := d.model(t.TempDir())
		p := must(dscc.Compile(m, d.onMesh(loss)))
		defer p.Close()
		check(p.Run(t.Context(), dscc.RunOptions{Threads: 1}, func(ctx context.Context, e *runtime.Engine) error {
			return ir.Try(func() { body(ctx, e, func(i int) runtime.Batch { return samples(p.Inputs(), i, 1, false) }) })
		}))
	})
}

func TestTheRanksOfAReplicaMustTakeTheSameBatches(t *testing.T) {
	t.Parallel()
	for _, mesh := range []string{"tensor=2 data=2", "sequence=2 stages=2"} {
		err := onEachRank(t, mesh, func(ctx context.Context, e *runtime.Engine, sample func(int) runtime.Batch) {
			must(e.TrainBatch(ctx, func(int) runtime.Batch { return sample(e.Rank()) }))
		})
		if !errors.Is(err, dscc.ErrBadInput) || !strings.Contains(err.Error(), "ranks 0 and 1") {
			t.Errorf("%s: got %v", mesh, err)
		}
	}
}

func TestTheLocalGradientsOfASplitModelAddUpToItsGradient(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	sums, gradients := map[string][]float64{}, map[string]*ir.Tensor{}
	err := onEachRank(t, "tensor=3 data=2 zero=1 key_heads=4 inner=7 vocabulary=11", func(ctx context.Context, e *runtime.Engine, sample func(int) runtime.Batch) {
		check(e.NoSync(func() error {
			must(e.Forward(ctx, sample(e.Replica())))
			return e.Backward(ctx)
		}))
		for _, name := range e.Names(ir.Grad) {
			own := must(e.LocalGradient(name))
			mu.Lock()
			if sums[name] == nil {
				sums[name] = make([]float64, own.Size())
			}
			for i, x := range own.Floats() {
				sums[name][i] += x / 2 * 6 / 5 // two replicas, whose passes divide by 6 positions, of which 5 have a label
			}
			mu.Unlock()
		}
		check(e.AllReduceGradients(ctx))
		for _, name := range e.Names(ir.Grad) {
			if g := must(e.Gradient(ctx, name)); e.Rank() == 0 {
				gradients[name] = g
			}
		}
	})
	if err != nil || len(gradients) == 0 {
		t.Fatal(err)
	}
	for name, want := range gradients {
		if miss, size := distance(ir.TensorOf(want.Type, sums[name]...), want), distance(want, ir.NewTensor(want.Type)); !(miss <= 1e-5*size) || size == 0 {
			t.Errorf("%s: the ranks' parts are off by %g of %g", name, miss, size)
		}
	}
}
