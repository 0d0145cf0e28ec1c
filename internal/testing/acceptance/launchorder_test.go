package acceptance

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// Each set of stages that shares a weight is a group. Compiling for a GPU proves that they all sum in one global order.
func TestStagesThatShareSeveralWeightsSumThemInOneOrder(t *testing.T) {
	t.Parallel()
	const layers, weights = 12, 4
	for seed := range uint64(8) {
		numbers := rand.New(rand.NewPCG(seed, 1))
		model := must(nn.Build(1, func(b *nn.Builder) {
			x, first := b.Input("x", ir.F32, 2, 4), map[int]string{}
			for i := range layers {
				name, w := fmt.Sprint("fc", i), numbers.IntN(weights)
				if first[w] == "" {
					x, first[w] = b.Linear(name, x, 4), name+".weight"
				} else {
					x = b.Linear(name, x, 4, nn.Tie(first[w]))
				}
			}
			b.Output("y", x)
		}))
		settings := []string{"pipeline.stages=4", "gradient_accumulation_steps=4", fmt.Sprint("zero_optimization.stage=", seed%2)}
		p, err := dscc.Compile(model, dscc.Job{Target: "sm_80", Ranks: 8, Loss: passes.MSE, Set: settings})
		if err != nil {
			t.Errorf("seed %d: %v", seed, err)
			continue
		}
		p.Close()
	}
}
