package train

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

func dataOf(t *testing.T, x, labels *ir.Tensor) *data.Source {
	t.Helper()
	path := filepath.Join(t.TempDir(), "data.safetensors")
	check(t, driver.Weights{"x": x, "labels": labels}.Save(path))
	source, err := data.Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, source.Close()) })
	return source
}

func compileLayers(t *testing.T, job driver.Job, define func(b *nn.Builder)) *driver.Program {
	t.Helper()
	model, err := nn.Build(0, define)
	check(t, err)
	p, err := driver.Compile(model, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

// shifted is x, until training moves the two layers' offsets from zero.
func shifted(b *nn.Builder, x *ir.Value) *ir.Value {
	for _, layer := range []string{"first", "second"} {
		b.In(layer, func() { x = b.Add(x, b.Param("offset", nn.Constant(0), x.Dim(-1))) })
	}
	return x
}

// firstStep returns the metrics of an evaluation, and of a step that takes all the same data.
func firstStep(t *testing.T, p *driver.Program, source *data.Source) (evaluated, trained runtime.Metrics) {
	t.Helper()
	summary, err := Train(t.Context(), p, source, Options{Steps: 1, EvalData: source, OnStep: func(s Step) error {
		trained = s.Metrics
		return nil
	}})
	check(t, err)
	return summary.HeldOut.Before.Metrics, trained
}

func TestAccuracyIsExact(t *testing.T) {
	// The second row's tie goes to the first class. The last row is right, and is what padding repeats.
	logits := ir.TensorOf(ir.TypeOf(ir.F32, 5, 3), 1, 5, 2, 7, 7, 0, 3, 1, 2, 0, 1, 9, -4, -2, -3)
	classes := ir.TensorOf(ir.TypeOf(ir.I64, 5), 1, 1, ir.IgnoreLabel, 0, 1)
	probabilities := ir.TensorOf(logits.Type, 0.2, 0.8, 0, 0, 1, 0, 1, 0, 0, 0.5, 0.25, 0.25, 0, 1, 0)
	for name, c := range map[string]struct {
		job    driver.Job
		labels *ir.Tensor
		want   runtime.Metrics
	}{
		"ZeRO-3":          {driver.Job{Loss: passes.CrossEntropy, Ranks: 4, Set: []string{"zero_optimization.stage=3"}}, classes, runtime.Metrics{Accuracy: 0.5, Graded: 4}},
		"a pipeline":      {driver.Job{Loss: passes.CrossEntropy, Ranks: 4, Set: []string{"pipeline.stages=2"}}, classes, runtime.Metrics{Accuracy: 0.5, Graded: 4}},
		"reproducible":    {driver.Job{Loss: passes.CrossEntropy, Ranks: 2, Set: []string{"dscc.reproducible=true"}}, classes, runtime.Metrics{Accuracy: 0.5, Graded: 4}},
		"the model's own": {driver.Job{Ranks: 2}, classes, runtime.Metrics{Accuracy: 0.5, Graded: 4}},
		"probabilities":   {driver.Job{Loss: passes.CrossEntropy, InputShapes: map[string]ir.Shape{"labels": {5, 3}}}, probabilities, runtime.Metrics{Accuracy: 0.6, Graded: 5}},
		"bce":             {driver.Job{Loss: passes.BCE, Ranks: 2}, probabilities, runtime.Metrics{Accuracy: 7.0 / 15, Graded: 15}},
		"mse":             {driver.Job{Loss: passes.MSE}, probabilities, runtime.Metrics{}},
	} {
		c.job.Set = append(c.job.Set, "train_batch_size=8")
		p := compileLayers(t, c.job, func(b *nn.Builder) {
			y := shifted(b, b.Input("x", ir.F32, 2, 3))
			if c.job.Loss == passes.LossInGraph {
				y = b.CrossEntropyLoss(y, b.Input("labels", ir.I64, 2))
			}
			b.Output("y", y)
		})
		if evaluated, trained := firstStep(t, p, dataOf(t, logits, c.labels)); evaluated != c.want || trained != c.want {
			t.Errorf("%s: evaluation gives %+v and a step %+v; want %+v", name, evaluated, trained, c.want)
		}
	}
}

func TestAccuracyOverManyClassesKeepsTheLossInChunks(t *testing.T) {
	const rows, classes = 1100, 1024
	random := rand.New(rand.NewPCG(1, 2))
	x, labels, correct, graded := ir.NewTensor(ir.TypeOf(ir.F32, rows, 2)), ir.NewTensor(ir.TypeOf(ir.I64, rows)), 0, 0
	for row := range rows { // the logits of (1, 0) rise with the class, and those of (-1, 0) fall
		predicted := random.IntN(2) * (classes - 1)
		label := []int{0, classes - 1, 7, ir.IgnoreLabel}[random.IntN(4)]
		x.SetFloat(2*row, math.Copysign(1, float64(predicted-1)))
		if labels.SetInt(row, int64(label)); label == predicted {
			correct++
		}
		if label != ir.IgnoreLabel {
			graded++
		}
	}
	job := driver.Job{Loss: passes.CrossEntropy, LossOnly: true, AfterPass: func(pass string, m *ir.Module) {
		for _, f := range m.Funcs {
			if pass == "logits" && slices.ContainsFunc(f.Values, func(v *ir.Value) bool { return v.Size() >= rows*classes }) {
				t.Errorf("@%s has all the logits at once", f.Name)
			}
		}
	}}
	p := compileLayers(t, job, func(b *nn.Builder) {
		ramp := b.Scale(b.Cast(b.Iota(ir.TypeOf(ir.I32, 2, classes), 1), ir.F32), 1.0/classes)
		b.Output("y", b.MatMul(b.Input("x", ir.F32, rows, 2), b.Add(b.Param("w", nn.Constant(0), 2, classes), ramp)))
	})
	want := runtime.Metrics{Accuracy: float64(correct) / float64(graded), Graded: graded}
	if evaluated, trained := firstStep(t, p, dataOf(t, x, labels)); evaluated != want || trained != want {
		t.Errorf("evaluation gives %+v and a step %+v; want %+v", evaluated, trained, want)
	}
}

// Equal logits over five tokens have a perplexity of five. Tags are no tokens, and a loss with another term has no perplexity.
func TestPerplexityIsForLanguageModels(t *testing.T) {
	tokens := ir.TensorOf(ir.TypeOf(ir.I64, 2, 3), 0, 1, 2, 2, 1, 1)
	for name, c := range map[string]struct {
		loss       passes.Loss
		classes    int
		own        func(b *nn.Builder, logits, x *ir.Value) *ir.Value
		perplexity float64
		graded     int
	}{
		"causal_lm":     {loss: passes.CausalLM, classes: 5, perplexity: 5},
		"cross_entropy": {loss: passes.CrossEntropy, classes: 5, perplexity: 5, graded: 6},
		"tags":          {loss: passes.CrossEntropy, classes: 3, graded: 6},
		"its own":       {classes: 5, own: (*nn.Builder).CausalLMLoss, perplexity: 5},
		"and a penalty": {classes: 5, own: func(b *nn.Builder, logits, x *ir.Value) *ir.Value {
			return b.Add(b.CausalLMLoss(logits, x), b.Like(logits, 1))
		}},
	} {
		p := compileLayers(t, driver.Job{Loss: c.loss, Inference: true}, func(b *nn.Builder) {
			x := b.Input("x", ir.I64, 2, 3)
			y := b.Gather(b.Param("table", nn.Constant(0), 5, c.classes), x)
			if c.own != nil {
				y = c.own(b, y, x)
			}
			b.Output("y", y)
		})
		got, err := Evaluate(t.Context(), p, dataOf(t, tokens, tokens), EvalOptions{})
		if check(t, err); math.Abs(got.Perplexity-c.perplexity) > 1e-5 || got.Graded != c.graded {
			t.Errorf("%s: got %+v; want a perplexity of %v, and %d labels graded", name, got, c.perplexity, c.graded)
		}
	}
}

// The numbers are from PyTorch's binary_cross_entropy_with_logits.
func TestBCEAgreesWithPyTorch(t *testing.T) {
	logits := ir.TensorOf(ir.TypeOf(ir.F32, 1, 9), 0, 0, -3.5, 100, -100, 20, -20, 0.25, 1.5)
	labels := ir.TensorOf(logits.Type, 0, 1, 0.25, 0, 0, 1, 1, 0.75, 1)
	gradient := []float64{0.055555556, -0.055555556, -0.024520863, 0.11111111, 0, -2.2901708e-10, -0.11111111, -0.020869277, -0.020269504}
	for _, endsInSigmoid := range []bool{false, true} {
		p := compileLayers(t, driver.Job{Loss: passes.BCE}, func(b *nn.Builder) {
			y := shifted(b, b.Input("x", ir.F32, 1, 9))
			if endsInSigmoid {
				y = b.Op(ir.OpLogistic, y)
			}
			b.Output("y", y)
		})
		check(t, p.Run(t.Context(), driver.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
			loss, err := e.Forward(ctx, runtime.Tensors{"x": logits, "labels": labels})
			if err = errors.Join(err, e.Backward(ctx)); err != nil {
				return err
			}
			got, err := e.Gradient(ctx, "first.offset")
			if err != nil {
				return err
			}
			if math.Abs(loss-13.6812105) > 2e-6 || !slices.EqualFunc(got.Floats(), gradient, func(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(b) }) {
				t.Errorf("the loss is %v, and its gradient %v", loss, got.Floats())
			}
			return nil
		}))
		sure := ir.TensorOf(logits.Type, 15, -18, 100, 100, 100, 100, 100, 100, 100)
		got, err := Evaluate(t.Context(), p, dataOf(t, sure, ir.TensorOf(ir.TypeOf(ir.I64, 1, 9), 1, 0, 1, 1, 1, 1, 1, 1, 1)), EvalOptions{})
		if want := 1.6056613e-07 * 2 / 9; err != nil || math.Abs(got.Loss/want-1) > 1e-5 {
			t.Errorf("a small loss is %v, with %v; want %v", got, err, want)
		}
		_, err = Evaluate(t.Context(), p, dataOf(t, logits, ir.TensorOf(logits.Type, 1, 1, -1, 1, 1, 1, 1, 1, 1)), EvalOptions{})
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), "0 to 1") {
			t.Errorf("a label of -1 gives %v", err)
		}
	}
}

func TestTrainOnly(t *testing.T) {
	define := func(b *nn.Builder) {
		b.Output("y", b.Add(shifted(b, b.Input("x", ir.F32, 2, 3)), b.FrozenParam("base", ir.F32, nn.Constant(0), 3)))
	}
	model, err := nn.Build(0, define)
	check(t, err)
	for want, job := range map[string]driver.Job{
		"second.offset":        {TrainOnly: []string{"sec*"}},
		"first.offset":         {TrainOnly: []string{"*"}, Freeze: []string{"second.*"}},
		"base":                 {TrainOnly: []string{"base"}, Trainable: []string{"base"}},
		"matches no parameter": {TrainOnly: []string{"first.*", "third.*"}},
		"matches only frozen":  {TrainOnly: []string{"first.*", "base"}},
	} {
		job.Loss = passes.MSE
		p, err := driver.Compile(model, job)
		if strings.HasPrefix(want, "matches") {
			if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
				t.Errorf("%q gives %v", job.TrainOnly, err)
			}
			continue
		}
		check(t, err)
		for _, g := range p.WeightGlobals() {
			if g.Frozen == (g.Name == want) {
				t.Errorf("under %q, %s is frozen: %v", job.TrainOnly, g.Name, g.Frozen)
			}
		}
	}
}
