package nn

import (
	"fmt"
	"strconv"

	"github.com/dscc-dev/dscc/ir"
)

// MLPConfig describes a multilayer perceptron.
type MLPConfig struct {
	Batch int   // the micro-batch
	Sizes []int // of the input, each hidden layer, and the output
	Seed  uint64
}

// MLP builds linear layers with ReLU between them, from an input "x" to an output "logits".
// The layers are named 0, 2, 4 and so on, as in the same torch.nn.Sequential.
func MLP(c MLPConfig) (*ir.Module, error) {
	return Build(c.Seed, func(b *Builder) {
		require(len(c.Sizes) >= 2, "MLPConfig.Sizes is %v; it needs at least the sizes of the input and the output", c.Sizes)
		x := b.Input("x", ir.F32, c.Batch, c.Sizes[0])
		for i, size := range c.Sizes[1:] {
			if i > 0 {
				x = b.ReLU(x)
			}
			x = b.Linear(strconv.Itoa(2*i), x, size)
		}
		b.Output("logits", x)
	})
}

// GPTConfig describes a decoder-only transformer.
type GPTConfig struct {
	Batch   int // the micro-batch
	Context int // tokens in a sample
	Vocab   int // 256 for bytes
	Width   int
	Heads   int
	Layers  int
	Dropout float64
	Seed    uint64
}

// GPT builds GPT-2's architecture, from an input "input_ids" of i64[Batch, Context] to an output
// "logits". The head is tied to the token embedding.
func GPT(c GPTConfig) (*ir.Module, error) {
	return Build(c.Seed, func(b *Builder) {
		require(min(c.Batch, c.Context, c.Vocab, c.Width, c.Heads, c.Layers) > 0, "every size must be at least 1 in GPTConfig%+v", c)
		x := b.Input("input_ids", ir.I64, c.Batch, c.Context)
		b.In("transformer", func() {
			x = b.Embedding("wte", x, c.Vocab, c.Width, WeightInit(gptWeights))
			x = b.Dropout(b.Add(x, b.Param("wpe.weight", gptWeights, c.Context, c.Width)), c.Dropout)
			for i := range c.Layers {
				x = b.layer("Block", fmt.Sprint("h.", i), func() *ir.Value { return c.block(b, x) })
			}
			x = b.LayerNorm("ln_f", x)
		})
		b.Output("logits", b.Linear("lm_head", x, c.Vocab, Tie("transformer.wte.weight"), NoBias()))
	})
}

var gptWeights = Normal(0.02)

func (c GPTConfig) block(b *Builder, x *ir.Value) *ir.Value {
	weights, biases := WeightInit(gptWeights), BiasInit(Constant(0))

	y := b.SelfAttention("attn", b.LayerNorm("ln_1", x), c.Heads, Causal(), AttentionDropout(c.Dropout), weights)
	x = b.Add(x, b.Dropout(y, c.Dropout))

	y = b.LayerNorm("ln_2", x)
	b.In("mlp", func() {
		y = b.GELUTanh(b.Linear("c_fc", y, 4*c.Width, weights, biases))
		y = b.Dropout(b.Linear("c_proj", y, c.Width, weights, biases), c.Dropout)
	})
	return b.Add(x, y)
}
