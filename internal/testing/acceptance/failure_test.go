package acceptance

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

func TestBarrierWaitsForEveryRank(t *testing.T) {
	t.Parallel()
	var arrivals atomic.Int64
	runThrough(t, awkward.with(zero(0)).compile(t), jitter(0), func(r rank, g *jittery) {
		for round := range 50 {
			g.dawdle()
			arrivals.Add(1)
			check(r.Barrier(r.ctx))
			if got, want := int(arrivals.Load()), (round+1)*awkward.Ranks; got < want {
				t.Errorf("rank %d passed after %d of %d arrivals", r.Rank(), got, want)
			}
		}
	})
}

func TestOneFailingRankStopsAll(t *testing.T) {
	t.Parallel()
	fault := errors.New("the disk is on fire")
	eachStage(t, 3, func(t *testing.T, stage int) {
		err := tryRun(t.Context(), awkward.with(zero(stage)).compile(t), func(r rank) {
			if r.Rank() == 1 {
				deepSpeedPattern(r)
				r.pass(r.batch(1, 0))
				check(fault)
			}
			stopped := drive(r.ctx, r.Engine, r.inputs, func(r rank) { r.train(2, deepSpeedPattern) })
			wantError(t, stopped, collective.ErrAborted, "rank 1", fault.Error())
			wantError(t, r.Barrier(context.Background()), collective.ErrAborted)
			check(stopped)
		})
		if !errors.Is(err, fault) || errors.Is(err, collective.ErrAborted) {
			t.Errorf("Run returned %v; want the failure, and none of its consequences", err)
		}
	})
}

func TestRanksThatDisagreeDoNotHang(t *testing.T) {
	t.Parallel()
	err := tryRun(t.Context(), regression.with(zero(3)).compile(t), func(r rank) {
		if r.Rank() == 0 {
			must(r.Weights(r.ctx)) // which every rank must call
		}
		check(r.Barrier(r.ctx))
	})
	wantError(t, err, collective.ErrMismatch)
}

func TestCancellingEndsTheRun(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	wantError(t, tryRun(ctx, regression.with(zero(3)).compile(t), func(r rank) {
		for {
			if deepSpeedPattern(r).Step == 2 && r.Rank() == 1 {
				cancel()
			}
		}
	}), context.Canceled)
}

func TestAClosedEngineRefusesEveryCall(t *testing.T) {
	t.Parallel()
	run(t, twoByTwo.with(zero(1)).compile(t), func(r rank) {
		snapshot := must(r.Snapshot(r.ctx))
		check(r.Close())
		for _, err := range []error{
			errorOf(r.Forward(r.ctx, gradient(1, 1))), r.Backward(r.ctx), errorOf(r.Step(r.ctx)), r.ZeroGrad(r.ctx), r.NoSync(nil),
			r.AllReduceGradients(r.ctx), r.Barrier(r.ctx), errorOf(r.Weights(r.ctx)), errorOf(r.Gradient(r.ctx, "w")),
			errorOf(r.LocalGradient("w")), errorOf(r.OptimizerState(r.ctx, "w")), errorOf(r.Output("loss")),
			errorOf(r.Snapshot(r.ctx)), r.Restore(r.ctx, snapshot), r.Load(r.ctx, snapshot.State),
			errorOf(r.SaveCheckpoint(r.ctx, t.TempDir(), runtime.CheckpointOptions{})), errorOf(r.Resume(r.ctx, t.TempDir())), errorOf(r.SaveWeights(r.ctx, "", nil)),
		} {
			wantError(t, err, runtime.ErrClosed)
		}
	})
}

func TestErrorsCanBeToldApart(t *testing.T) {
	kinds := []error{
		runtime.ErrUnreduced, runtime.ErrNoSyncIncompatible, runtime.ErrNoSyncReentry, runtime.ErrStepInNoSync,
		runtime.ErrMinLossScale, runtime.ErrClosed, collective.ErrAborted, dscc.ErrBadInput,
	}
	for i, err := range kinds {
		for k, other := range kinds {
			if errors.Is(err, other) != (i == k) {
				t.Errorf("%q matches %q", err, other)
			}
		}
		wantSame(t, err.Error()+" is an ErrOrder", errors.Is(err, runtime.ErrOrder), i < 4)
	}
}

func TestAGradientThatIsNotFiniteIsSkippedInEveryPrecision(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		for _, precision := range []string{"", bf16, "fp16.enabled=true fp16.loss_scale=128"} {
			run(t, twoByTwo.with(zero(stage), precision).compile(t), func(r rank) {
				for _, poison := range []float64{math.NaN(), math.Inf(-1)} {
					r.passAndStep(gradient([]float64{1, poison}[r.Rank()], 1))
					result := r.passAndStep(gradient(1, 1))
					wantSame(t, "skipped, and for an overflow", []bool{result.Skipped, result.Overflow}, []bool{true, true})
				}
				r.passAndStep(r.uneven(2))
				r.passAndStep(r.uneven(4))
				r.wantDescent(t, 3)
			})
		}
	})
}

func TestAStepWithNoLabelIsSkipped(t *testing.T) {
	t.Parallel()
	run(t, awkward.with(zero(2)).compile(t), func(r rank) {
		before, batch := must(r.Snapshot(r.ctx)), r.batch(0, 0)
		batch["labels"] = ir.TensorOf(batch["labels"].Type, ir.IgnoreLabel, ir.IgnoreLabel)
		r.passAndStep(batch)
		result := r.passAndStep(batch)
		wantSame(t, "skipped, and for an overflow", []bool{result.Skipped, result.Overflow}, []bool{true, false})
		wantSame(t, "weights and moments", must(r.Snapshot(r.ctx)).State, before.State)
	})
}

func TestARunThatOnlySkipsEndsInAnError(t *testing.T) {
	t.Parallel()
	wantError(t, tryRun(t.Context(), twoByTwo.with(zero(2)).compile(t), func(r rank) {
		for range 2 * runtime.MaxSkips {
			r.passAndStep(gradient(math.NaN(), 0))
		}
	}), runtime.ErrNoProgress, "100 steps in a row")
}
