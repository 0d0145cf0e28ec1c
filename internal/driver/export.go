package driver

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/modelfolder"
	"github.com/dscc-dev/dscc/internal/store/weightfile"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/passes"
)

// ExportOptions says what to put into an exported model.
type ExportOptions struct {
	Weights       string // read as by [Program.LoadWeights], under a job with these AllowMismatch and Warn
	Adapter       string // merged into them, or into the model's own
	AllowMismatch []string
	Warn          func(message string) // may be nil

	// These are for a Hugging Face model.
	DType      ir.DType // by default the narrowest that rounds nothing, which after a merge is float32
	ShardBytes int      // the size at which a file of weights closes; 5 GB by default
}

// Export writes a model with other weights, ready for inference. An ONNX file gives another, as [onnx.Export] describes, and
// a Hugging Face model gives a folder that transformers loads, or one file if output's name asks for that.
// It calls verify once the paths are known to be usable.
func Export(output, model string, o ExportOptions, verify func() error) error {
	job := Job{Warn: o.Warn}
	if o.Warn = job.warn; o.Adapter == "" && IsAdapter(o.Weights) {
		o.Adapter, o.Weights = o.Weights, ""
	}
	files := new(overlap.Files)
	files.Read("the model's", ModelFiles(model)...)
	files.Read(option.Weights.String(), WeightFiles(o.Weights)...)
	files.Read(option.Adapter.String(), AdapterFiles(o.Adapter)...)
	switch format, _ := frontend.Detect(model); format {
	case frontend.ONNX:
		return exportONNX(output, model, o, files, verify)
	case frontend.HuggingFace:
		return mapfile.Guard(func() error { return exportPretrained(output, model, o, files) })
	}
	return cmp.Or(RefuseAdapter(model), badinput.Errorf("%s is no ONNX file that can be read, and no Hugging Face model; give the one that the weights were trained from", model))
}

// open returns the weights and the adapter, either of which may be nil, and the layout of the table that they learnt.
func (o ExportOptions) open() (file *weights.File, adapter *peft.Adapter, layout map[string]string, err error) {
	if o.Weights != "" {
		if file, err = weightfile.Open(o.Weights, o.Warn); err != nil {
			return nil, nil, nil, err
		}
		layout = layoutIn(file.Metadata)
	}
	if o.Adapter != "" {
		if adapter, err = peft.Open(o.Adapter); err == nil && adapter.Metadata[layoutKey] != "" {
			layout = layoutIn(adapter.Metadata)
		}
	}
	return file, adapter, layout, err
}

func exportONNX(output, model string, o ExportOptions, files *overlap.Files, verify func() error) error {
	if o.Weights == "" && o.Adapter == "" {
		return badinput.Errorf("%s is ready as it is; give the weights to put in it with %v, or an adapter with %v", model, option.Weights, option.Adapter)
	} else if o.DType != ir.Void {
		return badinput.Errorf("%s is an ONNX model, whose graph fixes the types of its weights; ask for no other", model)
	}
	if err := cmp.Or(files.Write(option.Output.String(), output), files.Write(option.Output.String()+", whose large weights go in", output+".data"), atomicfile.Check(output)); err != nil {
		return err
	}
	if err := verify(); err != nil {
		return err
	}
	file, adapter, layout, err := o.open()
	if err != nil {
		return err
	}
	if l := parseLayout(layout[layoutKey]); l.Sorted {
		o.Warn(fmt.Sprintf("the model takes a table's columns in the order of their names, %s; its metadata %q lists them", show.Names(l.Columns), layoutKey))
	}
	return mapfile.Guard(func() error {
		sources, err := onnxWeights(model, file, adapter, o)
		if err != nil {
			return err
		}
		return weights.InPlace(sources, func(tensors map[string]*ir.Tensor) error { return onnx.Export(output, model, tensors, layout, o.Warn) })
	})
}

func onnxWeights(model string, file *weights.File, adapter *peft.Adapter, o ExportOptions) (map[string]ir.Source, error) {
	m, err := importAnyShape(model)
	if err != nil && adapter != nil {
		return nil, fmt.Errorf("an adapter can be merged only into a model that can be imported without its data: %w", err)
	} else if err != nil {
		o.Warn("the names in " + file.Path + " are not all checked, since the model cannot be imported without its data: " + err.Error())
		return file.Tensors, completeUnimported(model, file, o.AllowMismatch, o.Warn)
	}
	e, err := exportedWeights(m, file, adapter, o)
	if err != nil {
		return nil, err
	} else if e.untied != nil {
		return nil, badinput.Errorf("%s has one tensor for %s and its other uses, and the adapter changes it for only one; export the model with that weight untied",
			model, show.Names(e.untied))
	}
	return e.stored(), nil
}

func exportPretrained(output, dir string, o ExportOptions, files *overlap.Files) error {
	pretrained, err := hf.Open(dir)
	if err != nil {
		return err
	}
	file, adapter, layout, err := o.open()
	if err != nil {
		return err
	}
	job, model := Job{Adapter: o.Adapter, Classes: parseLayout(layout[layoutKey]).Classes}, frontend.Pretrained{Model: pretrained}
	if _, err := job.openAdapter(model); err != nil {
		return err
	}
	m, err := pretrained.Build(hf.Options{Batch: 1, Length: 1, Classes: job.Classes})
	if err != nil {
		return err
	}
	e, err := exportedWeights(m, file, adapter, o)
	if err != nil {
		return err
	}
	tensors, changes := e.stored(), job.changes()
	changes.DType, changes.Untied = cmp.Or(o.DType, exactType(tensors)), e.untied != nil
	if err := convert(tensors, changes.DType); err != nil {
		return err
	}
	if NamesFile(output) {
		if err := checkFile(option.Output, output, files); err != nil {
			return err
		}
		return atomicfile.Write(output, func(w io.Writer) error { return safetensors.WriteSources(w, tensors, layout) })
	}
	described, err := pretrained.Describe(changes)
	if err != nil {
		return err
	}
	contents := hf.Shards(tensors, cmp.Or(o.ShardBytes, 5e9), layout)
	contents.Add(described)
	if err := checkFolder(option.Output, output, dir, contents, files); err != nil {
		return err
	}
	return modelfolder.Write(output, contents)
}

// convert rounds some tensors, and refuses one that would overflow.
func convert(tensors map[string]ir.Source, dtype ir.DType) error {
	for name, s := range tensors {
		if tensors[name] = weights.As(s, dtype); dtype != ir.F16 || s.Stored().DType == ir.F16 {
			continue
		}
		if overflows, err := weights.Contains(tensors[name], func(_ int, x float64) bool { return math.IsInf(x, 0) }); err != nil {
			return err
		} else if overflows {
			return badinput.Errorf("%q is too large for %v; choose bf16 or fp32", name, dtype)
		}
	}
	return nil
}

// exportedWeights gives each of a model's weights its value from a file, or else its own, and merges an adapter into them. Either may be nil.
func exportedWeights(m *ir.Module, file *weights.File, adapter *peft.Adapter, o ExportOptions) (*exported, error) {
	dict := weights.StateDict{
		Parts: m.Parts(), Weights: slices.Concat(m.WithRole(ir.Param), m.WithRole(ir.Buffer)), Constants: sync.OnceValue(origin{model: m}.constantHashes),
		Updates: func(name string) bool {
			return slices.ContainsFunc(m.Func(ir.Model).Values, func(v *ir.Value) bool {
				return v.Op == ir.OpStore && v.Global.Role == ir.Buffer && v.Global.Name == name
			})
		},
	}
	var sources map[string]ir.Source
	if file != nil {
		err := weightfile.Complete(file, dict.Weights, nil, o.AllowMismatch, o.Warn)
		if err == nil {
			sources, err = dict.Match(file, o.AllowMismatch, o.Warn)
		}
		if err != nil {
			return nil, err
		}
	}
	if adapter == nil {
		return newExported(dict.Weights, sources), nil
	}
	passes.NameTiedHeads(m)
	e := newExported(dict.Weights, sources)
	return e, e.merge(adapter, m, o)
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
