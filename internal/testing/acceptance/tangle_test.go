package acceptance

// Pipelines of random models, whose layers share weights and results in every direction.

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// tangle is a random model in a random pipeline, and the same job without one. Any layer may reuse an earlier
// one's weight, bias or result, and some of those uses have no gradient.
func tangle(seed int, precisions ...string) (whole, cut job) {
	const layers, width = 6, 3
	whole = job{Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
		random := rand.New(rand.NewPCG(uint64(seed), 2))
		oneIn := func(n int) bool { return random.IntN(n) == 0 }
		declared := map[string][]string{}
		param := func(layer, kind string, shape ...int) *ir.Value {
			if earlier := declared[kind]; earlier != nil && oneIn(2) {
				return b.Shared(earlier[random.IntN(len(earlier))])
			}
			declared[kind] = append(declared[kind], layer+"."+kind)
			return b.Param(kind, nn.Uniform(1), shape...)
		}
		results := []*ir.Value{b.Input("x", ir.F32, batch, width)}
		for i := range layers {
			layer := fmt.Sprint("layers.", i)
			b.In(layer, func() {
				x, skip := results[i], results[random.IntN(i+1)]
				weight := param(layer, "weight", width, width)
				if oneIn(3) {
					weight = b.SwapAxes(weight, 0, 1)
				}
				if oneIn(6) {
					x = b.Op(ir.OpDetach, x)
				}
				y := b.Op(ir.OpTanh, b.Add(b.MatMul(x, weight), param(layer, "bias", width)))
				if oneIn(3) {
					y = b.Add(y, skip)
				}
				results = append(results, y)
			})
		}
		b.Output("y", b.Mul(results[layers], b.Param("gain", nn.Constant(1)))) // so that something is always trained
	}}
	random := rand.New(rand.NewPCG(uint64(seed), 3))
	whole = whole.on(1+random.IntN(3), 1+random.IntN(3), 2).with(
		precisions[random.IntN(len(precisions))], zero(random.IntN(3)), bucketOf(1<<random.IntN(6)), "optimizer.params.lr=0.01")
	if random.IntN(3) == 0 {
		whole.Freeze = []string{"layers.0.*"}
	}
	return whole, whole.inStages(2 + random.IntN(layers-1)).with("pipeline.partition=uniform")
}

// Compiling includes the proof that the stages cannot deadlock.
func TestAnyTangleCompiles(t *testing.T) {
	t.Parallel()
	for seed := range *draws {
		_, cut := tangle(seed, "", fp16, fp8(2), fp16+" "+fp8(1))
		if p, err := cut.tryCompile(); err != nil {
			t.Errorf("seed %d, %d ranks with %q: %v", seed, cut.Ranks, cut.Set, err)
		} else {
			p.Close()
		}
	}
}

func TestAnyTangleTrainsAsItDoesWhole(t *testing.T) {
	t.Parallel()
	for seed := range *draws / 4 {
		subtest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			whole, cut := tangle(seed, "gradient_clipping=0.1", sgd)
			wantNear(t, fmt.Sprintf("%d ranks with %q", cut.Ranks, cut.Set), train(t, cut.compile(t), 2, batchPattern), train(t, whole.compile(t), 2, batchPattern))
		})
	}
}
