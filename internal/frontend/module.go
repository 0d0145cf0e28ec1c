package frontend

import (
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// module is a model that is already IR, so all its shapes are fixed.
type module struct {
	name string
	ir   *ir.Module
}

// FromModule returns the model of a module, such as one that package nn built. It never changes m.
func FromModule(name string, m *ir.Module) (Model, error) {
	if err := m.Verify(); err != nil {
		return nil, badinput.Errorf("%s: %w", name, err)
	}
	return module{name, m}, nil
}

func (m module) Name() string           { return m.name }
func (m module) Metadata(string) string { return "" }

func (m module) Inputs() (inputs []Input) {
	for _, g := range m.ir.WithRole(ir.Input) {
		in := Input{Name: g.Name}
		for _, size := range g.Shape {
			in.Dims = append(in.Dims, Dim{Size: size})
		}
		inputs = append(inputs, in)
	}
	return inputs
}

func (m module) Build(o Options) (*ir.Module, error) {
	if len(o.Lengths) > 0 {
		return nil, badinput.Errorf("%s has fixed shapes, and %v needs an ONNX model with a symbolic one; in Go, give Compile a model for each length", m.name, option.Lengths)
	}
	return m.ir.Clone(), nil
}
