package golden

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// languageModel has what passes must remember: tied weights, blocks, dropout, a buffer, and an index that only the program can check.
func languageModel(t *testing.T, length int, norm bool) *ir.Module {
	m, err := nn.Build(1, func(b *nn.Builder) {
		ids := b.Input("ids", ir.I64, 2, length)
		x := b.Add(b.Embedding("wte", ids, 16, 8), b.Embedding("shifted", b.Add(ids, b.Like(ids, 1)), 17, 8))
		for _, block := range []string{"h.0", "h.1"} {
			b.In(block, func() { x = b.Add(x, b.Dropout(b.GELU(b.Linear("fc", b.LayerNorm("ln", x), 8)), 0.1)) })
		}
		if norm {
			x = b.SwapAxes(b.BatchNorm("norm", b.SwapAxes(x, 1, 2)), 1, 2)
		}
		b.Output("logits", b.Linear("head", x, 16, nn.NoBias(), nn.Tie("wte.weight")))
	})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// A module is a pass's whole input: nothing that a later pass needs is kept beside it.
func TestEveryDumpCompilesToTheSameProgram(t *testing.T) {
	for name, c := range map[string]struct {
		set, target string
		lengths     bool
	}{
		"ddp":          {set: "dscc.broadcast_buffers=true dscc.recompute=true fp16.enabled=true"},
		"legacy":       {set: "dscc.ddp_backend=legacy_ddp dscc.bucket_cap_mb=0.0003 dscc.amp_level=O1"},
		"zero1":        {set: "zero_optimization.stage=1 bf16.enabled=true", lengths: true},
		"zero3":        {set: "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=8"},
		"fsdp":         {set: `dscc.sharding_strategy=SHARD_GRAD_OP dscc.wrap=["h.*"] dscc.check_order=true dscc.no_sync=true`, lengths: true},
		"hybrid":       {set: "dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=2"},
		"slowmo":       {set: "dscc.ddp_backend=slow_mo dscc.nprocs_per_node=2 dscc.slowmo_momentum=0.5 dscc.slowmo_algorithm=SGP"},
		"pipeline":     {set: "pipeline.stages=2 zero_optimization.stage=1 dscc.recompute=true bf16.enabled=true"},
		"reproducible": {set: "pipeline.stages=2 dscc.reproducible=true"},
		"fp8":          {set: "msamp.enabled=true msamp.opt_level=O2 bf16.enabled=true", target: "sm_90a"},
		"zero-offload": {set: "zero_optimization.stage=2 zero_optimization.offload_optimizer.device=cpu", target: "sm_80"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := &archive{T: t}
			settings, err := config.Load("", config.Options{Ranks: 4, DefaultMicroBatch: 2, Set: strings.Fields("gradient_accumulation_steps=2 " + c.set)})
			a.check(err)
			job := passes.Job{Strategy: settings.Strategy(), Loss: passes.CausalLM, Target: target.AVX2, Freeze: []string{"h.0.ln.*"}}
			if c.target != "" {
				job.Target, err = target.Parse(c.target)
				a.check(err)
			}
			m := languageModel(t, 4, !settings.Reproducible.On)
			if c.lengths {
				a.check(passes.AddLength(m, languageModel(t, 2, true)))
			}
			result := func(m *ir.Module, p *program.Program, err error) string {
				a.check(err)
				text, err := json.MarshalIndent(p, "", " ")
				a.check(err)
				return m.Outline() + string(text)
			}
			var dumps []string
			dumping := job
			dumping.After = func(_ string, m *ir.Module) { dumps = append(dumps, m.Outline()) }
			p, err := passes.Run(m, dumping)
			want, names := result(m, p, err), passes.Names()
			for i, dump := range dumps[:len(dumps)-1] {
				resumed := a.parse(dump)
				p, err := passes.RunOnly(resumed, job, names[i+1:]...)
				if got := result(resumed, p, err); got != want {
					t.Fatalf("after %s (-straight +resumed):\n%s", names[i], cmp.Diff(want, got))
				}
			}
		})
	}
}
