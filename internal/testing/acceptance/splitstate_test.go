package acceptance

// The state of parameters that are split, under each strategy and optimizer.

import (
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

const twoTensorRanks = "tensor_parallel.autotp_size=2"

// unevenMLP has a norm, which stays whole, and a hidden layer that two ranks cannot split evenly.
var unevenMLP = job{Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
	x := b.LayerNorm("norm", b.Input("x", ir.F32, batch, 4, 6))
	b.Output("y", b.Linear("down", b.Op(ir.OpTanh, b.Linear("up", x, 15)), 6))
}}

// Each step reduces, adds to what was reduced, and reduces again. Clipping and LAMB need the norms of whole parameters,
// and with no ε, padding must not turn to NaN.
func TestSplitStateTrainsAsOneRankDoes(t *testing.T) {
	t.Parallel()
	j := unevenMLP.with("optimizer.type=Lamb optimizer.params.lr=0.05 optimizer.params.eps=0 gradient_clipping=0.1",
		"optimizer.params.weight_decay=0.1 dscc.no_decay=true")
	reopening := func(r rank) (h history) {
		for step := range 2 {
			for micro := range r.Settings().Accumulation {
				r.noSync(func() { r.pass(r.batch(step, micro)) })
				check(r.AllReduceGradients(r.ctx))
			}
			h.Norms = append(h.Norms, must(r.Gradient(r.ctx, "up.weight")).Floats()...)
			result := must(r.Step(r.ctx))
			h.Losses, h.Norms = append(h.Losses, result.Loss), append(h.Norms, result.GradNorm)
		}
		h.Weights = must(r.Weights(r.ctx))
		return h
	}
	want := agreed(t, j.on(1, 2, 4).compile(t), reopening)
	for name, split := range map[string]job{
		"DDP, predivided":      j.on(4, 2, 2).with(twoTensorRanks, "prescale_gradients=true"),
		"ZeRO 1 over sequence": j.on(4, 2, 4).with(twoTensorRanks, "sequence_parallel_size=2", zero(1)),
		"hybrid FSDP":          j.on(8, 2, 1).with(twoTensorRanks, "dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=4 dscc.wrap=up dscc.no_sync=true"),
	} {
		subtest(t, name, func(t *testing.T) {
			wantNear(t, "beside one rank", agreed(t, split.compile(t), reopening), want)
		})
	}
}

// With one expert on each rank, its gradient meets no collective, and so nothing may be divided ahead of one.
func TestPredividingLeavesAnUnreducedGradientRight(t *testing.T) {
	t.Parallel()
	j := routed(func(b *nn.Builder, x, _, keys *ir.Value) *ir.Value {
		return b.GroupedMatMul(ir.Rows, x, b.Param("w", nn.Normal(1), 2, 4, 4), b.GroupEnds(keys, 2))
	}).on(2, 1, 4).with(sgd, "prescale_gradients=true")
	wantNear(t, "beside data parallelism", train(t, j.with(expertRanks(2)).compile(t), 2, batchPattern), train(t, j.compile(t), 2, batchPattern))
}
