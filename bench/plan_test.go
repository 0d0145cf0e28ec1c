package bench

import (
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

var strategies = []struct{ name, set, target string }{
	{name: "ddp"},
	{name: "legacy_ddp", set: "dscc.ddp_backend=legacy_ddp"},
	{name: "tpu", set: "dscc.tpu=true"},
	{name: "zero1", set: "zero_optimization.stage=1 bf16.enabled=true"},
	{name: "zero2", set: "zero_optimization.stage=2 fp16.enabled=true"},
	{name: "zero3", set: "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=100"},
	{name: "fsdp", set: `dscc.wrap=["*.h.*"] dscc.check_order=true`},
	{name: "shard_grad_op", set: `dscc.wrap=["*.h.*"] dscc.sharding_strategy=SHARD_GRAD_OP dscc.no_sync=true`},
	{name: "hybrid_shard", set: `dscc.wrap=["*.h.*"] dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=2`},
	{name: "slow_mo", set: "dscc.ddp_backend=slow_mo dscc.nprocs_per_node=2 dscc.slowmo_momentum=0.5"},
	{name: "pipeline", set: "pipeline.stages=2 zero_optimization.stage=1"},
	{name: "recompute", set: "dscc.recompute=true optimizer.type=Lamb"},
	{name: "reproducible", set: "dscc.reproducible=true"},
	{name: "fp8", set: "msamp.enabled=true msamp.opt_level=O2 bf16.enabled=true"},
	{name: "offload", set: "zero_optimization.stage=3 zero_optimization.offload_optimizer.device=cpu zero_optimization.offload_param.device=cpu", target: "sm_90a"},
}

// deepModels build a model of so many layers. The perceptron has few ops for each parameter, so any search among parameters shows.
var deepModels = map[string]func(layers int) (*ir.Module, error){
	"gpt": func(layers int) (*ir.Module, error) {
		return nn.GPT(nn.GPTConfig{Batch: 2, Context: 16, Vocab: 64, Width: 16, Heads: 2, Layers: layers})
	},
	"mlp": func(layers int) (*ir.Module, error) {
		return nn.Build(1, func(b *nn.Builder) {
			x := b.Embedding("embed", b.Input("input_ids", ir.I64, 2, 16), 16, 16)
			for i := range layers {
				x = b.ReLU(b.Linear(fmt.Sprint("net.h.", i), x, 16))
			}
			b.Output("logits", x)
		})
	},
}

// BenchmarkPlanDepth shows how much longer it takes to build and plan a model of ten times the layers.
func BenchmarkPlanDepth(b *testing.B) {
	for _, model := range slices.Sorted(maps.Keys(deepModels)) {
		for _, s := range strategies {
			b.Run(model+"/"+s.name, func(b *testing.B) {
				job := dscc.Job{Ranks: 4, Loss: passes.CausalLM, Target: s.target, Set: strings.Fields("gradient_accumulation_steps=2 gradient_clipping=1 " + s.set)}
				plan := func(layers int) time.Duration {
					debug.FreeOSMemory() // so that each starts as a command does, and neither finds pages that the other left
					start := time.Now()
					must(must(dscc.Compile(must(deepModels[model](layers)), job)).Plan())
					return time.Since(start)
				}
				var shallow, deep time.Duration
				for b.Loop() {
					shallow, deep = shallow+plan(150), deep+plan(1500)
				}
				b.ReportMetric(deep.Seconds()/float64(b.N), "s/1500-layers")
				b.ReportMetric(float64(deep)/float64(shallow), "1500/150")
			})
		}
	}
}
