package onnx

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// Ops lists the table.
func Ops() []string { return slices.Sorted(maps.Keys(converters)) }

// Convert is Load for a model in memory, whose external data is sought in an empty folder.
func Convert(data []byte, folder string, o Options) (m *ir.Module, err error) {
	err = ir.Try(func() { m = convert(decodeModel(data), newFiles(folder+"/model.onnx"), o) })
	return m, err
}
