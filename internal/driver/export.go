package driver

import (
	"cmp"
	"context"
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

// ExportONNX writes the ONNX file model to output, with other weights and ready for inference, as [onnx.Export] describes.
// The weights are read as by [Program.LoadWeights], under a job with these Warn and AllowMismatch. warn may be nil.
func ExportONNX(output, model, weights string, warn func(string), allowMismatch ...string) error {
	if isText, err := holdsText(model); err != nil || isText {
		return badinput.Errorf("%s is no ONNX file that can be read; give the one that the weights were trained from", model)
	}
	var files overlap.Files
	files.Read("the model's", ModelFiles(model)...)
	files.Read("--weights", WeightFiles(weights)...)
	if err := cmp.Or(files.Write("-o", output), files.Write("-o, whose large weights go in", output+".data"), atomicfile.Check(output)); err != nil {
		return err
	}
	if err := verifyEvaluation(context.Background(), model, 0); err != nil {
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

// importAnyShape imports a model for the sake of its weights, whose shapes no input decides. Symbolic dimensions
// get a length that suits a short sequence, or else an image.
func importAnyShape(path string) (m *ir.Module, err error) {
	inputs, err := onnx.Inputs(path)
	if err != nil {
		return nil, err
	}
	for _, extent := range []int{8, 224, 256} {
		batch, shapes := cmp.Or(fixedBatch(inputs, nil), 2), map[string]ir.Shape{}
		for _, in := range inputs {
			for _, d := range in.Dims {
				shapes[in.Name] = append(shapes[in.Name], cmp.Or(d.Size, extent))
			}
		}
		if m, err = onnx.Load(path, onnx.Options{MicroBatch: batch, InputShapes: shapes, Inference: true}); err == nil {
			break
		}
	}
	return m, err
}

func stateDictOf(m *ir.Module) stateDict {
	updates := func(name string) bool {
		return slices.ContainsFunc(m.Func(ir.Model).Values, func(v *ir.Value) bool {
			return v.Op == ir.OpStore && v.Global.Role == ir.Buffer && v.Global.Name == name
		})
	}
	return stateDict{slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)), sync.OnceValue(origin{model: m}.constantHashes), updates, m.Classes, runsIn(m)}
}
