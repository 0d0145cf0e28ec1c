package frontend

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/store/manifest"
	"github.com/dscc-dev/dscc/ir"
)

// HuggingFace is the format of a folder with a config.json.
var HuggingFace = &Format{
	Name: "Hugging Face", Open: openPretrained, Files: hf.Files,
	matches: func(p probe) bool { return p.isFolder && hf.IsModel(p.path) && !isCompiled(p.path) },
}

func init() { formats = append(formats, HuggingFace) }

// isCompiled tells a compiled folder, in which someone may keep a DeepSpeed config.json.
func isCompiled(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, manifest.File))
	return err == nil
}

// Pretrained is a Hugging Face model.
type Pretrained struct{ *hf.Model }

func openPretrained(dir string) (Model, error) {
	m, err := hf.Open(dir)
	if err != nil {
		return nil, err
	}
	return Pretrained{m}, nil
}

// Name implements [Model].
func (p Pretrained) Name() string { return p.Dir() }

// Metadata implements [Model].
func (p Pretrained) Metadata(string) string { return "" }

// Inputs implements [Model]. It leaves out those that the model takes only if the data has them.
func (p Pretrained) Inputs() []Input {
	return []Input{{hf.InputIDs, []Dim{{Name: "batch"}, {Name: hf.Sequence}}}}
}

// DefaultLength is the sequence length where neither the job nor its data gives one.
func (p Pretrained) DefaultLength() int { return min(p.MaxLength(), 1024) }

// Build implements [Model].
func (p Pretrained) Build(o Options) (*ir.Module, error) {
	length := o.Dims[hf.Sequence]
	for name := range o.Dims {
		if name != hf.Sequence && name != "batch" {
			return nil, badinput.Errorf("%s has no dimension %q; its length is %v", p.Dir(), name, option.Dims.Taking(hf.Sequence+"=N"))
		}
	}
	if shape := o.InputShapes[hf.InputIDs]; len(shape) == 2 {
		if length = cmp.Or(length, shape[1]); length != shape[1] {
			return nil, badinput.Errorf("the data's samples have %d tokens, and %v gives %d; leave that out", shape[1], option.Dims, length)
		}
	}
	if length == 0 {
		if length = p.DefaultLength(); o.Warn != nil {
			o.Warn(fmt.Sprintf("a sample has %d tokens; %v gives another length", length, option.Dims.Taking(hf.Sequence+"=N")))
		}
	}
	if o.Supplied == nil && p.IsEncoder() { // the data that comes later is likely to be padded
		o.Supplied = []string{hf.AttentionMask}
	}
	return p.Model.Build(hf.Options{Batch: o.MicroBatch, Length: length, Supplied: o.Supplied, Classes: o.Classes, Warn: o.Warn})
}
