package train

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

func loadTiny(t *testing.T) *driver.Program {
	return fixture.Load(t, "../../testdata/formats/model.ir", driver.Job{Config: "../../testdata/formats/config.json", Ranks: 2, Loss: passes.MSE})
}

// tinyData opens a copy of the tiny model's data.
func tinyData(t *testing.T) *data.Source {
	content, err := os.ReadFile("../../testdata/formats/data.safetensors")
	check(t, err)
	path := filepath.Join(t.TempDir(), "data.safetensors")
	check(t, os.WriteFile(path, content, 0o666))
	source, err := data.Open(path)
	check(t, err)
	t.Cleanup(func() { _ = source.Close() }) // some tests change the file, which this reports again
	return source
}

func lossOf(t *testing.T, p *driver.Program) float64 {
	t.Helper()
	result, err := Evaluate(t.Context(), p, tinyData(t), EvalOptions{})
	check(t, err)
	return result.Loss
}

func TestAProgramHasTheWeightsThatItWasTrainedTo(t *testing.T) {
	reference, dir := loadTiny(t), t.TempDir()
	before := lossOf(t, reference)
	summary, err := Train(t.Context(), reference, tinyData(t), Options{Steps: 9, RunOptions: driver.RunOptions{KeepInitialWeights: true}})
	check(t, err)
	if got := lossOf(t, reference); got != before {
		t.Errorf("KeepInitialWeights: the loss went from %v to %v", before, got)
	}
	check(t, reference.SetWeights(summary.Weights))
	want := lossOf(t, reference)
	for _, o := range []Options{{}, {DiscardWeights: true, Save: dir + "/weights"}, {DiscardWeights: true, Checkpoints: Checkpoints{Dir: dir + "/run"}}} {
		p := loadTiny(t)
		o.Steps = 9
		_, err := Train(t.Context(), p, tinyData(t), o)
		check(t, err)
		if got := lossOf(t, p); got != want || got == before {
			t.Errorf("%+v: the loss is %v, want %v, and before training it was %v", o, got, want, before)
		}
	}

	p := loadTiny(t)
	check(t, p.Run(t.Context(), driver.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		stepped := errors.Join(stepTiny(ctx, e), stepTiny(ctx, e), stepTiny(ctx, e))
		w, err := e.Weights(ctx)
		return errors.Join(stepped, err, reference.SetWeights(w))
	}))
	if got, want := lossOf(t, p), lossOf(t, reference); got != want || got == before {
		t.Errorf("after Run the loss is %v, want %v", got, want)
	}
	_, err = Train(t.Context(), p, tinyData(t), Options{Steps: 3, DiscardWeights: true})
	check(t, err)
	if _, err := Evaluate(t.Context(), p, tinyData(t), EvalOptions{}); !errors.Is(err, badinput.Err) {
		t.Errorf("weights that were discarded: %v", err)
	}
}

func TestDataThatChangesEndsTheRunWithItsWorkSaved(t *testing.T) {
	want, err := Train(t.Context(), loadTiny(t), tinyData(t), Options{Steps: 4})
	check(t, err)
	for name, change := range map[string]func(path string) error{
		"shrinks": func(path string) error { return os.Truncate(path, 0) },
		"is written": func(path string) error { // the clock may not have ticked since the file was made
			return errors.Join(os.WriteFile(path, make([]byte, 1144), 0o666), os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
		},
	} {
		source, save := tinyData(t), filepath.Join(t.TempDir(), "weights.safetensors")
		check(t, os.WriteFile(save, []byte("earlier"), 0o666))
		trained := loadTiny(t)
		got, err := Train(t.Context(), trained, source, Options{Steps: 9, Save: save, OnStep: func(s Step) error {
			if s.Step == 4 {
				return change(source.Name())
			}
			return nil
		}})
		if !errors.Is(err, driver.ErrInputChanged) || got == nil || !strings.Contains(err.Error(), "weights.1.safetensors") {
			t.Fatalf("the data %s: %v", name, err)
		}
		p := loadTiny(t)
		check(t, p.LoadWeights(got.Saved))
		if earlier, _ := os.ReadFile(save); string(earlier) != "earlier" || !cmp.Equal(weightsOf(t, p), want.Weights) {
			t.Errorf("the data %s: the earlier file must stay, and the new one have the weights of step 4", name)
		}
		if lossOf(t, trained) != lossOf(t, p) {
			t.Errorf("the data %s: the program must have the weights that it saved", name)
		}
	}
}

func TestARollbackAbandonsTheLaterCheckpoints(t *testing.T) {
	dir, p := t.TempDir(), loadTiny(t)
	_, err := Train(t.Context(), p, tinyData(t), Options{Steps: 9, Checkpoints: Checkpoints{Dir: dir, Every: 3}})
	check(t, err)
	check(t, p.Run(t.Context(), driver.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		if _, err := e.LoadCheckpoint(ctx, dir+"/step-00000003"); err != nil {
			return err
		}
		stepped := stepTiny(ctx, e)
		_, saved := e.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{})
		from, err := e.Resume(ctx, dir)
		if err == nil && from.Steps != 4 {
			t.Errorf("Resume took %s", from.Path)
		}
		return errors.Join(stepped, saved, err)
	}))
	if !checkpoint.Is(dir + "/step-00000009.abandoned") {
		t.Error("an abandoned checkpoint was deleted")
	}
}

func TestOnlyTwoFailedCheckpointsInARowEndARun(t *testing.T) {
	dir := t.TempDir()
	run, blocked := dir+"/run", map[int]bool{2: true, 4: true, 5: true}
	summary, err := Train(t.Context(), loadTiny(t), tinyData(t), Options{
		Steps: 99, Fallback: dir + "/weights", Checkpoints: Checkpoints{Dir: run, Every: 1},
		OnStep: func(s Step) error { // a file takes the folder's place
			switch was := blocked[s.Step-1]; {
			case blocked[s.Step] && !was:
				return errors.Join(os.Rename(run, run+".away"), os.WriteFile(run, nil, 0o666))
			case !blocked[s.Step] && was:
				return errors.Join(os.Remove(run), os.Rename(run+".away", run))
			}
			return nil
		},
	})
	if !errors.Is(err, runtime.ErrNotSaved) || summary == nil || summary.Steps != 5 || summary.Saved != dir+"/weights" {
		t.Errorf("got %+v, %v", summary, err)
	}
}

func TestStepAllocatesNothing(t *testing.T) {
	info, _ := debug.ReadBuildInfo()
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop what it holds")
	}
	const warm, measured = 3, 10
	source := fixture.Data(t, "opticks")
	p := fixture.Load(t, "../../testdata/models/gpt2.onnx", driver.Job{
		Config: "../../testdata/cases/gpt2-ddp/config.json", Ranks: 2, Loss: passes.CausalLM, InputShapes: source.Shapes(),
	})
	// Steps take turns with this goroutine, so the count covers both ranks, their threads and the data.
	turn, done := make(chan struct{}), make(chan error, 1)
	go func() {
		_, err := Train(t.Context(), p, source, Options{
			RunOptions: driver.RunOptions{Threads: 2}, Steps: warm + 1 + measured + 2,
			OnStep: func(Step) error { turn <- struct{}{}; return nil },
		})
		close(turn)
		done <- err
	}()
	for range warm {
		<-turn
	}
	allocs := testing.AllocsPerRun(measured, func() { <-turn })
	<-turn
	<-turn // so no rank was already collecting the weights
	if check(t, <-done); allocs != 0 {
		t.Errorf("a step allocates %v times", allocs)
	}
}

func stepTiny(ctx context.Context, e *runtime.Engine) error {
	ones := ir.TensorOf(ir.TypeOf(ir.F32, 2, 3), 1, 1, 1, 1, 1, 1)
	_, err := e.TrainBatch(ctx, func(int) runtime.Batch { return runtime.Tensors{"x": ones, "labels": ones} })
	return err
}

// weightsOf returns the weights that an engine of p starts with.
func weightsOf(t *testing.T, p *driver.Program) (w driver.Weights) {
	check(t, p.Run(t.Context(), driver.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		all, err := e.Weights(ctx)
		if e.Rank() == 0 {
			w = all
		}
		return err
	}))
	return w
}

var check = fixture.Check
