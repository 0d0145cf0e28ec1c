package acceptance

// Pipelines train as the same job does without one.

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// relay has what a cut could lose. Its first layer gives the last a skip connection, a mask and some
// indices. Three weights are tied, each between other layers, and two parameters get no gradient.
var relay = job{
	Job: dscc.Job{Loss: passes.CrossEntropy},
	define: func(b *nn.Builder, batch int) {
		tanh := func(x *ir.Value) *ir.Value { return b.Op(ir.OpTanh, x) }
		b.Param("unused", nn.Constant(1), 3)
		first := b.Embedding("embed", b.Input("tokens", ir.I64, batch), 11, 5)
		positive := b.Op(ir.OpLt, b.Like(first, 0), first)
		rows := b.Reshape(b.Sum(b.Cast(positive, ir.I32), 1), batch)
		early := b.Dropout(tanh(b.Linear("layers.0", first, 5)), 0.25)
		x := tanh(b.Linear("layers.1", b.Add(early, b.Op(ir.OpRound, b.Param("steps", nn.Constant(1.25)))), 5))
		x = b.Dropout(tanh(b.Linear("layers.2", x, 5, nn.Tie("layers.0.weight"))), 0.25)
		x = b.Add(x, b.Embedding("table", rows, 6, 5))
		x = b.Add(tanh(b.Linear("layers.3", x, 5, nn.Tie("layers.1.weight"))), b.Where(positive, first))
		b.Output("logits", b.Linear("head", x, 11, nn.Tie("embed.weight"), nn.NoBias()))
		b.Output("early", early)
	},
}.with("optimizer.params.lr=0.01 optimizer.params.weight_decay=0.1 gradient_clipping=0.5")

// chain has no tied weight and no clipping, so a pipeline adds in the same order as a whole model.
// In two stages, the first has 3·5 + 5 elements.
var chain = job{
	Job: dscc.Job{Loss: passes.MSE},
	define: func(b *nn.Builder, batch int) {
		hidden := b.Dropout(b.Op(ir.OpTanh, b.Linear("first", b.Input("x", ir.F32, batch, 3), 5)), 0.25)
		b.Output("y", b.Linear("second", hidden, 2))
	},
}.on(2, 3, 2)

func TestEachPrecisionAndZeROStageInAPipeline(t *testing.T) {
	t.Parallel()
	const steps, passes, crossing, gradients, scalars = 3, 3, 2 * 5, 4 * (3*5 + 5), 4 * 3
	for name, precision := range map[string]string{"float32": "", "fp16": fp16, "bf16": bf16} {
		for stage, want := range []struct{ reduced, scattered int }{
			{gradients + scalars, 0}, {scalars + 4, gradients}, {scalars + 4, passes * gradients},
		} {
			subtest(t, fmt.Sprint(name, " at stage ", stage), func(t *testing.T) {
				whole := chain.with(precision, zero(stage))
				if precision == bf16 && stage == 2 {
					wantError(t, errorOf(whole.inStages(2).tryCompile()), dscc.ErrBadInput, "PP+BF16 only work for ZeRO Stage 1")
					return
				}
				p := whole.inStages(2).compile(t)
				got, uncut := train(t, p, steps, batchPattern), train(t, whole.compile(t), steps, deepSpeedPattern)
				wantNear(t, "the norms", got.Norms, uncut.Norms)
				got.Norms = uncut.Norms
				wantSame(t, "the losses and weights", got, uncut)

				plan := must(p.Plan())
				run(t, p, func(r rank) {
					wantSame(t, "a step beside the plan", batchPattern(r).Traffic, plan.Stages[r.Stage()].Collectives)
				})
				traffic := plan.Collectives
				wantSame(t, "the first stage's bytes: reduced, scattered and received",
					[]int{traffic[collective.AllReduce].Bytes, traffic[collective.ReduceScatter].Bytes, traffic[collective.KindOf(ir.OpRecv)].Bytes},
					[]int{want.reduced, want.scattered, passes * 4 * crossing})
			})
		}
	}
}

func TestAnyPipelineMatchesOneRank(t *testing.T) {
	t.Parallel()
	const steps, globalBatch = 3, 12
	want := train(t, relay.on(1, 1, globalBatch).compile(t), steps, deepSpeedPattern)
	for seed := range *draws {
		random := rand.New(rand.NewPCG(uint64(seed), 1))
		pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
		stages, replicas, accumulation := 2+seed%6, 1+random.IntN(3), 0
		for accumulation == 0 || globalBatch%(replicas*accumulation) != 0 {
			accumulation = 1 + random.IntN(6)
		}
		if seed%4 == 3 {
			accumulation = 1 + seed/4%2 // fewer micro-batches than stages, mostly
		}
		j := relay.on(replicas, accumulation, globalBatch/replicas/accumulation).inStages(stages).with(
			zero(seed%3), bucketOf(1<<random.IntN(8)), fmt.Sprint("gradient_predivide_factor=", 1+random.IntN(3)),
			"pipeline.partition="+pick("uniform", "parameters", "cost", "type:linear"), "dscc.recompute="+pick("true", "false"))
		subtest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			wantNear(t, fmt.Sprintf("%d replicas × %d passes with %q", replicas, accumulation, j.Set), train(t, j.compile(t), steps, batchPattern), want)
		})
	}
}

func TestTiedWeightsFeedOneGradientAndStayEqual(t *testing.T) {
	t.Parallel()
	const steps, tied = 3, "embed.weight"
	whole := awkward.on(2, 3, 2).with(zero(1))
	want := train(t, awkward.alone().compile(t), steps, deepSpeedPattern)
	if want.Norms[0] <= 0.5 {
		t.Fatalf("a norm of %v is not clipped", want.Norms[0])
	}
	p := whole.inStages(2).compile(t)
	wantNear(t, "two stages beside one rank", train(t, p, steps, batchPattern), want)
	copies := agreed(t, p, func(r rank) *ir.Tensor {
		r.train(steps, batchPattern)
		return must(r.Tensor(r.ctx, ir.Working, tied)) // each rank's own
	})
	wantNear(t, "the copy in each stage", copies, want.Weights[tied])
}

func TestFrozenStages(t *testing.T) {
	t.Parallel()
	for name, frozen := range map[string][]string{"first": {"layers.0.*"}, "middle": {"layers.1.*"}, "all but the first": {"layers.1.*", "layers.2.*"}} {
		subtest(t, name, func(t *testing.T) {
			j := stack(3, 3, 3, 3).on(2, 3, 1).with(zero(1))
			j.Freeze = frozen
			p := j.inStages(3).compile(t)
			wantNear(t, "three stages beside none", train(t, p, 2, batchPattern), train(t, j.compile(t), 2, batchPattern))
			if received := must(p.Plan()).Collectives[collective.KindOf(ir.OpRecv)]; (received.Calls == 0) != (name == "first") {
				t.Errorf("the first stage receives %+v", received)
			}
		})
	}
}

// tracker's middle layer keeps a running mean, which the last layer reads too.
var tracker = job{
	Job: dscc.Job{Loss: passes.MSE},
	define: func(b *nn.Builder, batch int) {
		x := b.Linear("middle", b.Linear("first", b.Input("x", ir.F32, batch, 3), 3), 3)
		mean := b.Module.Declare(ir.Buffer, "mean", ir.TypeOf(ir.F32, 1, 3))
		old := b.Load(mean)
		b.Store(mean, b.Scale(b.Add(old, b.Mean(x, 0)), 0.5))
		b.Output("y", b.Mul(b.Linear("last", b.Mul(x, old), 3), old))
	},
}.on(2, 3, 2).with("dscc.broadcast_buffers=true")

func TestBuffersChangeInTheirOwnStage(t *testing.T) {
	t.Parallel()
	trained := func(j job) history {
		return agreed(t, j.compile(t), func(r rank) history {
			h := r.train(2, batchPattern)
			must(r.EvalBatch(r.ctx, r.batches())) // the replicas take the first one's buffers
			h.Weights = must(r.Weights(r.ctx))
			return h
		})
	}
	wantNear(t, "three stages beside none", trained(tracker.inStages(3)), trained(tracker))
}

// cutRelay shares its program among tests. The first stage has the embedding and layers.0.
var cutRelay = relay.on(2, 3, 2).inStages(4).with(zero(1), "pipeline.partition=uniform")

// besideOneRank runs body on cutRelay, and on one rank with the same global batch.
func besideOneRank[T any](t *testing.T, body func(r rank) T) (want T) {
	t.Helper()
	want = agreed(t, relay.on(1, 1, 12).compile(t), body)
	wantNear(t, "four stages beside one rank", agreed(t, cutRelay.compile(t), body), want)
	return want
}

func TestAShortBatchInAPipeline(t *testing.T) {
	t.Parallel()
	const kept = 5 // so one micro-batch is short, and the second replica has nothing
	besideOneRank(t, func(r rank) history {
		s := r.Settings()
		short := func(micro int) runtime.Batch {
			first := (r.Replica()*s.Accumulation + micro) * s.MicroBatch
			return samples(r.inputs, first, min(max(kept-first, 0), s.MicroBatch))
		}
		h := r.train(2, func(r rank) runtime.StepResult { return must(r.TrainBatch(r.ctx, short)) })
		h.Losses = append(h.Losses, must(r.EvalBatch(r.ctx, short)))
		return h
	})
}

func TestEvalBatchIsTheMeanLossAndChangesNothing(t *testing.T) {
	t.Parallel()
	type seen struct {
		Loss     float64
		Training history
	}
	got := besideOneRank(t, func(r rank) seen { return seen{must(r.EvalBatch(r.ctx, r.batches())), r.train(2, batchPattern)} })
	var early []float64
	run(t, relay.on(1, 1, 12).compile(t), func(r rank) {
		r.Eval()
		wantNear(t, "EvalBatch beside Forward", got.Loss, must(r.Forward(r.ctx, r.batch(0, 0))))
		early = must(r.Output("early")).Floats()
		r.Train()
		wantSame(t, "training after it", got.Training, r.train(2, deepSpeedPattern))
	})
	run(t, cutRelay.compile(t), func(r rank) {
		must(r.EvalBatch(r.ctx, r.batches()))
		if output, err := r.Output("early"); r.Stage() == 0 {
			check(err)
			wantNear(t, "the output of the last micro-batch", output.Floats(), early[(r.Replica()*6+4)*5:][:2*5])
		} else {
			wantError(t, err, dscc.ErrBadInput, `"early"`)
		}
	})
}

func TestBackwardAllReduceHoldsTheStepBack(t *testing.T) {
	t.Parallel()
	for name, j := range map[string]job{
		"no pipeline": chain, "no pipeline at stage 2": chain.with(zero(2)),
		"stage 0": awkward.on(2, 3, 2).inStages(2).with("gradient_predivide_factor=3"), "stage 1": cutRelay, "stage 2": chain.with(zero(2)).inStages(2),
	} {
		subtest(t, name, func(t *testing.T) {
			p := j.compile(t)
			want := train(t, p, 2, batchPattern)
			hold := func(r rank) {
				r.SetBackwardAllReduce(false)
				wantSame(t, "a step that is held back", batchPattern(r), runtime.StepResult{})
				r.SetBackwardAllReduce(true)
			}
			wantSame(t, "reducing by hand", train(t, p, 2, func(r rank) runtime.StepResult {
				hold(r)
				check(r.AllReduceGradients(r.ctx))
				return must(r.Step(r.ctx))
			}), want)
			wantSame(t, "dropping the gradients, with the boundary flag off", train(t, p, 2, func(r rank) runtime.StepResult {
				r.SetAccumulationBoundary(false)
				hold(r)
				check(r.ZeroGrad(r.ctx))
				return batchPattern(r)
			}), want)
			twice := func(between func(r rank)) history {
				return train(t, p, 2, func(r rank) runtime.StepResult {
					hold(r)
					between(r)
					return batchPattern(r)
				})
			}
			wantNear(t, "two batches in a step, reduced between them", twice(func(r rank) { check(r.AllReduceGradients(r.ctx)) }), twice(func(rank) {}))
		})
	}
}

func TestAPipelineRefusesSinglePasses(t *testing.T) {
	t.Parallel()
	run(t, cutRelay.compile(t), func(r rank) {
		for _, err := range []error{errorOf(r.Forward(r.ctx, r.batch(0, 0))), r.Backward(r.ctx), errorOf(r.Step(r.ctx)), r.NoSync(func() error { return nil })} {
			wantError(t, err, runtime.ErrOrder, "TrainBatch")
		}
		r.SetBackwardAllReduce(false)
		batchPattern(r)
		wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrUnreduced, "AllReduceGradients")
	})
}

func TestABadBatchStopsEveryStage(t *testing.T) {
	t.Parallel()
	err := tryRun(t.Context(), cutRelay.compile(t), func(r rank) {
		must(r.TrainBatch(r.ctx, func(micro int) runtime.Batch {
			batch := r.batch(0, micro)
			if r.Stage() == 2 && micro == 2 {
				batch["tokens"].SetInt(0, 11)
			}
			return batch
		}))
	})
	wantError(t, err, dscc.ErrBadInput, `"tokens" holds 11`)
}

func TestOverflowInOneStageSkipsTheStepInAll(t *testing.T) {
	t.Parallel()
	run(t, chain.with(fp16, zero(2)).inStages(2).compile(t), func(r rank) {
		before := must(r.Weights(r.ctx))
		result := must(r.TrainBatch(r.ctx, func(micro int) runtime.Batch {
			batch := r.batch(0, micro)
			if r.Replica() == 1 && micro == 0 {
				batch["x"].SetFloat(0, math.Inf(1)) // tanh hides it from the second stage
			}
			return batch
		}))
		wantSame(t, "overflow", result.Skipped && result.Overflow, true)
		wantSame(t, "the weights", must(r.Weights(r.ctx)), before)
		wantSame(t, "the next step is skipped", batchPattern(r).Skipped, false)
	})
}

func TestEveryStageNamesAllOfTheState(t *testing.T) {
	t.Parallel()
	besideOneRank(t, func(r rank) map[string]*ir.Tensor {
		batchPattern(r)
		r.SetBackwardAllReduce(false)
		batchPattern(r)
		check(r.AllReduceGradients(r.ctx))
		seen := must(r.Weights(r.ctx))
		for _, name := range r.Names(ir.Grad) {
			seen["grad/"+name], seen["exp_avg/"+name] = must(r.Gradient(r.ctx, name)), must(r.OptimizerState(r.ctx, name))["exp_avg"]
		}
		return seen
	})
}

func TestCheckpointsMoveInAndOutOfAPipeline(t *testing.T) {
	t.Parallel()
	cut, whole := cutRelay.compile(t), relay.on(1, 1, 12).compile(t)
	begin := func(r rank) { r.train(2, batchPattern) }
	want := agreed(t, cut, func(r rank) history {
		begin(r)
		return r.train(2, batchPattern)
	})
	dir := saved(t, cut, begin)
	wantSame(t, "the same job", resumed(t, cut, dir, 2), want)
	wantNear(t, "one rank", resumed(t, whole, dir, 2), want)
	wantNear(t, "from one rank", resumed(t, cut, saved(t, whole, begin), 2), want)
}

func TestCompiledFoldersGiveTheSameBits(t *testing.T) {
	t.Parallel()
	for name, j := range map[string]job{"pipeline": cutRelay, "FP8": narrowed} {
		subtest(t, name, func(t *testing.T) {
			p, dir := j.compile(t), t.TempDir()
			check(p.Save(t.Context(), dir))
			folder := must(dscc.Load(dir, dscc.Job{}))
			defer folder.Close()
			wantSame(t, "training", train(t, folder, 3, batchPattern), train(t, p, 3, batchPattern))
			wantSame(t, "the stages", must(folder.Plan()).Stages, must(p.Plan()).Stages)
		})
	}
}
