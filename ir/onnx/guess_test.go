package onnx_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// This file tests what is trained where the file does not say.

func frozenNames(m *ir.Module) string {
	var frozen []string
	for _, g := range m.WithRole(ir.Param) {
		if g.Frozen {
			frozen = append(frozen, g.Name)
		}
	}
	return strings.Join(frozen, " ")
}

func TestConstantsAreNeverTrained(t *testing.T) {
	for name, nodes := range map[string]message{
		"Clip's bounds":   slices.Concat(initializer("low", floats(nil, 0)), initializer("high", floats(nil, 6)), node("Clip h low high -> y")),
		"Resize's scales": slices.Concat(initializer("scales", vector(1, 2)), node("Resize h _ scales -> y")),
		"an exponent":     slices.Concat(initializer("gamma", floats(nil, 2)), node("Pow h gamma -> y")),
		"pos_weight":      slices.Concat(initializer("criterion.pos_weight", vector(1, 3)), node("Mul h criterion.pos_weight -> y")),
		"class weights": slices.Concat(initializer("criterion.weight", vector(1, 3)), constant("labels", list(1)),
			node("SoftmaxCrossEntropyLoss h labels criterion.weight -> y")),
	} {
		t.Run(name, func(t *testing.T) {
			m := model(row, initializer("fc.weight", matrix), node("MatMul x fc.weight -> h"), nodes)
			expectParameters(t, load(t, save(t, m), single), "fc.weight")
			expectParameters(t, load(t, save(t, append(m, torchScript...)), single), "fc.weight")
		})
	}
}

func TestDoubtStopsTrainingUntilAFlagSettlesIt(t *testing.T) {
	for doubtful, m := range map[string]message{
		"scale": append(model(row, initializer("fc.weight", matrix), initializer("scale", vector(1, 2)),
			node("MatMul x fc.weight -> h"), node("Mul h scale -> y")), torchScript...),
		"teacher.weight": exportedBy("2.9.0", model(row, signature("fc.weight teacher.weight"), parameter("fc.weight", matrix), parameter("teacher.weight", matrixT),
			node("MatMul x fc.weight -> h"), node("MatMul x teacher.weight -> taught"), node("Sub h taught -> y"))),
	} {
		t.Run(doubtful, func(t *testing.T) {
			path := save(t, m)
			if message := refused(t, path, single, `"`+doubtful+`"`, "Job.Trainable", "Job.Freeze"); strings.Contains(message, "fc.weight") {
				t.Errorf("fc.weight is in no doubt: %s", message)
			}
			for _, o := range []onnx.Options{{Trainable: []string{doubtful}}, {Freeze: []string{doubtful}}, {Inference: true}} {
				o.MicroBatch = 1
				expectParameters(t, load(t, path, o), "fc.weight "+doubtful)
			}
		})
	}
}

func TestTensorWithoutAGradientRaisesNoDoubt(t *testing.T) {
	load(t, save(t, append(model(row, initializer("fc.weight", matrix), initializer("fc.bias", vector(0, 0)), initializer("threshold", vector(1, 2)),
		node("Gemm x fc.weight fc.bias -> h"), node("Greater h threshold -> on"), node("Where on h x -> y")), torchScript...)), single)
}

func TestBaseOfAdaptersIsFrozen(t *testing.T) {
	const root = "base_model.model."
	all := []string{root + "embed.weight", root + "q.base_layer.weight", root + "q.lora_A.default.weight", root + "head.modules_to_save.default.weight", "probe.weight"}
	parts := signature(strings.Join(all, " "))
	for _, name := range all {
		parts = append(parts, parameter(name, vector(1))...)
	}
	m := load(t, save(t, exportedBy("2.9.0", model(parts, node("Sum "+strings.Join(all, " ")+" -> y")))), single)
	if got, want := frozenNames(m), strings.Join(all[:2], " "); got != want {
		t.Errorf("%q are frozen, want %q", got, want)
	}
}

func TestTorchScriptPaddingRowIsTheOneOfZeros(t *testing.T) {
	m := load(t, save(t, append(model(input("ids", ir.I64, 1, 2), initializer("embed.weight", floats(shape{2, 1}, 0, 5)),
		node("Gather embed.weight ids -> rows"), node("ReduceSum rows -> y", flat)), torchScript...)), single)
	m.Global(ir.Input, "ids").Init = ints(shape{1, 2}, 0, 1)
	expect(t, after(t, m, ir.Model, "loss", "autodiff")[m.Global(ir.Grad, "embed.weight")], floats(shape{2, 1}, 0, 1))
}

// T5 has a module "shared" that never runs: its encoder and decoder hold the same table.
func TestTiedParameterIsNotReportedAsLeftOut(t *testing.T) {
	m, warnings := loadWarned(t, save(t, model(input("ids", ir.I64, 1), signature("shared.weight encoder.embed.weight"), parameter("encoder.embed.weight", matrix),
		node("Gather encoder.embed.weight ids -> y", called("encoder.embed", "embedding", "encoder.embed.weight")))))
	if expectParameters(t, m, "encoder.embed.weight"); warnings != nil {
		t.Errorf("got warnings %q", warnings)
	}
}
