package onnx_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

const (
	models      = "../../testdata/models/"
	plainNotice = "does not record"
)

// The logits are the first and last that ONNX's reference evaluator gives for the same input.
// It sums in float32, so they carry the rounding of terms of about 1, whatever their own size.
func TestExportedModels(t *testing.T) {
	for _, c := range []struct {
		file, scope string
		parameters  int
		output      shape
		logits      []float64
	}{
		{"mlp.onnx", "layers.2", 6, shape{2, 10}, []float64{0.024693407, -0.60746455}},
		{"gpt2.onnx", "transformer.h.3.attn.c_proj", 52, shape{2, 48, 256}, []float64{0.49483758, -0.35794941}},
		{"encoder.onnx", "layers.1.linear2", 27, shape{2, 48, 256}, []float64{3.0209203, 0.032740712}},
	} {
		t.Run(c.file, func(t *testing.T) {
			m := load(t, models+c.file, onnx.Options{MicroBatch: 2, Warn: func(s string) {
				if !strings.Contains(s, plainNotice) {
					t.Error(s)
				}
			}})
			if got := len(m.WithRole(ir.Param)); got != c.parameters {
				t.Errorf("got %d parameters, want %d", got, c.parameters)
			}
			if !slices.ContainsFunc(m.Func(ir.Model).Values, func(v *ir.Value) bool { return v.Op == ir.OpMatMul && v.Scope == c.scope }) {
				t.Errorf("no matmul has the scope %s", c.scope)
			}
			x := ir.NewTensor(m.WithRole(ir.Input)[0].Type)
			for i := range x.Size() {
				x.SetInt(i, int64(i*7%11))
			}
			y := run(t, m, x)[0]
			if !y.Shape.Equal(c.output) {
				t.Fatalf("the output is %v, want %v", y.Shape, c.output)
			}
			if diff := cmp.Diff(c.logits, []float64{y.Float(0), y.Float(y.Size() - 1)}, cmpopts.EquateApprox(0, 1e-6)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

var twoInputs = model(input("x", ir.F32, "batch", "time", 3), input("ids", ir.I32, "rows", "time", nil),
	input("w", ir.F32, 1), initializer("w", vector(1)), node("Mul x w -> y"))

func TestInputs(t *testing.T) {
	got, err := onnx.Inputs(save(t, twoInputs))
	want := []onnx.Input{
		{Name: "x", DType: ir.F32, Dims: []onnx.Dim{{Name: "batch"}, {Name: "time"}, {Size: 3}}},
		{Name: "ids", DType: ir.I32, Dims: []onnx.Dim{{Name: "rows"}, {Name: "time"}, {Name: "ids.2"}}},
	}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
}

func TestDims(t *testing.T) {
	type dims = map[string]int
	path, data := save(t, twoInputs), map[string]shape{"ids": {100, 7, 9}}
	for want, o := range map[string]onnx.Options{
		"f32[4,7,3] i32[4,7,9]": {MicroBatch: 4, InputShapes: data},
		"f32[4,5,3] i32[4,5,9]": {MicroBatch: 4, InputShapes: data, Dims: dims{"time": 5, "batch": 4}},
		"f32[1,5,3] i32[1,5,2]": {MicroBatch: 1, Dims: dims{"time": 5, "ids.2": 2}},
	} {
		inputs := load(t, path, o).WithRole(ir.Input)
		if got := fmt.Sprint(inputs[0].Type, inputs[1].Type); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	for phrase, o := range map[string]onnx.Options{
		`Job.Dims "time=N"`:                  {MicroBatch: 4},
		`Job.Dims "span" names no dimension`: {MicroBatch: 4, InputShapes: data, Dims: dims{"span": 5}},
		"that axis is the micro-batch":       {MicroBatch: 4, InputShapes: data, Dims: dims{"batch": 5}},
		"at least 1":                         {MicroBatch: 4, InputShapes: data, Dims: dims{"time": 0}},
		"the data's shape is [100]":          {MicroBatch: 4, InputShapes: map[string]shape{"x": {100}}},
		"over the limit":                     {MicroBatch: 4, InputShapes: data, Dims: dims{"time": 1 << 60}},
	} {
		refused(t, path, o, phrase)
	}
	fixed := save(t, model(input("x", ir.F32, 8), node("Neg x -> y")))
	refused(t, fixed, single, "fixed batch of 8", "train_micro_batch_size_per_gpu to 8", "dynamic_shapes")
	refused(t, save(t, model(input("x", ir.F32), node("Neg x -> y"))), single, `input "x" is a scalar`)
}

func TestShapeThatDependsOnData(t *testing.T) {
	m := model(input("n", ir.I64, 1), node("ConstantOfShape n -> y", text(3, "/net/fill")))
	refused(t, save(t, m), single, `node "/net/fill" (ConstantOfShape in "net")`, "known at compile time")
}

func TestOpsets(t *testing.T) {
	graph := nested(7, constant("y", vector(1)), output("y"))
	load(t, save(t, slices.Concat(graph, opset(13))), single)
	for _, version := range []int{12, 30} {
		refused(t, save(t, slices.Concat(graph, opset(version))), single, fmt.Sprintf("opset %d", version), "from 13 to 29")
	}
}

func function(name, inputs, outputs string, more ...message) message {
	return nested(25, text(1, name), text(10, "local"), words(4, inputs), words(5, outputs), slices.Concat(more...))
}

var local = text(7, "local")

func TestUnsupportedOpsAreListedTogether(t *testing.T) {
	m := slices.Concat(model(
		node("Det x -> a", text(3, "first")), node("Det a -> b"), node("Unique x -> unused"), node("Relu b -> c", text(7, "vendor")), node("Block c -> d", local),
		node("If d -> y", attr("then_branch", node("Bad\x1b d -> e"))),
	), function("Block", "p", "q", nested(7, nodeBody("Scan p -> q"))))
	message := refused(t, save(t, m), single, `Det (2 nodes, such as "first")`, `vendor::Relu (1 node: "c")`, "Scan (1 node", `Bad\x1b (1 node`)
	if strings.Contains(message, "Unique") {
		t.Errorf("%q names an op that no output needs", message)
	}
}

var withFunction = slices.Concat(
	model(constant("x", vector(-8, 3)), node("Leak x -> a", local), node("Leak a -> y", local, attr("slope", 0.25))),
	function("Leak", "p limit", "q",
		nested(11, text(1, "slope"), varints(20, 1), []byte{2<<3 | 5, 0, 0, 0, 0x3f}), // 0.5 by default
		nested(7, nodeBody("LeakyRelu p -> a", nested(5, text(1, "alpha"), varints(20, 1), text(21, "slope")))),
		nested(7, nodeBody("Clip a limit -> q"))))

func TestFunctions(t *testing.T) {
	expect(t, run(t, load(t, save(t, withFunction), single))[0], vector(-1, 3))

	call := model(constant("x", vector(1)), node("F0 x -> y", local))
	refused(t, save(t, slices.Concat(call, function("F0", "p", "q", nested(7, nodeBody("F0 p -> q", local))))), single, "nest over 64 deep")

	// Forty functions that each call the next twice would make 2⁴⁰ nodes.
	for i := range 40 {
		next := fmt.Sprintf("F%d ", i+1)
		call = append(call, function(fmt.Sprint("F", i), "p", "q", nested(7, nodeBody(next+"p -> a", local)), nested(7, nodeBody(next+"a -> q", local)))...)
	}
	refused(t, save(t, append(call, function("F40", "p", "p")...)), single, "ops, which is the limit")
}

func TestDeepSubgraphs(t *testing.T) {
	var graph message
	for range 100 {
		graph = node("If c -> y", attr("then_branch", graph))
	}
	refused(t, save(t, model(graph)), single, "subgraphs nest over 64 deep")
}

func TestScopes(t *testing.T) {
	for want, note := range map[string]message{
		"blocks.0.fc": text(3, "/blocks/blocks.0/fc/Neg"),
		"a.b.0.1":     text(3, "/a/b/b.0/b.0.1/Neg_2"),
		"h.3.attn":    entry(9, "pkg.torch.onnx.name_scopes", "['', 'h.3', 'h.3.attn', 'neg']"),
		"":            text(3, "/Neg"),
	} {
		m := load(t, save(t, model(input("x", ir.F32, 1), node("Neg x -> y", note))), single)
		if got := m.Func(ir.Model).Values[1].Scope; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestIndicesFromData(t *testing.T) {
	table := slices.Concat(input("ids", ir.I64, 1, 2), constant("table", floats(shape{3, 1}, 10, 20, 30)))

	// The data loader can check ids only if nothing but views lies between them and a gather.
	for _, op := range []string{"Gather", "GatherElements"} {
		m := load(t, save(t, model(table, node("Transpose ids -> t"), node(op+" table t -> y"))), single)
		if !slices.ContainsFunc(m.Func(ir.Model).Values, func(v *ir.Value) bool {
			return v.Op == ir.OpGather && v.Args[0].Dim(0) == 3 && v.Args[1].Op == ir.OpTranspose
		}) {
			t.Errorf("%s hides its indices from the data loader", op)
		}
		if got := run(t, m, ints(shape{1, 2}, 2, 1))[0].Floats(); !slices.Equal(got, []float64{30, 20}) {
			t.Errorf("%s gives %v", op, got)
		}
	}

	shifted := load(t, save(t, model(table, constant("start", ints(shape{1, 1}, 0)),
		node("Concat start ids -> all", attr("axis", 1)), node("Gather table all -> y"))), single)
	if slices.ContainsFunc(shifted.Func(ir.Model).Values, func(v *ir.Value) bool { return v.Op == ir.OpSelect }) {
		t.Error("a negative id after a start token would count from the end, and escape the check")
	}

	computed := load(t, save(t, model(table, node("Neg ids -> n"), node("Gather table n -> y"))), single)
	expect(t, run(t, computed, ints(shape{1, 2}, 1, 0))[0], floats(shape{1, 2, 1}, 30, 10))
}

func TestElementEncodings(t *testing.T) {
	minusTwo := []byte{0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01}
	for name, c := range map[string]struct {
		code int
		data message
		want *ir.Tensor
	}{
		"packed float_data": {1, nested(4, vector(1.5, -2).Data), vector(1.5, -2)},
		"double_data":       {11, nested(10, vector(1.5, -2).Convert(ir.F64).Data), vector(1.5, -2)},
		"float16 bits":      {10, varints(5, 0x3e00, 0xc000), vector(1.5, -2)},
		"raw bfloat16":      {16, nested(9, vector(1.5, -2).Convert(ir.BF16).Data), vector(1.5, -2)},
		"mixed int64_data":  {7, append(varints(7, 5), nested(7, minusTwo)...), list(5, -2)},
		"int8":              {3, varints(5, 5, -2), list(5, -2).Convert(ir.I32)},
		"raw uint8":         {2, nested(9, []byte{5, 254}), list(5, 254).Convert(ir.I32)},
		"uint32":            {12, varints(11, 5, 1<<32-1), list(5, 1<<32-1)},
		"bool":              {9, varints(5, 0, 1), bools(shape{2}, 0, 1)},
	} {
		t.Run(name, func(t *testing.T) {
			m := model(nested(5, text(8, "y"), varints(1, 2), varints(2, c.code), c.data))
			expect(t, run(t, load(t, save(t, m), single))[0], c.want)
		})
	}
	huge := model(nested(5, text(8, "y"), varints(1, 1<<38), varints(2, 3), nested(9, []byte{1})))
	refused(t, save(t, huge), single, `tensor "y"`, "the file gives 1")
}

func TestNarrowFloatsWarnOnce(t *testing.T) {
	m, warnings := loadWarned(t, save(t, model(input("x", ir.F16, 1), initializer("w", vector(2).Convert(ir.F16)),
		node("Mul x w -> a"), node("Cast a -> y", attr("to", 10)))))
	if len(warnings) != 1 || !strings.Contains(warnings[0], "float16") {
		t.Errorf("got warnings %q", warnings)
	}
	expect(t, run(t, m, vector(1e5))[0], vector(2e5))
}
