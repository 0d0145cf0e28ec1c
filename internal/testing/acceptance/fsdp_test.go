package acceptance

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func strategy(name string) string { return "dscc.sharding_strategy=" + name }

// modular is awkward in modules: units can nest, h.1 shares a weight of h.0, and the head is tied.
var modular = job{
	Job: dscc.Job{Loss: passes.CrossEntropy, Freeze: []string{"h.1.mlp.bias", "frozen.*"}},
	define: func(b *nn.Builder, batch int) {
		x := b.Embedding("embed", b.Input("tokens", ir.I64, batch), 11, 7)
		for i, tie := range [][]nn.Option{nil, {nn.Tie("h.0.mix.weight")}} {
			b.In(fmt.Sprint("h.", i), func() {
				y := b.Dropout(b.Op(ir.OpTanh, b.Linear("mlp", x, 13)), 0.25)
				x = b.Add(x, b.Mul(b.Linear("mix", y, 7, tie...), b.Param("gain", nn.Constant(1.5))))
			})
		}
		b.Output("logits", b.Linear("head", b.Linear("frozen", x, 7), 11, nn.Tie("embed.weight"), nn.NoBias()))
	},
}.on(4, 2, 2).with(sgd, "optimizer.params.momentum=0.5 gradient_clipping=0.5")

const modularUnits = `dscc.wrap=["h.*","*.mlp","frozen"]`

// evaluating is a calling pattern with an evaluation after each micro-batch, which must disturb nothing.
func evaluating(r rank) (result runtime.StepResult) {
	step := r.Progress().Steps
	for micro := range r.Settings().Accumulation {
		result = r.passAndStep(r.batch(step, micro))
		r.evaluate()
	}
	return result
}

// evaluate returns the loss of two fixed samples.
func (r rank) evaluate() float64 {
	r.Eval()
	defer r.Train()
	return must(r.Forward(r.ctx, samples(r.inputs, 1000, 2)))
}

// outcome is a history, and how the weights that it ends with evaluate.
type outcome struct {
	History history
	Loss    float64
}

func trainAndEvaluate(t *testing.T, p *dscc.Program, step callingPattern) outcome {
	t.Helper()
	return agreed(t, p, func(r rank) outcome { return outcome{r.train(3, step), r.evaluate()} })
}

// The weights are compared by name, so this also shows that no backend renames them.
func TestEveryBackendMatchesOneRank(t *testing.T) {
	t.Parallel()
	want := trainAndEvaluate(t, modular.alone().compile(t), deepSpeedPattern)
	const hybrid = modularUnits + " dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node="
	for name, c := range map[string]struct {
		settings string
		noSync   bool
	}{
		"FULL_SHARD":              {settings: modularUnits},
		"FULL_SHARD, root only":   {settings: "dscc.ddp_backend=fully_sharded"},
		"FULL_SHARD, no_sync":     {modularUnits + " dscc.no_sync=true", true},
		"FULL_SHARD, part DDP":    {settings: modularUnits + ` dscc.ignored_modules=["embed","h.0.gain"]`},
		"FULL_SHARD, recomputed":  {settings: modularUnits + " dscc.recompute=true dscc.check_order=true"},
		"SHARD_GRAD_OP":           {settings: modularUnits + " dscc.no_reshard_after_forward=true"},
		"SHARD_GRAD_OP, no_sync":  {modularUnits + " dscc.no_reshard_after_forward=true dscc.no_sync=true", true},
		"NO_SHARD":                {modularUnits + " dscc.sharding_strategy=NO_SHARD", true},
		"HYBRID_SHARD":            {settings: hybrid + "2"},
		"HYBRID_SHARD, no_sync":   {hybrid + "2 dscc.no_sync=true dscc.ignored_modules=h.1", true},
		"HYBRID_SHARD, lone rank": {hybrid + "1", true},
		"c10d":                    {"dscc.ddp_backend=c10d dscc.bucket_cap_mb=0.0002 dscc.find_unused_parameters=true", true},
		"no_c10d":                 {"dscc.ddp_backend=no_c10d dscc.bucket_cap_mb=0.0004", true},
		"tpu":                     {"dscc.tpu=true", true},
		"slow_mo, one node":       {"dscc.ddp_backend=slow_mo dscc.nprocs_per_node=4", true},
	} {
		subtest(t, name, func(t *testing.T) {
			p := modular.with(c.settings).compile(t)
			got := trainAndEvaluate(t, p, deepSpeedPattern)
			wantNear(t, "training", got, want)
			wantSame(t, "with evaluations", trainAndEvaluate(t, p, evaluating), got)
			if c.noSync {
				wantNear(t, "inside NoSync", trainAndEvaluate(t, p, paddlePattern), want)
				return
			}
			run(t, p, func(r rank) {
				wantError(t, r.NoSync(func() error { return nil }), runtime.ErrNoSyncIncompatible, "set dscc.no_sync to true")
			})
		})
	}
}

// A gradient is rounded to 16 bits for each micro-batch, so the one rank takes the same micro-batches.
func TestFSDPMatchesOneRankIn16Bits(t *testing.T) {
	for name, c := range map[string]struct {
		precision, sharding string
		tolerance           float64
	}{
		"bf16":                  {bf16, strategy("FULL_SHARD"), rounding},
		"bf16, SHARD_GRAD_OP":   {bf16, strategy("SHARD_GRAD_OP"), rounding},
		"O1":                    {"dscc.amp_level=O1", strategy("FULL_SHARD"), rounding},
		"fp16, HYBRID_SHARD":    {fp16, strategy("HYBRID_SHARD") + " dscc.nprocs_per_node=2", rounding},
		"memory_efficient_fp16": {fp16 + " dscc.memory_efficient_fp16=true", strategy("FULL_SHARD"), 0x1p-9}, // its sums round too
	} {
		subtest(t, name, func(t *testing.T) {
			j := modular.with(c.precision)
			want := trainAndEvaluate(t, j.on(1, 8, 2).compile(t), deepSpeedPattern)
			wantWithin(t, "training", trainAndEvaluate(t, j.with(modularUnits, c.sharding).compile(t), evaluating), want, c.tolerance)
		})
	}
}

func memoryFor(p *dscc.Program, purpose string) int {
	uses := must(p.Plan()).Memory
	return uses[slices.IndexFunc(uses, func(use dscc.MemoryUse) bool { return use.Purpose == purpose })].Bytes
}

func TestMemoryEfficientFP16HalvesTheGradients(t *testing.T) {
	gradientBytes := func(settings string) int {
		return memoryFor(tower.on(4, 1, 1).with("dscc.wrap=layers.*", settings).compile(t), "gradients")
	}
	wantSame(t, "fp16", gradientBytes(fp16), 4*towerSize/4)
	wantSame(t, "memory_efficient_fp16", gradientBytes("dscc.memory_efficient_fp16=true"), 2*towerSize/4)
}

func TestLoadReplacesWeightsThatAreStillGathered(t *testing.T) {
	t.Parallel()
	run(t, modular.with(modularUnits, "dscc.no_reshard_after_forward=true").compile(t), func(r rank) {
		start, first := must(r.Snapshot(r.ctx)), deepSpeedPattern(r).Loss
		r.passAndStep(r.batch(1, 0))
		check(r.Restore(r.ctx, start))
		wantSame(t, "the first step again", deepSpeedPattern(r).Loss, first)
	})
}

// branches is the model of PyTorch's test_unshard_async. Each all-reduce runs beside its MLP's gather.
var branches = job{define: func(b *nn.Builder, batch int) {
	x := b.Input("x", ir.F32, batch, 8)
	var sums []*nn.Sum
	for i := range 3 {
		b.In(fmt.Sprint("reduce.", i), func() {
			sums = append(sums, b.StartAllReduce(b.ReLU(b.MatMul(x, b.Param("weight", nn.Normal(1), 8, 8)))).Untracked())
		})
		b.Unshard(fmt.Sprint("mlps.", i))
	}
	loss := b.Scalar(ir.F32, 0)
	for i, sum := range sums {
		b.In(fmt.Sprint("mlps.", i), func() {
			loss = b.Add(loss, b.Total(b.ReLU(b.Linear("out_proj", b.ReLU(b.Linear("in_proj", sum.Wait(), 32)), 8))))
		})
	}
	b.Output("loss", loss)
}}.on(2, 1, 2).with("optimizer.type=Adam optimizer.params.lr=0.01")

func TestAsyncUnshardMatchesDDP(t *testing.T) {
	t.Parallel()
	sharded := branches.with(strategy("SHARD_GRAD_OP"), "dscc.wrap=mlps.* dscc.ignored_modules=reduce")
	want, got := train(t, branches.compile(t), 10, deepSpeedPattern), train(t, sharded.compile(t), 10, deepSpeedPattern)
	for step, loss := range want.Losses {
		if !(math.Abs(got.Losses[step]-loss) <= 1e-5+1.3e-6*math.Abs(loss)) {
			t.Errorf("the loss of step %d is %v, and under DDP %v", step+1, got.Losses[step], loss)
		}
	}
	wantNear(t, "weights", got.Weights, want.Weights)

	var events []string
	for _, v := range scheduled(t, sharded).Func("forward").Values {
		if v.Op.Class() == ir.Collective || v.Op == ir.OpWait {
			events = append(events, v.Op.String())
		}
	}
	started := slices.Sorted(slices.Values(events[:6]))
	wantSame(t, "what starts before the first wait", started, []string{"all_gather", "all_gather", "all_gather", "all_reduce", "all_reduce", "all_reduce"})
}

// With s = Σ w·xᵣ and rank r's loss s·xᵣ, its result has the gradient xᵣ, and its operand Σ xᵣ if that is tracked.
func TestGradientOfAnAllReduce(t *testing.T) {
	for _, c := range []struct {
		tracked bool
		want    []float64 // the mean over the ranks, for x₀ = (1, 2) and x₁ = (3, 6)
	}{{true, []float64{8, 32}}, {false, []float64{5, 20}}} {
		subtest(t, fmt.Sprint("tracked ", c.tracked), func(t *testing.T) {
			j := job{define: func(b *nn.Builder, _ int) {
				x := b.Input("x", ir.F32, 1, 2)
				sum := b.StartAllReduce(b.Mul(b.Param("w", nn.Constant(1), 2), x))
				if !c.tracked {
					sum.Untracked()
				}
				b.Output("loss", b.Total(b.Mul(sum.Wait(), x)))
			}}.on(2, 1, 1)
			run(t, j.with(strategy("FULL_SHARD")).compile(t), func(r rank) {
				k := float64(1 + 2*r.Rank())
				wantSame(t, "loss", r.pass(gradient(k, 2*k)), k*(4+16))
				wantSame(t, "gradient", r.probeGradient(), c.want)
			})
		})
	}
}

func TestAllReduceOfAConstantOrAParameter(t *testing.T) {
	t.Parallel()
	j := job{define: func(b *nn.Builder, _ int) {
		ranks, w := b.StartAllReduce(b.Scalar(ir.F32, 1)), b.StartAllReduce(b.Param("w", nn.Constant(1), 2))
		b.Output("loss", b.Mul(ranks.Wait(), b.Total(b.Mul(w.Wait(), b.Input("x", ir.F32, 1, 2)))))
	}}
	for _, ranks := range []float64{1, 3} {
		run(t, j.on(int(ranks), 1, 1).compile(t), func(r rank) {
			wantSame(t, "loss", r.pass(gradient(1, 2)), ranks*ranks*3)
			wantNear(t, "gradient", r.probeGradient(), []float64{ranks * ranks, 2 * ranks * ranks})
			wantSame(t, "weights", r.probeWeights(), []float64{1, 1})
		})
	}
}

func TestASumThatIsNeverAwaitedIsRefused(t *testing.T) {
	j := job{define: func(b *nn.Builder, batch int) {
		probe.define(b, batch)
		b.StartAllReduce(b.Shared("w"))
	}}
	wantError(t, errorOf(j.tryCompile()), dscc.ErrBadInput, "all_reduce", "wait")
}
