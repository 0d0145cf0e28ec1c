package driver

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// origin is what a program knows of the model that it was compiled from.
type origin struct {
	path   string       // that it was loaded from, if any
	model  *ir.Module   // before any pass, and without its weights; nil in a folder
	stored *Fingerprint // a folder's

	adapter    *peft.Binding                     // nil if it has none
	base       string                            // the weights that the adapter adapts, if they are not the model's own
	pretrained func() (map[string][]byte, error) // the files that transformers needs beside the weights; nil for other models
	noted      bool                              // see [Program.noteUntrained]
}

// describe is nil unless the model is a Hugging Face one.
func (o origin) describe() (map[string][]byte, error) {
	if o.pretrained == nil {
		return nil, nil
	}
	return o.pretrained()
}

func originOf(m *ir.Module) origin {
	model := m.Clone()
	for _, g := range model.Globals {
		if g.Role == ir.Param || g.Role == ir.Buffer {
			g.Init = nil
		}
	}
	return origin{model: model}
}

// Fingerprint tells one model from another, whatever its weights and whatever job it is compiled for.
type Fingerprint struct {
	File   string `json:"file,omitempty"` // a checksum of the model's own file
	Inputs string `json:"inputs"`         // their types, which have the micro-batch in them
	Graph  string `json:"graph"`          // a hash of its IR, for those inputs
	Ops    string `json:"ops"`            // those kinds of op that no batch size adds or removes

	Adapter string `json:"adapter,omitempty"` // the settings of its LoRA adapter

	Constants []string `json:"constants,omitempty"` // their hashes, which only a folder needs
}

// Fingerprint identifies the model that p was compiled from. It is nil for a folder that has none.
func (p *Program) Fingerprint() (*Fingerprint, error) { return p.origin.fingerprint() }

// fingerprint is nil for a folder that has none.
func (o origin) fingerprint() (f *Fingerprint, err error) {
	if o.model == nil {
		return o.stored, nil
	}
	f = &Fingerprint{File: fileChecksum(o.path), Ops: distinctiveOps(o.model)}
	if o.adapter != nil {
		f.Adapter = o.adapter.Summary()
	}
	for _, in := range o.model.WithRole(ir.Input) {
		f.Inputs += fmt.Sprintf("%q %v;", in.Name, in.Type)
	}
	return f, mapfile.Guard(func() error {
		_, graph, _ := strings.Cut(o.model.Outline(), "\n") // checkpoints hold this hash, so it must not follow the version of the text
		f.Graph, f.Constants = fmt.Sprintf("%x", sha256.Sum256([]byte("dscc 1\n"+graph))), o.constantHashes()
		return nil
	})
}

// Difference says how another model differs from f's, or is empty. One file is one model, whichever release imports it.
func (f *Fingerprint) Difference(other *Fingerprint) string {
	switch {
	case f == nil || other == nil:
		return ""
	case f.Adapter != other.Adapter:
		return fmt.Sprintf("its adapter had %s, and now has %s", cmp.Or(f.Adapter, "no layers"), cmp.Or(other.Adapter, "none"))
	case f.File != "" && f.File == other.File:
		return ""
	case f.Ops != other.Ops:
		return fmt.Sprintf("its ops were [%s], and are now [%s]", f.Ops, other.Ops)
	case f.Inputs == other.Inputs && f.Graph != other.Graph:
		return "it has the same tensors, but not the same ops or constants"
	case f.Inputs != other.Inputs && f.File != "" && other.File != "":
		return "it is another file, and under another micro-batch the two graphs cannot be compared"
	}
	return ""
}

// fileChecksum is empty for what cannot be read.
func fileChecksum(path string) string {
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	size, err := io.Copy(sum, file)
	if err != nil {
		return ""
	}
	return fmt.Sprintf("%d bytes with checksum %08x", size, sum.Sum32())
}

func distinctiveOps(m *ir.Module) string {
	functions := []ir.Op{ir.OpAbs, ir.OpExp, ir.OpLog, ir.OpSqrt, ir.OpTanh, ir.OpLogistic, ir.OpErf, ir.OpSin, ir.OpCos, ir.OpMax, ir.OpMin}
	kinds := map[string]bool{}
	for _, v := range m.Func(ir.Model).Values {
		switch {
		case v.Rate > 0:
			kinds[fmt.Sprintf("%v(%.4g)", v.Op, v.Rate)] = true
		case v.Op.Class() == ir.Composite, v.DType.IsFloat() && slices.Contains(functions, v.Op):
			kinds[v.Op.String()] = true
		}
	}
	return strings.Join(slices.Sorted(maps.Keys(kinds)), " ")
}

// constants lists the values that are built into the model.
func (o origin) constants() (all []*ir.Tensor) {
	if o.model == nil {
		return nil
	}
	for _, v := range o.model.Func(ir.Model).Values {
		if v.Op == ir.OpConst {
			all = append(all, v.Data)
		} else if v.Op == ir.OpLoad && v.Global.Role == ir.Constant && v.Global.Init != nil {
			all = append(all, v.Global.Literal())
		}
	}
	return all
}

// constantHashes leaves out a lone 0 or 1, which every model has.
func (o origin) constantHashes() (hashes []string) {
	if o.stored != nil {
		return o.stored.Constants
	}
	for _, t := range o.constants() {
		if t.Size() != 1 || t.Float(0) != 0 && t.Float(0) != 1 {
			hash, _ := weights.ValueHash(t) // reading a tensor cannot fail
			hashes = append(hashes, hash)
		}
	}
	return asSet(hashes)
}
