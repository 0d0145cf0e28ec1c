package acceptance

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/collective/local"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

const planRanks = 8

func planned(stage int) job {
	return tower.on(planRanks, 2, 1).with(bf16, "optimizer.type=Adam", zero(stage), bucketOf(2*towerLayer))
}

func TestPlanFollowsZeROsArithmetic(t *testing.T) {
	t.Parallel()
	const weights, gradients, optimizer = 2 * towerSize, 4 * towerSize, 12 * towerSize // the last is masters and two moments
	const passes = 2
	peak := 1 << 62
	for stage, want := range []struct{ state, reduced, gathered int }{
		{weights + gradients + optimizer, gradients, 0},
		// Beside the whole gradient that it accumulates, a rank holds its shard of the sum.
		{weights + gradients + (gradients+optimizer)/planRanks, gradients, weights},
		{weights + (gradients+optimizer)/planRanks, passes * gradients, weights},
		// Backward needs every layer's weights but the first's.
		{(weights + gradients + optimizer) / planRanks, passes * gradients, passes * (2*weights - 2*towerLayer)},
	} {
		plan := must(planned(stage).compile(t).Plan())
		traffic, scalars := plan.Collectives, 4*(2+min(stage, 1)) // the loss, the count, and the shards' squared norm
		wantSame(t, zero(stage)+": bytes of state, reduced and gathered",
			[]int{plan.StateBytes, traffic[collective.AllReduce].Bytes + traffic[collective.ReduceScatter].Bytes - scalars, traffic[collective.AllGather].Bytes},
			[]int{want.state, want.reduced, want.gathered})
		if plan.PeakBytes >= peak {
			t.Errorf("stage %d peaks at %d bytes, and the stage before at %d", stage, plan.PeakBytes, peak)
		}
		peak = plan.PeakBytes
	}
}

func TestPlanEqualsWhatARunUses(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		plan := must(planned(stage).compile(t).Plan())
		runMeasured(t, planned(stage), func(r rank, g *wiretap, arena *gauge) {
			for range 2 {
				var result runtime.StepResult
				wantSame(t, "the collectives that the group saw", trafficOf(g.during(func() { result = deepSpeedPattern(r) })), plan.Collectives)
				wantSame(t, "those that the step reports", result.Traffic, plan.Collectives)
			}
			wantSame(t, "the arena's size", len(arena.Arena()), plan.ArenaBytes)
			if spare := plan.ArenaBytes - arena.reached; spare < 0 || spare >= program.Alignment {
				t.Errorf("kernels reached byte %d, in an arena of %d", arena.reached, plan.ArenaBytes)
			}
		})
	})
}

// gauge is a device that notes how far into the arena its kernels reach.
type gauge struct {
	runtime.HostDevice
	reached int
}

func (g *gauge) Bind(instrs ...program.Instr) (runtime.Launch, error) {
	end := 0
	for _, in := range instrs {
		for _, span := range in.Buffers {
			end = max(end, span.Offset+span.Bytes)
		}
	}
	launch, err := g.HostDevice.Bind(instrs...)
	return func() error {
		g.reached = max(g.reached, end)
		return launch()
	}, err
}

// runMeasured runs a job from its compiled folder, with a tap on each group and a gauge on each device.
func runMeasured(t *testing.T, j job, body func(r rank, g *wiretap, arena *gauge)) {
	t.Helper()
	p, dir := j.compile(t), t.TempDir()
	check(p.Save(t.Context(), dir))
	var manifest struct {
		Contents struct{ Program program.Program }
	}
	check(json.Unmarshal(must(os.ReadFile(filepath.Join(dir, "manifest.json"))), &manifest))
	layout, library := &manifest.Contents.Program, must(cpu.Load(must(os.ReadFile(filepath.Join(dir, "kernels.so")))))
	defer library.Close()

	start := agreed(t, p, func(r rank) runtime.State {
		state := must(r.Snapshot(r.ctx)).State
		for _, name := range r.Names(ir.Constant) {
			state[runtime.Key{Role: ir.Constant, Name: name}] = must(r.Tensor(r.ctx, ir.Constant, name))
		}
		return state
	})
	err := runtime.RunRanks(t.Context(), local.New(j.Ranks, local.Options{Add: library.Add}), func(ctx context.Context, member collective.Group) error {
		group, device := tap(member), &gauge{HostDevice: must(cpu.New(library, layout, cpu.Options{}))}
		e := must(runtime.NewEngine(layout, device, group, runtime.Options{}))
		defer e.Close()
		return drive(ctx, e, p.Inputs(), func(r rank) {
			check(r.Load(ctx, start))
			body(r, group, device)
		})
	})
	if err != nil {
		t.Fatal(err)
	}
}
