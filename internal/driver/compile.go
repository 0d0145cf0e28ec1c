package driver

import (
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// Compile compiles a model: a module whose one function is [ir.Model], as package nn builds them.
// Any shorter models are the same one, built for shorter sequences; see [Job.Lengths]. It changes none of them.
func Compile(m *ir.Module, job Job, shorter ...*ir.Module) (*Program, error) {
	return compileModule("the model", m, job, shorter...)
}

func compileModule(source string, m *ir.Module, job Job, shorter ...*ir.Module) (*Program, error) {
	if len(job.Lengths) > 0 {
		return nil, badinput.Errorf("%s has fixed shapes, and --lengths needs an ONNX model with a symbolic one; in Go, give Compile a model for each length", source)
	}
	models := append([]*ir.Module{m}, shorter...)
	for i, model := range models {
		if err := model.Verify(); err != nil {
			return nil, badinput.Errorf("%s: %w", source, err)
		}
		models[i] = model.Clone()
	}
	microBatch := 0
	if inputs := m.WithRole(ir.Input); len(inputs) > 0 && inputs[0].Rank() > 0 {
		microBatch = inputs[0].Shape[0]
		job.nameShape(inputs[0].Name, inputs[0].Shape)
	}
	c, err := config.Load(job.Config, job.configOptions(microBatch))
	if err != nil {
		return nil, err
	}
	return compile(source, models[0], c, job, models[1:]...)
}

// compile turns m, in place, into the final IR.
func compile(source string, m *ir.Module, c config.Config, job Job, shorter ...*ir.Module) (*Program, error) {
	t, err := job.target()
	if err != nil {
		return nil, err
	}
	if err := job.checkDevice(source, t); err != nil {
		return nil, err
	}
	if err := checkNames(m); err != nil {
		return nil, badinput.Errorf("%s: %w", source, err)
	}
	if job.Inference = job.Inference || job.Loss == passes.NoLoss; job.Inference && c.Pipeline.Stages <= 1 {
		c.Accumulation = 1 // only a pipeline gains from taking several micro-batches at once
	}
	origin := originOf(m)
	layout, err := lower(m, shorter, c, t, job)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	units, host, err := generate(m, t, layout)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	if err := runtime.Validate(layout, m); err != nil {
		return nil, fmt.Errorf("%s: the compiled program cannot run: %w", source, err)
	}
	p := &Program{job: job, source: source, config: c, layout: layout, final: m, units: units, host: host, origin: origin}
	if err := p.checkMemoryLimit(); err != nil {
		return nil, err
	}
	return p, nil
}

func checkNames(m *ir.Module) error {
	for _, g := range m.WithRole(ir.Buffer) {
		if m.Global(ir.Param, g.Name) != nil {
			return fmt.Errorf("%q is both a parameter and a buffer, and a weights file could hold only one; rename the other", g.Name)
		}
	}
	return nil
}
