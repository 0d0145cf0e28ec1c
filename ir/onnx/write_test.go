package onnx_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

type weights = map[string]*ir.Tensor

func exported(t *testing.T, m message, w weights) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "trained.onnx")
	if err := onnx.Export(path, save(t, m), w, nil, nil); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestExportIsReadyForInference(t *testing.T) {
	m := model(row, initializer("gain", vector(1, 1)), initializer("shift", vector(0, 0)),
		initializer("mean", vector(0, 0)), initializer("variance", vector(1, 1)),
		constant("rate", floats(nil, 0.5)), constant("on", bools(nil, 1)),
		node("BatchNormalization x gain shift mean variance -> h next1 next2", attr("training_mode", 1), exact),
		node("Dropout h rate on -> kept"), node("Bernoulli rate -> coin"), node("Mul kept coin -> y"))
	path := exported(t, m, weights{"gain": vector(2, 4), "shift": vector(0, 10), "variance": vector(4, 1)})
	expect(t, run(t, load(t, path, single), floats(shape{1, 2}, 3, 5))[0], floats(shape{1, 2}, 1.5, 15))
}

func TestExportKeepsWhatWasRestored(t *testing.T) {
	w := weights{}
	for _, g := range load(t, save(t, optimizedMLP), single).WithRole(ir.Param) {
		w[g.Name] = ir.NewTensor(g.Type)
		w[g.Name].SetFloat(1, float64(len(w)))
	}
	m := load(t, exported(t, optimizedMLP, w), single)
	for name, want := range w {
		expect(t, firstValue(t, m.Global(ir.Param, name)), want)
	}
	expectUses(t, m, 1, 1, 1, 1, 1, 1)
}

func TestLargeWeightsAreExportedBesideTheModel(t *testing.T) {
	onnx.LimitInline(t, 100)
	table := func(x float64) *ir.Tensor { return vector(slices.Repeat([]float64{x}, 1500)...) }
	path := exported(t, model(initializer("a", table(0)), initializer("b", table(0)), node("Sub a b -> y")), weights{"a": table(5), "b": table(2)})
	if info, err := os.Stat(path); err != nil || info.Size() > 1000 {
		t.Fatalf("the model's own file is %v, %v", info, err)
	}
	expect(t, run(t, load(t, path, onnx.Options{MicroBatch: 1, Inference: true}))[0], table(3))
}

func TestExportRefusesOtherWeights(t *testing.T) {
	path := save(t, model(row, initializer("w", vector(1, 2)), node("Mul x w -> y")))
	for phrase, w := range map[string]weights{`no tensor for "w"`: {"v": vector(1, 2)}, "it is f32[3]": {"w": vector(1, 2, 3)}} {
		output := filepath.Join(t.TempDir(), "trained.onnx")
		if err := onnx.Export(output, path, w, nil, nil); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want bad input that says %q", err, phrase)
		}
		if _, err := os.Stat(output); err == nil {
			t.Error("a refused export left a file")
		}
	}
}
