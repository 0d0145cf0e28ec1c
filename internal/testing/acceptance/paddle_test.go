package acceptance

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/runtime"
)

// This follows Paddle's test/collective/fleet/dist_amp_base.py, at its size.

const (
	paddleWidth   = 1000
	paddleBatch   = 100
	paddleBatches = 2 // for each rank
	paddleEpochs  = 2
)

var paddleMLP = job{define: func(b *nn.Builder, batch int) {
	x := b.Input("x", ir.F32, batch, paddleWidth)
	x = b.Linear("linear1", x, paddleWidth)
	x = b.Linear("linear2", x, paddleWidth)
	x = b.ReLU(b.Linear("linear3", x, 10))
	b.Output("loss", b.Reshape(b.Mean(x, 0, 1)))
}}.with(bf16, "optimizer.type=AdamW optimizer.params.lr=1e-5 optimizer.params.weight_decay=1e-5 gradient_clipping=1",
	`dscc.custom_white_list=["matmul_v2","elementwise_add","relu"]`)

type paddleRun struct {
	Losses  [2][]float64 // of each rank's micro-batches
	Masters dscc.Weights
}

func trainPaddle(t *testing.T, j job, start dscc.Weights) (result paddleRun) {
	p := j.compile(t)
	check(p.SetWeights(start))
	run(t, p, func(r rank) {
		random, batches := rand.New(rand.NewPCG(2021, uint64(r.Rank()))), make([]runtime.Tensors, paddleBatches)
		for i := range batches {
			x := ir.NewTensor(ir.TypeOf(ir.F32, paddleBatch, paddleWidth))
			for k := range x.Size() {
				x.SetFloat(k, float64(random.Float32()))
			}
			batches[i] = runtime.Tensors{"x": x}
		}
		losses := &result.Losses[r.Rank()]
		for i, batch := range slices.Repeat(batches, paddleEpochs) {
			r.noSync(func() { *losses = append(*losses, r.pass(batch)) })
			if (i+1)%j.accumulation == 0 {
				check(r.AllReduceGradients(r.ctx))
				must(r.Step(r.ctx))
			}
		}
		wantSame(t, "updates", r.Progress().Updates, paddleBatches*paddleEpochs/j.accumulation)
		if masters := must(r.Weights(r.ctx)); r.Rank() == 0 {
			result.Masters = masters
		}
	})
	return result
}

func TestO1IsBitEqualToO2WithMainGrad(t *testing.T) {
	t.Parallel()
	start := dscc.Weights{}
	for _, p := range paddleMLP.model().WithRole(ir.Param) {
		start[p.Name] = must(ir.ReadAll(p.Init)).Convert(ir.BF16).Convert(ir.F32)
	}
	for _, accumulation := range []int{1, 2} {
		subtest(t, fmt.Sprint("accumulation ", accumulation), func(t *testing.T) {
			j := paddleMLP.on(2, accumulation, paddleBatch)
			o1 := trainPaddle(t, j.with("dscc.amp_level=O1"), start)
			o2 := trainPaddle(t, j.with("dscc.amp_level=O2 dscc.main_grad=true"), start)
			wantSame(t, "O2's losses beside O1's", o2.Losses, o1.Losses)
			for name, first := range start {
				master := o2.Masters[name]
				if !master.Equal(o1.Masters[name]) {
					t.Errorf("O2's master of %s is not O1's parameter", name)
				}
				if master.Equal(first) || master.Equal(master.Convert(ir.BF16).Convert(ir.F32)) {
					t.Errorf("%s has not moved, or is no float32 master", name)
				}
			}
			if accumulation > 1 {
				if rounded := trainPaddle(t, j.with("dscc.amp_level=O2 dscc.main_grad=false"), start); rounded.Masters["linear1.weight"].Equal(o1.Masters["linear1.weight"]) {
					t.Error("O2 without main_grad equals O1 too, so the comparison shows nothing")
				}
			}
		})
	}
}
