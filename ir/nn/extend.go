package nn

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
)

// Extend is [Build] on top of a model that exists, such as one that package onnx imported: define
// adds a loss or a head to a copy of it. The new outputs come first, and the model's own follow.
// [Builder.Shared] gives the model's parameters.
func Extend(model *ir.Module, seed uint64, define func(b *Builder, base Base)) (*ir.Module, error) {
	if model == nil || len(model.Funcs) != 1 || model.Func(ir.Model) == nil {
		return nil, badinput.Errorf("only a model can be extended: a module whose one function is @%s, from before the passes", ir.Model)
	}
	if err := model.Verify(); err != nil {
		return nil, badinput.Errorf("%w", err)
	}
	m := model.Clone()
	b := &Builder{&ir.Builder{Module: m, Func: m.Func(ir.Model)}, seed}
	base := Base{b, m.WithRole(ir.Input), m.WithRole(ir.Output)}
	return b.build(func(b *Builder) {
		define(b, base)
		m.Remove(func(g *ir.Global) bool { return slices.Contains(base.outputs, g) })
		for _, g := range base.outputs {
			m.Add(g)
		}
	})
}

// Base is the model that [Extend] builds on.
type Base struct {
	b               *Builder
	inputs, outputs []*ir.Global
}

// Input is one of the model's inputs.
func (m Base) Input(name string) *ir.Value { return m.b.Load(named(m.inputs, ir.Input, name)) }

// Output is what the model computes for one of its outputs.
func (m Base) Output(name string) *ir.Value {
	g, values := named(m.outputs, ir.Output, name), m.b.Func.Values
	i := slices.IndexFunc(values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global == g })
	require(i >= 0, "the model stores nothing to %v", g)
	return values[i].Args[0]
}

func named(globals []*ir.Global, role ir.Role, name string) *ir.Global {
	var names []string
	for _, g := range globals {
		names = append(names, g.Name)
	}
	i := slices.Index(names, name)
	require(i >= 0, "the model has no %v %q; it has %q", role, name, names)
	return globals[i]
}
