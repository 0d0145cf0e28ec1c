// Package frontend gives the compiler one view of every kind of model: ONNX files, IR text and modules built in Go.
//
// To add a format, write one file that implements [Model] and registers a [Format]. The driver then resolves the
// config, the dimensions and the shorter sequence lengths for it as it does for the others.
package frontend

import "github.com/dscc-dev/dscc/ir"

// Model is a model whose dimensions may still be symbolic.
type Model interface {
	// Name names the model in messages.
	Name() string
	// Inputs lists the tensors that the model takes from the data. It reads no weights.
	Inputs() []Input
	// Build returns a new module with one function, [ir.Model], which the caller may change. Its parameters and
	// buffers have the names that files of weights know them by.
	Build(Options) (*ir.Module, error)
	// Metadata returns an entry that is stored with the model, or "".
	Metadata(key string) string
}

// Input is a tensor that a model takes from the data.
type Input struct {
	Name string
	Dims []Dim
}

// Dim is one axis of an input.
type Dim struct {
	Name string // its key in [Options.Dims], if it is symbolic
	Size int    // 0 if it is symbolic
}

// Options settles what a model leaves open.
type Options struct {
	MicroBatch  int                 // the extent of every input's first axis
	Dims        map[string]int      // the values of symbolic dimensions
	InputShapes map[string]ir.Shape // the data's shapes, which give the dimensions that Dims does not
	Supplied    []string            // the names of its tensors, for a format whose inputs follow the data
	Lengths     []int               // the shorter sequence lengths to come, which a format with fixed shapes refuses

	Freeze, Trainable []string // globs that say whether a tensor is trained, where the format cannot
	Inference         bool     // nothing is trained, so that need not be known

	Classes []string // of a classifier, for a format that can give a model a head

	Warn func(message string) // may be nil
}
