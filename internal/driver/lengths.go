package driver

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// shorterLengths are those to compile beside the full one. The user's are for training. The data's are taken
// wherever they can be, and save enough.
func (j *Job) shorterLengths(c config.Config) []int {
	switch {
	case len(j.Lengths) > 0 && !j.Inference:
		return j.Lengths
	case c.Pipeline.Stages > 1:
		return nil
	}
	full := j.Dims[hf.Sequence]
	return slices.DeleteFunc(slices.Clone(j.DataLengths), func(length int) bool { return 8*length > 7*full })
}

// Lengths lists the sequence lengths that p has beside its full one.
func (p *Program) Lengths() (lengths []int) {
	for _, entry := range p.layout.Entries {
		if entry.Positions > 0 {
			lengths = append(lengths, entry.Positions)
		}
	}
	return lengths
}

func (p *Program) hasLength(n int) bool {
	return slices.Contains(p.Lengths(), n) || slices.ContainsFunc(p.Inputs(), func(in program.Tensor) bool { return in.Rank() > 1 && in.Shape[1] == n })
}

// ShrinkingInputs lists the inputs that are shorter at another length.
func (p *Program) ShrinkingInputs() []program.Tensor {
	shortest := slices.IndexFunc(p.layout.Entries, func(entry program.Entry) bool { return entry.Positions > 0 })
	return slices.DeleteFunc(p.Inputs(), func(in program.Tensor) bool {
		return shortest < 0 || slices.ContainsFunc(p.layout.Entries[shortest].Tensors, func(t program.Tensor) bool {
			return t.Role == ir.Input && t.Name == in.Name && t.Type.Equal(in.Type)
		})
	})
}
