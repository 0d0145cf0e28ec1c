package train

import (
	"math"
	"path/filepath"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// runningSum is a causal model with a constant, a triangle of ones, that differs with the length.
func runningSum(t *testing.T, length int) *ir.Module {
	triangle := ir.NewTensor(ir.TypeOf(ir.F32, length, length))
	for i := range triangle.Size() {
		if i%length <= i/length {
			triangle.SetFloat(i, 1/float64(1+i/length))
		}
	}
	m, err := nn.Build(1, func(b *nn.Builder) {
		x := b.Embedding("embed", b.Input("input_ids", ir.I64, 2, length), 16, 8)
		b.Output("logits", b.Linear("head", b.MatMul(b.Const(triangle), x), 16))
	})
	check(t, err)
	return m
}

func TestShorterLengthsTrainAsTheFullOneDoes(t *testing.T) {
	const full = 24
	ends := slices.Repeat([]int{3}, 32)
	ends[9], ends[23] = 9, 13
	ids, labels := ir.NewTensor(ir.TypeOf(ir.I64, len(ends), full)), ir.NewTensor(ir.TypeOf(ir.I64, len(ends), full))
	for i := range ids.Size() {
		ids.SetInt(i, int64(i*i%13))
		if labels.SetInt(i, ids.Int(i)); i%full >= ends[i/full] {
			labels.SetInt(i, ir.IgnoreLabel)
		}
	}
	dir := t.TempDir()
	check(t, driver.Weights{"input_ids": ids, "labels": labels}.Save(filepath.Join(dir, "data")))
	source, err := data.Open(filepath.Join(dir, "data"))
	check(t, err)
	defer source.Close()
	train := func(p *driver.Program) (lengths []int, numbers []float64) {
		defer p.Close()
		summary, err := Train(t.Context(), p, source, Options{NoShuffle: true, EvalData: source, EvalEvery: 1, OnStep: func(s Step) error {
			lengths, numbers = append(lengths, s.Length), append(numbers, s.Loss, s.GradNorm, s.Eval.Loss)
			return nil
		}})
		check(t, err)
		return lengths, append(numbers, summary.Weights["embed.weight"].Floats()...)
	}

	job := driver.Job{Ranks: 2, Loss: passes.CausalLM, Set: []string{
		"gradient_accumulation_steps=2", "optimizer={type:'SGD',params:{lr:1}}", "zero_optimization={stage:3,stage3_param_persistence_threshold:0}",
	}}
	plain, err := driver.Compile(runningSum(t, full), job)
	check(t, err)
	several, err := driver.Compile(runningSum(t, full), job, runningSum(t, 12), runningSum(t, 4))
	check(t, err)
	if extra := several.Layout().ArenaBytes - plain.Layout().ArenaBytes; extra > 1024 {
		t.Errorf("two more lengths take %d bytes, and their constants 640", extra)
	}
	check(t, parity.Save(t.Context(), several, filepath.Join(dir, "folder")))
	_, want := train(plain)
	lengths, got := train(fixture.Load(t, filepath.Join(dir, "folder"), driver.Job{}))
	if !slices.Equal(lengths, []int{4, 12, 24, 4}) || !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) < 1e-5 }) {
		t.Errorf("at lengths %v:\n%v\nat the full length:\n%v", lengths, got[:12], want[:12])
	}
}
