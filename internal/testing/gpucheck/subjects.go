package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// subject is a model and its job. Its weights follow from a seed, so the folder need not hold them.
type subject struct {
	name     string
	model    func() (*ir.Module, error)
	loss     passes.Loss
	settings string // dotted keys
}

// Precisions, as settings.
const (
	bf16 = "bf16.enabled=true "
	fp16 = "fp16.enabled=true fp16.loss_scale=1024 "
	fp8  = "msamp.enabled=true "
)

// size picks between the sizes for a GPU and for an interpreter.
func (s *suite) size(full, tiny int) int {
	if s.tiny {
		return tiny
	}
	return full
}

// family is a subject that needs certain kernels, and how far its results may be from the CPU's.
type family struct {
	subject
	tolerance float64
}

func (s *suite) families() []family {
	const inFloat32, inFP16, inBF16, in8Bits = 1e-4, 5e-3, 3e-2, 2e-1
	// A step has the matmuls of each layer in three transpositions. At 2048, they take the largest tiles.
	n := s.size(2048, 32)
	square, ragged, deep := dense(n, n, n, n), dense(s.size(333, 7), s.size(1030, 18), s.size(257, 9), 50), dense(16, s.size(8192, 1024), 16, 16)
	gpt := func(dropout float64) func() (*ir.Module, error) {
		return transformer(nn.GPTConfig{Batch: 2, Context: s.size(384, 16), Vocab: s.size(5003, 37), Width: s.size(256, 64), Heads: s.size(4, 1), Layers: 1, Dropout: dropout})
	}
	const offload = "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=0 " +
		"zero_optimization.offload_optimizer.device=cpu zero_optimization.offload_param.device=cpu"
	return []family{
		{subject{"matmul-f32", square, passes.MSE, ""}, inFloat32},
		{subject{"matmul-bf16", square, passes.MSE, bf16}, inBF16},
		{subject{"matmul-fp16", square, passes.MSE, fp16}, inFP16},
		{subject{"matmul-fp8", square, passes.MSE, fp8}, in8Bits},
		{subject{"matmul-ragged", ragged, passes.MSE, bf16}, inBF16},
		{subject{"matmul-deep", deep, passes.MSE, bf16}, inBF16},
		{subject{"convolution", s.convolutions, passes.CrossEntropy, fp16}, inFP16},
		{subject{"rows-and-scatter", gpt(0.1), passes.CausalLM, ""}, inFloat32},
		{subject{"attention-bf16", gpt(0), passes.CausalLM, bf16}, inBF16},
		{subject{"attention-fp16", gpt(0.1), passes.CausalLM, fp16}, inFP16},
		{subject{"offload", ragged, passes.MSE, offload}, inFloat32},
	}
}

// dense has no ReLU, at which a rounding error could flip a whole term of a gradient.
func dense(batch int, sizes ...int) func() (*ir.Module, error) {
	return func() (*ir.Module, error) {
		return nn.Build(1, func(b *nn.Builder) {
			x := b.Input("x", ir.F32, batch, sizes[0])
			for i, size := range sizes[1:] {
				x = b.GELUTanh(b.Linear(fmt.Sprint(i), x, size))
			}
			b.Output("y", x)
		})
	}
}

func transformer(c nn.GPTConfig) func() (*ir.Module, error) {
	return func() (*ir.Module, error) { return nn.GPT(c) }
}

func (s *suite) convolutions() (*ir.Module, error) {
	side, channels := s.size(32, 6), s.size(64, 8)
	return nn.Build(1, func(b *nn.Builder) {
		x := b.Conv("first", b.Input("x", ir.F32, s.size(16, 2), 3, side, side), channels, []int{3, 3}, nn.Padding(1), nn.NoBias())
		x = b.Conv("second", b.SiLU(b.BatchNorm("norm", x)), channels, []int{3, 3}, nn.Padding(1), nn.Stride(2))
		b.Output("logits", b.Linear("head", b.Flatten(b.AvgPool(x, []int{2, 2})), 10))
	})
}

// compile leaves the weights out. Adam's epsilon is so large that it does not magnify the rounding of tiny
// gradients, and its rate so large that the rounding of the weights does not hide the update.
func (b subject) compile(target string) (*dscc.Program, error) {
	m, err := b.model()
	if err != nil {
		return nil, err
	}
	for _, g := range m.WithRole(ir.Param) {
		g.Init = nil
	}
	return dscc.Compile(m, dscc.Job{Target: target, Loss: b.loss, Inference: b.loss == "",
		Set: strings.Fields("optimizer.type=AdamW optimizer.params.lr=1 optimizer.params.eps=1 gradient_clipping=1 " + b.settings)})
}

// open loads a subject's compiled folder, and gives it its weights.
func (s *suite) open(b subject, target string) (*dscc.Program, error) {
	m, err := b.model()
	if err != nil {
		return nil, err
	}
	weights := dscc.Weights{}
	for _, g := range slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)) {
		if weights[g.Name], err = ir.ReadAll(g.Init); err != nil {
			return nil, err
		}
	}
	p, err := dscc.Load(filepath.Join(s.dir, target, b.name), dscc.Job{})
	if err != nil {
		return nil, err
	}
	return p, p.SetWeights(weights)
}

// noise is a micro-batch for a program, and always the same one.
func noise(p *dscc.Program) runtime.Tensors {
	batch, numbers := runtime.Tensors{}, rand.New(rand.NewPCG(1, 2))
	for _, in := range p.Inputs() {
		t := ir.NewTensor(in.Type)
		for i := range t.Size() {
			if in.Limit > 0 {
				t.SetInt(i, numbers.Int64N(int64(in.Limit)))
			} else {
				t.SetFloat(i, numbers.NormFloat64())
			}
		}
		batch[in.Name] = t
	}
	return batch
}

// distance is the norm of the difference of two tensors. A nil b is zeros.
func distance(a, b *ir.Tensor) float64 {
	squares := 0.0
	for i := range a.Size() {
		d := a.Float(i)
		if b != nil {
			d -= b.Float(i)
		}
		squares += d * d
	}
	return math.Sqrt(squares)
}
