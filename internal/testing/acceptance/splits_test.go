package acceptance

// What tensor and sequence parallelism split, and what that costs. That they train as one rank does is tested on random models.

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// decoderPlan plans a causal model, from some fields of its config, on one replica.
func decoderPlan(t *testing.T, fields string, batch, length, ranks int, settings ...string) *dscc.Plan {
	dir := t.TempDir()
	check(os.WriteFile(filepath.Join(dir, "config.json"), []byte("{"+fields+"}"), 0o666))
	m := must(must(hf.Open(dir)).Build(hf.Options{Batch: batch, Length: length}))
	j := job{Job: dscc.Job{Ranks: ranks, Loss: passes.CausalLM, LossOnly: true}}
	p := must(dscc.Compile(m, j.with(fmt.Sprint("train_micro_batch_size_per_gpu=", batch), strings.Join(settings, " ")).Job))
	defer p.Close()
	return must(p.Plan())
}

// With its norms split by token, a layer of Megatron's has 2 all-gathers and 2 reduce-scatters forward, and 4 and 2 backward.
func TestATensorParallelLayerHasMegatronsCollectives(t *testing.T) {
	t.Parallel()
	const small = `"vocab_size": 100, "hidden_size": 96, "intermediate_size": 200, "num_attention_heads": 6, `
	for name, c := range map[string]struct {
		fields, settings string
		batch, ranks     int
	}{
		"grouped heads":                  {small + `"model_type": "llama", "num_key_value_heads": 2`, bf16, 1, 2},
		"fewer groups than ranks":        {small + `"model_type": "llama", "num_key_value_heads": 2`, "", 3, 3},
		"an adapter":                     {small + `"model_type": "llama", "num_key_value_heads": 2`, bf16 + " dscc.lora.r=4", 2, 2},
		"fused projections, in groups":   {small + `"model_type": "phi3", "num_key_value_heads": 2, "pad_token_id": 0`, bf16, 2, 2},
		"fused by head":                  {small + `"model_type": "gpt_neox"`, "", 1, 3},
		"dropout, and nothing that fits": {`"model_type": "gpt2", "vocab_size": 101, "n_embd": 40, "n_head": 5`, "", 1, 3},
	} {
		subtest(t, name, func(t *testing.T) {
			var calls [2]map[collective.Kind]int
			for i := range calls {
				fields := fmt.Sprintf(`%s, "num_hidden_layers": %d`, c.fields, i+2)
				calls[i] = map[collective.Kind]int{}
				for kind, traffic := range decoderPlan(t, fields, c.batch, 8, c.ranks, fmt.Sprint("tensor_parallel.autotp_size=", c.ranks), c.settings).Collectives {
					calls[i][kind] = traffic.Calls
				}
			}
			for kind, n := range calls[1] {
				wantSame(t, string(kind), n-calls[0][kind], map[collective.Kind]int{collective.AllGather: 6, collective.ReduceScatter: 4}[kind])
			}
		})
	}
}

// One rank has its logits in chunks, so a rank that stored its half of them all would need the more memory.
func TestRecomputationChunksASplitVocabulary(t *testing.T) {
	t.Parallel()
	const vocabulary, width, length = 32768, 8, 1020
	j := job{Job: dscc.Job{Loss: passes.CausalLM, LossOnly: true}, define: func(b *nn.Builder, batch int) {
		x := b.Embedding("embed", b.Input("tokens", ir.I64, batch, length), vocabulary, width)
		b.Output("logits", b.Linear("head", b.Op(ir.OpTanh, b.Linear("layers.0", x, width)), vocabulary))
	}}.with(sgd, "dscc.recompute=true")
	split := j.on(2, 1, 1).with("tensor_parallel.autotp_size=2")
	wantNear(t, "beside one rank", train(t, split.compile(t), 2, batchPattern), train(t, j.compile(t), 2, batchPattern))

	const ownLogits = 8 * length * vocabulary / 2 * 4
	if plan := must(split.on(2, 1, 8).compile(t).Plan()); plan.PeakBytes-plan.StateBytes > ownLogits/2 {
		t.Errorf("a rank needs %d bytes beside its state, and its logits are %d", plan.PeakBytes-plan.StateBytes, ownLogits)
	}
}

func TestSplitsDivideTheMemory(t *testing.T) {
	t.Parallel()
	const eightLayers = `"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8, `
	const ranks, length = 8, 32768
	for heads, fields := range map[string]string{
		"grouped heads":          eightLayers + `"num_attention_heads": 32, "num_key_value_heads": 8`,
		"fewer heads than ranks": eightLayers + `"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128`,
	} {
		subtest(t, heads, func(t *testing.T) {
			alone := decoderPlan(t, fields, 1, length, 1)
			for key, state := range map[string]float64{"tensor_parallel.autotp_size": 0.14, "sequence_parallel_size": 1} {
				split := decoderPlan(t, fields, 1, length, ranks, fmt.Sprint(key, "=", ranks))
				ofState := float64(split.StateBytes) / float64(alone.StateBytes)
				ofRest := float64(split.PeakBytes-split.StateBytes) / float64(alone.PeakBytes-alone.StateBytes)
				if ofState > state || ofRest > 0.2 {
					t.Errorf("with %s=%d a rank holds %.3f of the state, and %.3f of the rest", key, ranks, ofState, ofRest)
				}
			}
		})
	}
}
