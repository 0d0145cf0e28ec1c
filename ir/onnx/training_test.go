package onnx_test

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// This file tests what a file says about training, which ONNX itself has no words for.

func traced(call string) message {
	return entry(9, "pkg.torch.onnx.fx_node", "%y = call_function[target=torch.ops.aten."+call+", kwargs = {})")
}

// after runs passes on m, and then one of its functions.
func after(t *testing.T, m *ir.Module, function string, names ...string) interp.State {
	t.Helper()
	state := interp.State{}
	_, err := passes.RunOnly(m, passes.Job{Strategy: strategy.Strategy{Ranks: 1, MicroBatch: 1, Accumulation: 1, GradType: ir.F32}}, names...)
	if err == nil {
		err = state.Run(m, function)
	}
	if err != nil {
		t.Fatal(err)
	}
	return state
}

func TestBatchNormKeepsRunningStatistics(t *testing.T) {
	norm := func(line string, more ...message) message {
		return node("BatchNormalization "+line, slices.Concat(more...), attr("momentum", 0.5), exact)
	}
	parts := slices.Concat(constant("x", floats(shape{2, 1}, 1, 5)), initializer("weight", vector(1)), initializer("bias", vector(0)),
		initializer("mean", vector(1)), initializer("variance", vector(16)))
	training := norm("x weight bias mean variance -> y", attr("training_mode", 1))
	for name, c := range map[string]struct {
		model          message
		mean, variance float64
	}{
		"ONNX's variance is biased": {model(parts, training), 2, 10},
		"PyTorch's is not":          {append(model(parts, training), torchScript...), 2, 12},
		"torch.export hides the mode": {model(parts, norm("x weight bias mean variance -> y", attr("training_mode", 0),
			traced("_native_batch_norm_legit_functional.default](args = (%x, %w, %b, %m, %v, True, 0.5, 0.0)"))), 2, 10},
		"called twice": {model(parts, norm("x weight bias mean variance -> first", attr("training_mode", 1)), training), 2.5, 7},
	} {
		t.Run(name, func(t *testing.T) {
			m := load(t, save(t, c.model), single)
			y, state := m.Global(ir.Output, "y"), after(t, m, ir.Model)
			expect(t, state[y], floats(shape{2, 1}, -1, 1))
			expect(t, state[m.Global(ir.Buffer, "mean")], vector(c.mean))
			expect(t, state[m.Global(ir.Buffer, "variance")], vector(c.variance))
			expect(t, after(t, m, "evaluate", "evaluate")[y], floats(shape{2, 1}, 0, 1))
		})
	}
}

func TestPaddingRowGetsNoGradient(t *testing.T) {
	m := load(t, save(t, model(initializer("table", floats(shape{3, 1}, 1, 2, 3)), constant("ids", list(0, 1, 1, 2, 2)),
		node("Gather table ids -> rows", traced("embedding.default](args = (%table, %ids, 1)")), node("ReduceSum rows -> y", flat))), single)
	state := after(t, m, ir.Model, "loss", "autodiff")
	expect(t, state[m.Global(ir.Grad, "table")], floats(shape{3, 1}, 1, 0, 2))
}

func TestStochasticDepthIsOffInEvaluation(t *testing.T) {
	const n = 1000
	m := load(t, save(t, model(constant("x", ir.NewTensor(ir.TypeOf(ir.F32, n))), constant("keep", floats(nil, 0.75)),
		node("RandomUniformLike x -> r"), node("CastLike keep r -> p"), node("Less r p -> below"), node("CastLike below x -> mask"),
		node("Div mask keep -> y"))), single)
	ys := run(t, m)[0].Floats()
	if kept := len(slices.DeleteFunc(ys, func(y float64) bool { return y == 0 })); kept < 700 || kept > 800 || float32(ys[0]) != 1/float32(0.75) {
		t.Errorf("kept %d of %d at a probability of 0.75, the first as %v", kept, n, ys[0])
	}
	expect(t, after(t, m, "evaluate", "evaluate")[m.Global(ir.Output, "y")], vector(slices.Repeat([]float64{1}, n)...))
}

func TestMaxPoolFavoursTheFirstOfEquals(t *testing.T) {
	m := load(t, save(t, model(initializer("image", floats(shape{1, 1, 2, 2}, 0, 7, 7, 7)),
		node("MaxPool image -> top", attr("kernel_shape", []int{2, 2})), node("ReduceSum top -> y", flat))), single)
	state := after(t, m, ir.Model, "loss", "autodiff")
	expect(t, state[m.Global(ir.Grad, "image")], floats(shape{1, 1, 2, 2}, 0, 1, 0, 0))
}

func TestTiedParameterHasItsOtherName(t *testing.T) {
	head := load(t, models+"gpt2.onnx", onnx.Options{MicroBatch: 1}).Global(ir.Param, "lm_head.weight")
	if !slices.Equal(head.Aliases, []string{"transformer.wte.weight"}) {
		t.Errorf("got aliases %q", head.Aliases)
	}
}

func TestDrawsHaveTheirDistributions(t *testing.T) {
	const n = 10000
	probabilities := constant("x", floats(shape{n, 2}, slices.Repeat([]float64{0, math.Log(3)}, n)...))
	for name, c := range map[string]struct {
		nodes          message
		mean, variance float64
	}{
		"uniform":     {node("RandomUniformLike x -> y", attr("low", 1.0), attr("high", 4.0)), 2.5, 0.75},
		"normal":      {node("RandomNormalLike x -> y", attr("mean", 1.0), attr("scale", 0.5)), 1, 0.25},
		"Bernoulli":   {append(node("Sigmoid x -> p"), node("Bernoulli p -> y")...), 0.625, 0.625 * 0.375},
		"multinomial": {node("Multinomial x -> y"), 0.75, 0.75 * 0.25},
	} {
		ys, mean, variance := run(t, load(t, save(t, model(probabilities, c.nodes)), single))[0].Floats(), 0.0, 0.0
		for _, y := range ys {
			mean, variance = mean+y/float64(len(ys)), variance+(y-c.mean)*(y-c.mean)/float64(len(ys))
		}
		if math.Abs(mean-c.mean) > 0.02 || math.Abs(variance-c.variance) > 0.02 {
			t.Errorf("%s has a mean of %v and a variance of %v; want %v and %v", name, mean, variance, c.mean, c.variance)
		}
	}
}

func TestTopKOfMostOfARowSorts(t *testing.T) {
	const n = 37
	xs, order := make([]float64, n), make([]int, n)
	for i := range xs {
		xs[i], order[i] = float64(i*i%11), i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(xs[b], xs[a]) })
	expect(t, run(t, load(t, save(t, model(constant("x", vector(xs...)), constant("k", list(n-1)), node("TopK x k -> values y"))), single))[0], list(order[:n-1]...))
}

// The tuples of x[arange(n), i] are joined from a constant and data, and each row still stays within its sample.
func TestPickingFromEachRowKeepsAShortBatch(t *testing.T) {
	m := load(t, save(t, model(input("x", ir.F32, 2, 3), input("i", ir.I64, 2, 1), initializer("weight", vector(1, 2, 3)), constant("rows", ints(shape{2, 1}, 0, 1)),
		node("Mul x weight -> scores"), node("Concat rows i -> tuples", attr("axis", -1)), node("GatherND scores tuples -> picked"), node("ReduceMean picked -> y", flat))),
		onnx.Options{MicroBatch: 2})
	_, err := passes.RunOnly(m, passes.Job{Strategy: strategy.Strategy{Ranks: 1, MicroBatch: 2, Accumulation: 1}}, "padding")
	if err != nil || !m.Facts.Padding || m.Facts.Coupling != "" {
		t.Errorf("got %+v and %v", m.Facts, err)
	}
}
