package acceptance

import (
	"fmt"
	"math"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/runtime"
)

// These follow DeepSpeed's tests/unit/runtime/test_no_sync_ctxt.py.

var simpleModel = job{define: func(b *nn.Builder, batch int) {
	logits := b.Linear("linear", b.Input("x", ir.F32, batch, 64), 64)
	b.Output("loss", b.CrossEntropyLoss(logits, b.Input("labels", ir.I64, batch)))
}}.on(2, 1, 1).with("optimizer.type=Adam optimizer.params.lr=1e-3")

// simpleSamples is the number that each rank passes over.
const simpleSamples = 32

func eachStageAndPrecision(t *testing.T, last int, test func(t *testing.T, stage int, r rank)) {
	for name, precision := range map[string]string{"float32": "", "fp16": fp16, "bf16": bf16} {
		subtest(t, name, func(t *testing.T) {
			eachStage(t, last, func(t *testing.T, stage int) {
				p := simpleModel.with(precision, fmt.Sprint("zero_optimization.stage=", stage)).compile(t)
				run(t, p, func(r rank) {
					check(r.Barrier(r.ctx))
					test(t, stage, r)
				})
			})
		})
	}
}

func TestNoSyncIsRefusedFromStageTwo(t *testing.T) {
	t.Parallel()
	eachStageAndPrecision(t, 3, func(t *testing.T, stage int, r rank) {
		passes := 0
		err := r.NoSync(func() error {
			for ; passes < simpleSamples; passes++ {
				r.pass(r.batch(passes, 0))
			}
			return nil
		})
		if stage < 2 {
			check(err)
			wantSame(t, "passes", passes, simpleSamples)
			return
		}
		wantError(t, err, runtime.ErrNoSyncIncompatible, "no_sync context manager is incompatible")
		wantSame(t, "passes", passes, 0)
		wantSame(t, "steps after the refusal", deepSpeedPattern(r).Step, 1)
	})
}

func TestStepIsRefusedInsideNoSync(t *testing.T) {
	t.Parallel()
	eachStageAndPrecision(t, 1, func(t *testing.T, _ int, r rank) {
		r.noSync(func() {
			for i := range simpleSamples {
				r.pass(r.batch(i, 0))
				wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrStepInNoSync, "It is illegal to call Engine.step() inside no_sync context manager")
			}
		})
	})
}

func TestNoSyncReentryIsRefused(t *testing.T) {
	t.Parallel()
	eachStageAndPrecision(t, 1, func(t *testing.T, _ int, r rank) {
		r.noSync(func() {
			err := r.NoSync(func() error {
				t.Error("the inner body ran")
				return nil
			})
			wantError(t, err, runtime.ErrNoSyncReentry, "no_sync context manager reentry is unsupported")
			r.pass(r.batch(0, 0))
		})
		wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrUnreduced) // so the outer one stayed active
	})
}

func TestTwoNoSyncPassesAreBitEqual(t *testing.T) {
	t.Parallel()
	eachStageAndPrecision(t, 1, func(t *testing.T, _ int, r rank) {
		epoch := func() (h history) {
			r.noSync(func() {
				for i := range simpleSamples {
					loss, norms := r.pass(r.batch(i, 0)), 0.0
					for _, name := range r.Names(ir.Grad) {
						norms += norm(must(r.LocalGradient(name)).Floats())
					}
					h.Losses, h.Norms = append(h.Losses, loss), append(h.Norms, norms)
				}
			})
			return h
		}
		first := epoch()
		check(r.ZeroGrad(r.ctx))
		wantSame(t, "the second pass", epoch(), first)
		if start, end := first.Norms[0], first.Norms[simpleSamples-1]; !(0 < start && 2*start < end) {
			t.Errorf("the norms go from %v to %v; want them to accumulate", start, end)
		}
	})
}

func norm(xs []float64) (length float64) {
	for _, x := range xs {
		length = math.Hypot(length, x)
	}
	return length
}

func TestNoSyncSendsNothing(t *testing.T) {
	t.Parallel()
	eachStage(t, 1, func(t *testing.T, stage int) {
		runThrough(t, regression.with(zero(stage)).compile(t), tap, func(r rank, g *wiretap) {
			sent := g.during(func() {
				r.noSync(func() {
					for range 3 + r.Rank() { // past the boundary, and not in step with the other rank
						r.pass(r.batch(0, 0))
					}
				})
			})
			wantSame(t, "collectives inside NoSync", len(sent), 0)
			reduce := func() { check(r.AllReduceGradients(r.ctx)) }
			wantSame(t, "collectives of the fused reduction", len(g.during(reduce)), 1)
			wantSame(t, "collectives of a second one", len(g.during(reduce)), 0)
		})
	})
}
