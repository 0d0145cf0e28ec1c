package train

import (
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// These tests cut a few samples into padded micro-batches. The result must be that of one micro-batch that holds them exactly.

const fewSamples = 7

// sample gives a data set of these tensors, and their shapes.
func sample(t *testing.T, tensors driver.Weights) (*data.Source, map[string]ir.Shape) {
	t.Helper()
	path, shapes := filepath.Join(t.TempDir(), "data.safetensors"), map[string]ir.Shape{}
	for name, x := range tensors {
		shapes[name] = x.Shape
	}
	check(t, tensors.Save(path))
	source, err := data.Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, source.Close()) })
	return source, shapes
}

func noise(shape ...int) *ir.Tensor {
	x, random := ir.NewTensor(ir.TypeOf(ir.F32, shape...)), rand.New(rand.NewPCG(1, 2))
	for i := range x.Size() {
		x.SetFloat(i, 1+random.NormFloat64())
	}
	return x
}

// Most labels are in the first samples, and the third and fourth have none.
var unevenLabels = ir.TensorOf(ir.TypeOf(ir.I64, fewSamples, 3),
	0, 1, 2, 2, 1, 0, -100, -100, -100, -100, -100, -100, 1, -100, -100, 2, 0, -100, -100, -100, 1)

type cutting struct{ ranks, microBatch, accumulation int }

type modelOf func(b *nn.Builder, batch int)

func (model modelOf) compile(t *testing.T, job driver.Job, c cutting) *driver.Program {
	t.Helper()
	m, err := nn.Build(0, func(b *nn.Builder) { model(b, c.microBatch) })
	check(t, err)
	job.Ranks = c.ranks
	job.Set = slices.Concat(job.Set, []string{"optimizer.type=SGD", "optimizer.params.lr=0.5", fmt.Sprint("gradient_accumulation_steps=", c.accumulation)})
	p, err := driver.Compile(m, job)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

// outcome is the loss of each of two steps, the loss in evaluation after them, and then every weight.
func (model modelOf) outcome(t *testing.T, job driver.Job, tensors driver.Weights, c cutting) (all []float64) {
	t.Helper()
	source, shapes := sample(t, tensors)
	job.InputShapes = shapes
	p := model.compile(t, job, c)
	summary, err := Train(t.Context(), p, source, Options{Epochs: 2, NoShuffle: true, OnStep: func(s Step) error {
		all = append(all, s.Loss)
		return nil
	}})
	check(t, err)
	score, err := Evaluate(t.Context(), p, source, EvalOptions{})
	check(t, err)
	if all = append(all, score.Loss); len(all) != 3 || score.Samples != fewSamples {
		t.Fatalf("%+v took %d steps, and evaluated %d samples", c, len(all)-1, score.Samples)
	}
	for _, g := range p.WeightGlobals() {
		all = append(all, summary.Weights[g.Name].Floats()...)
	}
	return all
}

func expectNear(t *testing.T, what any, got, want []float64) {
	t.Helper()
	if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) <= 1e-5*max(1, math.Abs(b)) }) {
		t.Errorf("%+v gives\n%v, want\n%v", what, got, want)
	}
}

func tagger(b *nn.Builder, batch int) {
	b.Output("loss", b.CrossEntropyLoss(b.Linear("fc", b.Input("x", ir.F32, batch, 3, 2), 3), b.Input("labels", ir.I64, batch, 3)))
}

func normalized(b *nn.Builder, batch int) {
	y := b.Linear("out", b.BatchNorm("norm", b.Linear("fc", b.Flatten(b.Input("x", ir.F32, batch, 3, 2)), 2)), 1)
	b.Output("loss", b.MSELoss(y, b.Full(y.Type, 1)))
}

// contrastive draws each sample toward itself, and away from the others of its micro-batch.
func contrastive(b *nn.Builder, batch int) {
	z := b.Linear("fc", b.Flatten(b.Input("x", ir.F32, batch, 3, 2)), 2)
	b.Output("loss", b.CrossEntropyLoss(b.MatMul(z, b.Transpose(z, 1, 0)), b.Iota(ir.TypeOf(ir.I64, batch), 0)))
}

func TestOwnMeanIsThatOfTheGlobalBatch(t *testing.T) {
	tensors := driver.Weights{"x": noise(fewSamples, 3, 2), "labels": unevenLabels}
	want := modelOf(tagger).outcome(t, driver.Job{}, tensors, cutting{1, fewSamples, 1})
	for _, c := range []cutting{{1, 2, 4}, {2, 2, 3}, {3, 1, 3}} { // some have no label, some a short batch and some only padding
		expectNear(t, c, modelOf(tagger).outcome(t, driver.Job{}, tensors, c), want)
	}
	attached := modelOf(func(b *nn.Builder, batch int) {
		b.Output("logits", b.Linear("fc", b.Input("x", ir.F32, batch, 3, 2), 3))
	})
	expectNear(t, "an attached loss", attached.outcome(t, driver.Job{Loss: passes.CrossEntropy}, tensors, cutting{2, 4, 1}), want)
}

// twoHeads adds a mean over the tokens, one over the first of them, and one over the samples.
func twoHeads(b *nn.Builder, batch int) {
	h, labels := b.Linear("body", b.Input("x", ir.F32, batch, 3, 2), 4), b.Input("labels", ir.I64, batch, 3)
	tokens := b.CrossEntropyLoss(b.Linear("tokens", h, 3), labels)
	first := b.CrossEntropyLoss(b.Linear("first", b.Narrow(h, 1, 0, 1), 3), b.Narrow(labels, 1, 0, 1))
	b.Output("loss", b.Add(b.Scale(b.Add(tokens, first), 0.5), b.MSELoss(h, b.Full(h.Type, 0))))
}

func TestEachOfSeveralMeansIsThatOfTheGlobalBatch(t *testing.T) {
	tensors := driver.Weights{"x": noise(fewSamples, 3, 2), "labels": unevenLabels}
	want := modelOf(twoHeads).outcome(t, driver.Job{}, tensors, cutting{1, fewSamples, 1})
	for setting, c := range map[string]cutting{"zero_optimization.stage=0": {1, 2, 4}, "zero_optimization.stage=3": {3, 1, 3}, "pipeline.stages=2": {4, 2, 3}} {
		expectNear(t, setting, modelOf(twoHeads).outcome(t, driver.Job{Set: []string{setting}}, tensors, c), want)
	}
}

func TestAMaskedMeanIsThatOfTheGlobalBatchHoweverItIsWritten(t *testing.T) {
	type v = *ir.Value
	average := func(b *nn.Builder, x v) v { return b.Reshape(b.Mean(x, ir.AxisRange(0, x.Rank())...)) }
	atLeastOne := func(b *nn.Builder, n v) v { return b.Op(ir.OpMax, n, b.Like(n, 1)) }
	guarded := func(b *nn.Builder, l, m v) v {
		return b.Where(b.Op(ir.OpLt, b.Like(l, 0), b.Total(m)), b.Div(b.Total(b.Mul(l, m)), atLeastOne(b, b.Total(m))))
	}
	for name, mean := range map[string]func(b *nn.Builder, l, m v) v{
		"guarded":           guarded,
		"guarded, in a sum": func(b *nn.Builder, l, m v) v { return b.Add(guarded(b, l, m), average(b, l)) },
		"a ratio of means": func(b *nn.Builder, l, m v) v {
			return b.Div(average(b, b.Mul(l, m)), b.Add(average(b, m), b.Like(m, 1e-8)))
		},
		"weights with sum 1":  func(b *nn.Builder, l, m v) v { return b.Total(b.Mul(l, b.Div(m, b.Total(m)))) },
		"weights with mean 1": func(b *nn.Builder, l, m v) v { return average(b, b.Mul(l, b.Div(m, average(b, m)))) },
		"capped": func(b *nn.Builder, l, m v) v {
			return b.Op(ir.OpMin, b.Div(b.Total(b.Mul(l, m)), b.Total(m)), b.Like(l, 100))
		},
		"for each task": func(b *nn.Builder, l, m v) v {
			return average(b, b.Div(b.Sum(b.Mul(l, m), 0), atLeastOne(b, b.Sum(m, 0))))
		},
	} {
		model := modelOf(func(b *nn.Builder, batch int) {
			y := b.Op(ir.OpTanh, b.Linear("fc", b.Input("x", ir.F32, batch, 2), 3))
			b.Output("loss", mean(b, b.Mul(y, y), b.Cast(b.Counted(b.Input("labels", ir.I64, batch, 3)), ir.F32)))
		})
		tensors := driver.Weights{"x": noise(fewSamples, 2), "labels": unevenLabels}
		expectNear(t, name, model.outcome(t, driver.Job{}, tensors, cutting{2, 2, 3}), model.outcome(t, driver.Job{}, tensors, cutting{1, fewSamples, 1}))
	}
}

func TestPaddingRowsEnterNoStatistic(t *testing.T) {
	tensors := driver.Weights{"x": noise(fewSamples, 3, 2)}
	for name, model := range map[string]modelOf{"batch norm": normalized, "in-batch negatives": contrastive} {
		want := model.outcome(t, driver.Job{}, tensors, cutting{1, fewSamples, 1})
		expectNear(t, name, model.outcome(t, driver.Job{}, tensors, cutting{1, 12, 1}), want)
	}
}

func TestSuggestionKeepsTheMicroBatchWhereSamplesMeet(t *testing.T) {
	for name, c := range map[string]struct {
		model modelOf
		meet  bool
	}{"tagger": {tagger, false}, "two heads": {twoHeads, false}, "batch norm": {normalized, true}, "in-batch negatives": {contrastive, true}} {
		compile := func(job driver.Job) (*driver.Program, error) {
			const key = "train_micro_batch_size_per_gpu="
			batch := 4096
			for _, setting := range job.Set {
				_, _ = fmt.Sscanf(setting, key+"%d", &batch)
			}
			m, err := nn.Build(0, func(b *nn.Builder) { c.model(b, batch) })
			if err != nil {
				return nil, err
			}
			return driver.Compile(m, job)
		}
		own, err := compile(driver.Job{})
		check(t, err)
		planned, err := plan.Of(own)
		check(t, err)
		var notices []string
		candidates, err := plan.Suggest(compile, driver.Job{MemoryLimit: planned.PeakBytes / 4, Warn: func(s string) { notices = append(notices, s) }}, plan.Cluster{})
		check(t, err)
		shrinks := slices.ContainsFunc(candidates, func(c plan.Candidate) bool { return c.Config.MicroBatch != 4096 })
		if told := strings.Contains(strings.Join(notices, "\n"), "keeps the micro-batch"); shrinks == c.meet || told != c.meet {
			t.Errorf("for %s, that some micro-batch is smaller is %v, with the notices %q", name, shrinks, notices)
		}
	}
}

func TestLabelsThatAreProbabilities(t *testing.T) {
	classifier := modelOf(func(b *nn.Builder, batch int) { b.Output("logits", b.Linear("fc", b.Input("x", ir.F32, batch, 2), 3)) })
	classes, probabilities := ir.TensorOf(ir.TypeOf(ir.I64, fewSamples), 0, 1, 2, 2, 1, 0, 1), ir.NewTensor(ir.TypeOf(ir.F32, fewSamples, 3))
	for i := range fewSamples {
		probabilities.SetFloat(3*i+int(classes.Int(i)), 1)
	}
	job, x, c := driver.Job{Loss: passes.CrossEntropy}, noise(fewSamples, 2), cutting{1, 4, 2}
	expectNear(t, "one-hot labels", classifier.outcome(t, job, driver.Weights{"x": x, "labels": probabilities}, c), classifier.outcome(t, job, driver.Weights{"x": x, "labels": classes}, c))
}

// The logits are [batch, 3, 3], so that the labels fit either axis.
func TestClassesAreWhereTheLastLayerPutsThem(t *testing.T) {
	segmenter := func(swap bool) modelOf {
		return func(b *nn.Builder, batch int) {
			logits := b.Conv("conv", b.Input("x", ir.F32, batch, 2, 3), 3, []int{1})
			if swap {
				logits = b.SwapAxes(logits, 1, 2)
			}
			b.Output("logits", logits)
		}
	}
	tensors, c := driver.Weights{"x": noise(fewSamples, 2, 3), "labels": unevenLabels}, cutting{1, fewSamples, 1}
	want := segmenter(true).outcome(t, driver.Job{Loss: passes.CrossEntropy, ClassAxis: -1}, tensors, c)
	expectNear(t, "classes on axis 1", segmenter(false).outcome(t, driver.Job{Loss: passes.CrossEntropy}, tensors, c), want)
	if other := segmenter(false).outcome(t, driver.Job{Loss: passes.CrossEntropy, ClassAxis: -1}, tensors, c); other[0] == want[0] {
		t.Error("the job's class axis changed nothing")
	}
}
