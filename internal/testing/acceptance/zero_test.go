package acceptance

import (
	"fmt"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

func TestStageThreeHoldsFewWeightsAtOnce(t *testing.T) {
	t.Parallel()
	const bucket = 2 * towerLayer * 2 // bytes: two layers of bf16
	temporaries := func(j job) int {
		uses := must(j.compile(t).Plan()).Memory
		return uses[len(uses)-1].Bytes
	}
	if extra := temporaries(planned(3)) - temporaries(planned(2)); extra > 3*bucket {
		t.Errorf("gathering takes %d bytes more than stage 2, with buckets of %d", extra, bucket)
	}
	runThrough(t, planned(3).compile(t), tap, func(r rank, g *wiretap) {
		gathers := g.during(func() { must(r.Forward(r.ctx, r.batch(0, 0))) })
		wantSame(t, "gathers in a forward pass", len(gathers), towerLayers/2)
		for _, gather := range gathers {
			if gather.kind != collective.AllGather || gather.dtype != ir.BF16 || gather.bytes != bucket || gather.beside > 1 {
				t.Errorf("forward ran %+v", gather)
			}
		}
	})

	gathersPerPass := func(setting string) int {
		once, twice := must(planned(3).on(planRanks, 1, 1).with(setting).compile(t).Plan()), must(planned(3).with(setting).compile(t).Plan())
		return twice.Collectives[collective.AllGather].Calls - once.Collectives[collective.AllGather].Calls
	}
	for setting, want := range map[string]int{
		fmt.Sprint("zero_optimization.stage3_prefetch_bucket_size=", towerLayer):          2*towerLayers - 1,
		fmt.Sprint("zero_optimization.stage3_max_live_parameters=", 2*towerLayer):         2*towerLayers - 1,
		fmt.Sprint("zero_optimization.stage3_param_persistence_threshold=", towerLayer):   0,
		fmt.Sprint("zero_optimization.stage3_param_persistence_threshold=", towerLayer-1): towerLayers,
	} {
		wantSame(t, "gathers for each micro-batch with "+setting, gathersPerPass(setting), want)
	}
	persisting := planned(3).with(fmt.Sprint("zero_optimization.stage3_param_persistence_threshold=", towerLayer))
	wantSame(t, "gathers in a step, if every parameter persists", must(persisting.compile(t).Plan()).Collectives[collective.AllGather].Calls, 1)
}

func skipUnderRace(t *testing.T) {
	info, _ := debug.ReadBuildInfo()
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop what it holds")
	}
}

// It is not parallel, since it counts the allocations of the whole process.
func TestAStepAllocatesNothing(t *testing.T) {
	skipUnderRace(t)
	const warm, measured = 3, 20
	for stage := range 4 {
		run(t, awkward.with(zero(stage)).compile(t), func(r rank) {
			batch := r.batch(0, 0)
			step := func() {
				r.passAndStep(batch)
				r.passAndStep(batch)
				if stage < 2 {
					r.noSync(func() { r.pass(batch) })
					check(r.AllReduceGradients(r.ctx))
					must(r.Step(r.ctx))
				}
			}
			for range warm {
				step()
			}
			if r.Rank() == 0 {
				wantSame(t, zero(stage)+": allocations", testing.AllocsPerRun(measured, step), 0)
			} else {
				for range 1 + measured {
					step()
				}
			}
			check(r.Barrier(r.ctx))
		})
	}
}

func TestTrainBatchAllocatesNothing(t *testing.T) {
	skipUnderRace(t)
	const warm, measured = 3, 20
	for name, j := range map[string]job{"a pipeline": cutRelay, "FP8": narrowed} {
		run(t, j.compile(t), func(r rank) {
			var batch runtime.Batch = r.batch(0, 0)
			batches := func(int) runtime.Batch { return batch }
			step := func() { must(r.TrainBatch(r.ctx, batches)) }
			for range warm {
				step()
			}
			if r.Rank() == 0 {
				wantSame(t, name+": allocations", testing.AllocsPerRun(measured, step), 0)
			} else {
				for range 1 + measured {
					step()
				}
			}
			check(r.Barrier(r.ctx))
		})
	}
}
