package onnx_test

import (
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

var inf, nan, ln = math.Inf(1), math.NaN(), math.Log

// operands are the constants that a case's nodes may name.
var operands = map[string]*ir.Tensor{
	"x":      vector(-2, -0.5, 0, 1.5),
	"p":      vector(1, 4, 0.25, 2),
	"odd":    vector(nan, inf, -inf, -12),
	"m":      floats(shape{2, 3}, 1, 2, 3, 4, 5, 6),
	"s":      floats(shape{2, 2}, 1, 3, 7, 3),
	"cube":   floats(shape{1, 2, 2}, 1, 3, 8, 4),
	"logits": floats(shape{2, 2}, 0, ln(3), ln(4), 0),
	"q":      floats(shape{1, 2, 2, 1}, ln(3), ln(3), 0, 0),
	"kv":     floats(shape{1, 1, 2, 1}, 0, 1),
	"head":   floats(shape{1, 1, 4}, 1, 2, 3, 4),
	"line":   floats(shape{1, 1, 4}, 1, 2, 3, 4),
	"taps":   floats(shape{1, 1, 2}, 10, 1),
	"tile":   floats(shape{1, 1, 2, 4}, 1, 2, 3, 4, 5, 6, 7, 8),
	"stack":  floats(shape{1, 4, 1, 2}, 1, 2, 3, 4, 5, 6, 7, 8),
	"large":  vector(1e4, 1e4),
	"one":    floats(nil, 1),
	"cos":    floats(shape{2, 2}, 9, 9, 0, 1),
	"sin":    floats(shape{2, 2}, 9, 9, 1, 0),
	"pair":   vector(2, 10),
	"empty":  vector(),
	"half":   floats(nil, 0.5),
	"low":    floats(nil, -1),
	"yes":    bools(nil, 1),
	"no":     bools(nil, 0),
	"b":      bools(shape{4}, 1, 1, 0, 0),
	"c":      bools(shape{4}, 1, 0, 1, 0),
	"mask":   bools(shape{2, 2}, 0, 0, 0, 1),
	"n":      list(-7, 7, 3, -1),
	"d":      list(2, -2, 39, -3),
	"i":      ints(shape{2, 2}, 1, -1, 0, 0),
	"row":    ints(shape{1, 1}, 1),
	"unit":   vector(-0.9, -0.001, 0, 0.5),
	"wide":   list(300, -1, 128, 1<<32),
	"steps":  floats(shape{2, 1, 1}, 1, -2),
	"gate":   floats(shape{1, 1, 1}, 0.5),
	"gates3": floats(shape{1, 3, 1}, 0.5, -1, 2),
	"gates4": floats(shape{1, 4, 1}, 0.5, -1, 2, 1),
	"sure":   floats(shape{2, 3}, -inf, 0, -inf, -inf, -inf, 0),
	"labels": list(1, -100),
	"min":    list(math.MinInt64),
	"max":    list(math.MaxInt64),
	"0":      ints(nil, 0), "1": ints(nil, 1), "2": ints(nil, 2), "5": ints(nil, 5), "-2": ints(nil, -2),
	"[0]": list(0), "[2]": list(2), "[4]": list(4), "[1]": list(1), "[-1]": list(-1), "[1,2]": list(1, 2), "[1,0]": list(1, 0),
	"[0,-1,1]": list(0, -1, 1), "[2,-1]": list(2, -1), "[2,1]": list(2, 1),
}

// opCase is some nodes, separated by ";", that compute y. The attributes are the first node's.
type opCase struct {
	nodes string
	want  *ir.Tensor
	attrs []message
}

func is(nodes string, want *ir.Tensor, attrs ...message) opCase { return opCase{nodes, want, attrs} }

// each applies f to the elements of an operand.
func each(op, name string, f func(float64) float64, attrs ...message) opCase {
	xs := operands[name].Floats()
	for i, x := range xs {
		xs[i] = f(x)
	}
	return is(op+" "+name, vector(xs...), attrs...)
}

func (c opCase) model() message {
	var constants, nodes message
	seen := map[string]bool{}
	for i, line := range strings.Split(c.nodes, "; ") {
		for name := range strings.FieldsSeq(line) {
			if operands[name] != nil && !seen[name] {
				seen[name], constants = true, append(constants, constant(name, operands[name])...)
			}
		}
		if !strings.Contains(line, "->") {
			line += " -> y"
		}
		if i == 0 {
			nodes = node(line, c.attrs...)
		} else {
			nodes = append(nodes, node(line)...)
		}
	}
	return model(constants, nodes)
}

func softplus(x float64) float64 { return math.Log1p(math.Exp(x)) }

var flat, exact = attr("keepdims", 0), attr("epsilon", 0.0)

var opCases = []opCase{
	is("Resize pair _ _ [4]", vector(2, 2, 10, 10)), is("Resize pair _ _ [4]", vector(2, 4, 8, 10), attr("mode", "linear")),
	is("Resize p _ _ [2]", vector(1, 2), attr("mode", "cubic"), attr("coordinate_transformation_mode", "align_corners")),
	is("SpaceToDepth tile", floats(shape{1, 4, 1, 2}, 1, 3, 2, 4, 5, 7, 6, 8), attr("blocksize", 2)),
	is("DepthToSpace stack", floats(shape{1, 1, 2, 4}, 1, 3, 2, 4, 5, 7, 6, 8), attr("blocksize", 2)),
	is("Bernoulli one", floats(nil, 1)), each("Swish", "x", func(x float64) float64 { return x / (1 + math.Exp(-x)) }),
	is("LogSoftmax large", vector(-ln(2), -ln(2))),
	is("Conv line taps", floats(shape{1, 1, 3}, 1, 23, 40), attr("pads", []int{1, 1}), attr("strides", []int{2})),
	is("Conv line taps", floats(shape{1, 1, 4}, 12, 23, 34, 40), attr("auto_pad", "SAME_UPPER")),
	is("ConvTranspose line taps", floats(shape{1, 1, 7}, 1, 20, 2, 30, 3, 40, 4), attr("pads", []int{1, 0}), attr("strides", []int{2})),
	is("MaxPool line", floats(shape{1, 1, 2}, 3, 4), attr("kernel_shape", []int{3}), attr("strides", []int{2}), attr("ceil_mode", 1)),
	is("AveragePool line", floats(shape{1, 1, 3}, 1, 2.5, 4), attr("kernel_shape", []int{2}), attr("strides", []int{2}), attr("pads", []int{1, 1})),
	is("LpPool line", floats(shape{1, 1, 2}, math.Sqrt(5), 5), attr("kernel_shape", []int{2}), attr("strides", []int{2})),
	is("GlobalAveragePool cube", floats(shape{1, 2, 1}, 2, 6)), is("GlobalMaxPool cube", floats(shape{1, 2, 1}, 3, 8)),
	is("BatchNormalization cube pair pair pair pair", floats(shape{1, 2, 2}, 0, 4, 20, 0), attr("training_mode", 1), exact),
	each("Abs", "x", math.Abs), each("Ceil", "x", math.Ceil), each("Floor", "x", math.Floor), each("Round", "x", math.RoundToEven),
	each("Cos", "x", math.Cos), each("Sin", "x", math.Sin), each("Tan", "x", math.Tan), each("Erf", "x", math.Erf),
	each("Cosh", "x", math.Cosh), each("Sinh", "x", math.Sinh), each("Tanh", "x", math.Tanh),
	each("Exp", "x", math.Exp), each("Log", "p", math.Log), each("Sqrt", "p", math.Sqrt),
	each("Atan", "x", math.Atan), each("Atan", "p", math.Atan), each("Asinh", "x", math.Asinh), each("Acosh", "pair", math.Acosh),
	each("Asin", "unit", math.Asin), each("Acos", "unit", math.Acos), each("Atanh", "unit", math.Atanh),
	is("Cast wide", ints(shape{4}, 44, 255, 128, 0).Convert(ir.I32), attr("to", 2)),
	is("Cast wide", ints(shape{4}, 44, -1, -128, 0).Convert(ir.I32), attr("to", 3)),
	is("Cast wide", ints(shape{4}, 300, -1, 128, 0).Convert(ir.I32), attr("to", 6)),
	is("Neg n", list(7, -7, -3, 1)),
	is("Sign x", vector(-1, -1, 0, 1)),
	is("Reciprocal p", vector(1, 0.25, 4, 0.5)),
	is("Add x half", vector(-1.5, 0, 0.5, 2)),
	is("Sub x p", vector(-3, -4.5, -0.25, -0.5)),
	is("Mul x p", vector(-2, -2, 0, 3)),
	is("Div n d", list(-3, -3, 0, 0)),
	is("Mod n d", list(1, -1, 3, -1)),
	is("Mod n d", list(-1, 1, 3, -1), attr("fmod", 1)),
	is("Mod x p", vector(0, -0.5, 0, 1.5), attr("fmod", 1)),
	is("Pow x 2", vector(4, 0.25, 0, 2.25)),
	is("Pow n d", list(49, 0, 4052555153018976267, -1)),
	is("Sum x p half", vector(-0.5, 4, 0.75, 4)),
	is("Mean x p", vector(-0.5, 1.75, 0.125, 1.75)),
	is("Max x low half", vector(0.5, 0.5, 0.5, 1.5)),
	is("Min max min", list(math.MinInt64)),
	is("Clip x low half", vector(-1, -0.5, 0, 0.5)),
	is("Clip odd _ half", vector(nan, 0.5, -inf, -12)),
	is("Equal n 1", bools(shape{4})),
	is("Less n d", bools(shape{4}, 1, 0, 1, 0)),
	is("LessOrEqual [1,2] 1", bools(shape{2}, 1, 0)),
	is("Greater [1,2] 1", bools(shape{2}, 0, 1)),
	is("GreaterOrEqual [1,0] 1", bools(shape{2}, 1, 0)),
	is("And b c", bools(shape{4}, 1, 0, 0, 0)),
	is("Or b c", bools(shape{4}, 1, 1, 1, 0)),
	is("Xor b c", bools(shape{4}, 0, 1, 1, 0)),
	is("Not b", bools(shape{4}, 0, 0, 1, 1)),
	is("IsNaN odd", bools(shape{4}, 1, 0, 0, 0)),
	is("IsInf odd", bools(shape{4}, 0, 1, 0, 0), attr("detect_negative", 0)),
	is("Where c x half", vector(-2, 0.5, 0, 0.5)),
	is("Cast x", list(-2, 0, 0, 1), attr("to", 7)),
	is("CastLike b x", vector(1, 1, 0, 0)),

	is("Relu odd", vector(nan, inf, 0, 0)),
	is("LeakyRelu x", vector(-1, -0.25, 0, 1.5), attr("alpha", 0.5)),
	is("PRelu x p", vector(-2, -2, 0, 1.5)),
	is("ThresholdedRelu p", vector(0, 4, 0, 2)),
	is("Elu odd", vector(nan, inf, -2, 2*math.Expm1(-12)), attr("alpha", 2.0)),
	is("Celu low", floats(nil, 2*math.Expm1(-0.5)), attr("alpha", 2.0)),
	is("Selu low", floats(nil, -1.1113307)),
	is("HardSigmoid p", vector(0.7, 1, 0.55, 0.9)),
	is("HardSwish p", vector(2.0/3, 4, 13.0/96, 5.0/3)),
	is("Shrink x", vector(-1, 0, 0, 0.5), attr("bias", 1.0)),
	is("Softsign p", vector(0.5, 0.8, 0.2, 2.0/3)),
	each("Softplus", "odd", softplus), each("Softplus", "x", softplus),
	each("Sigmoid", "x", sigmoid),
	each("Mish", "x", func(x float64) float64 { return x * math.Tanh(softplus(x)) }),
	is("Gelu low", floats(nil, -0.15865525)),
	is("Gelu low", floats(nil, -0.15880801), attr("approximate", "tanh")),

	is("Constant", list(3, math.MinInt64), attr("value_ints", []int{3, math.MinInt64})),
	is("Constant", vector(0.5), attr("value", vector(0.5).Convert(ir.F64))),
	is("ConstantOfShape [1,2]", ints(shape{1, 2}, 7, 7), attr("value", list(7))),
	is("EyeLike m", floats(shape{2, 3}, 0, 1, 0, 0, 0, 1), attr("k", 1)),
	is("Range 5 0 -2", list(5, 3, 1)),
	is("Range 5 0 1", list()),
	is("Range low half half", vector(-1, -0.5, 0)),
	is("Shape m", list(3), attr("start", -1)),
	is("Size m", ints(nil, 6)),

	is("Reshape m [0,-1,1]", floats(shape{2, 3, 1}, 1, 2, 3, 4, 5, 6)),
	is("Flatten cube", floats(shape{2, 2}, 1, 3, 8, 4), attr("axis", -1)),
	is("Squeeze cube", floats(shape{2, 2}, 1, 3, 8, 4)),
	is("Unsqueeze pair [2,1]", floats(shape{2, 1, 1}, 2, 10)),
	is("Transpose m", floats(shape{3, 2}, 1, 4, 2, 5, 3, 6)),
	is("Expand pair [2,1]", floats(shape{2, 2}, 2, 10, 2, 10)),
	is("Tile s [1,2]", floats(shape{2, 4}, 1, 3, 1, 3, 7, 3, 7, 3)),
	is("Concat m empty s", floats(shape{2, 5}, 1, 2, 3, 1, 3, 4, 5, 6, 7, 3), attr("axis", -1)),
	is("Slice m [1] max [1]", floats(shape{2, 2}, 2, 3, 5, 6)),
	is("Slice x max min [0] [-1]", vector(1.5, 0, -0.5, -2)),
	is("Slice x [-1] min [0] min", vector(1.5)),
	is("Slice x max min", vector()),
	is("Split m -> u y", floats(shape{2, 1}, 3, 6), attr("axis", 1), attr("num_outputs", 2)),
	is("Split m [1,2] -> y u", floats(shape{2, 1}, 1, 4), attr("axis", 1)),
	is("Pad x [2,-1] half", vector(0.5, 0.5, -2, -0.5, 0)),
	is("Pad s [1,0] _ [1]", floats(shape{2, 3}, 0, 1, 3, 0, 7, 3)),
	is("Pad p [1,2]", vector(4, 1, 4, 0.25, 2, 0.25, 4), attr("mode", "reflect")),
	is("Pad pair [1,2]", vector(2, 2, 10, 10, 10), attr("mode", "edge")),
	is("Pad pair [1,2]", vector(10, 2, 10, 2, 10), attr("mode", "wrap")),
	is("Trilu m 1", floats(shape{2, 3}, 0, 2, 3, 0, 0, 6)),
	is("Trilu m", floats(shape{2, 3}, 1, 0, 0, 4, 5, 0), attr("upper", 0)),

	is("Gather m -2", vector(2, 5), attr("axis", 1)),
	is("Gather m i", floats(shape{2, 2, 2}, 2, 3, 1, 1, 5, 6, 4, 4), attr("axis", 1)),
	is("GatherElements m i", floats(shape{2, 2}, 2, 3, 4, 4), attr("axis", 1)),
	is("GatherND m i", vector(6, 1)),
	is("Unsqueeze [2,1] [1] -> u; Min u 1 -> v; GatherND m v", floats(shape{2, 3}, 4, 5, 6, 4, 5, 6)),
	is("ScatterND m i pair", floats(shape{2, 3}, 10, 2, 3, 4, 5, 2)),
	is("ScatterElements m i s", floats(shape{2, 3}, 1, 3, 6, 14, 5, 6), attr("axis", 1), attr("reduction", "add")),
	is("OneHot [2,-1] 2 pair", floats(shape{2, 2}, 2, 2, 2, 10)),

	is("ReduceSum m [1]", vector(6, 15), flat),
	is("ReduceSum pair", vector(2, 10), attr("noop_with_empty_axes", 1)),
	is("ReduceMean m", floats(shape{1, 3}, 2.5, 3.5, 4.5), attr("axes", []int{0})),
	is("ReduceMax mask [1]", bools(shape{2}, 0, 1), flat),
	is("ReduceMin min", list(math.MinInt64)),
	is("ReduceProd m [1]", vector(6, 120), flat),
	is("ReduceL1 x", vector(4)),
	is("ReduceL2 pair", vector(math.Sqrt(104))),
	is("ReduceSumSquare pair", vector(104)),
	is("ReduceLogSum pair", vector(ln(12))),
	is("ReduceLogSumExp logits [0]", floats(shape{1, 2}, ln(5), ln(4))),
	is("ArgMax s", list(1, 0), flat),
	is("ArgMin s", list(0, 1), flat, attr("select_last_index", 1)),
	is("TopK p [2] -> y u", vector(4, 2)), is("TopK s [1] -> u y", ints(shape{1, 2}, 1, 0), attr("axis", 0)),
	is("TopK odd [4] -> u y", list(0, 1, 3, 2)), is("TopK n [2] -> y u", list(-7, -1), attr("largest", 0)),
	is("Hardmax s", floats(shape{2, 2}, 0, 1, 1, 0)),
	is("CumSum n 0", list(-7, 0, 3, 2)),
	is("CumSum m 1", floats(shape{2, 3}, 5, 3, 0, 11, 6, 0), attr("exclusive", 1), attr("reverse", 1)),

	is("MatMul pair m", vector(42, 54, 66)),
	is("Gemm m s pair", floats(shape{3, 2}, 59, 35, 75, 47, 91, 59), attr("transA", 1), attr("alpha", 2.0), attr("beta", 0.5)),
	is("Einsum pair s m", vector(72+144, 144+180, 216+216), attr("equation", "i, ij, jk")),
	is("Einsum s", vector(1, 3), attr("equation", "ii->i")),
	is("Einsum cube s", floats(shape{1, 2}, 10, 68), attr("equation", "...j,...j->...")),
	is("Einsum pair pair", floats(shape{2, 2}, 4, 20, 20, 100), attr("equation", "i,j->ji")),

	is("Softmax logits", floats(shape{2, 2}, 0.2, 0.75, 0.8, 0.25), attr("axis", 0)),
	is("LogSoftmax logits", floats(shape{2, 2}, ln(0.25), ln(0.75), ln(0.8), ln(0.2))),
	is("LayerNormalization s pair half", floats(shape{2, 2}, -1.5, 10.5, 2.5, -9.5), exact),
	is("LayerNormalization s pair -> u v y", floats(shape{2, 1}, 1, 0.5), exact),
	is("RMSNormalization pair half", vector(1/math.Sqrt(52), 5/math.Sqrt(52)), exact),
	is("InstanceNormalization cube pair pair", floats(shape{1, 2, 2}, 0, 4, 20, 0), exact),
	is("GroupNormalization s pair pair", floats(shape{2, 2}, 0, 20, 4, 0), exact, attr("num_groups", 1)),
	is("LpNormalization s", floats(shape{2, 2}, 0.25, 0.75, 0.7, 0.3), attr("p", 1)),
	is("Dropout pair half no", vector(2, 10)),
	is("SoftmaxCrossEntropyLoss logits labels", floats(nil, -ln(0.75)), attr("ignore_index", -100)),
	is("SoftmaxCrossEntropyLoss logits [1,0] pair", floats(nil, -(10*ln(0.75)+2*ln(0.8))/12)),
	is("NegativeLogLikelihoodLoss s [1,0]", vector(0, -7), attr("ignore_index", 1), attr("reduction", "none")),
	is("LogSoftmax logits -> u; NegativeLogLikelihoodLoss u labels", floats(nil, -ln(0.75))),

	is("RNN steps gate gate -> u y", floats(shape{1, 1, 1}, math.Tanh(-1+math.Tanh(0.5)/2))),
	is("RNN steps gate gate -> u y", floats(shape{1, 1, 1}, math.Tanh(0.5+math.Tanh(-1)/2)), attr("direction", "reverse")),
	is("LSTM steps gates4 gates4 -> u y", floats(shape{1, 1, 1}, scalarLSTM(1, -2))),
	is("GRU steps gates3 gates3 -> u y", floats(shape{1, 1, 1}, scalarGRU(1, -2))),
	is("Multinomial sure", ints(shape{2, 2}, 1, 1, 2, 2), attr("sample_size", 2), attr("dtype", 7)),
	is("RandomUniformLike pair", vector(3, 3), attr("low", 3.0), attr("high", 3.0)),
	is("RandomUniform", vector(3, 3), attr("low", 3.0), attr("high", 3.0), attr("shape", []int{2})),
	is("RandomNormalLike pair", vector(3, 3), attr("mean", 3.0), attr("scale", 0.0)),
	is("RandomNormal", vector(3, 3), attr("mean", 3.0), attr("scale", 0.0), attr("shape", []int{2})),

	is("Attention q kv kv", floats(shape{1, 2, 2, 1}, 0, 0.75, 0, 0.5), attr("is_causal", 1)),
	is("Attention q kv kv mask", floats(shape{1, 2, 2, 1}, 0, 1, 0, 1)),
	is("Attention q kv kv _ kv kv", floats(shape{1, 2, 2, 1}, 0.6, 0.75, 1.0/3, 0.5), attr("is_causal", 1)),
	is("RotaryEmbedding head cos sin row", floats(shape{1, 1, 4}, -3, 2, 1, 4), attr("num_heads", 1)),
	is("RotaryEmbedding head cos sin row", floats(shape{1, 1, 4}, -2, 1, 3, 4), attr("num_heads", 1), attr("interleaved", 1)),

	is("SplitToSequence m 2 -> u; Identity u -> v; SequenceAt v 1", floats(shape{2, 1}, 3, 6), attr("axis", 1)),
	is("SequenceConstruct x p -> u; SequenceErase u 0 -> v; SequenceAt v 0", operands["p"]),
	is("SequenceEmpty -> u; SequenceInsert u x -> v; SequenceLength v", ints(nil, 1)),
	is("If no", vector(2), attr("then_branch", branch(1)), attr("else_branch", branch(2))),
	is("Loop 2 _ pair", vector(16, 1e4), attr("body", slices.Concat(input("trip", ir.I64), input("going", ir.Bool), input("v", ir.F32, 2),
		node("Mul v v -> square"), output("going"), output("square")))),
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// scalarLSTM has one unit, and the operand gates4 as both of its weights.
func scalarLSTM(xs ...float64) (h float64) {
	memory := 0.0
	for _, x := range xs {
		z := x + h
		memory = sigmoid(2*z)*memory + sigmoid(z/2)*math.Tanh(z)
		h = sigmoid(-z) * math.Tanh(memory)
	}
	return h
}

func scalarGRU(xs ...float64) (h float64) {
	for _, x := range xs {
		update, reset := sigmoid((x+h)/2), sigmoid(-x-h)
		h = (1-update)*math.Tanh(2*x+2*reset*h) + update*h
	}
	return h
}

func branch(x float64) message { return append(constant("inner", vector(x)), output("inner")...) }

func TestOps(t *testing.T) {
	for _, c := range opCases {
		t.Run(c.nodes, func(t *testing.T) { expect(t, run(t, load(t, save(t, c.model()), single))[0], c.want) })
	}
}

func TestConcatFromSequence(t *testing.T) {
	m := model(constant("a", vector(1, 2)), constant("b", vector(3, 4)), node("SequenceConstruct a b -> s"),
		node("ConcatFromSequence s -> y", attr("axis", -1), attr("new_axis", 1)))
	expect(t, run(t, load(t, save(t, m), single))[0], floats(shape{2, 2}, 1, 3, 2, 4))
}

func TestEveryOpIsTested(t *testing.T) {
	tested := map[string]bool{"ConcatFromSequence": true}
	for _, c := range opCases {
		for line := range strings.SplitSeq(c.nodes, "; ") {
			tested[strings.Fields(line)[0]] = true
		}
	}
	if diff := cmp.Diff(onnx.Ops(), slices.Sorted(maps.Keys(tested))); diff != "" {
		t.Errorf("-table +tested:\n%s", diff)
	}
}

func TestRefusedNodes(t *testing.T) {
	for phrase, c := range map[string]opCase{
		`node "y" (Relu): attribute "alpha" is not supported`: is("Relu x", nil, attr("alpha", 1.0)),
		`operand 1 ("p") is not supported`:                    is("Relu x p", nil),
		`output 1 ("u") is not supported`:                     is("Relu x -> y u", nil),
		`attribute "axis" has the wrong type`:                 is("Softmax x", nil, attr("axis", 0.5)),
		`attribute "seed"`:                                    is("Dropout x half yes", nil, attr("seed", 3)),
		`approximate="fast" is not supported`:                 is("Gelu x", nil, attr("approximate", "fast")),
		`reduction="mul" is not supported`:                    is("ScatterND m i pair", nil, attr("reduction", "mul")),
		`element type string`:                                 is("Cast x", nil, attr("to", 8)),
		"both must be from 1":                                 is("Resize empty _ _ [4]", nil),
		"does not fit in an extent of 2":                      is("Conv taps line", nil),
		`output 1 ("places") is not supported`:                is("MaxPool line -> y places", nil, attr("kernel_shape", []int{2})),
		"operand 1 is missing":                                is("Add x", nil),
		"shapes do not broadcast":                             is("Add x pair", nil),
		"index 5 is outside an axis of 4":                     is("Gather x 5", nil),
		"cannot take the shape [2,1]":                         is("Reshape m [2,1]", nil),
		"over the limit":                                      is("ConstantOfShape max", nil),
		"has no position 2":                                   is("SequenceConstruct x p -> u; SequenceAt u 2", nil),
		`"later" is used before`:                              is("Neg later; Neg x -> later", nil),
		`"y" is defined twice`:                                is("Neg x; Neg p", nil),
	} {
		t.Run(phrase, func(t *testing.T) { refused(t, save(t, c.model()), single, phrase) })
	}
}

func TestCompositesAreNamed(t *testing.T) {
	for nodes, op := range map[string]ir.Op{
		"Softmax x": ir.OpSoftmax, "LogSoftmax x": ir.OpLogSoftmax, "Attention q kv kv": ir.OpAttention,
		"LayerNormalization x p": ir.OpLayerNorm, "RMSNormalization x p": ir.OpRMSNorm, "Dropout x half yes": ir.OpDropout,
		"SoftmaxCrossEntropyLoss logits labels":                      ir.OpCrossEntropy,
		"LogSoftmax logits -> u; NegativeLogLikelihoodLoss u labels": ir.OpCrossEntropy,
	} {
		values := load(t, save(t, is(nodes, nil).model()), single).Func(ir.Model).Values
		if !slices.ContainsFunc(values, func(v *ir.Value) bool { return v.Op == op }) {
			t.Errorf("%s gives no %v", nodes, op)
		}
	}
}

func TestDropoutMaskMatchesItsOutput(t *testing.T) {
	const n = 1000
	m := model(constant("x", vector(slices.Repeat([]float64{3}, n)...)), constant("rate", floats(nil, 0.25)), constant("on", bools(nil, 1)),
		node("Dropout x rate on -> y mask"), output("mask"))
	outputs, kept := run(t, load(t, save(t, m), single)), 0.0
	for i, keep := range outputs[0].Floats() {
		if kept += keep; outputs[1].Float(i) != 4*keep {
			t.Fatalf("element %d is %v, but its mask is %v", i, outputs[1].Float(i), keep)
		}
	}
	if kept < 700 || kept > 800 {
		t.Errorf("kept %v of %d at a rate of 0.25", kept, n)
	}
}
