package onnx

import (
	"maps"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// Ops lists the table.
func Ops() []string { return slices.Sorted(maps.Keys(converters)) }

// Convert is Load for a model in memory, whose external data is sought in an empty folder.
func Convert(data []byte, folder string, o Options) (m *ir.Module, err error) {
	err = ir.Try(func() { m = convert(decodeModel(data), newFiles(folder+"/model.onnx"), o) })
	return m, err
}

// LimitInline makes Export put weights of more than n bytes in a second file, for one test.
func LimitInline(t *testing.T, n int) {
	old := maxInline
	maxInline = n
	t.Cleanup(func() { maxInline = old })
}
