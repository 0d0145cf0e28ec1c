package acceptance

// Failures that recur in training systems, each with the right result.

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Three micro-batches hold one counted token with a loss of 4, nine with a loss of 1, and none.
func TestUnevenTokenCountsGiveTheMeanOverTokens(t *testing.T) {
	t.Parallel()
	const length = 9
	tokens := job{Job: dscc.Job{Loss: passes.CrossEntropy}, define: func(b *nn.Builder, batch int) {
		b.Output("logits", b.Add(b.Input("x", ir.F32, batch, length, 2), b.Param("bias", nn.Constant(0), 2)))
	}}.with(sgd)
	counted, losses := []int{1, 9, 0}, []float64{4, 1, 7}
	rows := func(first, n int) runtime.Tensors {
		x, labels := ir.NewTensor(ir.TypeOf(ir.F32, n, length, 2)), ir.NewTensor(ir.TypeOf(ir.I64, n, length))
		for i := range n * length {
			row := first + i/length
			x.SetFloat(2*i+1, math.Log(math.Expm1(losses[row]))) // beside a logit of 0 for the label
			if i%length >= counted[row] {
				labels.SetInt(i, ir.IgnoreLabel)
			}
		}
		return runtime.Tensors{"x": x, "labels": labels}
	}
	slope := (-math.Expm1(-4) - 9*math.Expm1(-1)) / 10
	for name, j := range map[string]job{
		"one pass": tokens.on(1, 1, 3), "accumulation": tokens.on(1, 3, 1), "ranks": tokens.on(3, 1, 1), "shards": tokens.on(3, 1, 1).with(zero(3)),
	} {
		subtest(t, name, func(t *testing.T) {
			run(t, j.compile(t), func(r rank) {
				for micro := range j.accumulation {
					row := r.Rank()*j.accumulation + micro
					if loss := r.pass(rows(row, j.micro)); j.micro == 1 {
						wantNear(t, "a micro-batch's own loss", loss, []float64{4, 1, 0}[row])
					}
				}
				wantNear(t, "the gradient", must(r.Gradient(r.ctx, "bias")).Floats(), []float64{-slope, slope})
				wantNear(t, "the loss", must(r.Step(r.ctx)).Loss, 1.3)
				wantNear(t, "the bias", must(r.Parameter(r.ctx, "bias")).Floats(), []float64{slope / 8, -slope / 8})
			})
		})
	}
}

func TestGradientsAccumulateInFloat32(t *testing.T) {
	t.Parallel()
	const passes = 512
	mean := func(t *testing.T, settings ...string) []float64 {
		return agreed(t, probe.on(2, passes, 1).with(bf16, sgd).with(settings...).compile(t), func(r rank) []float64 {
			for range passes {
				r.pass(gradient(1, 1))
			}
			return r.probeGradient()
		})
	}
	eachStage(t, 3, func(t *testing.T, stage int) {
		wantSame(t, "the mean gradient", mean(t, zero(stage)), []float64{1, 1})
	})
	wantSame(t, "the mean in a bf16 accumulator", mean(t, "data_types.grad_accum_dtype=bf16"), []float64{0.5, 0.5})
}

func TestSmallUpdatesReachTheMaster(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, probe.on(2, 1, 1).with(bf16, zero(stage), "optimizer.type=SGD optimizer.params.lr=1e-4").compile(t), func(r rank) {
			for range 100 {
				r.passAndStep(gradient(1, 1))
			}
			wantNear(t, "the master", r.probeWeights(), []float64{0.99, 0.99})
			wantSame(t, "the bf16 weight nearest to it", must(r.Forward(r.ctx, gradient(1, 0))), 253.0/256)
		})
	})
}

func TestClippingTakesTheNormOfTheWholeGradient(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		// On three ranks one shard is all padding, and the loss is scaled.
		for ranks, precision := range map[int]string{2: "", 3: fp16} {
			run(t, probe.on(ranks, 1, 1).with(sgd, precision, zero(stage), "gradient_clipping=1").compile(t), func(r rank) {
				share := [][2]float64{{3, 0}, {0, 4}, {0, 0}}[r.Rank()]
				result := r.passAndStep(gradient(share[0]*float64(ranks), share[1]*float64(ranks)))
				wantNear(t, "the norm", result.GradNorm, 5)
				wantNear(t, "the weights", r.probeWeights(), []float64{1 - 0.6/8, 1 - 0.8/8})
			})
		}
	})
}

func TestBucketsAndDelaysChangeNoResult(t *testing.T) {
	t.Parallel()
	const steps = 3
	want := train(t, awkward.alone().compile(t), steps, deepSpeedPattern)
	eachStage(t, 3, func(t *testing.T, stage int) {
		for _, elements := range []int{1, 80, 1000} {
			p := awkward.with(zero(stage), bucketOf(elements),
				fmt.Sprint("zero_optimization.allgather_bucket_size=", elements),
				fmt.Sprint("zero_optimization.stage3_prefetch_bucket_size=", elements)).compile(t)
			prompt := train(t, p, steps, deepSpeedPattern)
			wantNear(t, fmt.Sprintf("buckets of %d beside one rank", elements), prompt, want)
			for seed := range uint64(2) {
				runThrough(t, p, jitter(seed), func(r rank, _ *jittery) {
					wantSame(t, "a run with delays", r.train(steps, deepSpeedPattern), prompt)
				})
			}
		}
	})
}

func TestOverflowOnOneRankSkipsTheStepOnAll(t *testing.T) {
	t.Parallel()
	overflowing := probe.on(2, 1, 1).with("fp16.enabled=true fp16.initial_scale_power=16 fp16.hysteresis=2 fp16.min_loss_scale=16384",
		"scheduler.type=WarmupLR scheduler.params.warmup_num_steps=10")
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, overflowing.with(zero(stage)).compile(t), func(r rank) {
			small, large := gradient(0.25, 0.125), gradient(0.25, 0.125)
			if r.Rank() == 1 {
				large = gradient(8, 0.125) // which lands in the other rank's shard
			}
			for range 3 {
				r.passAndStep(small)
			}
			before, rate := must(r.Snapshot(r.ctx)), r.LR()
			for _, scaleAfter := range []float64{65536, 32768} {
				result := r.passAndStep(large)
				wantSame(t, "skipped, and for an overflow", []bool{result.Skipped, result.Overflow}, []bool{true, true})
				wantSame(t, "the scale used, and the next", []float64{result.LossScale, r.Progress().Scaler.Scale}, []float64{65536, scaleAfter})
			}
			wantSame(t, "weights and moments", must(r.Snapshot(r.ctx)).State, before.State)

			result := r.passAndStep(small)
			wantSame(t, "the next step's rate", result.LR, rate)
			wantNear(t, "the next step's norm", result.GradNorm, math.Hypot(0.25, 0.125))
			wantSame(t, "steps and updates", []int{result.Step, r.Progress().Updates}, []int{6, 4})

			r.passAndStep(large)
			r.pass(large)
			wantError(t, errorOf(r.Step(r.ctx)), runtime.ErrMinLossScale, "16384")
		})
	})
}

// Ten samples on four ranks, two at a time, leave three ranks with nothing in the second step.
func TestShortLastBatchMatchesOneRank(t *testing.T) {
	t.Parallel()
	const total = 10
	j := regression.on(4, 1, 2)
	ownLoop := func(r rank) runtime.StepResult {
		s := r.Settings()
		first := r.Progress().Steps*s.GlobalBatch() + r.Rank()*s.MicroBatch
		return r.passAndStep(samples(r.inputs, first, min(max(total-first, 0), s.MicroBatch)))
	}
	// The oracle pads nothing: it goes on from its first step with a program for two samples.
	var want history
	var between *runtime.Snapshot
	run(t, j.alone().compile(t), func(r rank) { want, between = r.train(1, deepSpeedPattern), must(r.Snapshot(r.ctx)) })
	run(t, j.on(1, 1, 2).compile(t), func(r rank) {
		check(r.Restore(r.ctx, between))
		last := r.passAndStep(samples(r.inputs, 8, 2))
		want = history{append(want.Losses, last.Loss), append(want.Norms, last.GradNorm), must(r.Weights(r.ctx))}
	})

	eachStage(t, 3, func(t *testing.T, stage int) {
		p, path := j.with(zero(stage)).compile(t), filepath.Join(t.TempDir(), "data.safetensors")
		wantNear(t, "a loop of the user's", train(t, p, 2, ownLoop), want)

		check(dscc.Weights(samples(p.Inputs(), 0, total)).Save(path))
		source := must(data.Open(path))
		defer source.Close()
		var got history
		got.Weights = must(p.Train(t.Context(), source, dscc.TrainOptions{NoShuffle: true, OnStep: func(s dscc.Step) error {
			got.Losses, got.Norms = append(got.Losses, s.Loss), append(got.Norms, s.GradNorm)
			return nil
		}})).Weights
		wantNear(t, "Train", got, want)

		dropping := must(must(source.Bind(p.Inputs())).Loader(p.Settings(), 0, data.Order{DropLast: true}))
		wantSame(t, "steps when the short batch is dropped", dropping.StepsPerEpoch(), 1)
	})
}

func TestUnusedParametersNeedNoFlag(t *testing.T) {
	t.Parallel()
	const steps = 3
	j := job{Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
		x := b.Linear("trunk", b.Input("x", ir.F32, batch, 3), 3)
		b.Output("y", b.Add(x, b.Mul(b.Input("mask", ir.F32, batch, 1), b.Linear("branch", x, 3))))
		b.Output("spare", b.Linear("head", x, 5))
	}}.on(2, 1, 2).with(zero(3), "optimizer.type=AdamW optimizer.params.lr=0.01 optimizer.params.weight_decay=0.5")
	masked := func(r rank) runtime.StepResult {
		batch := r.batch(r.Progress().Steps, 0)
		for row := range batch["mask"].Size() {
			if r.Rank()*j.micro+row >= j.micro { // all of rank 1's
				batch["mask"].SetFloat(row, 0)
			}
		}
		return r.passAndStep(batch)
	}
	want := train(t, j.alone().compile(t), steps, masked)

	var warnings []string
	j.Warn = func(message string) { warnings = append(warnings, message) }
	p := j.compile(t)
	if said := strings.Join(warnings, "\n"); !strings.Contains(said, `"head.weight", "head.bias"`) || strings.Contains(said, "branch") {
		t.Errorf("compiling must name the head and only the head; it said %q", said)
	}
	got := train(t, p, steps, masked)
	wantNear(t, "two ranks beside one", got, want)
	for _, first := range j.model().WithRole(ir.Param) {
		wantSame(t, first.Name+" is unchanged", got.Weights[first.Name].Equal(must(ir.ReadAll(first.Init))), strings.HasPrefix(first.Name, "head."))
	}
}

func TestMemoryLimitIsCheckedBeforeTheRun(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		j := awkward.with(zero(stage))
		peak := must(j.compile(t).Plan()).PeakBytes
		j.MemoryLimit = peak - 1
		wantError(t, errorOf(j.tryCompile()), dscc.ErrBadInput, fmt.Sprint(peak), "parameters ", "gradients ", "optimizer state ", "activations ", "buffers ")
		j.MemoryLimit = peak
		runMeasured(t, j, func(r rank, _ *wiretap, arena *gauge) {
			r.train(100, deepSpeedPattern)
			if arena.reached > peak || len(arena.Arena()) > peak {
				t.Errorf("the run reached byte %d of %d, and the plan has %d", arena.reached, len(arena.Arena()), peak)
			}
		})
	})
}

func TestConfigMistakesAreExplained(t *testing.T) {
	t.Parallel()
	compile := func(config string, set ...string) (p *dscc.Program, notes string, err error) {
		path := filepath.Join(t.TempDir(), "ds.json")
		check(os.WriteFile(path, []byte(config), 0o666))
		p, err = dscc.Compile(regression.on(2, 1, 4).model(), dscc.Job{
			Config: path, Set: set, Ranks: 2, Loss: passes.MSE, Warn: func(note string) { notes += note },
		})
		return p, notes, err
	}
	const undecided = `{"train_batch_size": 8, "zero_optimization": {"stage": "auto"}, "gradient_clipping": "auto", "wall_clock_breakdown": true}`
	for config, phrases := range map[string][]string{
		`{"train_batch_size": 8, "gradient_cliping": 1}`:                {`"gradient_cliping"`, `did you mean "gradient_clipping"`},
		`{"train_batch_size": 30, "train_micro_batch_size_per_gpu": 4}`: {"30", "4", "2 ranks"},
		undecided: {`"auto"`, "Job.Set zero_optimization.stage="},
	} {
		_, _, err := compile(config)
		wantError(t, err, dscc.ErrBadInput, phrases...)
	}

	p, notes, err := compile(undecided, "zero_optimization.stage=2")
	check(err)
	resolved := string(must(json.Marshal(must(p.Plan()).Config)))
	lacks := func(text string, phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(text, phrase) })
	}
	if lacks(resolved, `"stage":2`, `"gradient_clipping":1`, `"train_micro_batch_size_per_gpu":4`) || lacks(notes, "gradient_clipping = 1", "wall_clock_breakdown") {
		t.Errorf("the resolved config is %s, and the notes are %q", resolved, notes)
	}
}
