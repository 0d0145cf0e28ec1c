package acceptance

// FP8 training, at MS-AMP's levels.

import (
	"fmt"
	"math"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func fp8(level int) string { return fmt.Sprint("msamp.enabled=true msamp.opt_level=O", level) }

// narrowed has tied and frozen weights in FP8, and state in every scaled type.
var narrowed = awkward.with(bf16, zero(1), fp8(3))

// meter shows what a matmul makes of its operands. Its weight starts as the 2×2 identity, so y is the
// rounded x, and the weight's gradient is the product of the rounded x and g.
var meter = job{Job: dscc.Job{Outputs: []string{"y"}}, define: func(b *nn.Builder, _ int) {
	w := b.Param("w", nn.Constant(0), 2, 2)
	w.Global.Init = ir.TensorOf(w.Type, 1, 0, 0, 1)
	y := b.MatMul(b.Input("x", ir.F32, 1, 2), w)
	b.Output("loss", b.Total(b.Mul(y, b.Input("g", ir.F32, 1, 2))))
	b.Output("y", y)
}}.with(fp8(2))

func reading(x0, x1, g0, g1 float64) runtime.Tensors {
	return runtime.Tensors{"x": ir.TensorOf(ir.TypeOf(ir.F32, 1, 2), x0, x1), "g": ir.TensorOf(ir.TypeOf(ir.F32, 1, 2), g0, g1)}
}

// rounded is what the matmul takes for x.
func (r rank) rounded(x0, x1 float64) []float64 {
	must(r.Forward(r.ctx, reading(x0, x1, 0, 0)))
	return must(r.Output("y")).Floats()
}

func TestScalesAreTheLargestPowersOfTwoThatFit(t *testing.T) {
	t.Parallel()
	run(t, meter.compile(t), func(r rank) {
		r.Eval()
		for _, c := range []struct{ amax, scale float64 }{
			{448, 1}, {float64(math.Nextafter32(448, 500)), 0.5}, {224, 2}, {float64(math.Nextafter32(224, 500)), 1}, {1, 256}, {0x1p-40, 0x1p48}, {0x1p60, 0x1p-52},
		} {
			// The least E4M3 is 2⁻⁹. Under half the scale this would round to nothing, and under twice it to 1.5 times that.
			least := 0x1p-9 / c.scale
			wantSame(t, fmt.Sprint("beside an amax of ", c.amax), r.rounded(-c.amax, 0.75*least)[1], least)
			wantSame(t, fmt.Sprint("beside an amax of ", c.amax), r.rounded(-c.amax, 1.375*least)[1], least)
		}
		wantSame(t, "zeros", r.rounded(0, 0), []float64{0, 0})

		r.Train()
		r.pass(reading(1.125, 1.0625, 1.125, 1.25))
		wantSame(t, "inputs keep 3 bits and gradients 2", must(r.Gradient(r.ctx, "w")).Floats(), []float64{1.125, 1.125 * 1.25, 1, 1.25})
	})
}

func TestScalingIsDelayedAfterSixteenPasses(t *testing.T) {
	t.Parallel()
	run(t, meter.compile(t), func(r rank) {
		largest := func(x, g float64) []float64 {
			r.pass(reading(x, 0, g, 0))
			y, product := must(r.Output("y")).Float(0), must(r.Gradient(r.ctx, "w")).Float(0)
			check(r.ZeroGrad(r.ctx))
			return []float64{y, product / y}
		}
		for pass := range 16 {
			x := math.Ldexp(1, pass-15)
			wantSame(t, "under the current amax", largest(x, x), []float64{x, x})
		}
		r.Eval()
		wantSame(t, "evaluation", r.rounded(1024, 0)[0], 1024)
		r.Train()
		wantSame(t, "under a history that peaks at 1", largest(64, 64), []float64{448.0 / 256, 57344.0 / 32768})
		const tiny = 0x1p-30
		for range 16 {
			wantSame(t, "while 64 is in the history", r.rounded(tiny, 0)[0], 0)
		}
		wantSame(t, "once it has left", r.rounded(tiny, 0)[0], tiny)
	})
}

func TestAnFP8ReductionCannotSaturate(t *testing.T) {
	t.Parallel()
	eachStage(t, 2, func(t *testing.T, stage int) {
		runThrough(t, meter.on(3, 1, 1).with(zero(stage)).compile(t), tap, func(r rank, g *wiretap) {
			// Each rank has the largest E4M3 there is. The mean of 3·448, rounded at a quarter, is 4·320/3.
			sent := trafficOf(g.during(func() { r.pass(reading(1, 0, 448, []float64{32, 64, 0}[r.Rank()])) }))
			wantNear(t, "the mean gradient", must(r.Gradient(r.ctx, "w")).Floats(), []float64{4 * 320.0 / 3, 32, 0, 0})
			wantSame(t, "bytes of amax and of gradient",
				[]int{sent[collective.AllMax].Bytes, sent[collective.AllReduce].Bytes + sent[collective.ReduceScatter].Bytes}, []int{4, 4})
			check(r.ZeroGrad(r.ctx))

			r.pass(reading(1, 0, []float64{1024, 0x1p-10, 0x1p-10}[r.Rank()], 0x1p-10))
			wantNear(t, "under the largest rank's scale", 3*1024*must(r.Gradient(r.ctx, "w")).Float(1), 0)
		})
	})
}

func TestSaturationHidesNoOverflow(t *testing.T) {
	t.Parallel()
	for _, settings := range []string{fp16, fp16 + " " + zero(2) + " " + fp8(3)} {
		run(t, meter.on(2, 1, 1).with(settings).compile(t), func(r rank) {
			ordinary := reading(1, 0.5, 1, 0.5)
			for _, clean := range []int{1, 16} { // under the current amax, and under the history
				for range clean {
					wantSame(t, "an ordinary step is skipped", r.passAndStep(ordinary).Skipped, false)
				}
				before := must(r.Snapshot(r.ctx))
				for _, bad := range []runtime.Tensors{reading(1, 0, 1e6, 0), reading(math.NaN(), 0, 1, 0)} {
					wantSame(t, "overflow on one rank", r.passAndStep([]runtime.Tensors{ordinary, bad}[r.Rank()]).Overflow, true)
				}
				wantSame(t, "the state", must(r.Snapshot(r.ctx)).State, before.State)
			}
		})
	}
}

// ones is a matmul by a row of weights that are all 1, each of which has the input for its gradient.
var ones = job{define: func(b *nn.Builder, _ int) {
	b.Output("loss", b.Total(b.MatMul(b.Input("x", ir.F32, 1, 1), b.Param("w", nn.Constant(1), 1, 1024))))
}}

func (r rank) stepsWithGradient(steps int, g float64) {
	for range steps {
		r.passAndStep(runtime.Tensors{"x": ir.TensorOf(ir.TypeOf(ir.F32, 1, 1), g)})
	}
}

func (r rank) meanOf(role ir.Role, name string) (mean float64) {
	elements := must(r.Tensor(r.ctx, role, name)).Floats()
	for _, x := range elements {
		mean += x / float64(len(elements))
	}
	return mean
}

// Each step is a 25th of the gap between the float16 numbers below 1, and a 200th of that between the bfloat16 ones.
func TestSmallUpdatesAddUpInEveryPrecision(t *testing.T) {
	t.Parallel()
	const steps, rate = 200, 2e-5
	for name, j := range map[string]job{
		"O1":                    ones.with(fp8(1)),
		"O3":                    ones.on(2, 1, 1).with(fp8(3), zero(2), bf16),
		"memory_efficient_fp16": ones.with(fp16, "dscc.memory_efficient_fp16=true"),
		"Paddle's O2":           ones.with("dscc.amp_level=O2 dscc.main_grad=false"),
	} {
		subtest(t, name, func(t *testing.T) {
			run(t, j.with(fmt.Sprint("optimizer.params.lr=", rate)).compile(t), func(r rank) {
				r.stepsWithGradient(steps, 1)
				wantWithin(t, "the share of the steps that remains", (1-r.meanOf(ir.Param, "w"))/(steps*rate), 1, 0.05)
			})
		})
	}
}

// To nearest, E4M3 would lose a decay of 1%, and float16 one of 0.01%.
func TestNarrowMomentsDecay(t *testing.T) {
	t.Parallel()
	const steps, beta1, beta2 = 100, 0.99, 0.9999
	run(t, ones.with(fp8(2), fmt.Sprintf("optimizer.params.betas=[%g,%g]", beta1, beta2)).compile(t), func(r rank) {
		r.stepsWithGradient(1, 1)
		first, second := r.meanOf(ir.Optimizer, "exp_avg/w"), r.meanOf(ir.Optimizer, "exp_avg_sq/w")
		r.stepsWithGradient(steps, 0)
		wantWithin(t, "the first moment's rate of decay", math.Log(r.meanOf(ir.Optimizer, "exp_avg/w")/first)/math.Log(beta1), steps, 0.05)
		wantWithin(t, "the second's", math.Log(r.meanOf(ir.Optimizer, "exp_avg_sq/w")/second)/math.Log(beta2), steps, 0.05)
	})
}

func TestWhatEachLevelStoresAndSends(t *testing.T) {
	t.Parallel()
	const ranks = 2
	for _, c := range []struct {
		settings              string
		state, sent, gathered float64 // bytes for each parameter
	}{
		{fp8(1), 2 + 1 + 4 + 4 + 4, 1, 0}, // master, working copy, accumulator and two moments
		{fp8(2), 2 + 1 + 4 + 1 + 2, 1, 0},
		{fp8(2) + " " + bf16, 2 + 1 + 4 + 1 + 2, 1, 0},
		{fp8(3) + " " + zero(1), 1 + 4 + (2+4+1+2.0)/ranks, 1, 1},
		{fp8(3) + " " + zero(2), 1 + (2+4+1+2.0)/ranks, 1, 1},
	} {
		const size = 3 * 16 * 16
		plan := must(stack(16, 16, 16, 16).on(ranks, 1, 1).with(c.settings).compile(t).Plan())
		traffic := plan.Collectives
		sent := (traffic[collective.AllReduce].Bytes + traffic[collective.ReduceScatter].Bytes) / 16 * 16 // without the loss, count and norm
		wantSame(t, c.settings, []float64{float64(plan.StateBytes) / size, float64(sent) / size, float64(traffic[collective.AllGather].Bytes) / size},
			[]float64{c.state, c.sent, c.gathered})
	}
}

func TestO2SavesTrafficAndMemoryOnASmallGPT(t *testing.T) {
	t.Parallel()
	small := nn.GPTConfig{Batch: 8, Context: 128, Vocab: 256, Width: 256, Heads: 4, Layers: 4}
	measure := func(settings ...string) (sent, state int) {
		plan := must(compileGPT(t, small, 2, settings...).Plan())
		for _, count := range plan.Collectives {
			sent += count.Bytes
		}
		return sent, plan.StateBytes
	}
	sent, state := measure(bf16, fp8(2))
	wideSent, wideState := measure(bf16)
	if wideSent < 4*3_000_000 || 100*sent > 30*wideSent || 100*state > 60*wideState {
		t.Errorf("O2 sends %d bytes and keeps %d; float32 gradients take %d, and bf16 keeps %d", sent, state, wideSent, wideState)
	}
}

func TestFP8TrainsCloseToFloat32(t *testing.T) {
	t.Parallel()
	const steps = 12
	want := train(t, awkward.alone().compile(t), steps, batchPattern)
	for name, j := range map[string]job{
		"O1":               awkward.with(fp8(1)),
		"O3":               narrowed,
		"O2 in two stages": awkward.on(1, 6, 2).inStages(2).with(fp8(2)),
		"O3 in two stages": awkward.on(2, 3, 2).inStages(2).with(fp8(3), fp16, zero(2)),
	} {
		subtest(t, name, func(t *testing.T) {
			got := train(t, j.compile(t), steps, batchPattern)
			wantWithin(t, "the losses", got.Losses, want.Losses, 0.05)
			wantSame(t, "the frozen weight", got.Weights["frozen.weight"], want.Weights["frozen.weight"])
			if off, moved := distance(got.Weights, want.Weights), distance(weightsOf(awkward), want.Weights); off > moved/4 || off < moved/1000 {
				t.Errorf("the weights are %v from float32's, which moved by %v", off, moved)
			}
		})
	}
}

func weightsOf(j job) dscc.Weights {
	weights := dscc.Weights{}
	for _, p := range j.model().WithRole(ir.Param) {
		weights[p.Name] = must(ir.ReadAll(p.Init))
	}
	return weights
}

func distance(a, b dscc.Weights) float64 {
	var differences []float64
	for name, weight := range a {
		for i, x := range weight.Floats() {
			differences = append(differences, x-b[name].Float(i))
		}
	}
	return norm(differences)
}

func TestAPipelineChangesNoBitOfFP8(t *testing.T) {
	t.Parallel()
	const steps = 7 // past the end of the first history
	whole := chain.with(bf16, fp8(2))
	got, want := train(t, whole.inStages(2).compile(t), steps, batchPattern), train(t, whole.compile(t), steps, batchPattern)
	wantSame(t, "the losses", got.Losses, want.Losses)
	wantSame(t, "the weights", got.Weights, want.Weights)
}

func TestFP8SnapshotsAndCheckpointsGoOnBitForBit(t *testing.T) {
	t.Parallel()
	const before, after = 9, 9 // past the end of the first history
	resume := func(j job, s *runtime.Snapshot, stepsFirst int) history {
		return agreed(t, j.compile(t), func(r rank) history {
			r.train(stepsFirst, batchPattern)
			check(r.Restore(r.ctx, s))
			return r.train(after, batchPattern)
		})
	}
	begin := func(r rank) { r.train(before, batchPattern) }
	for _, j := range []job{narrowed, awkward.on(2, 3, 2).inStages(2).with(fp8(3), fp16, zero(2))} {
		want := agreed(t, j.compile(t), func(r rank) history {
			begin(r)
			return r.train(after, batchPattern)
		})
		snapshot := snapshotOf(t, j.compile(t), begin)
		wantSame(t, "the same job", resume(j, snapshot, 1), want)
		p := j.compile(t)
		dir := saved(t, p, begin)
		wantSame(t, "the same job, from a checkpoint", resumed(t, p, dir, after), want)
		wantWithin(t, "another FP8 job", resumed(t, narrowed.alone().compile(t), dir, after).Losses, want.Losses, 0.05)
		wantWithin(t, "float32", resume(awkward.alone(), snapshot, 0).Losses, want.Losses, 0.05)
	}
	plain := snapshotOf(t, awkward.alone().compile(t), begin)
	wantSame(t, "a used engine beside a new one, from a snapshot with no histories", resume(narrowed, plain, 20), resume(narrowed, plain, 0))
}

// The weight's gradient needs the operand transposed. The stage before wrote it, so backward must make that copy itself.
func TestAnFP8OperandMayCrossBetweenStagesOnAGPU(t *testing.T) {
	t.Parallel()
	job{
		Job: dscc.Job{Loss: passes.MSE, Target: "sm_89"},
		define: func(b *nn.Builder, batch int) {
			x := b.Cast(b.Linear("layers.0", b.Input("x", ir.F32, batch, 4), 32), ir.E4M3)
			b.In("layers.1", func() { b.Output("y", b.MatMul(x, b.Cast(b.Param("w", nn.Normal(1), 32, 16), ir.E4M3))) })
		},
	}.on(1, 2, 16).inStages(2).compile(t)
}
