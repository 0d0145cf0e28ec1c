package hf

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

type normKind int

const (
	rmsNorm       normKind = iota
	offsetRMSNorm          // its weight is stored less one
	layerNorm
)

// norm normalises the last axis. A family that has no name for it has no such norm.
func (g *graph) norm(name string, x *ir.Value) *ir.Value {
	switch {
	case name == "":
		return x
	case g.family.norm == layerNorm:
		return g.LayerNorm(name, x, nn.Epsilon(g.config.Epsilon))
	}
	return g.module(g.family.class+"RMSNorm", name, func() *ir.Value {
		w := g.Param("weight", nn.Constant(1), x.Dim(-1))
		if g.family.norm == offsetRMSNorm {
			w = g.Add(w, g.Like(w, 1))
		}
		return g.Mul(g.Builder.Builder.RMSNorm(x, g.config.Epsilon), w)
	})
}

// normal is the distribution of a new weight.
func (g *graph) normal() nn.Init { return nn.Normal(g.config.InitRange) }

// linear is one of the family's projections.
func (g *graph) linear(name string, x *ir.Value, out int, bias bool) *ir.Value {
	if !g.family.conv1D {
		return g.dense(name, x, out, bias)
	}
	return g.module("Conv1D", name, func() *ir.Value {
		y := g.MatMul(x, g.Param("weight", g.normal(), x.Dim(-1), out))
		return g.Add(y, g.Param("bias", nn.Constant(0), out))
	})
}

// dense is torch.nn.Linear.
func (g *graph) dense(name string, x *ir.Value, out int, bias bool) *ir.Value {
	if !bias {
		return g.Linear(name, x, out, nn.WeightInit(g.normal()), nn.NoBias())
	}
	return g.Linear(name, x, out, nn.WeightInit(g.normal()), nn.BiasInit(nn.Constant(0)))
}

// embed looks ids up in a table. If it has a padding row, lookups give that no gradient, as under PyTorch's padding_idx.
func (g *graph) embed(name string, ids *ir.Value, rows int, paddingRow bool) *ir.Value {
	x := g.Embedding(name, ids, rows, g.config.Width, nn.WeightInit(g.normal()))
	if _, ok := g.model.PadToken(); !ok || !paddingRow {
		return x
	}
	return g.module("", name, func() *ir.Value {
		return g.Select(g.Reshape(g.isPadding(ids), x.Shape.With(x.Rank()-1, 1)...), g.Op(ir.OpDetach, x), x)
	})
}

// mlp is down(act(up(x))), or with a gate, down(act(gate(x))·up(x)).
func (g *graph) mlp(x *ir.Value) *ir.Value {
	n, c := &g.family.names, g.config
	return g.module(g.family.class+"MLP", n.mlp, func() *ir.Value {
		var inner *ir.Value
		switch width := c.InnerWidth; {
		case n.fusedGateUp != "":
			both := g.linear(n.fusedGateUp, x, 2*width, c.MLPBias)
			inner = g.Mul(g.activate(g.Narrow(both, -1, 0, width)), g.Narrow(both, -1, width, width))
		case n.gate != "":
			inner = g.Mul(g.activate(g.linear(n.gate, x, width, c.MLPBias)), g.linear(n.up, x, width, c.MLPBias))
		default:
			inner = g.activate(g.linear(n.up, x, width, c.MLPBias))
		}
		return g.linear(n.down, inner, c.Width, c.MLPBias)
	})
}

func (g *graph) activate(x *ir.Value) *ir.Value {
	return activations[g.config.Activation](g.Builder, x)
}

// activations has transformers' names for them.
var activations = map[string]func(*nn.Builder, *ir.Value) *ir.Value{
	"silu": (*nn.Builder).SiLU, "swish": (*nn.Builder).SiLU, "relu": (*nn.Builder).ReLU,
	"gelu": (*nn.Builder).GELU, "gelu_python": (*nn.Builder).GELU,
	"gelu_new": (*nn.Builder).GELUTanh, "gelu_fast": (*nn.Builder).GELUTanh, "gelu_pytorch_tanh": (*nn.Builder).GELUTanh,
	"quick_gelu": func(b *nn.Builder, x *ir.Value) *ir.Value { return b.Mul(x, b.Op(ir.OpLogistic, b.Scale(x, 1.702))) },
	"relu2":      func(b *nn.Builder, x *ir.Value) *ir.Value { return b.Mul(b.ReLU(x), x) },
	"tanh":       func(b *nn.Builder, x *ir.Value) *ir.Value { return b.Op(ir.OpTanh, x) },
}

// softCap is limit·tanh(x/limit). A limit of 0 is none.
func (g *graph) softCap(x *ir.Value, limit float64) *ir.Value {
	if limit == 0 {
		return x
	}
	return g.Scale(g.Op(ir.OpTanh, g.Scale(x, 1/limit)), limit)
}

// decoder is the skeleton of GPT-2 and Llama: each block reads a normalised copy of the residual stream, and adds to it.
func (g *graph) decoder() *ir.Value {
	n, c := &g.family.names, g.config
	x := g.embed(n.tokens, g.tokens, c.Vocabulary, !g.family.trainsPadding)
	if g.family.scaledEmbedding {
		x = g.Scale(x, math.Sqrt(float64(c.Width)))
	}
	if n.positions != "" {
		x = g.Add(x, g.embed(n.positions, g.positions(), c.MaxPositions, false))
	}
	g.prepareAttention()
	x = g.layers(g.Dropout(x, c.EmbeddingDropout), func(i int, x *ir.Value) *ir.Value {
		y := g.selfAttention(i, g.norm(n.attentionNorm, x))
		stream := g.Add(x, g.Dropout(g.norm(n.attentionPostNorm, y), c.ResidualDropout))
		if !c.Parallel {
			x = stream
		}
		if y = g.norm(n.mlpNorm, x); c.isSparse(i) {
			y = g.experts(y)
		} else {
			y = g.mlp(y)
		}
		return g.Add(stream, g.Dropout(g.norm(n.mlpPostNorm, y), c.ResidualDropout))
	})
	return g.norm(n.finalNorm, x)
}

// encoder is the skeleton of BERT: the residual stream is itself normalised after each block.
func (g *graph) encoder() *ir.Value {
	n, c := &g.family.names, g.config
	x := g.module(g.family.class+"Embeddings", "embeddings", func() *ir.Value {
		x := g.embed(n.tokens, g.tokens, c.Vocabulary, true)
		if types := g.tokenTypes; c.TokenTypes > 0 {
			if types == nil {
				types = g.Full(ir.TypeOf(ir.I32, 1), 0)
			}
			x = g.Add(x, g.embed("token_type_embeddings", types, c.TokenTypes, false))
		}
		x = g.Add(x, g.embed(n.positions, g.positions(), c.MaxPositions, g.family.positionsSkipPadding))
		return g.Dropout(g.norm("LayerNorm", x), c.EmbeddingDropout)
	})
	g.prepareAttention()
	return g.layers(x, func(i int, x *ir.Value) *ir.Value {
		y := g.selfAttention(i, x)
		if !g.family.keepsAttentionOutput {
			y = g.Dropout(y, c.ResidualDropout)
		}
		x = g.norm(n.attentionNorm, g.Add(x, y))
		return g.norm(n.mlpNorm, g.Add(x, g.Dropout(g.mlp(x), c.ResidualDropout)))
	})
}
