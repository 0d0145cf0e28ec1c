package dscc_test

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

const mlp = "testdata/models/mlp.onnx"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mlpJob() dscc.Job {
	return dscc.Job{Config: "testdata/cases/mlp-ddp/config.json", Ranks: 2, Loss: passes.CrossEntropy}
}

func load(t *testing.T, path string, job dscc.Job) *dscc.Program {
	t.Helper()
	p, err := dscc.Load(path, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

func TestEveryWayOfCarryingWeightsGivesTheSameModel(t *testing.T) {
	const steps = 5
	ctx, dir := t.Context(), t.TempDir()
	file, folder, exported := filepath.Join(dir, "weights"), filepath.Join(dir, "folder"), filepath.Join(dir, "trained.onnx")
	digits, err := data.Open("testdata/data/digits.safetensors")
	check(t, err)
	defer digits.Close()
	loss := func(p *dscc.Program) float64 {
		result, err := p.Evaluate(ctx, digits, dscc.EvalOptions{})
		check(t, err)
		return result.Loss
	}

	trained, looped, set, loaded := load(t, mlp, mlpJob()), load(t, mlp, mlpJob()), load(t, mlp, mlpJob()), load(t, mlp, mlpJob())
	before := loss(trained)
	summary, err := trained.Train(ctx, digits, dscc.TrainOptions{Steps: steps, Save: file})
	check(t, err)
	check(t, looped.Run(ctx, dscc.RunOptions{}, func(ctx context.Context, engine *runtime.Engine) error {
		loader, err := digits.Loader(engine, data.Order{Shuffle: true})
		for step := 0; step < steps && err == nil; step++ {
			_, err = engine.TrainBatch(ctx, loader.Batches(step))
		}
		return err
	}))
	check(t, errors.Join(set.SetWeights(summary.Weights), loaded.LoadWeights(file), trained.Save(ctx, folder), dscc.ExportONNX(exported, mlp, file, nil)))
	want := loss(trained)
	for way, p := range map[string]*dscc.Program{
		"a loop": looped, "SetWeights": set, "LoadWeights": loaded, "a folder": load(t, folder, dscc.Job{}), "ONNX": load(t, exported, mlpJob()),
	} {
		if got := loss(p); got != want || got >= before {
			t.Errorf("%s gives a loss of %v, and training took it from %v to %v", way, got, before, want)
		}
	}

	rows := 0
	check(t, trained.Predict(ctx, digits, dscc.EvalOptions{}, func(p dscc.Prediction) error {
		rows += p.Outputs["linear_2"].Shape[0]
		return nil
	}))
	types, err := trained.SavePredictions(ctx, digits, filepath.Join(dir, "logits"), dscc.EvalOptions{})
	check(t, err)
	if samples := digits.Shapes()["x"][0]; rows != samples || types["linear_2"].Shape[0] != samples {
		t.Errorf("%d samples give %d rows, and the file has %v", samples, rows, types)
	}
}

func TestPlanningAgreesWithItself(t *testing.T) {
	var history dscc.History
	job := mlpJob()
	job.AfterPass = history.Record
	p := load(t, mlp, job)
	plan, err := p.Plan()
	check(t, err)
	estimate, err := p.Estimate(dscc.Cluster{})
	check(t, err)
	candidates, err := dscc.Suggest(func(job dscc.Job) (*dscc.Program, error) { return dscc.Load(mlp, job) }, job, dscc.Cluster{})
	check(t, err)
	if !slices.ContainsFunc(candidates, func(c dscc.Candidate) bool { return c.PeakBytes == plan.PeakBytes && c.Estimate == estimate.StepTime }) {
		t.Errorf("the job's own plan is not among %+v", candidates)
	}
	var with, without strings.Builder
	check(t, errors.Join(p.WritePage(&with, dscc.Cluster{}, &history), p.WritePage(&without, dscc.Cluster{}, nil)))
	if with.Len() <= without.Len() {
		t.Errorf("the page has %d bytes with the passes, and %d without", with.Len(), without.Len())
	}
}

func TestErrorsNameGoOptions(t *testing.T) {
	p, err := dscc.Load(mlp, dscc.Job{Loss: passes.CrossEntropy, MemoryLimit: 1})
	if p != nil || !errors.Is(err, dscc.ErrBadInput) || !strings.Contains(err.Error(), "Job.MemoryLimit is 1") {
		t.Errorf("got %v and %v", p, err)
	}
}

func TestAnExportAgreesWithItsRecord(t *testing.T) {
	const student = "testdata/verify/student.onnx"
	if result, err := dscc.Verify(t.Context(), student, student+".record", dscc.VerifyOptions{}); err != nil || result.Gradients == 0 {
		t.Errorf("got %v and %v", result, err)
	}
}
