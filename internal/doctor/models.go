// Package doctor has the models whose kernels `dscc doctor` compares when it is given none. Between them they have every nest
// and every type of matmul, at sizes that take the tiles of a real job, with ragged edges.
package doctor

import (
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// Model is a small training job.
type Model struct {
	Name   string
	build  func() (*ir.Module, error)
	loss   passes.Loss
	set    []string
	frozen []string
}

const bf16, fp16, fp8 = "bf16.enabled=true", "fp16.enabled=true", "msamp.enabled=true"

// Models lists them.
var Models = []Model{
	{Name: "a transformer in bf16", build: transformer, loss: passes.CausalLM, set: []string{bf16, "gradient_clipping=1"}},
	{Name: "wide attention in fp16", build: attention(128), loss: passes.MSE, set: []string{fp16}},
	{Name: "attention in fp32", build: attention(64), loss: passes.MSE},
	{Name: "a perceptron in fp8", build: perceptron(1024, 2048, 1024), loss: passes.MSE, set: []string{fp8}},
	{Name: "a perceptron with nf4 weights", build: perceptron(64, 1024, 2048, 64), loss: passes.MSE, set: []string{bf16, "dscc.frozen_dtype=nf4"}, frozen: []string{"2.weight"}},
	{Name: "convolutions in bf16", build: convolutions, loss: passes.MSE, set: []string{bf16}},
	{Name: "experts in bf16", build: experts, loss: passes.MSE, set: []string{bf16}},
}

// Compile compiles m for a target.
func (m Model) Compile(target string) (*driver.Program, error) {
	module, err := m.build()
	if err != nil {
		return nil, err
	}
	return driver.Compile(module, driver.Job{Target: target, Loss: m.loss, Set: m.set, Freeze: m.frozen, LossOnly: true})
}

func transformer() (*ir.Module, error) {
	return nn.GPT(nn.GPTConfig{Batch: 8, Context: 520, Vocab: 5003, Width: 768, Heads: 12, Layers: 1, Dropout: 0.1})
}

func attention(head int) func() (*ir.Module, error) {
	return func() (*ir.Module, error) {
		return nn.Build(0, func(b *nn.Builder) {
			b.Output("y", b.SelfAttention("attention", b.Input("x", ir.F32, 4, 300, 4*head), 4, nn.NoBias()))
		})
	}
}

func perceptron(sizes ...int) func() (*ir.Module, error) {
	return func() (*ir.Module, error) { return nn.MLP(nn.MLPConfig{Batch: 4000, Sizes: sizes}) }
}

func convolutions() (*ir.Module, error) {
	return nn.Build(0, func(b *nn.Builder) {
		x := b.Conv("first", b.Input("x", ir.F32, 16, 3, 30, 30), 64, []int{3, 3}, nn.Padding(1), nn.NoBias())
		b.Output("y", b.Conv("second", b.ReLU(b.BatchNorm("norm", x)), 64, []int{3, 3}, nn.Stride(2), nn.NoBias()))
	})
}

func experts() (*ir.Module, error) {
	const rows, width, groups = 4000, 1024, 8
	return nn.Build(0, func(b *nn.Builder) {
		x, keys := b.Input("x", ir.F32, rows, width), b.Input("keys", ir.I32, rows)
		x, ends := b.Permute(x, keys, groups), b.GroupEnds(keys, groups)
		for _, name := range []string{"up", "down"} {
			x = b.SiLU(b.GroupedMatMul(ir.Rows, x, b.SwapAxes(b.Param(name, nn.Normal(0.02), groups, width, width), 1, 2), ends))
		}
		b.Output("y", b.Unpermute(x, keys, groups))
	})
}
