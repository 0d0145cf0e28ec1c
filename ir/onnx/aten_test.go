package onnx_test

import (
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// This file tests the PyTorch calls that train otherwise than the nodes that they are lowered to.

func scalar(name string, x float64) message { return constant(name, floats(nil, x)) }

// tracedAs is traced for a call whose result other calls take.
func tracedAs(result, call string) message {
	return entry(9, "pkg.torch.onnx.fx_node", "%"+result+" = call_function[target=torch.ops.aten."+call+", kwargs = {})")
}

// summed is a model whose loss is the sum of "out", which some nodes compute from the parameter "w".
func summed(w *ir.Tensor, nodes ...message) message {
	return model(signature("w"), parameter("w", w), slices.Concat(nodes...), node("ReduceSum out -> y", flat))
}

func exportedBy(version string, m message) message {
	return slices.Concat(m, text(2, "pytorch"), text(3, version))
}

func TestGradientsArePyTorchs(t *testing.T) {
	tied, onBound := floats(shape{1, 3}, 7, 2, 7), vector(-1, 0, 1)
	clamp := func(op, call string) message {
		return summed(onBound, scalar("zero", 0), node(op+" w zero -> out", traced(call)))
	}
	clampedLog := summed(vector(0, 0.5), scalar("floor", -100), node("Log w -> log"),
		node("Max log floor -> out", traced("maximum.default](args = (%log, %floor)")))
	pool := append(entry(9, "pkg.torch.onnx.class_hierarchy", "['Net', 'torch.nn.modules.pooling.AdaptiveMaxPool2d', 'aten.amax.default']"),
		traced("amax.default](args = (%p_w, [-1, -2], True)")...)
	smoothed := traced("cross_entropy_loss.default](args = (%p_w, %labels, None, 1, -100, 0.2)")
	logits := floats(shape{2, 2}, 0, ln(3), 5, 0) // the first row's probabilities are 1/4 and 3/4

	for name, c := range map[string]struct {
		model    message
		loss     float64
		gradient *ir.Tensor
	}{
		"detach": {summed(vector(3), node("Identity w -> d", traced("detach.default](args = (%p_w,)")), node("Mul w d -> out")), 9, vector(3)},
		"item": {summed(vector(3), constant("flat", list(-1)), node("Reshape w flat -> d", traced("_local_scalar_dense.default](args = (%p_w,)")),
			node("Mul w d -> out")), 9, vector(3)},
		"an op without a gradient, off the gradient's path": {
			summed(vector(1, 5), node("ArgMax w -> i"), node("Cast i -> f", attr("to", 1)), node("Mul w f -> out"), node("Det w -> unused")), 6, vector(1, 1)},

		"max along an axis picks the first": {
			summed(tied, node("ReduceMax w -> out", attr("axes", []int{1}), traced("max.dim](args = (%p_w, 1)"))), 7, floats(shape{1, 3}, 1, 0, 0)},
		"so does min": {
			summed(floats(shape{1, 3}, 7, 2, 2), node("ReduceMin w -> out", attr("axes", []int{1}), traced("min.dim](args = (%p_w, 1)"))), 2, floats(shape{1, 3}, 0, 1, 0)},
		"and an adaptive pool": {summed(floats(shape{2, 2}, 0, 7, 7, 7), node("ReduceMax w -> out", pool)), 7, floats(shape{2, 2}, 0, 1, 0, 0)},
		"amax shares": {
			summed(tied, node("ReduceMax w -> out", attr("axes", []int{1}), traced("amax.default](args = (%p_w, [1])"))), 7, floats(shape{1, 3}, 0.5, 0, 0.5)},
		"topk": {summed(tied, constant("k", list(1)), node("TopK w k -> out places")), 7, floats(shape{1, 3}, 1, 0, 0)},

		"an older clamp keeps the gradient on its bound": {exportedBy("2.13.0", clamp("Max", "clamp_min.default](args = (%p_w, 0)")), 1, vector(0, 1, 1)},
		"a newer one loses it to a number":               {exportedBy("2.14.0+cpu", clamp("Clip", "clamp.default](args = (%p_w, 0)")), 1, vector(0, 0, 1)},
		"even one that the exporter made a tensor": {
			exportedBy("2.16.0", clamp("Max", "clamp.Tensor](args = (%p_w, %scalar_tensor_default_1)")), 1, vector(0, 0, 1)},
		"and shares it with a tensor": {exportedBy("2.16.0", clamp("Min", "clamp_max.Tensor](args = (%p_w, %zero)")), -1, vector(1, 0.5, 0)},
		"hardtanh always loses it":    {exportedBy("2.5.1", clamp("Clip", "hardtanh.default](args = (%p_w, 0.0, 6.0)")), 1, vector(0, 0, 1)},

		"logsigmoid of a large margin":                  {summed(vector(-200), node("Sigmoid w -> p"), node("Log p -> out")), -200, vector(1)},
		"binary cross-entropy of a probability of zero": {clampedLog, -100 - ln(2), vector(1e12, 2)},
		"log1p of a small number": {
			summed(vector(1e-10), scalar("one", 1), node("Add w one -> sum"), node("Log sum -> out", traced("log1p.default](args = (%p_w,)"))), 1e-10, vector(1)},
		"expm1 of a small number": {
			summed(vector(1e-10), scalar("one", 1), node("Exp w -> power"), node("Sub power one -> out", traced("expm1.default](args = (%p_w,)"))), 1e-10, vector(1)},
		"logaddexp of a large number": {summed(vector(200), scalar("zero", 0), node("Exp w -> a"), node("Exp zero -> b"), node("Add a b -> sum"),
			node("Log sum -> out", traced("logaddexp.default](args = (%p_w, %zero)"))), 200, vector(1)},
		"the norm of zeros": {summed(vector(0, 0), scalar("half", 0.5), node("ReduceSumSquare w -> squares"),
			node("Pow squares half -> out", traced("linalg_vector_norm.default](args = (%p_w, 2)"))), 0, vector(0, 0)},
		"the deviation of equal numbers": {summed(vector(3, 3), node("ReduceMean w -> mean"), node("Sub w mean -> off"), node("ReduceSumSquare off -> var"),
			node("Sqrt var -> out", traced("sqrt.default](args = (%var,)"))), 0, vector(0, 0)},

		"label smoothing, beside an ignored label": {summed(logits, constant("labels", list(1, -100)), node("SoftmaxCrossEntropyLoss w labels -> out", smoothed)),
			-0.1*ln(0.25) - 0.9*ln(0.75), floats(shape{2, 2}, 0.15, -0.15, 0, 0)},
		"soft labels": {summed(floats(shape{1, 2}, 0, ln(3)), constant("labels", floats(shape{1, 2}, 0.5, 0.5)), node("SoftmaxCrossEntropyLoss w labels -> out")),
			-0.5*ln(0.25) - 0.5*ln(0.75), floats(shape{1, 2}, -0.25, 0.25)},
		"scatter_reduce's mean counts what was there": {summed(vector(3, 6), constant("base", vector(9, 1)), constant("places", list(0, 0)),
			node("ScatterElements base places w -> out", traced("scatter_reduce.two](args = (%base, 0, %places, %p_w, mean)"))), 7, vector(1./3, 1./3)},
	} {
		t.Run(name, func(t *testing.T) {
			m := load(t, save(t, c.model), single)
			expect(t, run(t, m)[0], floats(nil, c.loss))
			expect(t, after(t, m, ir.Model, "loss", "autodiff")[m.Global(ir.Grad, "w")], c.gradient)
		})
	}
}

func TestEmbeddingBagSkipsItsPadding(t *testing.T) {
	for mode, c := range map[string]struct {
		loss     float64
		gradient []float64
	}{"0": {8, []float64{0, 2, 1}}, "1": {5, []float64{0, 1.5, 0.5}}, "2": {6, []float64{0, 1, 1}}} { // sum, mean and max
		bag := tracedAs("bag", "_embedding_bag.default](args = (%p_w, %ids, %offsets, False, "+mode+", False, None, False, 0)")
		m := load(t, save(t, summed(floats(shape{3, 1}, 9, 2, 4), constant("ids", list(1, 2, 1, 0, 0, 0)), constant("offsets", list(0, 2, 4)),
			node("Loop ids offsets -> rows", bag), node("CastLike rows w -> out", bag))), single)
		expect(t, run(t, m)[0], floats(nil, c.loss))
		expect(t, after(t, m, ir.Model, "loss", "autodiff")[m.Global(ir.Grad, "w")], floats(shape{3, 1}, c.gradient...))
	}
}

// expectDropped checks that a quarter of y's elements are zero in training, and that evaluation gives them all one value.
func expectDropped(t *testing.T, m *ir.Module, value float64) {
	t.Helper()
	ys := run(t, m)[0].Floats()
	n := len(ys)
	kept := slices.DeleteFunc(ys, func(y float64) bool { return y == 0 })
	if share := float64(len(kept)) / float64(n); share < 0.7 || share > 0.8 {
		t.Fatalf("kept %d of %d at a rate of 0.25", len(kept), n)
	}
	expect(t, vector(kept[0]), vector(value/0.75))
	expect(t, vector(after(t, m, "evaluate", "evaluate")[m.Global(ir.Output, "y")].Floats()...), vector(slices.Repeat([]float64{value}, n)...))
}

func TestAttentionKeepsItsDropout(t *testing.T) {
	call := traced("scaled_dot_product_attention.default](args = (%q, %k, %v, None, 0.25)")
	expectDropped(t, load(t, save(t, model(constant("scores", ir.NewTensor(ir.TypeOf(ir.F32, 500, 2))), node("Softmax scores -> y", call))), single), 0.5)
}

func TestRecurrentLayersKeepTheDropoutBetweenThem(t *testing.T) {
	const n, small = 1000, 1e-4 // tanh leaves so small a number as it is
	call := tracedAs("gru", "gru.input](args = (%x, %h, [%w], False, 2, 0.25, True, False, False)")
	layer := func(line string) message { return node("GRU "+line, call, attr("hidden_size", 1)) }
	m := model(constant("x", floats(shape{1, n, 1}, slices.Repeat([]float64{small}, n)...)),
		constant("w", floats(shape{1, 3, 1}, 0, 0, 2)), constant("r", floats(shape{1, 3, 1}, 0, 0, 0)), // half of twice the input
		layer("x w r -> _ first"), layer("first w r -> _ y"))
	expectDropped(t, load(t, save(t, m), single), small)
}

func TestAlphaDropoutIsNotEvaluated(t *testing.T) {
	class := entry(9, "pkg.torch.onnx.class_hierarchy", "['Net', 'torch.nn.modules.dropout.AlphaDropout', 'aten.bernoulli.p']")
	path := save(t, model(scalar("keep", 0.75), node("Bernoulli keep -> y", class)))
	load(t, path, single)
	refused(t, path, onnx.Options{MicroBatch: 1, Inference: true}, "alpha dropout", "model.eval()")
}

func TestQueryThatSeesOnlyPaddingGivesZeros(t *testing.T) {
	call := traced("scaled_dot_product_attention.default](args = (%q, %k, %v, %visible)")
	m := load(t, save(t, model(signature("w"), parameter("w", floats(shape{2, 2}, 1, 2, 0, ln(3))), constant("visible", bools(shape{2, 2}, 0, 0, 1, 1)),
		scalar("zero", 0), scalar("least", -math.MaxFloat32), constant("values", vector(0, 4)),
		node("Where visible zero least -> bias", call), node("Add w bias -> scores", call), node("Softmax scores -> weights", call),
		node("MatMul weights values -> out"), node("ReduceSum out -> y", flat))), single)
	expect(t, run(t, m)[0], floats(nil, 3))
	expect(t, after(t, m, ir.Model, "loss", "autodiff")[m.Global(ir.Grad, "w")], floats(shape{2, 2}, 0, 0, -0.75, 0.75))
}

func TestCallsThatCannotBeMatchedAreRefused(t *testing.T) {
	ids := constant("ids", list(0))
	for phrase, nodes := range map[string]message{
		"max_norm":           append(ids, node("Gather w ids -> out", traced("embedding_renorm.default](args = (%p_w, %ids, 1.0, 2.0)"))...),
		"scale_grad_by_freq": append(slices.Clone(ids), node("Gather w ids -> out", traced("embedding.default](args = (%p_w, %ids, -1, True)"))...),
		"removed a detach":   node("Mul w w -> out", traced("mul.Tensor](args = (%p_w, %detach_1)")),
		`from torch's "det"`: node("Det w -> out", traced("det.default](args = (%p_w,)")),
	} {
		t.Run(phrase, func(t *testing.T) { refused(t, save(t, summed(matrix, nodes)), single, phrase) })
	}
}
