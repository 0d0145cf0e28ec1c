package driver

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// Export writes the ONNX file model to output, with other weights and ready for inference, as [onnx.Export] describes.
// The weights are read as by [Program.LoadWeights], under a job with these Warn and AllowMismatch. warn may be nil.
// It calls verify once the paths are known to be usable.
func Export(output, model, trained string, verify func() error, warn func(string), allowMismatch ...string) error {
	if !isONNX(model) {
		return badinput.Errorf("%s is no ONNX file that can be read; give the one that the weights were trained from", model)
	}
	var files overlap.Files
	files.Read("the model's", ModelFiles(model)...)
	files.Read(option.Weights.String(), WeightFiles(trained)...)
	if err := cmp.Or(files.Write(option.Output.String(), output), files.Write(option.Output.String()+", whose large weights go in", output+".data"), atomicfile.Check(output)); err != nil {
		return err
	}
	if err := verify(); err != nil {
		return err
	}
	job := Job{Warn: warn}
	file, err := weightfile.Open(trained, job.warn)
	if err != nil {
		return err
	}
	layout := layoutIn(file.Metadata)
	if l := parseLayout(layout[layoutKey]); l.Sorted {
		job.warn(fmt.Sprintf("the model takes a table's columns in the order of their names, %s; its metadata %q lists them", show.Names(l.Columns), layoutKey))
	}
	return mapfile.Guard(func() error {
		sources, err := exportedWeights(model, file, allowMismatch, job.warn)
		if err != nil {
			return err
		}
		return weights.InPlace(sources, func(tensors map[string]*ir.Tensor) error { return onnx.Export(output, model, tensors, layout, warn) })
	})
}

// exportedWeights gives each of a model's weights its value from a file, or else its own.
func exportedWeights(model string, file *weights.File, allowMismatch []string, warn func(string)) (map[string]ir.Source, error) {
	m, err := importAnyShape(model)
	if err != nil {
		warn("the names in " + file.Path + " are not all checked, since the model cannot be imported without its data: " + err.Error())
		return file.Tensors, completeUnimported(model, file, allowMismatch, warn)
	}
	dict := weights.StateDict{
		Parts: m.Parts(), Weights: slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)), Constants: sync.OnceValue(origin{model: m}.constantHashes),
		Updates: func(name string) bool {
			return slices.ContainsFunc(m.Func(ir.Model).Values, func(v *ir.Value) bool {
				return v.Op == ir.OpStore && v.Global.Role == ir.Buffer && v.Global.Name == name
			})
		},
	}
	if err := weightfile.Complete(file, dict.Weights, nil, allowMismatch, warn); err != nil {
		return nil, err
	}
	sources, err := dict.Match(file, allowMismatch, warn)
	if err != nil {
		return nil, err
	}
	for _, g := range dict.Weights {
		sources[g.Name] = cmp.Or(sources[g.Name], g.Init)
	}
	return sources, nil
}

// completeUnimported finds a checkpoint's frozen parameters among the initializers of a model that cannot be imported.
func completeUnimported(model string, file *weights.File, allowMismatch []string, warn func(string)) error {
	if len(file.Frozen) == 0 {
		return nil
	}
	own, err := onnx.Weights(model)
	if err != nil {
		return err
	}
	return weightfile.Complete(file, own, nil, allowMismatch, warn)
}
