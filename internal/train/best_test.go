package train

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// overfitter's output after step n is 1 - 0.9ⁿ, on its way to the training data's 1. That is nearest the held-out 0.35 at step 4.
func overfitter(t *testing.T, set ...string) *driver.Program {
	set = append([]string{"optimizer.type=SGD", "optimizer.params.lr=0.05", "train_batch_size=4"}, set...)
	return compileLayers(t, driver.Job{Loss: passes.MSE, Ranks: 2, Set: set}, func(b *nn.Builder) { b.Output("y", shifted(b, b.Input("x", ir.F32, 2, 2))) })
}

func targets(t *testing.T, y float64) *data.Source {
	rows := ir.TypeOf(ir.F32, 4, 2)
	return dataOf(t, ir.NewTensor(rows), ir.TensorOf(rows, slices.Repeat([]float64{y}, rows.Size())...))
}

func lossAfter(step int) float64 { return math.Pow(0.65-math.Pow(0.9, float64(step)), 2) }

func wantWeightsOf(t *testing.T, p *driver.Program, step int) {
	t.Helper()
	got, err := Evaluate(t.Context(), p, targets(t, 0.35), EvalOptions{})
	if check(t, err); math.Abs(got.Loss-lossAfter(step)) > 1e-6 {
		t.Errorf("the held-out loss is %v, and that of step %d is %v", got.Loss, step, lossAfter(step))
	}
}

func TestPatienceEndsWithTheBestWeights(t *testing.T) {
	for _, set := range [][]string{nil, {"pipeline.stages=2"}, {"zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=0"}} {
		p, save := overfitter(t, set...), filepath.Join(t.TempDir(), "weights")
		s, err := Train(t.Context(), p, targets(t, 1), Options{Steps: 50, EvalData: targets(t, 0.35), Patience: 3, Save: save})
		check(t, err)
		if h := s.HeldOut; s.Steps != 7 || s.Stopped || s.WeightsStep != 4 || !h.EndedEarly || h.Before.Step != 0 || h.Best.Step != 4 || h.Last.Step != 7 {
			t.Errorf("%q: got %+v, with %+v", set, s, h)
		}
		wantWeightsOf(t, p, 4)
		check(t, p.LoadWeights(save))
		wantWeightsOf(t, p, 4)
	}
}

func TestTheBestCheckpointIsKeptAndRemembered(t *testing.T) {
	dir := t.TempDir()
	run := func(steps, patience int, held *data.Source, names string) (*driver.Program, *Summary) {
		t.Helper()
		p := overfitter(t)
		s, err := Train(t.Context(), p, targets(t, 1), Options{
			Steps: steps, EvalData: held, Patience: patience, DiscardWeights: true, Checkpoints: Checkpoints{Dir: dir, Every: 1, Keep: 1, Resume: true},
		})
		check(t, err)
		paths, err := filepath.Glob(dir + "/*")
		if got := strings.NewReplacer(dir+"/", "", "step-000000", "").Replace(strings.Join(paths, " ")); err != nil || got != names {
			t.Errorf("to step %d, the folder has %s, and not %s", steps, got, names)
		}
		return p, s
	}
	held := targets(t, 0.35)
	p, first := run(6, 0, held, "best 04 06")
	wantWeightsOf(t, p, 6)
	check(t, p.LoadWeights(filepath.Join(dir, "best")))
	wantWeightsOf(t, p, 4)
	run(8, 0, nil, "best 04 08")

	for range 2 { // the second run has nothing left to do
		p, s := run(50, 3, held, "best 04 09")
		wantWeightsOf(t, p, 4)
		if diff := cmp.Diff(first.HeldOut.Before, s.HeldOut.Before) + cmp.Diff(first.HeldOut.Best, s.HeldOut.Best); diff != "" || s.HeldOut.Checkpoint != first.HeldOut.Checkpoint {
			t.Errorf("the best checkpoint is %s; %s", s.HeldOut.Checkpoint, diff)
		}
	}
	if _, s := run(50, 2, targets(t, 0.72), "best 12 14"); s.HeldOut.Before.Step != 9 || s.WeightsStep != 12 {
		t.Errorf("on other held-out data, got %+v", s)
	}
}

func TestAUsersOwnBestIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/best", []byte("notes"), 0o666))
	s, err := Train(t.Context(), overfitter(t), targets(t, 1), Options{Steps: 6, EvalData: targets(t, 0.35), Checkpoints: Checkpoints{Dir: dir}})
	check(t, err)
	if notes, err := os.ReadFile(dir + "/best"); string(notes) != "notes" || !strings.HasSuffix(s.HeldOut.Checkpoint, "4") {
		t.Errorf("the file has %q, with %v, and the best checkpoint is %s", notes, err, s.HeldOut.Checkpoint)
	}
}

func TestPatienceOutlivesDivergence(t *testing.T) {
	rising := []string{"optimizer.params.lr=null", "scheduler.type=LRRangeTest", "scheduler.params.lr_range_test_min_lr=0.05",
		"scheduler.params.lr_range_test_step_size=5", "scheduler.params.lr_range_test_step_rate=200", "scheduler.params.lr_range_test_staircase=true"}
	o := Options{Steps: 9, EvalData: targets(t, 0.35)}
	if _, err := Train(t.Context(), overfitter(t, rising...), targets(t, 1), o); !errors.Is(err, ErrDiverged) {
		t.Fatalf("without a patience, got %v", err)
	}
	p := overfitter(t, rising...)
	o.Patience = 4
	_, err := Train(t.Context(), p, targets(t, 1), o)
	check(t, err)
	wantWeightsOf(t, p, 4)
}

func TestTheSummaryAveragesATenthOfTheSteps(t *testing.T) {
	var evaluated []int
	s, err := Train(t.Context(), overfitter(t), dataOf(t, ir.NewTensor(ir.TypeOf(ir.F32, 4000, 2)), ir.TensorOf(ir.TypeOf(ir.F32, 4000, 2), slices.Repeat([]float64{1}, 8000)...)),
		Options{Steps: 60, EvalData: targets(t, 1), EvalOften: true, OnEval: func(s Score) error {
			evaluated = append(evaluated, s.Step)
			return nil
		}})
	check(t, err)
	var start, end float64
	for step := range 6 {
		start, end = start+math.Pow(0.81, float64(step))/6, end+math.Pow(0.81, float64(59-step))/6
	}
	if c := s.Course; c.Window != 6 || c.Samples != 240 || math.Abs(c.Start.Loss/start-1) > 1e-5 || math.Abs(c.End.Loss/end-1) > 1e-3 {
		t.Errorf("got %+v; want a loss from %v to %v", c, start, end)
	}
	if want := []int{0, 6, 12, 18, 24, 30, 36, 42, 48, 54, 60}; !slices.Equal(evaluated, want) {
		t.Errorf("it was evaluated after steps %v", evaluated)
	}
}
