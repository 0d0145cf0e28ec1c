package acceptance

// One result under every plan.

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

const reproducible = "dscc.reproducible=true"

// tangled has what a pipeline could sum in another order: a gain that every layer shares, and a view
// that the first layer hands to them all.
var tangled = job{
	Job: dscc.Job{Loss: passes.MSE},
	define: func(b *nn.Builder, batch int) {
		gain := b.Param("gain", nn.Constant(0.7), 6)
		skip := b.Reshape(b.Linear("first", b.Input("x", ir.F32, batch, 1, 3), 6), batch, 6)
		x := skip
		for i := range 3 {
			x = b.Add(b.Mul(b.Op(ir.OpTanh, b.Linear(fmt.Sprint("layers.", i), x, 6)), gain), b.Mul(skip, x))
		}
		b.Output("y", x)
	},
}

// wordy has a projection that is wide and tall enough for chunks, and a layer after it before which a pipeline can cut.
var wordy = job{
	Job: dscc.Job{Loss: passes.CausalLM},
	define: func(b *nn.Builder, batch int) {
		x := b.Linear("layers.1", b.Embedding("layers.0", b.Input("input_ids", ir.I64, batch, 300), 1024, 4), 1024, nn.NoBias())
		b.In("layers.2", func() { b.Output("logits", b.Add(x, b.Param("bias", nn.Normal(1), 1024))) })
	},
}

func TestReproducibleJobsGiveOneResultUnderEveryPlan(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		job
		plans func(j job) []job
	}{
		"float32": {awkward, func(j job) []job {
			return []job{j.on(3, 4, 2).with(zero(3), bucketOf(1)), j.on(2, 6, 2).inStages(2)}
		}},
		"Lamb in fp16": {awkward.with(fp16, "optimizer.type=Lamb"), func(j job) []job { return []job{j.on(6, 2, 2).with(zero(2))} }},
		"many classes": {wordy, func(j job) []job { return []job{j.on(1, 12, 2).inStages(3)} }},
		"bf16":         {tangled.with(bf16), func(j job) []job { return []job{j.on(1, 12, 2).inStages(3).with(zero(1))} }},
	} {
		subtest(t, name, func(t *testing.T) {
			j := c.with(reproducible)
			want := train(t, j.on(1, 12, 2).compile(t), 4, batchPattern)
			for _, plan := range c.plans(j) {
				wantSame(t, fmt.Sprint(plan.Ranks, " ranks with ", plan.Set), train(t, plan.compile(t), 4, batchPattern), want)
			}
			if name == "float32" {
				wantNear(t, "beside the ordinary mode", want, train(t, c.on(1, 12, 2).compile(t), 4, batchPattern))
			}
		})
	}
}

// A GPU's bits follow from the shape of each sum, and from which functions are approximate. The layers hand each other a
// function's result or a product, in rows that are misaligned or not.
func TestAPipelineChangesNoArithmeticOfAReproducibleJobOnAGPU(t *testing.T) {
	t.Parallel()
	j := job{
		Job: dscc.Job{Loss: passes.MSE, Target: "sm_80"},
		define: func(b *nn.Builder, batch int) {
			x := b.Input("x", ir.F32, batch, 64)
			for i, width := range []int{250, 1027, 256, 512, 264, 64} {
				if x = b.Linear(fmt.Sprint("layers.", i), x, width); i%3 != 1 {
					x = b.Op(ir.OpTanh, x)
				}
			}
			b.Output("y", x)
		},
	}.with(bf16, reproducible).on(1, 6, 2048)
	arithmetic := func(j job) map[string]bool {
		seen := map[string]bool{}
		j.AfterPass = func(pass string, m *ir.Module) {
			for _, part := range m.Parts() {
				for _, f := range part.Funcs {
					for _, v := range f.Values {
						sums := (v.Op == ir.OpMatMul || v.Op == ir.OpReduceSum) && v.DType.IsFloat()
						if pass == "tidy" && f.Phase != ir.Update && (sums || v.Op.HasApproximation() && v.Size() > 1) {
							seen[fmt.Sprint(v.Signature(), v.Args[0].Type)] = true
						}
					}
				}
			}
		}
		j.compile(t)
		return seen
	}
	wantSame(t, "the ops in six stages", arithmetic(j.inStages(6)), arithmetic(j))
}

func TestReproducibleGradientsAreExactSums(t *testing.T) {
	t.Parallel()
	run(t, probe.on(2, 2, 1).with(reproducible, sgd).compile(t), func(r rank) {
		// In float32 the small terms would be lost beside the large.
		r.passAndStep(gradient([]float64{0x1p19, -0x1p19}[r.Rank()], 1))
		wantSame(t, "a rank's own", must(r.LocalGradient("w")).Floats()[1], 0.5)
		r.pass(gradient(0x1p-30, 3))
		wantSame(t, "the gradient", r.probeGradient(), []float64{0x1p-31, 2})
		r.pass(gradient(0x1p-30, 4)) // adds to a sum that is already reduced
		wantSame(t, "the gradient after a third pass", r.probeGradient(), []float64{0x1p-30, 4})
		wantSame(t, "its norm", must(r.Step(r.ctx)).GradNorm, 4)
	})
}

func TestReproducibleJobsSkipWhatIntegersCannotHold(t *testing.T) {
	t.Parallel()
	j := probe.on(2, 1, 1).with(reproducible, sgd, zero(2))
	run(t, j.compile(t), func(r rank) {
		for _, stray := range []float64{math.NaN(), math.Inf(-1), 0x1p20 + 1} {
			result := r.passAndStep(gradient([]float64{1, stray}[r.Rank()], 1))
			wantSame(t, fmt.Sprint("an overflow from ", stray), result.Overflow, true)
			wantSame(t, "whether the loss is finite", math.IsNaN(result.Loss), stray != 0x1p20+1)
		}
		r.passAndStep(gradient(0x1p20, -8))
		wantSame(t, "the weights after a gradient at the limit", r.probeWeights(), []float64{1 - 0x1p17, 2})
	})
	run(t, j.with("dscc.reproducible_limit=1e12").compile(t), func(r rank) {
		wantSame(t, "the norm under a higher limit", r.passAndStep(gradient(3*0x1p36, -4*0x1p36)).GradNorm, 5*0x1p36)
	})
}

// BenchmarkReproducibleCost times a GPT of 3.2 million parameters on two ranks, in both modes by turns, and reports the
// ratio of their median steps.
func BenchmarkReproducibleCost(b *testing.B) {
	model := must(nn.GPT(nn.GPTConfig{Batch: 8, Context: 128, Vocab: 256, Width: 256, Heads: 4, Layers: 4}))
	for _, precision := range []string{"bf16.enabled=false", bf16} {
		b.Run(precision, func(b *testing.B) {
			var programs [2]*dscc.Program
			for i, mode := range []string{"dscc.reproducible=false", reproducible} {
				j := job{Job: dscc.Job{Ranks: 2, Loss: passes.CausalLM}}.with(precision, mode, "gradient_accumulation_steps=2 gradient_clipping=1")
				programs[i] = must(dscc.Compile(model, j.Job))
				defer programs[i].Close()
			}
			var times [2][]time.Duration
			for b.Loop() {
				for i, p := range programs {
					check(tryRun(b.Context(), p, func(r rank) {
						for step := range 4 {
							start := time.Now()
							if batchPattern(r); r.Rank() == 0 && step > 0 {
								times[i] = append(times[i], time.Since(start))
							}
						}
					}))
				}
			}
			median := func(times []time.Duration) float64 {
				return slices.Sorted(slices.Values(times))[len(times)/2].Seconds()
			}
			b.ReportMetric(1e3*median(times[0]), "ms/ordinary-step")
			b.ReportMetric(median(times[1])/median(times[0]), "ratio")
		})
	}
}
