package acceptance

// Experts that are shared out over ranks.

import (
	"fmt"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func expertRanks(n int) string {
	return fmt.Sprint("expert_parallel.enabled=true expert_parallel.autoep_size=", n)
}

// The routers start at zero, so in the first step every token takes the first two experts, which fills all the room of their ranks.
func TestExpertParallelismTrainsAsDataParallelismDoes(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fields string
		job    job
	}{
		"five experts on two ranks": {`"model_type": "mixtral", "num_local_experts": 5`,
			job{Job: dscc.Job{Ranks: 2, Freeze: []string{"*.experts.3.w2.weight"}}}.with(zero(3))},
		"one expert on each rank": {`"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6`,
			job{Job: dscc.Job{Ranks: 3}}.with(`dscc.recompute=["*.layers.*"]`)},
	} {
		subtest(t, name, func(t *testing.T) {
			trained := func(j job) history {
				m := mixture(t, 2, c.fields+`, "output_router_logits": true, "router_aux_loss_coef": 0.5`)
				for _, p := range m.WithRole(ir.Param) {
					if strings.HasSuffix(p.Name, ".gate.weight") {
						p.Init = ir.NewTensor(p.Type)
					}
				}
				j.Loss = passes.CausalLM
				p := must(dscc.Compile(m, j.with(sgd, "train_micro_batch_size_per_gpu=2 gradient_accumulation_steps=1").Job))
				defer p.Close()
				return agreed(t, p, func(r rank) history {
					h := r.train(3, batchPattern)
					short := r.passAndStep(samples(r.inputs, 2*r.Rank(), 2-r.Rank())) // a third rank has no sample, and still has an expert
					h.Losses, h.Weights = append(h.Losses, short.Loss), must(r.Weights(r.ctx))
					return h
				})
			}
			wantNear(t, "beside data parallelism", trained(c.job.with(expertRanks(c.job.Ranks))), trained(c.job))
		})
	}
}

// Between its products this model has what can go along with the rows, what cannot, and what makes NaN of a spare row.
func TestExpertParallelismKeepsTheMeaningOfAnyOpOnSortedRows(t *testing.T) {
	t.Parallel()
	j := routed(func(b *nn.Builder, x, _, keys *ir.Value) *ir.Value {
		experts := func(name string, x *ir.Value) *ir.Value {
			return b.GroupedMatMul(ir.Rows, x, b.Param(name, nn.Normal(1), 2, 4, 4), b.GroupEnds(keys, 2))
		}
		x = experts("a", x)
		x = b.Mul(b.Div(x, b.Op(ir.OpSqrt, b.Sum(b.Mul(x, x), 1))), b.Param("gain", nn.Normal(1), 4))
		x = b.Add(experts("b", x), b.Gather(b.Param("bias", nn.Normal(1), 2, 4), b.Permute(keys, keys, 2)))
		x = experts("c", b.Softmax(x))
		return experts("d", b.Dropout(b.Sub(x, b.Mean(x, 0)), 0.25))
	}).on(4, 2, 4).with(sgd, zero(2))
	wantNear(t, "beside data parallelism", train(t, j.with(expertRanks(2)).compile(t), 3, batchPattern), train(t, j.compile(t), 3, batchPattern))
}

func TestSpareRoomIsNotPaidForInEachLayer(t *testing.T) {
	t.Parallel()
	perLayer := func(settings string) int {
		var sizes [2]int
		for i := range sizes {
			m := mixture(t, 64, fmt.Sprint(`"model_type": "mixtral", "num_local_experts": 16, "intermediate_size": 32, "num_hidden_layers": `, 2+2*i))
			p := must(dscc.Compile(m, job{Job: dscc.Job{Ranks: 8, Loss: passes.CausalLM}}.with("train_micro_batch_size_per_gpu=64", settings).Job))
			plan := must(p.Plan())
			sizes[i] = plan.PeakBytes - plan.StateBytes
			p.Close()
		}
		return (sizes[1] - sizes[0]) / 2
	}
	if split, whole := perLayer(expertRanks(8)), perLayer(""); split > whole {
		t.Errorf("a layer adds %d bytes to the activations, and %d without expert parallelism", split, whole)
	}
}
