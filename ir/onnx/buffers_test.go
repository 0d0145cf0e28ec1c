package onnx_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// This file tests the state that a forward pass changes, and what the export helper records.

// signatureOf takes lines such as "b_mean: BUFFER mean".
func signatureOf(lines ...string) message {
	all := "\n"
	for _, line := range lines {
		words := strings.Fields(line)
		all += fmt.Sprintf("%s %s target='%s'\n", words[0], words[1], words[2])
	}
	return entry(16, "pkg.torch.export.ExportedProgram.graph_signature", all)
}

func withFacts(m message, facts string) message {
	return slices.Concat(m, text(2, "pytorch"), entry(14, "dscc.training", `{"version": 1`+facts+`}`))
}

var (
	centre  = slices.Concat(marked("BUFFER", "centre", vector(2, 4)), constant("x", vector(4, 10)))
	updated = signatureOf("b_centre: BUFFER centre", "moved: BUFFER_MUTATION centre")
)

func TestBufferFollowsItsUpdate(t *testing.T) {
	move := node("Mean centre x -> moved", tracedAs("moved", "lerp.Scalar](args = (%b_centre, %x, 0.5)"))
	for name, c := range map[string]struct {
		model              message
		trained, evaluated *ir.Tensor
	}{
		"read after it is written": {model(updated, centre, move, node("Sub x moved -> y")), vector(1, 3), vector(2, 6)},
		"assigned, as the helper records": {withFacts(model(signatureOf("b_centre: BUFFER centre"), centre, move, output("moved"), node("Sub x centre -> y")),
			`, "updates": {"centre": "moved"}`), vector(2, 6), vector(2, 6)},
	} {
		t.Run(name, func(t *testing.T) {
			m := load(t, save(t, c.model), single)
			if got := names(m, ir.Output); got != "y" {
				t.Errorf("the outputs are %q", got)
			}
			y, buffer, state := m.Global(ir.Output, "y"), m.Global(ir.Buffer, "centre"), after(t, m, ir.Model)
			expect(t, state[y], c.trained)
			expect(t, state[buffer], vector(3, 7))
			state = after(t, m, "evaluate", "evaluate")
			expect(t, state[y], c.evaluated)
			if state[buffer] != nil {
				expect(t, state[buffer], vector(2, 4))
			}
		})
	}
}

func TestUpdatesThatCannotBeMadeAreRefusedInTraining(t *testing.T) {
	for phrase, m := range map[string]message{
		"dropped that update":         model(updated, centre, node("Sub x centre -> y")),
		`writes to the parameter "w"`: model(signatureOf("p_w: PARAMETER w", "y: PARAMETER_MUTATION w"), parameter("w", vector(1)), node("Neg w -> y")),
	} {
		path := save(t, m)
		refused(t, path, single, phrase)
		load(t, path, onnx.Options{MicroBatch: 1, Inference: true})
	}
}

func TestInstanceNormKeepsRunningStatistics(t *testing.T) {
	m := load(t, save(t, model(signatureOf("b_mean: BUFFER norm.running_mean", "b_var: BUFFER norm.running_var"),
		constant("x", floats(shape{2, 1, 2}, 0, 2, 1, 5)), initializer("one", vector(1)), constant("zero", vector(0)),
		node("InstanceNormalization x one zero -> y", exact, traced("instance_norm.default](args = (%x, None, None, %b_mean, %b_var, True, 0.5, 0.0, True)")))), single)
	y, state := m.Global(ir.Output, "y"), after(t, m, ir.Model)
	expect(t, state[y], floats(shape{2, 1, 2}, -1, 1, -1, 1))
	expect(t, state[m.Global(ir.Buffer, "norm.running_mean")], vector(1)) // halfway from 0 to the mean of 1 and 3
	expect(t, state[m.Global(ir.Buffer, "norm.running_var")], vector(3))  // halfway from 1 to the mean of 2 and 8

	m.Global(ir.Buffer, "norm.running_mean").Init, m.Global(ir.Buffer, "norm.running_var").Init = vector(1), vector(4)
	expect(t, after(t, m, "evaluate", "evaluate")[y], floats(shape{2, 1, 2}, -0.5, 0.5, 0, 2))
}

var normTensors = slices.Concat(constant("x", floats(shape{2, 1}, 3, 7)), initializer("bn.weight", vector(1)), initializer("bn.bias", vector(0)),
	initializer("bn.running_mean", vector(1)), initializer("bn.running_var", vector(4)))

func TestBatchNormInEvaluationModeTrainsItsScaleAndBias(t *testing.T) {
	m := load(t, save(t, model(normTensors, node("BatchNormalization x bn.weight bn.bias bn.running_mean bn.running_var -> out", exact),
		node("ReduceSum out -> y", flat))), single)
	expectParameters(t, m, "bn.weight bn.bias")
	state := after(t, m, ir.Model, "loss", "autodiff")
	expect(t, state[m.Global(ir.Grad, "bn.weight")], vector(4))
	expect(t, state[m.Global(ir.Grad, "bn.bias")], vector(2))
}

func TestBatchNormWithoutMomentumAveragesItsBatches(t *testing.T) {
	m := load(t, save(t, withFacts(model(normTensors,
		node("BatchNormalization x bn.weight bn.bias bn.running_mean bn.running_var -> y", attr("training_mode", 1))), `, "cumulative": {"bn": 3}`)), single)
	state := after(t, m, ir.Model)
	expect(t, state[m.Global(ir.Buffer, "bn.running_mean")], vector(2))
	expect(t, state[m.Global(ir.Buffer, "bn.running_var")], vector(5))
	expect(t, state[m.Global(ir.Buffer, "bn.num_batches_tracked")], ints(nil, 4))
}

func TestFactsFreezeAndTie(t *testing.T) {
	m, warnings := loadWarned(t, save(t, withFacts(model(signature("teacher.weight a.weight b.weight"),
		parameter("teacher.weight", vector(1)), parameter("a.weight", vector(2)), node("Mul teacher.weight a.weight -> y")),
		`, "frozen": ["teacher.weight"], "tied": [["a.weight", "b.weight"]]`)))
	if a := m.Global(ir.Param, "a.weight"); frozenNames(m) != "teacher.weight" || !slices.Equal(a.Aliases, []string{"b.weight"}) || warnings != nil {
		t.Errorf("%q is frozen, the other names of a.weight are %q, and the warnings are %q", frozenNames(m), a.Aliases, warnings)
	}
}

func TestUnreadableFactsAreRefused(t *testing.T) {
	for facts, phrase := range map[string]string{`{"version": 2}`: "a newer dscc", `{"version": 1, "frozen": 3}`: "damaged", `{`: "damaged"} {
		refused(t, save(t, append(model(constant("y", vector(1))), entry(14, "dscc.training", facts)...)), single, phrase)
	}
}

func TestNoiseIsForTrainingWhereTheHelperSaysSo(t *testing.T) {
	noisy := model(constant("x", vector(1, 2)), node("RandomNormalLike x -> noise", attr("mean", 10.0)), node("Add x noise -> y"))
	evaluated := func(m *ir.Module) *ir.Tensor { return after(t, m, "evaluate", "evaluate")[m.Global(ir.Output, "y")] }
	if y := evaluated(load(t, save(t, noisy), single)); y.Equal(vector(11, 12)) {
		t.Error("a model that may sample in evaluation drew nothing")
	}
	quiet := withFacts(noisy, `, "evaluation_draws": []`)
	expect(t, evaluated(load(t, save(t, quiet), single)), vector(11, 12))
	expect(t, run(t, load(t, exported(t, quiet, nil), single))[0], vector(11, 12))
}

func TestABufferAtRestTakesTrainedWeights(t *testing.T) {
	resting := withFacts(model(centre, node("Sub x centre -> y")), `, "buffers": ["centre"]`)
	if m := load(t, save(t, resting), single); m.Global(ir.Buffer, "centre") == nil {
		t.Error("it is a constant, which no weights can set")
	}
}

func TestASizeBeyondTheExportedBranchIsRefused(t *testing.T) {
	path := save(t, withFacts(model(input("x", ir.F32, "batch", 2), node("Relu x -> y")), `, "sizes": {"batch": [2, 3]}`))
	load(t, path, onnx.Options{MicroBatch: 3})
	for _, batch := range []int{1, 4} {
		refused(t, path, onnx.Options{MicroBatch: batch}, "holds from 2 to 3")
	}
}

func TestExportChangesNoBuffer(t *testing.T) {
	move := node("Mean centre x -> moved", tracedAs("moved", "lerp.Scalar](args = (%b_centre, %x, 0.5)"))
	path := exported(t, model(updated, centre, move, node("Sub x moved -> y")), weights{"centre": vector(1, 1)})
	expect(t, run(t, load(t, path, onnx.Options{MicroBatch: 1, Inference: true}))[0], vector(3, 9))
}

func TestFloat32ProductsAreMarked(t *testing.T) {
	typed := func(name string, dtype ir.DType) message {
		return nested(13, text(1, name), nested(2, nested(1, varints(1, typeCodes[dtype]))))
	}
	products := slices.Concat(row, node("MatMul x w -> h", called("router", "matmul")), node("MatMul h w -> y", called("expert", "matmul")))
	for name, m := range map[string]message{
		"by the helper":               withFacts(model(initializer("w", matrix), products), `, "float32": ["router"]`),
		"by a bfloat16 model's types": model(initializer("w", matrix.Convert(ir.BF16)), products, typed("h", ir.F32)),
	} {
		var marked []string
		for _, v := range load(t, save(t, m), single).Func(ir.Model).Values {
			if v.Float32 {
				marked = append(marked, v.Scope)
			}
		}
		if !slices.Equal(marked, []string{"router"}) {
			t.Errorf("%s, the products of %q stay float32", name, marked)
		}
	}
}
