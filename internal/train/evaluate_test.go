package train

import (
	"errors"
	"math"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// fewDigits writes the first 37 digits, which fill no whole number of micro-batches.
func fewDigits(t *testing.T, names ...string) (*data.Source, driver.Weights) {
	t.Helper()
	file, err := safetensors.Open("../../testdata/data/digits.safetensors")
	check(t, err)
	t.Cleanup(func() { check(t, file.Close()) })
	few := driver.Weights{}
	for _, name := range names {
		rows := ir.Type{DType: file.Tensors[name].DType, Shape: file.Tensors[name].Shape.With(0, 37)}
		few[name] = &ir.Tensor{Type: rows, Data: file.Tensors[name].Data[:rows.Bytes()]}
	}
	path := filepath.Join(t.TempDir(), "few.safetensors")
	check(t, few.Save(path))
	source, err := data.Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, source.Close()) })
	return source, few
}

func TestEvaluateAndPredictAgreeOnAnyRanks(t *testing.T) {
	labelled, few := fewDigits(t, "x", "labels")
	bare, _ := fewDigits(t, "x")
	var first *Evaluation
	var firstLogits *ir.Tensor
	for _, job := range []driver.Job{
		{Ranks: 1, Inference: true},
		{Ranks: 3, Inference: true, Set: []string{"zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=0"}},
		{Ranks: 4, Set: []string{"pipeline.stages=2", "gradient_accumulation_steps=2"}},
	} {
		job.Loss = passes.CrossEntropy
		p := fixture.Load(t, "../../testdata/models/mlp.onnx", job)
		got, err := Evaluate(t.Context(), p, labelled, EvalOptions{})
		check(t, err)
		path := filepath.Join(t.TempDir(), "out.safetensors")
		_, err = SavePredictions(t.Context(), p, bare, path, EvalOptions{})
		check(t, err)
		file, err := safetensors.Open(path)
		check(t, err)
		t.Cleanup(func() { check(t, file.Close()) })
		logits := file.Tensors[runtime.Outputs(p.Layout())[0].Name]
		if first == nil {
			first, firstLogits = got, logits
		}
		if *got != *first || !logits.Equal(firstLogits) {
			t.Errorf("%+v gives %v, and one rank %v; same logits: %v", job, got, first, logits.Equal(firstLogits))
		}
	}
	want := 0.0
	for sample := range 37 {
		row, sum := firstLogits.Floats()[10*sample:][:10], 0.0
		for _, x := range row {
			sum += math.Exp(x)
		}
		want += (math.Log(sum) - row[few["labels"].Int(sample)]) / 37
	}
	if math.Abs(first.Loss-want) > 1e-6 || first.Samples != 37 {
		t.Errorf("got %+v; the predictions of the 37 samples have a loss of %v", first, want)
	}
}

// A loss inside the model sees padding, so the same whole micro-batches must count on any ranks.
func TestEvaluateWithTheLossInTheModel(t *testing.T) {
	few, tensors := fewDigits(t, "x")
	model, err := nn.Build(0, func(b *nn.Builder) {
		b.Output("loss", b.Mul(b.Total(b.Input("x", ir.F32, 8, 64)), b.Param("w", nn.Constant(1))))
	})
	check(t, err)
	want := Evaluation{Samples: 32}
	for _, x := range tensors["x"].Floats()[:32*64] { // sixteenths, which add exactly
		want.Loss += x / 4
	}
	for _, ranks := range []int{1, 3} {
		p, err := driver.Compile(model, driver.Job{Ranks: ranks, Inference: true})
		check(t, err)
		if got, err := Evaluate(t.Context(), p, few, EvalOptions{}); err != nil || *got != want {
			t.Errorf("%d ranks give %v and %v; want %v", ranks, got, err, want)
		}
		check(t, p.Close())
	}
}

func TestInferenceHasNoTrainingState(t *testing.T) {
	p := fixture.Load(t, "../../testdata/models/mlp.onnx", driver.Job{Loss: passes.NoLoss})
	planned, err := plan.Of(p)
	check(t, err)
	if planned.StateBytes != 4*planned.FrozenParameters || len(p.Inputs()) != 1 {
		t.Errorf("%d parameters take %d bytes, and the inputs are %v", planned.FrozenParameters, planned.StateBytes, p.Inputs())
	}
	source, _ := fewDigits(t, "x")
	_, trainErr := Train(t.Context(), p, source, Options{})
	if _, err := Evaluate(t.Context(), p, source, EvalOptions{}); !errors.Is(err, badinput.Err) || !errors.Is(trainErr, badinput.Err) {
		t.Errorf("without a loss, Evaluate gives %v and Train %v", err, trainErr)
	}
}

func TestEvaluatingDoesNotDisturbTraining(t *testing.T) {
	few, _ := fewDigits(t, "x", "labels")
	p := fixture.MLP(t, "zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=0")
	planned, err := plan.Of(p)
	check(t, err)
	plain, err := Train(t.Context(), p, fixture.Data(t, "digits"), Options{Steps: 5, RunOptions: driver.RunOptions{KeepInitialWeights: true}})
	check(t, err)
	var steps []int
	var last *Evaluation
	watched, err := Train(t.Context(), p, fixture.Data(t, "digits"), Options{Steps: 5, EvalData: few, EvalEvery: 2, OnStep: func(s Step) error {
		if s.Eval != nil {
			steps, last = append(steps, s.Step), s.Eval
		}
		if diff := cmp.Diff(planned.Collectives, s.Traffic); diff != "" {
			t.Errorf("step %d: %s", s.Step, diff)
		}
		return nil
	}})
	check(t, err)
	after, err := Evaluate(t.Context(), p, few, EvalOptions{})
	check(t, err)
	if diff := cmp.Diff(plain.Weights, watched.Weights) + cmp.Diff([]int{2, 4, 5}, steps) + cmp.Diff(after, last); diff != "" {
		t.Error(diff)
	}
}
