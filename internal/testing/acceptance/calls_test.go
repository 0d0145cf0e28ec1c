package acceptance

// The order of an engine's calls, and where optimizer steps end.

import (
	"math"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/runtime"
)

// twoByTwo is a probe on two ranks with two micro-batches in a step.
var twoByTwo = probe.on(2, 2, 1).with(sgd)

// uneven is a batch whose gradient differs between two ranks, and is (x, -x) on average.
func (r rank) uneven(x float64) runtime.Tensors {
	return gradient(x*(0.5+float64(r.Rank())), -x*(1.5-float64(r.Rank())))
}

// wantDescent checks how far a probe has moved, as the sum of its steps' gradients.
func (r rank) wantDescent(t *testing.T, x float64) {
	t.Helper()
	wantSame(t, "the weights", r.probeWeights(), []float64{1 - x/8, 1 + x/8})
}

func TestEveryPatternGivesTheSameBits(t *testing.T) {
	t.Parallel()
	const steps = 3
	pyTorchPattern := func(r rank) runtime.StepResult {
		r.noSync(func() { r.pass(r.batch(r.Progress().Steps, 0)) })
		return r.passAndStep(r.batch(r.Progress().Steps, 1))
	}
	cautiousPattern := func(r rank) runtime.StepResult {
		r.pass(r.batch(r.Progress().Steps, 0))
		r.pass(r.batch(r.Progress().Steps, 1))
		check(r.AllReduceGradients(r.ctx))
		check(r.AllReduceGradients(r.ctx))
		return must(r.Step(r.ctx))
	}
	eachStage(t, 3, func(t *testing.T, stage int) {
		p := awkward.with(zero(stage)).compile(t)
		want := train(t, p, steps, deepSpeedPattern)
		wantSame(t, "one Step after needless reductions", train(t, p, steps, cautiousPattern), want)
		if stage < 2 {
			wantSame(t, "Paddle's calling pattern", train(t, p, steps, paddlePattern), want)
			wantSame(t, "NoSync for all but the last pass", train(t, p, steps, pyTorchPattern), want)
		}
	})
}

func TestOnlyABoundaryUpdates(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage)).compile(t), func(r rank) {
			wantSame(t, "the first Step", r.passAndStep(r.uneven(2)), runtime.StepResult{})
			r.wantDescent(t, 0)
			last := r.passAndStep(r.uneven(4))
			wantSame(t, "the second", []any{last.Boundary, last.Step, last.LR, last.LossScale}, []any{true, 1, 0.125, 1.0})
			r.wantDescent(t, 3)
			wantSame(t, "the gradient afterwards", r.probeGradient(), []float64{0, 0})
		})
	})
}

func TestUnreducedGradientsAreRefused(t *testing.T) {
	t.Parallel()
	eachStage(t, 1, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage)).compile(t), func(r rank) {
			r.noSync(func() {
				r.pass(r.uneven(2))
				r.pass(r.uneven(4))
			})
			wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrUnreduced, "AllReduceGradients")
			wantError(t, errorOf(r.Gradient(r.ctx, "w")), runtime.ErrUnreduced, "AllReduceGradients")
			r.wantDescent(t, 0)
			check(r.AllReduceGradients(r.ctx))
			must(r.Step(r.ctx))
			r.wantDescent(t, 3)
		})
	})
}

func TestBackwardAfterAReductionCountsEachPassOnce(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		for _, division := range []string{"", "gradient_predivide_factor=4"} {
			run(t, twoByTwo.with(zero(stage), division).compile(t), func(r rank) {
				r.pass(r.uneven(2))
				must(r.Forward(r.ctx, r.uneven(4)))
				check(r.AllReduceGradients(r.ctx)) // with the activations held
				wantSame(t, "half a step's gradient", r.probeGradient(), []float64{1, -1})
				check(r.Backward(r.ctx))
				wantSame(t, "the whole step's", r.probeGradient(), []float64{3, -3})
				r.passAndStep(r.uneven(8)) // one more than a step has
				r.wantDescent(t, 7)
			})
		}
	})
}

func TestZeroGrad(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		p := awkward.with(zero(stage)).compile(t)
		wantSame(t, "steps after passes that were dropped", train(t, p, 2, func(r rank) runtime.StepResult {
			r.pass(r.batch(77, 0))
			r.pass(r.batch(77, 1))
			check(r.ZeroGrad(r.ctx))
			wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrOrder, "Backward")

			must(r.Forward(r.ctx, r.batch(r.Progress().Steps, 0)))
			check(r.ZeroGrad(r.ctx)) // as many PyTorch loops do
			check(r.Backward(r.ctx))
			return r.passAndStep(r.batch(r.Progress().Steps, 1))
		}), train(t, p, 2, deepSpeedPattern))

		run(t, twoByTwo.with(zero(stage)).compile(t), func(r rank) {
			r.passAndStep(r.uneven(2))
			must(r.Forward(r.ctx, r.uneven(4)))
			check(r.ZeroGrad(r.ctx))
			check(r.Backward(r.ctx))
			wantSame(t, "a micro-batch that Step counted still counts", must(r.Step(r.ctx)).Boundary, true)
			r.wantDescent(t, 2)
		})
	})
}

func TestAccumulationBoundaryByHand(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage)).compile(t), func(r rank) {
			var ends []bool
			step := func() { ends = append(ends, r.passAndStep(r.uneven(2)).Boundary) }
			for _, boundary := range []bool{false, false, false, true, true} {
				r.SetAccumulationBoundary(boundary)
				step()
			}
			r.ResetAccumulationBoundary()
			step()
			step()
			wantSame(t, "boundaries", ends, []bool{false, false, false, true, true, false, true})
			r.wantDescent(t, 7) // a loss in the model is divided by the config's two steps, however many there are

			step()
			r.SetAccumulationBoundary(true) // the data has run out
			check(r.AllReduceGradients(r.ctx))
			must(r.Step(r.ctx))
			r.wantDescent(t, 8)
		})
	})
}

func TestAnAttachedLossIsTheMeanOfHoweverManyPasses(t *testing.T) {
	t.Parallel()
	p := regression.with(zero(1)).compile(t)
	repeated := func(passes int) history {
		return train(t, p, 2, func(r rank) runtime.StepResult {
			r.noSync(func() {
				for range passes {
					r.pass(r.batch(r.Progress().Steps, 0))
				}
			})
			check(r.AllReduceGradients(r.ctx))
			return must(r.Step(r.ctx))
		})
	}
	wantNear(t, "a batch five times beside once", repeated(5), repeated(1))
}

func TestSetLRReplacesTheSchedule(t *testing.T) {
	t.Parallel()
	run(t, twoByTwo.with("scheduler.type=WarmupLR scheduler.params.warmup_num_steps=10").compile(t), func(r rank) {
		wantSame(t, "the schedule's first rate", r.LR(), 0)
		check(r.SetLR(0.25))
		for _, bad := range []float64{-1, math.NaN(), math.Inf(1)} {
			wantError(t, r.SetLR(bad), dscc.ErrBadInput, "learning rate")
		}
		for range 2 {
			r.passAndStep(r.uneven(1))
			wantSame(t, "the rate used", r.passAndStep(r.uneven(1)).LR, 0.25)
		}
		r.wantDescent(t, 4)
	})
}

func TestMisplacedCallsChangeNothing(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage)).compile(t), func(r rank) {
			wantError(t, r.Backward(r.ctx), runtime.ErrOrder, "Forward")
			wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrOrder, "Backward")
			r.pass(r.uneven(2))
			wantError(t, r.Backward(r.ctx), runtime.ErrOrder, "Forward")
			must(r.Step(r.ctx))
			wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrOrder, "Backward")

			must(r.Forward(r.ctx, r.uneven(100)))
			wantError(t, errorOf(r.Forward(r.ctx, runtime.Tensors{})), dscc.ErrBadInput, `"x"`)
			wantError(t, r.Backward(r.ctx), runtime.ErrOrder, "failed")
			r.passAndStep(r.uneven(4))
			r.wantDescent(t, 3)
		})
	})
}
