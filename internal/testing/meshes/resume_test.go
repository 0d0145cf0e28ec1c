package meshes

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

var pairs = flag.Int("pairs", 4, "how many random pairs of meshes to save under one and resume under the other")

func TestACheckpointResumesUnderAnyOtherMesh(t *testing.T) {
	t.Parallel()
	test := func(name string, from, to *draw) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if err := ir.Try(func() { compareResumed(t, from, to) }); err != nil {
				t.Errorf("from '%v' to '%v': %v", from, to, err)
			}
		})
	}
	test("as many ranks with other histories", parseDraw("model=perceptron precision=fp8 data=2"), parseDraw("model=perceptron precision=fp8 tensor=2"))
	for i := range *pairs {
		from := randomDraw(*firstSeed + i)
		test(fmt.Sprint("seed ", from.seed), from, from.onAnotherMesh())
	}
}

// onAnotherMesh is a draw with the same model, data and precision.
func (d *draw) onAnotherMesh() *draw {
	other, same := randomDraw(-d.seed), randomDraw(d.seed)
	other.choices["model"] = d.kind()
	other.onMesh("")
	for _, name := range []string{"tensor", "sequence", "experts", "data", "stages", "schedule", "zero", "bucket", "recompute"} {
		same.choices[name] = other.choices[name]
	}
	return same
}

// compileFor compiles a model for a number of micro-batches in all. Its optimizer has moments, and an epsilon that keeps their rounding small.
func (d *draw) compileFor(m *ir.Module, loss passes.Loss, microBatches int) *dscc.Program {
	job := d.onMesh(loss)
	job.Set = append(job.Set, fmt.Sprint("gradient_accumulation_steps=", microBatches/d.replicas()),
		"optimizer.type=Adam", "optimizer.params.lr=64", "optimizer.params.eps=1024")
	return must(dscc.Compile(m, job))
}

func compareResumed(t *testing.T, from, to *draw) {
	m, loss := slices.MaxFunc([]*draw{from, to}, func(a, b *draw) int { return a.layers() - b.layers() }).model(t.TempDir())
	microBatches := from.replicas()
	for microBatches%to.replicas() != 0 {
		microBatches += from.replicas()
	}
	first, second := from.compileFor(m, loss, microBatches), to.compileFor(m, loss, microBatches)
	defer first.Close()
	defer second.Close()

	dir, ragged := t.TempDir(), from.flip("ragged")
	want := goOn(t, first, ragged, func(ctx context.Context, e *runtime.Engine, batches runtime.Batches) {
		e.SetSeed(7)
		must(e.TrainBatch(ctx, batches))
		must(e.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{}))
	})
	resume := func(ctx context.Context, e *runtime.Engine, _ runtime.Batches) { must(e.Resume(ctx, dir)) }
	if again := goOn(t, first, ragged, resume); !reflect.DeepEqual(again, want) {
		ir.Fail("the same job does not go on bit for bit")
	}
	got, tolerance := goOn(t, second, ragged, resume), tolerances[from.precision()]
	if !reflect.DeepEqual(got.start.State, want.start.State) || got.start.Progress != want.start.Progress || got.fileHash != want.fileHash {
		ir.Fail("the resumed state is not the saved one")
	}
	kept := got.start.Histories != nil && slices.Max(got.start.Histories.Floats()) > 0
	if kept && (from.tensor() != to.tensor() || from.sequence() != to.sequence() || from.experts() != to.experts()) {
		ir.Fail("FP8's histories have gone to other tensors")
	}
	for i, y := range want.scalars {
		if x := got.scalars[i]; !(math.Abs(x-y) <= tolerance.scalar*y) {
			ir.Fail("the next step and evaluation give %v, and in the unbroken run %v", got.scalars, want.scalars)
		}
	}
	var largest float64
	for name, w := range want.after {
		largest = max(largest, distance(w, want.before[name]))
	}
	for _, name := range slices.Sorted(maps.Keys(want.after)) {
		if miss := distance(got.after[name], want.after[name]); !(miss <= tolerance.update*largest) {
			ir.Fail("%s is off by %.2g of the largest update", name, miss/largest)
		}
	}
}

// sequel is what rank 0 saw of a run from its checkpoint on.
type sequel struct {
	start         *runtime.Snapshot
	fileHash      string // of what --save would write
	before, after dscc.Weights
	scalars       []float64
}

// goOn lets begin bring each rank to the end of the first step, and then takes the second and evaluates.
func goOn(t *testing.T, p *dscc.Program, ragged bool, begin func(context.Context, *runtime.Engine, runtime.Batches)) (seen sequel) {
	s := p.Settings()
	check(p.Run(t.Context(), dscc.RunOptions{Threads: 1, KeepInitialWeights: true}, func(ctx context.Context, e *runtime.Engine) error {
		batches := func(micro int) runtime.Batch {
			return samples(p.Inputs(), e.Progress().Steps*s.GlobalBatch()+(e.Replica()*s.Accumulation+micro)*s.MicroBatch, s.MicroBatch, ragged)
		}
		return ir.Try(func() {
			begin(ctx, e, batches)
			own := sequel{start: must(e.Snapshot(ctx)), fileHash: must(e.SaveWeights(ctx, "", nil)), before: must(e.Weights(ctx))}
			step := must(e.TrainBatch(ctx, batches))
			own.scalars, own.after = []float64{step.Loss, step.GradNorm}, must(e.Weights(ctx))
			for _, tally := range must(e.EvalTallies(ctx, batches)) {
				own.scalars = append(own.scalars, tally.Sum, tally.Count)
			}
			if e.Rank() == 0 {
				seen = own
			}
		})
	}))
	return seen
}
