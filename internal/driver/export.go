package driver

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/weightfile"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
)

// Export writes the ONNX file model to output, with other weights and ready for inference, as [onnx.Export] describes.
// The weights are read as by [Program.LoadWeights], under a job with these Warn and AllowMismatch. warn may be nil.
// It calls verify once the paths are known to be usable.
func Export(output, model, weights string, verify func() error, warn func(string), allowMismatch ...string) error {
	if !isONNX(model) {
		return badinput.Errorf("%s is no ONNX file that can be read; give the one that the weights were trained from", model)
	}
	var files overlap.Files
	files.Read("the model's", ModelFiles(model)...)
	files.Read("--weights", WeightFiles(weights)...)
	if err := cmp.Or(files.Write("-o", output), files.Write("-o, whose large weights go in", output+".data"), atomicfile.Check(output)); err != nil {
		return err
	}
	if err := verify(); err != nil {
		return err
	}
	job := Job{Warn: warn}
	return readWeights(weights, job.warn, func(file *weightfile.Weights) error {
		layout := layoutIn(file.Metadata)
		if l := parseLayout(layout[layoutKey]); l.Sorted {
			job.warn(fmt.Sprintf("the model takes a table's columns in the order of their names, %s; its metadata %q lists them", someOf(l.Columns), layoutKey))
		}
		m, err := importAnyShape(model)
		if err != nil {
			job.warn("the names in " + file.Path + " are not all checked, since the model cannot be imported without its data: " + err.Error())
			return onnx.Export(output, model, file.Tensors, layout, warn)
		}
		dict := stateDictOf(m)
		trained, err := dict.match(file, allowMismatch, job.warn)
		if err != nil {
			return err
		}
		var initial [][]byte
		for _, g := range dict.weights {
			trained[g.Name], initial = cmp.Or(trained[g.Name], g.Literal()), append(initial, g.Literal().Data)
		}
		return mapfile.WatchBytes(initial...).Read(func() error { return onnx.Export(output, model, trained, layout, warn) })
	})
}

func stateDictOf(m *ir.Module) stateDict {
	updates := func(name string) bool {
		return slices.ContainsFunc(m.Func(ir.Model).Values, func(v *ir.Value) bool {
			return v.Op == ir.OpStore && v.Global.Role == ir.Buffer && v.Global.Name == name
		})
	}
	return stateDict{slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)), sync.OnceValue(origin{model: m}.constantHashes), updates, m.Classes, runsIn(m)}
}
