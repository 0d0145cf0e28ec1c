package driver

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/peft"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// exported is a model's weights on their way to a file.
type exported struct {
	globals []*ir.Global
	sources map[string]ir.Source // under every name of each
	untied  []string             // the names of shared weights that an adapter has changed for only one of their users
}

func namesOf(g *ir.Global) []string { return append([]string{g.Name}, g.Aliases...) }

// newExported takes each weight from some sources, or else from the model.
func newExported(globals []*ir.Global, sources map[string]ir.Source) *exported {
	e := &exported{globals: globals, sources: map[string]ir.Source{}}
	for _, g := range globals {
		for _, name := range namesOf(g) {
			e.sources[name] = cmp.Or(sources[g.Name], g.Init)
		}
	}
	return e
}

// merge folds an adapter into the weights, which are still read only as they are written.
func (e *exported) merge(a *peft.Adapter, m *ir.Module, o ExportOptions) error {
	fitted, binding, err := a.Fit(m, o.Warn)
	if err != nil {
		return err
	}
	for _, g := range e.globals {
		var shared ir.Source
		for _, name := range namesOf(g) {
			if !fitted.Unties(g, name) {
				shared = cmp.Or(fitted.Values[name], shared)
			}
		}
		for _, name := range namesOf(g) {
			if fitted.Unties(g, name) {
				e.sources[name], e.untied = cmp.Or(fitted.Values[name], e.sources[name]), append(e.untied, name)
			} else {
				e.sources[name] = cmp.Or(shared, e.sources[name])
			}
		}
	}
	if err := checkBase(binding, func(name string) ir.Source { return e.sources[name] }, o.AllowMismatch); err != nil {
		return err
	}
	for _, u := range fitted.Updates {
		if e.sources[u.Weight], err = peft.Merged(e.sources[u.Weight], u, fitted.Values); err != nil {
			return fmt.Errorf("%s: %w", a.Path, err)
		} else if u.Shared {
			e.untied = append(e.untied, u.Weight)
		}
	}
	return nil
}

// stored gives the tensors as transformers keeps them: a tied one once, and each expert of a stack on its own.
func (e *exported) stored() map[string]ir.Source {
	tensors := map[string]ir.Source{}
	for _, g := range e.globals {
		switch {
		case g.Members != nil:
			maps.Copy(tensors, weights.Unstack(g.Members, e.sources[g.Name]))
		case e.untied == nil:
			tensors[g.Name] = e.sources[g.Name]
		default:
			for _, name := range namesOf(g) {
				tensors[name] = e.sources[name]
			}
		}
	}
	return tensors
}

// exactType is the narrowest type of float that rounds none of some tensors.
func exactType(tensors map[string]ir.Source) ir.DType {
	var types []ir.DType
	for _, s := range tensors {
		if dtype := s.Stored().DType; dtype.IsFloat() && !slices.Contains(types, dtype) {
			types = append(types, dtype)
		}
	}
	if len(types) == 1 && types[0].Bits() == 16 {
		return types[0]
	}
	return ir.F32
}
