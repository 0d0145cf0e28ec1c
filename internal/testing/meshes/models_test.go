package meshes

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// The kinds of model that are built from Go's layers. Any other is a model_type of Hugging Face.
const (
	transformer = "transformer"
	perceptron  = "perceptron"
	convolution = "convolution"
)

func (d *draw) kind() string {
	return pick(d, "model", "llama", transformer, transformer, transformer, perceptron, convolution,
		"gpt2", "gpt_neox", "phi3", "qwen2", "qwen3", "gemma2", "bert", "mixtral", "mixtral", "mixtral", "qwen3_moe")
}

func (d *draw) hasTokens() bool  { return d.kind() != perceptron && d.kind() != convolution }
func (d *draw) hasExperts() bool { return d.kind() == "mixtral" || d.kind() == "qwen3_moe" }

// Few of these sizes divide by the ranks.
func (d *draw) length() int     { return pick(d, "length", 6, 5, 7, 8) }
func (d *draw) vocabulary() int { return pick(d, "vocabulary", 12, 11, 17) }
func (d *draw) inner() int      { return pick(d, "inner", 12, 7, 10) }
func (d *draw) keyHeads() int   { return pick(d, "key_heads", 6, 1, 2, 3, 4, 5) }
func (d *draw) headWidth() int  { return pick(d, "head_width", 2, 4) }
func (d *draw) dropout() float64 {
	return pick(d, "dropout", 0, 0.25)
}

func (d *draw) layers() int { return max(pick(d, "layers", 1, 2), d.stages()*d.chunks()) }

// model builds the draw's model, and names the loss to attach to it.
func (d *draw) model(dir string) (m *ir.Module, loss passes.Loss) {
	if define := map[string]func(*nn.Builder) passes.Loss{
		transformer: d.transformer, perceptron: d.perceptron, convolution: d.convolution,
	}[d.kind()]; define != nil {
		m = must(nn.Build(1, func(b *nn.Builder) { loss = define(b) }))
	} else {
		m, loss = d.huggingFace(dir)
	}
	for _, p := range m.WithRole(ir.Param) { // no bias is zero, and no two of a norm's weights are equal
		w, random := ir.NewTensor(p.Type), numbers(p.Name, 0)
		for i := range w.Size() {
			if p.Rank() < 2 {
				w.SetFloat(i, 0.25+random.Float64()/2)
			} else {
				w.SetFloat(i, random.NormFloat64()/math.Sqrt(float64(p.Size()/p.Shape[0])))
			}
		}
		p.Init = w
	}
	return m, loss
}

func (d *draw) huggingFace(dir string) (*ir.Module, passes.Loss) {
	heads := d.keyHeads()
	if kind := d.kind(); kind != "gpt2" && kind != "gpt_neox" && kind != "bert" {
		heads *= pick(d, "group", 1, 2, 3)
	}
	headWidth := max(d.headWidth(), 4/heads) // the gradient of a layer norm of two elements is all rounding
	config := map[string]any{                // a family ignores the fields that it does not know
		"model_type": d.kind(), "vocab_size": d.vocabulary(), "num_hidden_layers": d.layers(), "max_position_embeddings": 8, "pad_token_id": 0,
		"hidden_size": heads * headWidth, "num_attention_heads": heads, "num_key_value_heads": d.keyHeads(), "head_dim": headWidth,
		"intermediate_size": d.inner(), "n_inner": d.inner(), "moe_intermediate_size": d.inner(), "rotary_pct": 1, "query_pre_attn_scalar": 4,
		"tie_word_embeddings": d.flip("tied"), "attention_bias": d.flip("bias"), "mlp_bias": d.flip("bias"), "sliding_window": 3,
	}
	for _, name := range []string{"attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "hidden_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob"} {
		config[name] = d.dropout()
	}
	if d.hasExperts() {
		config["num_local_experts"], config["num_experts_per_tok"] = 6, pick(d, "top_k", 2, 3)
		config["output_router_logits"], config["router_aux_loss_coef"] = d.flip("balance"), 0.5
		if d.precision() != "f32" { // rounding would change which experts a token chooses
			config["num_experts_per_tok"] = 6
		}
	}
	options, loss := hf.Options{Batch: d.microBatch(), Length: d.length()}, passes.CausalLM
	if rows := pick(d, "rows", "full", "padded", "packed"); rows != "full" {
		options.Supplied = []string{map[string]string{"padded": hf.AttentionMask, "packed": hf.PositionIDs}[rows]}
	}
	if d.kind() == "bert" {
		if loss = passes.CrossEntropy; d.flip("classifier") {
			options.Classes = []string{"a", "b", "c"}
		}
	}
	check(os.WriteFile(filepath.Join(dir, "config.json"), must(json.Marshal(config)), 0o666))
	return must(must(hf.Open(dir)).Build(options)), loss
}

// eachLayer passes x through the numbered modules that a pipeline is cut at.
func (d *draw) eachLayer(b *nn.Builder, x *ir.Value, layer func(x *ir.Value) *ir.Value) *ir.Value {
	for i := range d.layers() {
		b.In(fmt.Sprint("layers.", i), func() { x = layer(x) })
	}
	return x
}

func (d *draw) transformer(b *nn.Builder) passes.Loss {
	width, norm := d.keyHeads()*d.headWidth(), b.LayerNorm
	if d.flip("rms") || width == 2 { // a layer norm of two elements gives ±1, whatever they are
		norm = b.RMSNorm
	}
	tokens := b.Input(hf.InputIDs, ir.I64, d.microBatch(), d.length())
	x := b.Add(b.Embedding("embed", tokens, d.vocabulary(), width), b.Param("positions", nn.Constant(0), d.length(), width))
	x = d.eachLayer(b, b.Dropout(x, d.dropout()), func(x *ir.Value) *ir.Value {
		for _, block := range []struct {
			name   string
			define func(*nn.Builder, *ir.Value) *ir.Value
		}{{"attention", d.attention}, {"mlp", d.feedForward}} {
			b.In(block.name, func() {
				if d.seldom("post_norm") {
					x = norm("norm", b.Add(x, b.Dropout(block.define(b, x), d.dropout())))
				} else {
					x = b.Add(x, b.Dropout(block.define(b, norm("norm", x)), d.dropout()))
				}
			})
		}
		return x
	})
	var head []nn.Option
	if d.flip("tied") {
		head = append(head, nn.Tie("embed.weight"))
	}
	switch pick(d, "loss", "attached", "attached", "in_graph", "pooled", "mse") {
	case "in_graph":
		b.Output("loss", b.CausalLMLoss(b.Linear("head", x, d.vocabulary(), head...), tokens))
		return ""
	case "pooled":
		b.Output("logits", b.Linear("head", b.Reshape(b.Mean(x, 1), d.microBatch(), width), 3))
		return passes.CrossEntropy
	case "mse":
		b.Output("y", b.Linear("head", x, 3))
		return passes.MSE
	}
	b.Output("logits", b.Linear("head", x, d.vocabulary(), head...))
	return passes.CausalLM
}

func (d *draw) attention(b *nn.Builder, x *ir.Value) *ir.Value {
	causal := d.flip("causal")
	if !d.flip("separate_qkv") {
		options := []nn.Option{nn.AttentionDropout(d.dropout())}
		if causal {
			options = append(options, nn.Causal())
		}
		return b.SelfAttention("self", x, d.keyHeads(), options...)
	}
	heads := func(name string) *ir.Value {
		return b.SwapAxes(b.Reshape(b.Linear(name, x, x.Dim(2)), x.Dim(0), x.Dim(1), d.keyHeads(), d.headWidth()), 1, 2)
	}
	var bias *ir.Value
	if d.seldom("trained_bias") {
		bias = b.Param("bias", nn.Constant(0), d.keyHeads(), x.Dim(1), x.Dim(1))
	}
	y := b.Attention(heads("q"), heads("k"), heads("v"), bias, ir.Attrs{Scale: 0.5, Causal: causal, Rate: d.dropout()})
	return b.Linear("out", b.Reshape(b.SwapAxes(y, 1, 2), x.Shape...), x.Dim(2))
}

func (d *draw) feedForward(b *nn.Builder, x *ir.Value) *ir.Value {
	var hidden *ir.Value
	switch n := d.inner(); pick(d, "mlp", "plain", "gated", "fused_gate") {
	case "plain":
		hidden = b.GELU(b.Linear("up", x, n))
	case "gated":
		hidden = b.Mul(b.SiLU(b.Linear("gate", x, n)), b.Linear("up", x, n))
	default:
		both := b.Linear("gate_up", x, 2*n)
		hidden = b.Mul(b.SiLU(b.Narrow(both, -1, 0, n)), b.Narrow(both, -1, n, n))
	}
	return b.Linear("down", b.Dropout(hidden, d.dropout()), x.Dim(-1))
}

func (d *draw) perceptron(b *nn.Builder) passes.Loss {
	x := d.eachLayer(b, b.Input("x", ir.F32, d.microBatch(), 5), func(x *ir.Value) *ir.Value { return b.Op(ir.OpTanh, d.feedForward(b, x)) })
	y := b.Linear("head", x, 7)
	if d.flip("in_graph") {
		b.Output("loss", b.MSELoss(y, b.Input("target", ir.F32, y.Shape...)))
		return ""
	}
	b.Output("logits", y)
	return passes.CrossEntropy
}

func (d *draw) convolution(b *nn.Builder) passes.Loss {
	x := d.eachLayer(b, b.Input("x", ir.F32, d.microBatch(), 2, 4, 3), func(x *ir.Value) *ir.Value {
		x = b.Conv("conv", x, 4, []int{3, 3}, nn.Padding(1))
		if d.flip("group_norm") {
			x = b.GroupNorm("norm", x, 2)
		}
		return b.Dropout(b.Op(ir.OpTanh, x), d.dropout())
	})
	b.Output("logits", b.Linear("head", d.feedForward(b, b.Flatten(x)), 7))
	return passes.CrossEntropy
}
