package acceptance

// Reading, writing and saving state by name, whatever the sharding.

import (
	"maps"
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
		deepSpeedPattern(r)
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
		wantSame(t, "the frozen weight", got["frozen.weight"], must(ir.ReadAll(awkward.model().Global(ir.Param, "frozen.weight").Init)))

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

// snapshotOf trains, and returns the snapshot.
func snapshotOf(t *testing.T, p *dscc.Program, training func(r rank)) *runtime.Snapshot {
	t.Helper()
	return agreed(t, p, func(r rank) *runtime.Snapshot {
		training(r)
		return must(r.Snapshot(r.ctx))
	})
}

func TestForeignSnapshotsAreRefused(t *testing.T) {
	t.Parallel()
	foreign := snapshotOf(t, twoByTwo.with(zero(1)).compile(t), func(rank) {})
	run(t, regression.with(zero(1)).compile(t), func(r rank) {
		deepSpeedPattern(r)
		before, noMoments := must(r.Snapshot(r.ctx)), must(r.Snapshot(r.ctx))
		maps.DeleteFunc(noMoments.State, func(key runtime.Key, _ *ir.Tensor) bool { return key.Role == ir.Optimizer })
		deepSpeedPattern(r)
		now := must(r.Snapshot(r.ctx))
		wantError(t, r.Restore(r.ctx, foreign), dscc.ErrBadInput, "another model", `"w"`)
		wantError(t, r.Restore(r.ctx, noMoments), dscc.ErrBadInput, "optimizer", "exp_avg")
		before.Progress.Updates = -1
		wantError(t, r.Restore(r.ctx, before), dscc.ErrBadInput, "progress")
		wantSame(t, "the state after the refusals", must(r.Snapshot(r.ctx)), now)
	})
}
