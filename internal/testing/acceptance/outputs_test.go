package acceptance

import (
	"math"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func TestEvalModeHasNoDropoutAndLeavesTrainingAlone(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		p := awkward.with(zero(stage)).compile(t)
		wantSame(t, "steps with evaluations between their passes", train(t, p, 2, func(r rank) runtime.StepResult {
			r.passAndStep(r.batch(r.Progress().Steps, 0))
			same := samples(r.inputs, 77, awkward.micro)
			dropped := must(r.Forward(r.ctx, same))

			r.Eval()
			loss := must(r.Forward(r.ctx, same))
			logits := must(r.Output("logits"))
			wantNear(t, "the logits", logits.Floats(), awkwardLogits(must(r.Weights(r.ctx)), same["tokens"]))
			wantNear(t, "the loss", loss, crossEntropy(logits, same["labels"]))
			if loss == dropped {
				t.Error("training applies no dropout")
			}
			wantError(t, r.Backward(r.ctx), runtime.ErrOrder)

			r.Train()
			r.pass(r.batch(r.Progress().Steps, 1))
			wantError(t, errorOf(r.Output("logits")), runtime.ErrOrder, "Outputs")
			return must(r.Step(r.ctx))
		}), train(t, p, 2, deepSpeedPattern))
	})
}

// awkwardLogits is that model without its dropout.
func awkwardLogits(w dscc.Weights, tokens *ir.Tensor) (logits []float64) {
	times := func(matrix *ir.Tensor, x []float64) []float64 {
		y := make([]float64, matrix.Shape[0])
		for i, m := range matrix.Floats() {
			y[i/len(x)] += m * x[i%len(x)]
		}
		return y
	}
	table := w["embed.weight"]
	for i := range tokens.Size() {
		width := table.Shape[1]
		x := times(w["up.weight"], table.Floats()[int(tokens.Int(i))*width:][:width])
		for k := range x {
			x[k] = math.Tanh(x[k]+w["up.bias"].Float(k)) * w["gain"].Float(0)
		}
		logits = append(logits, times(table, times(w["frozen.weight"], x))...)
	}
	return logits
}

func crossEntropy(logits, labels *ir.Tensor) (mean float64) {
	classes := logits.Shape[1]
	for i := range labels.Size() {
		row, sum := logits.Floats()[i*classes:][:classes], 0.0
		for _, x := range row {
			sum += math.Exp(x)
		}
		mean += (math.Log(sum) - row[labels.Int(i)]) / float64(labels.Size())
	}
	return mean
}

func TestTrainingKeepsTheOutputsThatTheJobNames(t *testing.T) {
	t.Parallel()
	j := regression.with(zero(3))
	j.Outputs = []string{"hidden"}
	run(t, j.compile(t), func(r rank) {
		r.Eval()
		must(r.Forward(r.ctx, r.batch(0, 1)))
		want := must(r.Output("hidden"))
		r.Train()
		deepSpeedPattern(r)
		wantNear(t, "the last micro-batch's output, after the update", must(r.Output("hidden")), want)
		wantError(t, errorOf(r.Output("y")), runtime.ErrOrder, "Outputs")
		wantError(t, errorOf(r.Output("z")), dscc.ErrBadInput, `"z"`)
	})
	j.Outputs = []string{"hiden"}
	wantError(t, errorOf(j.tryCompile()), dscc.ErrBadInput, `"hiden"`, `"hidden"`)
}

func TestBackwardFromMatchesTheSameLossAttached(t *testing.T) {
	t.Parallel()
	const steps = 3
	meanSquares := func(r rank) (result runtime.StepResult) {
		for micro := range r.Settings().Accumulation {
			batch := r.batch(r.Progress().Steps, micro)
			must(r.Forward(r.ctx, batch))
			slope := must(r.Output("y"))
			for i := range slope.Size() {
				slope.SetFloat(i, 2*(slope.Float(i)-batch["labels"].Float(i))/float64(slope.Size()))
			}
			wantError(t, r.Backward(r.ctx), dscc.ErrBadInput, "BackwardFrom")
			wantError(t, r.BackwardFrom(r.ctx, batch["x"]), dscc.ErrBadInput, "f32[2,2]", "f32[2,3]")
			check(r.BackwardFrom(r.ctx, slope))
			result = must(r.Step(r.ctx))
		}
		return result
	}
	for name, settings := range map[string]string{"replicated": zero(0), "sharded and scaled": zero(3) + " " + fp16} {
		subtest(t, name, func(t *testing.T) {
			j := regression.with(settings)
			attached := j.compile(t)
			want := train(t, attached, steps, deepSpeedPattern)
			want.Losses = make([]float64, steps) // the engine never learns them
			j.Loss = passes.OutputGradient
			wantNear(t, "BackwardFrom", train(t, j.compile(t), steps, func(r rank) runtime.StepResult {
				r.inputs = attached.Inputs()
				return meanSquares(r)
			}), want)

			run(t, attached, func(r rank) {
				batch := r.batch(0, 0)
				must(r.Forward(r.ctx, batch))
				wantError(t, r.BackwardFrom(r.ctx, batch["labels"]), dscc.ErrBadInput, "OutputGradient")
			})
		})
	}
}
