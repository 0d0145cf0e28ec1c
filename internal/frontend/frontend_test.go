package frontend

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

const (
	mlp  = "../../testdata/models/mlp.onnx"
	text = "../../testdata/formats/model.ir"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(path string) Model { return must(must(Detect(path)).Open(path)) }

func TestFormatsAreToldApartByContents(t *testing.T) {
	dir := t.TempDir()
	for i, c := range []struct{ from, to, want string }{
		{mlp, "model.ir", "ONNX"}, {text, "model", "IR text"}, {text, "model.ONNX", "ONNX"},
	} {
		path := filepath.Join(dir, c.to)
		if err := os.WriteFile(path, must(os.ReadFile(c.from)), 0o666); err != nil {
			t.Fatal(err)
		}
		if got := must(Detect(path)).Name; got != c.want {
			t.Errorf("case %d is %s, want %s", i, got, c.want)
		}
	}
	if format := must(Detect(dir)); format != nil {
		t.Errorf("a folder with no model is %s", format.Name)
	}
}

func TestEveryBuildIsANewModuleWithTheDeclaredInputs(t *testing.T) {
	built := must(FromModule("the model", must(ir.Parse(string(must(os.ReadFile(text)))))))
	for _, model := range []Model{open(mlp), open(text), built} {
		o := Options{MicroBatch: max(FixedBatch(model, nil), 2)}
		first := must(model.Build(o))
		first.WithRole(ir.Param)[0].Frozen = true
		second := must(model.Build(o))
		if second.WithRole(ir.Param)[0].Frozen {
			t.Errorf("two modules of %s share a parameter", model.Name())
		}
		in := model.Inputs()[0]
		if got, want := in.Shape(ResolvedDims(model, second, nil)), second.Global(ir.Input, in.Name).Shape; !got.Equal(want) {
			t.Errorf("%s declares %v, and builds %v", model.Name(), got, want)
		}
	}
}

// anyLength is a front end whose one input has a symbolic sequence length.
type anyLength struct{ Model }

func (anyLength) Inputs() []Input {
	return []Input{{"input_ids", []Dim{{Name: "batch"}, {Name: "sequence"}}}}
}

func (anyLength) Build(o Options) (*ir.Module, error) {
	length := o.Dims["sequence"]
	if shape, ok := o.InputShapes["input_ids"]; ok {
		length = shape[1]
	}
	return nn.GPT(nn.GPTConfig{Batch: o.MicroBatch, Context: length, Vocab: 8, Width: 4, Heads: 1, Layers: 1})
}

func TestShorterLengths(t *testing.T) {
	model := anyLength{}
	o := Options{MicroBatch: 2, InputShapes: map[string]ir.Shape{"input_ids": {100, 16}}}
	dims := ResolvedDims(model, must(model.Build(o)), nil)
	var got []int
	for _, shorter := range must(AtLengths(model, dims, []int{8, 16, 4, 8})) {
		got = append(got, must(shorter.Build(o)).Global(ir.Input, "input_ids").Shape[1])
	}
	if !slices.Equal(got, []int{4, 8}) {
		t.Errorf("the shorter models have the lengths %v", got)
	}

	second := func(_ any, err error) error { return err }
	for phrase, err := range map[string]error{
		"the full length is 16":       second(AtLengths(model, dims, []int{17})),
		"has a fixed sequence length": second(AtLengths(open(mlp), nil, []int{4})),
		"has fixed shapes":            second(open(text).Build(Options{Lengths: []int{4}})),
		"no symbolic dimensions":      second(open(text).Build(Options{Dims: dims})),
	} {
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want bad input that says %q", err, phrase)
		}
	}
}
