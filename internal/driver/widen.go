package driver

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// A frozen parameter is stored in 16 bits if the model's own values are exact in them. Other weights, such as those that
// a run saved in float32, must not be rounded to fit. This file compiles the model again for those.

// unlowered copies some models, if the passes may narrow a parameter of theirs for the sake of its first value.
func unlowered(models ...*ir.Module) (copies []*ir.Module) {
	narrow := func(g *ir.Global) bool { return g.Init != nil && g.Init.Stored().DType != g.DType }
	if slices.ContainsFunc(models[0].WithRole(ir.Param), narrow) {
		for _, m := range models {
			copies = append(copies, m.Clone())
		}
	}
	return copies
}

// widenFor makes room for some weights, which are about to be installed. The caller holds mu.
func (p *Program) widenFor(sources map[string]ir.Source) error {
	wider := map[string]ir.Source{}
	for _, g := range p.WeightGlobals() {
		if s := sources[g.Name]; g.Exact && s != nil {
			switch exact, err := weights.Holds(g.DType, s); {
			case err != nil:
				return err
			case !exact && p.models == nil:
				return runtime.Inexact(g.Name, g.DType)
			case !exact:
				wider[g.Name] = weights.As(s, ir.F32)
			}
		}
	}
	if len(wider) == 0 {
		return nil
	}
	models := unlowered(p.models...)
	for _, g := range models[0].WithRole(ir.Param) {
		if s := wider[g.Name]; s != nil {
			g.Init = s
		}
	}
	job := p.job
	job.Warn = nil // it has said all that it would
	q, err := compile(p.source, models[0], p.config, job, models[1:]...)
	if err != nil {
		return err
	}
	current := map[string]ir.Source{}
	for _, g := range p.WeightGlobals() {
		current[g.Name] = g.Init
	}
	for _, g := range q.WeightGlobals() {
		g.Init = current[g.Name]
	}
	if p.library != nil {
		p.retired = append(p.retired, p.library)
	}
	p.models, p.layout, p.final, p.units, p.host = q.models, q.layout, q.final, q.units, q.host
	p.code, p.library, p.interpreted = nil, nil, false
	return nil
}
