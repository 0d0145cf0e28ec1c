package driver

import (
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/overlap"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime/data"
)

// This file looks after the files that a run reads. The run must not write them, and must notice if something else does.

// ErrInputChanged means that a file of data or weights was written to while it was in use.
var ErrInputChanged = mapfile.ErrChanged

// InputFiles is what p and some sources, which may be nil, are read from.
func (p *Program) InputFiles(sources ...*data.Source) *overlap.Files {
	files := new(overlap.Files)
	files.Read("the model's", ModelFiles(p.origin.path)...)
	files.Read("the config", p.job.Config)
	for _, source := range sources {
		if source != nil {
			files.Read("the data", source.Files()...)
		}
	}
	return files
}

// confirmConstants returns an error if a file that p's constants lie in no longer has them. After the first call, a
// new modification time alone does no harm. Weights need no confirming: their sources check each read.
func (p *Program) confirmConstants() error {
	var all [][]byte
	for _, t := range p.origin.constants() {
		all = append(all, t.Data)
	}
	for _, g := range p.globals() {
		if t := g.Literal(); t != nil {
			all = append(all, t.Data)
		}
	}
	for _, data := range all {
		if err := mapfile.Confirm(data); err != nil {
			return err
		}
	}
	return nil
}

// UpdatesBuffer reports whether the model's forward pass writes a buffer, which each replica then has its own value of.
func (p *Program) UpdatesBuffer(name string) bool {
	for _, part := range p.layout.Parts() {
		if t := part.Tensor(ir.Buffer, name); t != nil && t.SharedBy != 0 {
			return true
		}
	}
	return false
}
