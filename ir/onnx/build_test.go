package onnx_test

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// This file writes models for the other tests, with the field numbers of onnx.proto.

// message is some encoded fields. Joining two merges them.
type message = []byte

func nested(number protowire.Number, parts ...message) message {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), slices.Concat(parts...))
}

func text(number protowire.Number, s string) message { return nested(number, []byte(s)) }

func varints(number protowire.Number, xs ...int) (m message) {
	for _, x := range xs {
		m = protowire.AppendVarint(protowire.AppendTag(m, number, protowire.VarintType), uint64(x))
	}
	return m
}

func words(number protowire.Number, list string) (m message) {
	for word := range strings.FieldsSeq(list) {
		m = append(m, text(number, strings.TrimPrefix(word, "_"))...) // "_" is an operand left out
	}
	return m
}

func entry(number protowire.Number, key, value string) message {
	return nested(number, text(1, key), text(2, value))
}

var typeCodes = map[ir.DType]int{ir.F32: 1, ir.I32: 6, ir.I64: 7, ir.Bool: 9, ir.F16: 10, ir.F64: 11, ir.BF16: 16}

func encode(t *ir.Tensor) message {
	return slices.Concat(varints(1, t.Shape...), varints(2, typeCodes[t.DType]), nested(9, t.Data))
}

// attr is an attribute of a node. A message is a subgraph.
func attr(name string, value any) message {
	var body message
	switch v := value.(type) {
	case float64:
		bits := protowire.AppendFixed32(protowire.AppendTag(nil, 2, protowire.Fixed32Type), math.Float32bits(float32(v)))
		body = append(varints(20, 1), bits...)
	case int:
		body = append(varints(20, 2), varints(3, v)...)
	case string:
		body = append(varints(20, 3), text(4, v)...)
	case *ir.Tensor:
		body = append(varints(20, 4), nested(5, encode(v))...)
	case message:
		body = append(varints(20, 5), nested(6, v)...)
	case []int:
		body = append(varints(20, 7), varints(8, v...)...)
	}
	return nested(5, text(1, name), body)
}

// nodeBody reads "Op inputs -> outputs".
func nodeBody(line string, more ...message) message {
	op, rest, _ := strings.Cut(line, " ")
	inputs, outputs, _ := strings.Cut(rest, "->")
	return slices.Concat(text(4, op), words(1, inputs), words(2, outputs), slices.Concat(more...))
}

// The parts of a graph.
func node(line string, more ...message) message { return nested(1, nodeBody(line, more...)) }
func output(name string) message                { return nested(12, text(1, name)) }

func constant(name string, t *ir.Tensor) message { return node("Constant -> "+name, attr("value", t)) }

func initializer(name string, t *ir.Tensor, more ...message) message {
	return nested(5, text(8, name), encode(t), slices.Concat(more...))
}

// input takes an int for a fixed dimension, a string for a symbolic one and nil for an unknown one.
func input(name string, dtype ir.DType, dims ...any) message {
	var shape message
	for _, dim := range dims {
		switch d := dim.(type) {
		case int:
			shape = append(shape, nested(1, varints(1, d))...)
		case string:
			shape = append(shape, nested(1, text(2, d))...)
		default:
			shape = append(shape, nested(1)...)
		}
	}
	return nested(11, text(1, name), nested(2, nested(1, varints(1, typeCodes[dtype]), nested(2, shape))))
}

func opset(version int) message { return nested(8, varints(2, version)) }

// model has a graph of these parts, whose last output is y.
func model(parts ...message) message {
	return append(nested(7, slices.Concat(parts...), output("y")), opset(23)...)
}

type shape = ir.Shape

func floats(s shape, xs ...float64) *ir.Tensor { return ir.TensorOf(ir.TypeOf(ir.F32, s...), xs...) }
func ints(s shape, xs ...int) *ir.Tensor       { return ir.TensorOf(ir.TypeOf(ir.I64, s...), xs...) }
func bools(s shape, xs ...int) *ir.Tensor      { return ir.TensorOf(ir.TypeOf(ir.Bool, s...), xs...) }
func vector(xs ...float64) *ir.Tensor          { return floats(shape{len(xs)}, xs...) }
func list(xs ...int) *ir.Tensor                { return ints(shape{len(xs)}, xs...) }

func write(t testing.TB, path string, data []byte) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644)); err != nil {
		t.Fatal(err)
	}
	return path
}

func save(t testing.TB, m message) string {
	t.Helper()
	return write(t, filepath.Join(t.TempDir(), "model.onnx"), m)
}

var single = onnx.Options{MicroBatch: 1}

func load(t *testing.T, path string, o onnx.Options) *ir.Module {
	t.Helper()
	m, err := onnx.Load(path, o)
	if err == nil {
		err = m.Verify()
	}
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// loadWarned also returns the warnings.
func loadWarned(t *testing.T, path string) (m *ir.Module, warnings []string) {
	t.Helper()
	m = load(t, path, onnx.Options{MicroBatch: 1, Warn: func(s string) { warnings = append(warnings, s) }})
	return m, warnings
}

// refused checks that loading is bad input, with a message that has the path and each phrase.
func refused(t *testing.T, path string, o onnx.Options, phrases ...string) string {
	t.Helper()
	_, err := onnx.Load(path, o)
	if !errors.Is(err, badinput.Err) {
		t.Fatalf("got %v, want bad input that says %q", err, phrases)
	}
	for _, phrase := range append(phrases, path) {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("%q lacks %q", err, phrase)
		}
	}
	return err.Error()
}

// run interprets m and returns its outputs.
func run(t *testing.T, m *ir.Module, inputs ...*ir.Tensor) (outputs []*ir.Tensor) {
	t.Helper()
	state := interp.State{}
	for i, g := range m.WithRole(ir.Input) {
		state[g] = inputs[i]
	}
	if err := state.Run(m, ir.Model); err != nil {
		t.Fatal(err)
	}
	for _, g := range m.WithRole(ir.Output) {
		outputs = append(outputs, state[g])
	}
	return outputs
}

// expect compares integers exactly, and floats to a few units of float32's last place.
func expect(t *testing.T, got, want *ir.Tensor) {
	t.Helper()
	near := func(a, b float64) bool {
		return a == b || math.IsNaN(a) && math.IsNaN(b) || math.Abs(a-b) <= 2e-6*min(math.Abs(a), math.Abs(b))
	}
	if !got.Equal(want) && (!got.Type.Equal(want.Type) || !got.DType.IsFloat() || !slices.EqualFunc(got.Floats(), want.Floats(), near)) {
		t.Errorf("got %v %v, want %v %v", got.Type, got.Floats(), want.Type, want.Floats())
	}
}

func names(m *ir.Module, role ir.Role) string {
	var all []string
	for _, g := range m.WithRole(role) {
		all = append(all, g.Name)
	}
	return strings.Join(all, " ")
}
