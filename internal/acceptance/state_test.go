package acceptance

// Reading, writing and saving state by name, whatever the sharding.

import (
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

func TestStateByNameIsWholeUnderEverySharding(t *testing.T) {
	t.Parallel()
	inspect := func(r rank) map[string]*ir.Tensor {
		seen := map[string]*ir.Tensor{}
		deepSpeedHabit(r)
		for micro := range r.Settings().Accumulation {
			r.pass(r.batch(1, micro))
		}
		for _, name := range r.Names(ir.Param) {
			seen[name] = must(r.Parameter(r.ctx, name))
		}
		var all []float64
		for _, name := range r.Names(ir.Grad) {
			seen["grad/"+name] = must(r.Gradient(r.ctx, name))
			all = append(all, seen["grad/"+name].Floats()...)
			state := must(r.OptimizerState(r.ctx, name))
			wantSame(t, "the kinds of state", slices.Sorted(maps.Keys(state)), []string{"exp_avg", "exp_avg_sq"})
			for kind, value := range state {
				seen[kind+"/"+name] = value
				wantSame(t, "the type of "+kind, value.Type.String(), seen[name].Type.String())
			}
		}
		wantNear(t, "the gradients' norm beside the step's", norm(all), must(r.Step(r.ctx)).GradNorm)
		return seen
	}
	want := agreed(t, awkward.alone().compile(t), inspect)
	eachStage(t, 3, func(t *testing.T, stage int) {
		p := awkward.with(zero(stage)).compile(t)
		got := agreed(t, p, inspect)
		wantNear(t, "three ranks beside one", got, want)
		wantSame(t, "the frozen weight", got["frozen.weight"], awkward.model().Global(ir.Param, "frozen.weight").Init)

		run(t, p, func(r rank) {
			wantSame(t, "what is trained", slices.Sorted(slices.Values(r.Names(ir.Grad))), []string{"embed.weight", "gain", "up.bias", "up.weight"})
			wantError(t, errorOf(r.Parameter(r.ctx, "head.weight")), dscc.ErrBadInput, `"head.weight"`)
			wantError(t, errorOf(r.Gradient(r.ctx, "frozen.weight")), dscc.ErrBadInput, "frozen")
			wantError(t, errorOf(r.OptimizerState(r.ctx, "frozen.weight")), dscc.ErrBadInput, "frozen")
		})
	})
}

func TestLocalGradientIsOneRanksOwn(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage), "fp16.enabled=true fp16.loss_scale=128").compile(t), func(r rank) {
			r.pass(r.uneven(4))
			own, err := r.LocalGradient("w")
			if stage >= 2 {
				wantError(t, err, dscc.ErrBadInput, "call Gradient")
				return
			}
			check(err)
			wantSame(t, "unscaled, and divided by the steps", own.Floats(), r.uneven(2)["x"].Floats())
			if r.pass(r.uneven(4)); stage == 0 {
				wantError(t, errorOf(r.LocalGradient("w")), dscc.ErrBadInput, "call Gradient")
			}
		})
	})
}

func TestLoadTakesRankZerosValues(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage), bf16).compile(t), func(r rank) {
			key, own := runtime.Key{Role: ir.Param, Name: "w"}, 3+float64(r.Rank())
			check(r.Load(r.ctx, runtime.State{key: ir.TensorOf(ir.TypeOf(ir.F32, 2), own, 2*own)}))
			wantError(t, r.Load(r.ctx, runtime.State{key: ir.NewTensor(ir.TypeOf(ir.F32, 1))}), dscc.ErrBadInput, "f32[2]", "f32[1]")
			clear(must(r.Parameter(r.ctx, "w")).Data) // a copy
			wantSame(t, "the master", r.probeWeights(), []float64{3, 6})
			wantSame(t, "the loss, which reads the bf16 copy", must(r.Forward(r.ctx, gradient(1, 2))), 15)
		})
	})
}

// saved trains, and returns the snapshot as it comes back from a file.
func saved(t *testing.T, p *dscc.Program, training func(r rank)) *runtime.Snapshot {
	t.Helper()
	snapshot := agreed(t, p, func(r rank) *runtime.Snapshot {
		training(r)
		return must(r.Snapshot(r.ctx))
	})
	path := filepath.Join(t.TempDir(), "snapshot")
	check(snapshot.Save(path))
	read := must(runtime.ReadSnapshot(path))
	wantSame(t, "the progress in the file", read.Progress, snapshot.Progress)
	return read
}

func TestSnapshotsMoveBetweenStagesAndRankCounts(t *testing.T) {
	t.Parallel()
	const before, after = 2, 3
	warming := awkward.with("scheduler.type=WarmupLR scheduler.params.warmup_num_steps=4 scheduler.params.warmup_min_lr=0.001")
	first := warming.with(zero(3))
	p := first.compile(t)
	want := agreed(t, p, func(r rank) history {
		r.train(before, deepSpeedHabit)
		return r.train(after, deepSpeedHabit)
	})
	snapshot := saved(t, p, func(r rank) { r.train(before, deepSpeedHabit) })
	resume := func(j job) history {
		return agreed(t, j.compile(t), func(r rank) history {
			deepSpeedHabit(r)
			r.pass(r.batch(77, 0)) // Restore drops it
			check(r.Restore(r.ctx, snapshot))
			return r.train(after, deepSpeedHabit)
		})
	}
	wantSame(t, "the same job", resume(first), want)
	wantNear(t, "stage 0", resume(warming.with(zero(0))), want)
	wantNear(t, "stage 1 on two ranks", resume(warming.on(2, 3, 2).with(zero(1))), want)
	wantNear(t, "one rank", resume(warming.alone()), want)
}

func TestSnapshotsKeepTheLossScaleAndRate(t *testing.T) {
	t.Parallel()
	dynamic := twoByTwo.with(zero(1), fp16)
	halveTwice := func(r rank) {
		check(r.SetLR(0.5))
		for r.Progress().Scaler.Scale > 64 {
			r.passAndStep(gradient(1e9, 0))
		}
	}
	restored := func(j job, s *runtime.Snapshot) runtime.Progress {
		return agreed(t, j.compile(t), func(r rank) runtime.Progress {
			check(r.Restore(r.ctx, s))
			return r.Progress()
		})
	}
	for _, hysteresis := range []string{"fp16.hysteresis=0", "fp16.hysteresis=1", "fp16.hysteresis=2"} {
		j := dynamic.with(hysteresis)
		snapshot := saved(t, j.compile(t), halveTwice)
		wantSame(t, hysteresis, restored(j, snapshot), snapshot.Progress)
		wantSame(t, "the scale in bf16", restored(twoByTwo.with(zero(1), bf16), snapshot).Scaler.Scale, 1)
	}
	unscaled := saved(t, twoByTwo.with(zero(1), bf16).compile(t), func(rank) {})
	wantSame(t, "the scale after bf16", restored(dynamic, unscaled).Scaler.Scale, 256)
}

func TestForeignSnapshotsAreRefused(t *testing.T) {
	t.Parallel()
	foreign := saved(t, twoByTwo.with(zero(1)).compile(t), func(rank) {})
	run(t, regression.with(zero(1)).compile(t), func(r rank) {
		deepSpeedHabit(r)
		before, noMoments := must(r.Snapshot(r.ctx)), must(r.Snapshot(r.ctx))
		maps.DeleteFunc(noMoments.State, func(key runtime.Key, _ *ir.Tensor) bool { return key.Role == ir.Optimizer })
		deepSpeedHabit(r)
		now := must(r.Snapshot(r.ctx))
		wantError(t, r.Restore(r.ctx, foreign), dscc.ErrBadInput, "another model", `"w"`)
		wantError(t, r.Restore(r.ctx, noMoments), dscc.ErrBadInput, "optimizer", "exp_avg")
		before.Progress.Updates = -1
		wantError(t, r.Restore(r.ctx, before), dscc.ErrBadInput, "progress")
		wantSame(t, "the state after the refusals", must(r.Snapshot(r.ctx)), now)
	})

	path := filepath.Join(t.TempDir(), "weights")
	check(dscc.Weights(gradient(1, 1)).Save(path))
	wantError(t, errorOf(runtime.ReadSnapshot(path)), dscc.ErrBadInput, "only weights")
}
