package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// model builds a module. Only packing needs it.
type model func() (*ir.Module, error)

func built(define func(*nn.Builder)) model {
	return func() (*ir.Module, error) { return nn.Build(1, define) }
}

// dense has no ReLU, at which a rounding error could flip a whole term of a gradient.
func dense(batch int, sizes ...int) model {
	return built(func(b *nn.Builder) {
		x := b.Input("x", ir.F32, batch, sizes[0])
		for i, size := range sizes[1:] {
			x = b.GELUTanh(b.Linear(fmt.Sprint(i), x, size))
		}
		b.Output("y", x)
	})
}

func transformer(c nn.GPTConfig) model {
	return func() (*ir.Module, error) { return nn.GPT(c) }
}

func (s *suite) convolutions() model {
	side, channels := s.size(32, 6), s.size(64, 8)
	return built(func(b *nn.Builder) {
		x := b.Conv("first", b.Input("x", ir.F32, s.size(16, 2), 3, side, side), channels, []int{3, 3}, nn.Padding(1), nn.NoBias())
		x = b.Conv("second", b.SiLU(b.BatchNorm("norm", x)), channels, []int{3, 3}, nn.Padding(1), nn.Stride(2))
		b.Output("logits", b.Linear("head", b.Flatten(b.AvgPool(x, []int{2, 2})), 10))
	})
}

// chain multiplies a matrix by another's transpose several times, and sums the result. Its input is only a scalar.
func chain(n, products int) model {
	return built(func(b *nn.Builder) {
		x, w := b.Param("x", nn.Normal(1), n, n), b.Param("w", nn.Normal(1/math.Sqrt(float64(n))), n, n)
		for range products {
			x = b.MatMul(x, b.SwapAxes(w, 0, 1))
		}
		b.Output("loss", b.Mul(b.Total(x), b.Total(b.Input("scale", ir.F32, 1))))
	})
}

const positionIDs = hf.PositionIDs

var mixtral = map[string]any{"model_type": "mixtral", "architectures": []string{"MixtralForCausalLM"}, "num_local_experts": 8, "num_experts_per_tok": 2}

// llama is one layer with grouped heads of 128, or what some changes to its config make of that.
func (s *suite) llama(changes map[string]any, inputs ...string) model {
	return s.pretrained(changes, func(m *hf.Model) (*ir.Module, error) {
		return m.Build(hf.Options{Batch: s.size(4, 1), Length: s.size(1000, 16), Supplied: inputs})
	})
}

func (s *suite) pretrained(changes map[string]any, build func(*hf.Model) (*ir.Module, error)) model {
	config := map[string]any{
		"model_type": "llama", "architectures": []string{"LlamaForCausalLM"}, "num_hidden_layers": 1, "max_position_embeddings": 2048,
		"vocab_size": s.size(4096, 32), "hidden_size": s.size(1024, 16), "intermediate_size": s.size(1536, 16),
		"num_attention_heads": s.size(8, 2), "num_key_value_heads": s.size(2, 1), "head_dim": s.size(128, 8),
	}
	maps.Copy(config, changes)
	return func() (*ir.Module, error) {
		text, err := json.Marshal(config)
		if err != nil {
			return nil, err
		}
		dir, err := os.MkdirTemp("", "gpu-check")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		if err := os.WriteFile(filepath.Join(dir, hf.ConfigFile), text, 0o666); err != nil {
			return nil, err
		}
		m, err := hf.Open(dir)
		if err != nil {
			return nil, err
		}
		return build(m)
	}
}
