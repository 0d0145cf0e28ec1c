// Package onnx is the front end for ONNX files.
//
// It fixes every dimension, decides which initializers are parameters, and converts each node to IR
// through the table in ops.go. Constants are computed only where a shape or a check needs them.
// Mistakes in the file travel as [ir.Fail] does, and leave the package as bad input.
//
// docs/onnx.md lists the ops and the limits.
package onnx

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// Options supplies what a file leaves open.
type Options struct {
	MicroBatch  int                 // the extent of every input's first axis
	Dims        map[string]int      // symbolic dimensions, by name
	InputShapes map[string]ir.Shape // the data's shapes, by input; axis 0 counts samples
	Warn        func(string)        // may be nil

	// These globs settle whether a tensor is trained, where the file leaves that open. A module is
	// refused if it has such a tensor that neither matches, unless it is for inference alone.
	Freeze, Trainable []string
	Inference         bool
}

// Load imports the model at path as a module with one function, [ir.Model].
//
// The module's weights are lazy sources, and its constants point into read-only mappings of the model's files.
// These last as long as the process, and the files must not be written to while the module is in use.
func Load(path string, o Options) (*ir.Module, error) {
	var module *ir.Module
	files := newFiles(path)
	if err := ir.Try(func() { module = convert(decodeModel(files.model()), files, o) }); err != nil {
		files.unmap()
		return nil, badinput.Errorf("%s: %w", path, err)
	}
	return module, nil
}

// Weights returns the parameters and buffers of the model at path as [Load] declares them. It converts no node, so it needs no dimensions.
func Weights(path string) (globals []*ir.Global, err error) {
	files := newFiles(path)
	err = ir.Try(func() {
		m := decodeModel(files.model())
		for _, w := range newImporter(m, files, Options{Inference: true}).readWeights(m).all {
			if w.parameter || w.buffer {
				globals = append(globals, w.global())
			}
		}
	})
	if err != nil {
		files.unmap()
		return nil, badinput.Errorf("%s: %w", path, err)
	}
	return globals, nil
}

// Input is a tensor that the model takes from the data.
type Input struct {
	Name  string
	DType ir.DType
	Dims  []Dim
}

// Dim is one axis of an input.
type Dim struct {
	Name string // what [Options.Dims] calls it, if it is symbolic
	Size int    // 0 if it is symbolic
}

// Inputs lists the inputs that the model at path declares. It reads no weights.
func Inputs(path string) ([]Input, error) {
	var inputs []Input
	files := newFiles(path)
	defer files.unmap()
	if err := ir.Try(func() { inputs = declaredInputs(decodeModel(files.model()).graph) }); err != nil {
		return nil, badinput.Errorf("%s: %w", path, err)
	}
	return inputs, nil
}

// Metadata returns an entry of the metadata of the model at path. It is empty if there is none, or no such model.
func Metadata(path, key string) (value string) {
	files := newFiles(path)
	defer files.unmap()
	_ = ir.Try(func() {
		var d decoder
		for f := range d.fields(field{wire: protowire.BytesType, value: files.model()}) {
			if f.number == 14 {
				value = cmp.Or(value, d.entry(nil, f).get(key))
			}
		}
	})
	return value
}

// within runs build, and says where any mistake in it was.
func within(place fmt.Stringer, build func()) {
	if err := ir.Try(build); err != nil {
		ir.Fail("%v: %w", place, err)
	}
}

// allOf is [show.Names] for a list that the user must check name by name, and so needs more of.
func allOf(names []string) string {
	const most = 40
	var words []string
	for ; len(names) > 1 && len(words) < most; names = names[1:] {
		words = append(words, strconv.Quote(names[0]))
	}
	return strings.Join(append(words, show.Names(names)), ", ")
}
