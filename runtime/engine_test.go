package runtime_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

func wantError(t *testing.T, err, kind error, phrase string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v; want %q, saying %q", err, kind, phrase)
	}
}

func TestStepUpdatesAtTheBoundaryWithEveryRanksGradients(t *testing.T) {
	check(t, onRanks(t, 2, 3, func(ctx context.Context, e *runtime.Engine) error {
		for micro := range 3 {
			got, err := microBatch(ctx, e, batch(e.Rank()+1, micro))
			if err != nil {
				return err
			}
			var want runtime.StepResult
			if micro == 2 {
				want = runtime.StepResult{
					Boundary: true, Step: 1, GradNorm: 15, LR: 1, LossScale: 1,
					Traffic: runtime.Traffic{collective.AllReduce: {Calls: 1, Bytes: 4}},
				}
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("rank %d, micro-batch %d:\n%s", e.Rank(), micro, diff)
			}
			if place := read(t, e, ir.Control, ir.MicroBatch).Int(0); place != int64(3*e.Rank()+micro) {
				t.Errorf("rank %d, micro-batch %d has place %d in the global batch", e.Rank(), micro, place)
			}
		}
		weights, err := e.Weights(ctx)
		if err == nil && (len(weights) != 1 || weights["w"].Float(0) != 85) {
			t.Errorf("rank %d has weights %v; want w = 85", e.Rank(), weights)
		}
		return err
	}))
}

func TestScheduleMovesOnlyOnAppliedUpdates(t *testing.T) {
	e := loaded(t, 1, runtime.Options{})
	for i, want := range []struct {
		x  int
		lr float64
	}{{1, 1}, {1, 1}, {0, 2}, {0, 2}, {1, 2}, {1, 3}} {
		got, err := microBatch(t.Context(), e, batch(want.x, 0))
		check(t, err)
		if got.Step != i+1 || got.LR != want.lr || got.Skipped != (want.x == 0) {
			t.Errorf("step %d: got %+v, want %+v", i+1, got, want)
		}
	}
	for range runtime.MaxSkips - 1 {
		_, err := microBatch(t.Context(), e, batch(0, 0))
		check(t, err)
	}
	_, err := microBatch(t.Context(), e, batch(0, 0))
	wantError(t, err, runtime.ErrNoProgress, "100 steps in a row")
}

func TestRandomKeyFollowsSeedAndStep(t *testing.T) {
	seen := map[int64]int{}
	for _, seed := range []uint64{0, 1, 1} {
		e := loaded(t, 2, runtime.Options{Seed: seed})
		for range 4 {
			_, err := microBatch(t.Context(), e, batch(0, 0))
			check(t, err)
			seen[read(t, e, ir.Control, ir.RandomKey).Int(0)]++
		}
	}
	if len(seen) != 4 {
		t.Errorf("two seeds by two steps gave the keys %v", seen)
	}
}

func TestIllegalCallsChangeNothing(t *testing.T) {
	e, ctx := unloaded(t, 2, runtime.Options{}), t.Context()
	forward := func() error { _, err := e.Forward(ctx, batch(1, 2)); return err }
	step := func() error { _, err := e.Step(ctx); return err }

	wantError(t, forward(), runtime.ErrOrder, "allows Load")
	check(t, e.Load(ctx, weight(100)))
	for range 2 {
		wantError(t, e.Backward(ctx), runtime.ErrOrder, "allows Load or Forward")
		check(t, forward())
		wantError(t, step(), runtime.ErrOrder, "needs a Backward")
		check(t, e.Backward(ctx))
		check(t, step())
		wantError(t, step(), runtime.ErrOrder, "needs a Backward")
	}
	if w := read(t, e, ir.Param, "w").Float(0); w != 94 {
		t.Errorf("w is %v, want 94", w)
	}
	check(t, errors.Join(e.Close(), e.Close()))
	_, err := e.Weights(ctx)
	wantError(t, err, runtime.ErrClosed, "closed")
	wantError(t, forward(), runtime.ErrClosed, "closed")
}

func TestBadBatchesAndWeightsAreRefused(t *testing.T) {
	e, ctx := unloaded(t, 1, runtime.Options{}), t.Context()
	for phrase, state := range map[string]runtime.State{
		`param "w" has no first value`: {},
		`no param "v"`:                 {{Role: ir.Param, Name: "v"}: ir.NewTensor(ir.TypeOf(ir.F32))},
		"given is f32[2]":              {{Role: ir.Param, Name: "w"}: ir.NewTensor(ir.TypeOf(ir.F32, 2))},
	} {
		wantError(t, e.Load(ctx, state), badinput.Err, phrase)
	}
	check(t, e.Load(ctx, weight(100)))
	for phrase, b := range map[string]runtime.Tensors{
		`no tensor for input "x"`:     {},
		"the batch has i32[3]":        batch(1, 2, 3),
		"the batch has f32[2]":        {"x": ir.NewTensor(ir.TypeOf(ir.F32, 2))},
		`row 1 of input "x" holds 10`: batch(1, 10),
		"holds -100":                  batch(ir.IgnoreLabel, 1),
	} {
		_, err := e.Forward(ctx, b)
		wantError(t, err, badinput.Err, phrase)
	}
	loss, err := e.Forward(ctx, batch(3))
	check(t, err)
	if samples := read(t, e, ir.Control, program.Samples).Int(0); samples != 1 || loss != 600 {
		t.Errorf("a short batch gave %d samples and loss %v; want its one row, repeated", samples, loss)
	}
}

func TestOneRanksFailureIsTheOneReported(t *testing.T) {
	err := onRanks(t, 3, 1, func(ctx context.Context, e *runtime.Engine) error {
		_, err := microBatch(ctx, e, batch(1, []int{1, 1, 9}[e.Rank()]))
		if _, again := e.Step(ctx); err == nil || !errors.Is(again, err) {
			t.Errorf("rank %d: got %v, and then %v", e.Rank(), err, again)
		}
		return err
	})
	if wantError(t, err, badinput.Err, "the table of nines"); errors.Is(err, collective.ErrAborted) {
		t.Errorf("%q is a consequence, not the cause", err)
	}
}

func TestRankThatLeavesEarlyDoesNotHangTheOthers(t *testing.T) {
	err := onRanks(t, 2, 1, func(ctx context.Context, e *runtime.Engine) (err error) {
		if e.Rank() == 0 {
			_, err = microBatch(ctx, e, batch(1, 1))
		}
		return err
	})
	wantError(t, err, collective.ErrAborted, "rank 1")
}

func TestCancelledContextEndsACall(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := loaded(t, 1, runtime.Options{}).Forward(ctx, batch(1, 1))
	wantError(t, err, context.Canceled, "canceled")
}

func TestValidateFindsDamage(t *testing.T) {
	for phrase, damage := range map[string]func(*program.Program){
		"each must be from 1":       func(p *program.Program) { p.Settings.Accumulation = 0 },
		"not inside the arena":      func(p *program.Program) { p.ArenaBytes -= program.Alignment },
		"at -64":                    func(p *program.Program) { p.Routines[0].Instrs[0].Buffers[0].Offset = -64 },
		"not a multiple of 64":      func(p *program.Program) { p.Tensors[1].Offset += 4 },
		"does not declare it":       func(p *program.Program) { p.Tensors[0].Shape = ir.Shape{1} },
		`define kernel "other"`:     func(p *program.Program) { p.Kernels[0].Name = "other" },
		"-1 tasks":                  func(p *program.Program) { p.Kernels[0].Tasks = -1 },
		"no kernel 3":               func(p *program.Program) { p.Routines[0].Instrs[0].Kernel = 3 },
		"takes buffers of [4 4 4]":  func(p *program.Program) { p.Routines[1].Instrs[0].Buffers[2].Bytes = 2 },
		"a copy needs two buffers":  func(p *program.Program) { p.Routines[1].Instrs[0].Op = ir.OpCopy },
		"is no instruction":         func(p *program.Program) { p.Routines[1].Instrs[0].Op = ir.OpAdd },
		"cannot hold f64":           func(p *program.Program) { p.Routines[2].Instrs[0].DType = ir.F64 },
		"has no wait":               func(p *program.Program) { p.Routines[2].Instrs = p.Routines[2].Instrs[:1] },
		"no collective has ticket":  func(p *program.Program) { p.Routines[2].Instrs[1].Ticket = 1 },
		"which does not exist":      func(p *program.Program) { p.Routines = p.Routines[1:] },
		`no update call in state "`: func(p *program.Program) { p.Transitions = p.Transitions[:5] },
	} {
		p, m := toy(t, 2, 2)
		damage(p)
		if err := runtime.Validate(p, m); err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v; want an error that says %q", err, phrase)
		}
	}
}
