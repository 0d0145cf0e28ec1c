package train

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// frozenBase has other values of w than the tiny model.
const frozenBase = "../../testdata/formats/frozen-1/base.safetensors"

const inBF16 = "bf16.enabled=true"

func loadFrozen(t *testing.T, set ...string) *driver.Program {
	return fixture.Load(t, "../../testdata/formats/model.ir",
		driver.Job{Config: "../../testdata/formats/config.json", Ranks: 2, Loss: passes.MSE, Freeze: []string{"w"}, Set: set})
}

// loadOnBase gives a program with w frozen a copy of frozenBase, and returns some ways to change that file.
func loadOnBase(t *testing.T, set ...string) (*driver.Program, map[string]func() error) {
	content, err := os.ReadFile(frozenBase)
	check(t, err)
	p, path := loadFrozen(t, set...), filepath.Join(t.TempDir(), "base")
	check(t, errors.Join(os.WriteFile(path, content, 0o666), p.LoadWeights(path)))
	touch := func() error { return os.Chtimes(path, time.Time{}, time.Unix(1, 0)) } // the clock may not have ticked
	return p, map[string]func() error{
		"touched":     touch,
		"rewritten":   func() error { return errors.Join(os.WriteFile(path, content, 0o666), touch()) },
		"replaced":    func() error { return errors.Join(os.WriteFile(path+".new", nil, 0o666), os.Rename(path+".new", path)) },
		"deleted":     func() error { return os.Remove(path) },
		"overwritten": func() error { return errors.Join(os.WriteFile(path, make([]byte, len(content)), 0o666), touch()) },
	}
}

func atStep2(change func() error) func(Step) error {
	return func(s Step) error {
		if s.Step == 2 {
			return change()
		}
		return nil
	}
}

func TestTrainingOutlivesAChangeToTheFileOfItsFrozenParameters(t *testing.T) {
	for _, set := range [][]string{nil, {inBF16}} {
		reference, changes := loadOnBase(t, set...)
		want, err := Train(t.Context(), reference, tinyData(t), Options{Steps: 4})
		check(t, err)
		for name := range changes {
			if name == "overwritten" && set != nil {
				continue
			}
			p, changes := loadOnBase(t, set...)
			dir := t.TempDir()
			got, err := Train(t.Context(), p, tinyData(t), Options{Steps: 4, Save: dir + "/save", Checkpoints: Checkpoints{Dir: dir + "/run"}, OnStep: atStep2(changes[name])})
			if err != nil || !cmp.Equal(got.Weights, want.Weights) || lossOf(t, p) != lossOf(t, reference) {
				t.Fatalf("%v, %s: other weights, or %v", set, name, err)
			}
			for _, stored := range []string{got.Saved, got.Checkpoint} {
				fresh := loadFrozen(t, set...)
				if err := fresh.LoadWeights(stored); err != nil || !cmp.Equal(weightsOf(t, fresh), want.Weights) {
					t.Errorf("%v, %s: %s has other weights, or %v", set, name, stored, err)
				}
			}
			r, err := checkpoint.Open(got.Checkpoint)
			check(t, err)
			if named := len(r.Frozen) > 0; named != (name == "touched" || name == "rewritten") {
				t.Errorf("%v, %s: the checkpoint names w: %v", set, name, named)
			}
		}
	}
}

func TestTheTrainedWeightsOutliveTheFrozenOnes(t *testing.T) {
	reference, _ := loadOnBase(t, inBF16)
	whole, err := Train(t.Context(), reference, tinyData(t), Options{Steps: 4})
	check(t, err)
	want := maps.Clone(whole.Weights)
	delete(want, "w")
	for _, checkpoints := range []string{"", t.TempDir()} {
		p, changes := loadOnBase(t, inBF16)
		dir := t.TempDir()
		got, err := Train(t.Context(), p, tinyData(t), Options{Steps: 4, Save: dir + "/w.safetensors", Checkpoints: Checkpoints{Dir: checkpoints}, OnStep: atStep2(changes["overwritten"])})
		if !errors.Is(err, driver.ErrInputChanged) || got == nil || !cmp.Equal(got.Weights, want) || got.Saved != dir+"/w.partial.safetensors" {
			t.Fatalf("got %+v and %v", got, err)
		}
		file, err := safetensors.Open(got.Saved)
		check(t, err)
		if !cmp.Equal(driver.Weights(file.Tensors), want) {
			t.Errorf("the rescued file has %v, want %v", file.Tensors, want)
		}
		if check(t, errors.Join(file.Close(), changes["rewritten"]())); lossOf(t, p) != lossOf(t, reference) {
			t.Error("with its file back, the program must have the trained weights")
		}
	}
}

func TestAProgramThatHasTrainedNeedsNoFile(t *testing.T) {
	for name, train := range map[string]func(*driver.Program) error{
		"Train": func(p *driver.Program) error {
			_, err := Train(t.Context(), p, tinyData(t), Options{Steps: 3})
			return err
		},
		"Run": func(p *driver.Program) error {
			return p.Run(t.Context(), driver.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error { return stepTiny(ctx, e) })
		},
	} {
		p, changes := loadOnBase(t)
		check(t, train(p))
		want := lossOf(t, p)
		for _, change := range []string{"touched", "rewritten", "overwritten"} {
			if check(t, changes[change]()); lossOf(t, p) != want {
				t.Errorf("after %s, a file that is %s changes the loss", name, change)
			}
		}
	}
}

func TestACheckpointFindsTheModelsOwnFrozenValuesUnderOtherWeights(t *testing.T) {
	reference, dir := loadFrozen(t), t.TempDir()
	want, err := Train(t.Context(), reference, tinyData(t), Options{Steps: 3, Checkpoints: Checkpoints{Dir: dir}})
	check(t, err)
	loaded, _ := loadOnBase(t)
	trained := loadTiny(t)
	_, err = Train(t.Context(), trained, tinyData(t), Options{Steps: 3})
	check(t, err)
	for name, p := range map[string]*driver.Program{"LoadWeights": loaded, "Train": trained} {
		if err := p.LoadWeights(dir); err != nil || !cmp.Equal(weightsOf(t, p), want.Weights) {
			t.Errorf("after %s: other weights, or %v", name, err)
		}
	}
	resumed, _ := loadOnBase(t)
	got, err := Train(t.Context(), resumed, tinyData(t), Options{Steps: 3, Checkpoints: Checkpoints{Dir: dir, Resume: true}})
	if err != nil || !cmp.Equal(got.Weights, want.Weights) {
		t.Errorf("resuming gave other weights, or %v", err)
	}
}
