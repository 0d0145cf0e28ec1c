package acceptance

import (
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func compileGPT(t *testing.T, c nn.GPTConfig, ranks int, settings ...string) *dscc.Program {
	t.Helper()
	p, err := dscc.Compile(must(nn.GPT(c)), job{Job: dscc.Job{Ranks: ranks, Loss: passes.CausalLM}}.with(settings...).Job)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.Close() })
	return p
}

func TestRecomputationChangesNoBit(t *testing.T) {
	small := nn.GPTConfig{Batch: 2, Context: 24, Vocab: 19, Width: 40, Heads: 2, Layers: 2, Dropout: 0.25}
	for name, c := range map[string]struct{ settings, recompute string }{
		"blocks":     {"", "activation_checkpointing.partition_activations=true"},
		"submodules": {"", `dscc.recompute=["*.mlp","*.0.attn","*.ln_f"]`},
		"bf16 FSDP":  {bf16 + " dscc.wrap=transformer.h.*", "dscc.recompute=transformer.h.*"},
	} {
		subtest(t, name, func(t *testing.T) {
			kept, repeated := compileGPT(t, small, 2, c.settings), compileGPT(t, small, 2, c.settings, c.recompute)
			wantSame(t, "training", train(t, repeated, 3, deepSpeedPattern), train(t, kept, 3, deepSpeedPattern))
			if with, without := must(repeated.Plan()).Launches, must(kept.Plan()).Launches; with <= without {
				t.Errorf("a step has %d launches with recomputation, and %d without", with, without)
			}
		})
	}
}

func TestRecomputationSavesMemory(t *testing.T) {
	t.Parallel()
	deep := nn.GPTConfig{Batch: 2, Context: 64, Vocab: 1024, Width: 96, Heads: 4, Layers: 12, Dropout: 0.1}
	peak := func(settings ...string) int { return must(compileGPT(t, deep, 8, settings...).Plan()).PeakBytes }
	const fullShard, recompute = "dscc.wrap=transformer.h.*", "dscc.recompute=true"
	ddp, recomputed, sharded, both := peak(), peak(recompute), peak(fullShard), peak(fullShard, recompute)
	if recomputed >= ddp || both >= sharded || both*100 >= ddp*40 {
		t.Errorf("peak bytes: DDP %d, with recomputation %d; FULL_SHARD %d, with recomputation %d, which must be under 40%% of DDP's",
			ddp, recomputed, sharded, both)
	}
}

// The online softmax rounds otherwise than two sweeps do, so it must be used whatever comes after the attention.
func TestRecomputedAttentionHasTheSameBitsBeforeAnyOp(t *testing.T) {
	const length, width, vocabulary = 150, 8, 19
	for name, after := range map[string]func(b *nn.Builder, y *ir.Value) *ir.Value{
		"a reduction": func(b *nn.Builder, y *ir.Value) *ir.Value { return b.Sum(y, -1) },
		"another matmul": func(b *nn.Builder, y *ir.Value) *ir.Value {
			return b.Add(y, b.Linear("side", b.Param("p", nn.Normal(1), 2, length, 3), width))
		},
		"a frozen projection": func(b *nn.Builder, y *ir.Value) *ir.Value { return b.Linear("out", y, width, nn.Frozen(ir.F32)) },
	} {
		subtest(t, name, func(t *testing.T) {
			compile := func(settings ...string) *dscc.Program {
				m := must(nn.Build(1, func(b *nn.Builder) {
					x := b.Embedding("embed", b.Input("input_ids", ir.I64, 2, length), vocabulary, width)
					x = b.Add(x, b.Param("positions", nn.Normal(1), length, width))
					b.In("attn", func() {
						q, k, v := b.Linear("q", x, width), b.Linear("k", x, width), b.Linear("v", x, width)
						x = after(b, b.Attention(q, k, v, nil, ir.Attrs{Scale: 1, Causal: true}))
					})
					b.Output("logits", b.Linear("head", x, vocabulary))
				}))
				p := must(dscc.Compile(m, job{Job: dscc.Job{Ranks: 1, Loss: passes.CausalLM}}.with(settings...).Job))
				t.Cleanup(func() { p.Close() })
				return p
			}
			wantSame(t, "training", train(t, compile("dscc.recompute=attn"), 3, deepSpeedPattern), train(t, compile(), 3, deepSpeedPattern))
		})
	}
}
