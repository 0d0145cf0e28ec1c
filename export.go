package dscc

import (
	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// ExportONNX writes the ONNX file model to output, with the weights of a safetensors file and ready for
// inference, as [onnx.Export] describes. warn may be nil.
func ExportONNX(output, model, weights string, warn func(string)) error {
	if isText, err := holdsText(model); err != nil || isText {
		return badinput.Errorf("%s is no ONNX file that can be read; give the one that the weights were trained from", model)
	}
	if err := atomicfile.Check(output); err != nil {
		return err
	}
	file, err := safetensors.Open(weights)
	if err != nil {
		return err
	}
	defer file.Close()
	return onnx.Export(output, model, file.Tensors, warn)
}
