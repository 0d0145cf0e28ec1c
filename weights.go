package dscc

import (
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Weights is a map from the names of a model's parameters and buffers to their tensors. Its Save method writes a
// safetensors file, whole or not at all. See [driver.Weights].
type Weights = driver.Weights

// LoadWeights replaces p's weights with those at path, for every later run, [Program.Evaluate] and [Program.Save].
// The path is a safetensors file, the index or the folder of a sharded one, a checkpoint, or a folder of checkpoints,
// of which it takes the newest sound one. It takes no optimizer state from a checkpoint; resuming does that.
//
// The tensors must match the model's as for [Program.SetWeights].
//
// Reading is lazy: LoadWeights maps the file, and each run reads the values that it needs. So do not write to the file,
// or even touch it, before the first run has begun, and afterwards do not give it other values while p needs it.
// That is [ErrInputChanged]. Deleting the file, or replacing it by a rename, is always safe, and so is SetWeights,
// which copies. After [Program.Train] has returned its Weights, p no longer needs the file.
func (p *Program) LoadWeights(path string) error { return p.compiled.LoadWeights(path) }

// SetWeights replaces p's weights with a copy of w, such as a [Summary] or [runtime.Engine.Weights] gives. Engines that
// are already open keep their own. Floats of any width are converted, and a tied weight may have any of its names.
//
// It returns [ErrBadInput], and changes nothing, if w lacks a tensor of the model's, has one more, or has one in another
// shape, unless that cannot change a result or Job.AllowMismatch names the tensor.
func (p *Program) SetWeights(w Weights) error { return p.compiled.SetWeights(w) }

// SavedLayout returns the columns and classes of the table that some weights were trained on, for the Like of
// [data.Options]. The weights may be in a file, a checkpoint, a compiled folder or a model that [ExportONNX] wrote.
// The layout is zero if they record none, or if they cannot be read, which [Program.LoadWeights] reports.
func SavedLayout(path string) data.Layout { return driver.SavedLayout(path) }

// ExportONNX writes the ONNX file model to output, with other weights and ready for inference. The weights are read as
// by [Program.LoadWeights], under a job with these Warn and AllowMismatch, or are a LoRA adapter, which is merged. warn may be nil.
func ExportONNX(output, model, weights string, warn func(string), allowMismatch ...string) error {
	return parity.Export(output, model, driver.ExportOptions{Weights: weights, Warn: warn, AllowMismatch: allowMismatch})
}
