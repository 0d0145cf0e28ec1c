package onnx_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// What torch.export writes.

func placeholder(name string) string { return "p_" + strings.ReplaceAll(name, ".", "_") }

func signature(parameters string) message {
	lines := "\n# inputs\n"
	for name := range strings.FieldsSeq(parameters) {
		lines += fmt.Sprintf("%s: PARAMETER target='%s'\n", placeholder(name), name)
	}
	return entry(16, "pkg.torch.export.ExportedProgram.graph_signature", lines)
}

func marked(kind, name string, t *ir.Tensor) message {
	return append(initializer(name, t), nested(13, text(1, name), entry(4, "pkg.torch.export.graph_signature.InputSpec.kind", kind))...)
}

func parameter(name string, t *ir.Tensor) message { return marked("PARAMETER", name, t) }

func foldedFrom(name string) message {
	return entry(16, "pkg.onnxscript.optimizer.folded_from", "['"+name+"']")
}

func called(scope, function string, parameters ...string) message {
	args := "%x"
	for _, name := range parameters {
		args += ", %" + placeholder(name)
	}
	return append(entry(9, "pkg.torch.onnx.name_scopes", "['', '"+scope+"', 'call']"),
		entry(9, "pkg.torch.onnx.fx_node", "%y = call_function[target=torch.ops.aten."+function+".default](args = ("+args+"), kwargs = {})")...)
}

var (
	row         = input("x", ir.F32, 1, 2)
	matrix      = floats(shape{2, 2}, 1, 2, 3, 4)
	matrixT     = floats(shape{2, 2}, 1, 3, 2, 4)
	torchScript = text(2, "pytorch")

	optimizedMLP = model(row, signature("a.weight a.bias b.weight b.bias c.weight c.bias"),
		parameter("a.weight", matrix), parameter("b.bias", vector(1, 1)), initializer("val_0", matrixT, foldedFrom("b.weight")),
		node("Gemm x a.weight -> h", attr("transB", 1), called("a", "linear", "a.weight", "a.bias")),
		node("MatMul h val_0 -> i", called("b", "linear", "b.weight", "b.bias")),
		node("Add i b.bias -> j", called("b", "linear", "b.weight", "b.bias")),
		node("Gemm j a.weight b.bias -> y", attr("transB", 1), called("c", "linear", "c.weight", "c.bias")))
)

func expectParameters(t *testing.T, m *ir.Module, want string) {
	t.Helper()
	if got := names(m, ir.Param); got != want {
		t.Errorf("got parameters %q, want %q", got, want)
	}
}

// expectUses checks how many ops use each parameter.
func expectUses(t *testing.T, m *ir.Module, want ...int) {
	t.Helper()
	f, got := m.Func(ir.Model), make([]int, len(want))
	for v, users := range f.Users() {
		if i := slices.Index(m.WithRole(ir.Param), v.Global); i >= 0 {
			got[i] = len(users)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s have %v uses, want %v", names(m, ir.Param), got, want)
	}
}

func TestMarkedParameters(t *testing.T) {
	m, warnings := loadWarned(t, save(t, model(row, signature("fc.weight spare.weight"),
		parameter("fc.weight", vector(2, 3)), marked("BUFFER", "offset", vector(1, 1)),
		node("Mul x fc.weight -> h", called("fc", "mul", "fc.weight")), node("Add h offset -> y"))))
	expectParameters(t, m, "fc.weight")
	expect(t, run(t, m, floats(shape{1, 2}, 1, 1))[0], floats(shape{1, 2}, 3, 4))
	if warnings != nil { // PyTorch would not train the spare one either
		t.Errorf("got warnings %q", warnings)
	}
}

func TestUnmarkedParameters(t *testing.T) {
	m := load(t, save(t, model(row, initializer("w", vector(2, 3)), initializer("unused", vector(1)),
		initializer("mask", vector(0, -inf)), initializer("bn.running_var", vector(1, 1)), initializer("steps", list(1)),
		initializer("rate", floats(nil, 0.5)), initializer("on", bools(nil, 1)),
		node("Sum x w mask bn.running_var -> h"), node("Dropout h rate on -> y"))), single)
	expectParameters(t, m, "w unused")
}

func TestOptimizedLinearLayersAreRestored(t *testing.T) {
	m, warnings := loadWarned(t, save(t, optimizedMLP))
	expectParameters(t, m, "a.weight b.bias a.bias b.weight c.weight c.bias")
	expectUses(t, m, 1, 1, 1, 1, 1, 1)
	expect(t, firstValue(t, m.Global(ir.Param, "b.weight")), matrix)
	expect(t, run(t, m, floats(shape{1, 2}, 1, 0))[0], floats(shape{1, 2}, 41, 89))
	if warnings != nil {
		t.Errorf("got warnings %q", warnings)
	}
}

func TestUntiedCopyIsTiedAgain(t *testing.T) {
	m, warnings := loadWarned(t, save(t, model(input("ids", ir.I64, 1), signature("embed.weight head.weight"),
		parameter("head.weight", matrix), initializer("val_0", matrixT, foldedFrom("head.weight")),
		node("Gather head.weight ids -> h", called("embed", "embedding", "head.weight")),
		node("MatMul h val_0 -> y", called("head", "linear", "head.weight")))))
	expectParameters(t, m, "head.weight")
	expectUses(t, m, 2)
	if warnings != nil {
		t.Errorf("got warnings %q", warnings)
	}
}

func TestOptimizedGPT2IsRefused(t *testing.T) {
	message := refused(t, models+"gpt2-optimized.onnx", onnx.Options{MicroBatch: 2}, "optimize=False",
		`"transformer.wpe.weight"`, `"transformer.h.1.ln_2.weight"`, `"transformer.h.3.mlp.c_fc.bias"`)
	for _, intact := range []string{"transformer.wte.weight", "transformer.h.0.ln_1.weight", "c_fc.weight"} {
		if strings.Contains(message, intact) {
			t.Errorf("%s is intact, but the message names it", intact)
		}
	}
}

func TestLostParametersAreRefused(t *testing.T) {
	for name, graph := range map[string]message{
		"merged":                  append(parameter("a.scale", vector(1, 1)), node("Mul x a.scale -> y", called("b", "mul", "b.scale"))...),
		"folded":                  append(initializer("exp", vector(2), foldedFrom("b.scale")), node("Mul x exp -> y")...),
		"folded without trace":    append(initializer("exp", vector(2, 3)), node("Mul x exp -> y")...),
		"folded to its own value": append(parameter("b.scale", vector(0)), node("Mul x b.scale -> y", traced("mul.Tensor](args = (%x, %tanh)"))...),
		"merged with a norm's ones": append(parameter("b.scale", vector(1, 1)),
			node("LayerNormalization x b.scale -> y", traced("layer_norm.default](args = (%x, [2], None, None)"))...),
		"dropped as a factor of 1": node("Relu x -> y", traced("relu.default](args = (%mul_3,)")),
		"folded in one of its uses": slices.Concat(parameter("b.scale", vector(1)), initializer("exp", vector(2), foldedFrom("b.scale")),
			node("Sum x exp b.scale -> y")),
	} {
		t.Run(name, func(t *testing.T) {
			refused(t, save(t, model(row, signature("b.scale"), graph)), single, `"b.scale"`, "optimize=False")
		})
	}
}

func TestTorchScriptFoldingIsRefused(t *testing.T) {
	m := model(input("ids", ir.I64, 1), initializer("embed.weight", matrix), initializer("onnx::MatMul_19", matrixT),
		node("Gather embed.weight ids -> h"), node("MatMul h onnx::MatMul_19 -> y", text(3, "/head/MatMul")))
	refused(t, save(t, append(m, torchScript...)), single,
		`"onnx::MatMul_19" in "head" (an untied, transposed copy of "embed.weight")`, "do_constant_folding=False")
}

func TestTorchScriptEqualWeightsStayApart(t *testing.T) {
	m := load(t, save(t, append(model(row, initializer("n1.weight", vector(1, 1)),
		node("Identity n1.weight -> n2.weight", text(3, "Identity_0")),
		node("Mul x n1.weight -> h"), node("Mul h n2.weight -> y")), torchScript...)), single)
	expectParameters(t, m, "n1.weight n2.weight")
	expectUses(t, m, 1, 1)
}

func firstValue(t *testing.T, g *ir.Global) *ir.Tensor {
	t.Helper()
	value, err := ir.ReadAll(g.Init)
	if err != nil {
		t.Fatal(err)
	}
	return value
}
