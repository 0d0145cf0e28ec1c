package frontend

import (
	"path/filepath"
	"strings"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// ONNX is the format of ONNX files.
var ONNX = &Format{Name: "ONNX", Open: openONNX, Files: onnx.Files, matches: looksLikeONNX}

func init() { formats = append(formats, ONNX) }

// looksLikeONNX goes by the contents too, since a protocol buffer's first bytes include control characters.
func looksLikeONNX(p probe) bool {
	return !p.isFolder && (p.isBinary() || strings.EqualFold(filepath.Ext(p.path), ".onnx"))
}

type onnxFile struct {
	path   string
	inputs []Input
}

func openONNX(path string) (Model, error) {
	declared, err := onnx.Inputs(path)
	if err != nil {
		return nil, err
	}
	f := onnxFile{path, make([]Input, len(declared))}
	for i, in := range declared {
		f.inputs[i].Name = in.Name
		for _, d := range in.Dims {
			f.inputs[i].Dims = append(f.inputs[i].Dims, Dim(d))
		}
	}
	return f, nil
}

func (f onnxFile) Name() string               { return f.path }
func (f onnxFile) Inputs() []Input            { return f.inputs }
func (f onnxFile) Metadata(key string) string { return onnx.Metadata(f.path, key) }

func (f onnxFile) Build(o Options) (*ir.Module, error) {
	return onnx.Load(f.path, onnx.Options{
		MicroBatch: o.MicroBatch, Dims: o.Dims, InputShapes: o.InputShapes, Warn: o.Warn,
		Freeze: o.Freeze, Trainable: o.Trainable, Inference: o.Inference,
	})
}
