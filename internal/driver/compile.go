package driver

import (
	"fmt"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// Compile compiles a module whose one function is [ir.Model], as package nn builds them. Any shorter modules are the
// same model, built for shorter sequences. It changes none of them.
func Compile(m *ir.Module, job Job, shorter ...*ir.Module) (*Program, error) {
	var models []frontend.Model
	for _, m := range append([]*ir.Module{m}, shorter...) {
		model, err := frontend.FromModule("the model", m)
		if err != nil {
			return nil, err
		}
		models = append(models, model)
	}
	return CompileModel(models[0], job, models[1:]...)
}

// CompileModel is the path that every model takes, whatever its front end. It resolves the config, which gives the
// micro-batch, builds the model at its full length and at each shorter one, and compiles the modules.
func CompileModel(model frontend.Model, job Job, shorter ...frontend.Model) (*Program, error) {
	job.Inference = job.Inference || job.Loss == passes.NoLoss
	adapter, err := job.openAdapter(model)
	if err != nil {
		return nil, err
	}
	job.suit(model)
	if inputs := model.Inputs(); len(inputs) > 0 {
		job.nameShape(inputs[0].Name, inputs[0].Shape(job.Dims))
	}
	c, err := job.loadConfig(model)
	if err != nil {
		return nil, err
	}
	options := job.BuildOptions(job.batchToBuild(model, c))
	full, err := model.Build(options)
	if err != nil {
		return nil, err
	}
	binding, err := job.fitAdapter(adapter, c.LoRA, model, full)
	if err != nil {
		return nil, err
	}
	if job.Dims = frontend.ResolvedDims(model, full, job.Dims); len(shorter) == 0 {
		if shorter, err = frontend.AtLengths(model, job.Dims, job.shorterLengths(c)); err != nil {
			return nil, err
		}
	}
	modules := make([]*ir.Module, len(shorter))
	for i, model := range shorter {
		if modules[i], err = model.Build(options); err != nil {
			return nil, err
		}
	}
	p, err := compile(model.Name(), full, c, job, modules...)
	if err != nil {
		return nil, err
	}
	if layout := model.Metadata(layoutKey); layout != "" {
		p.metadata = map[string]string{layoutKey: layout}
	}
	if adapter != nil && adapter.Metadata[layoutKey] != "" {
		p.metadata = layoutIn(adapter.Metadata)
	}
	if pretrained, ok := model.(frontend.Pretrained); ok {
		p.origin.pretrained = func() (map[string][]byte, error) { return pretrained.Describe(job.changes()) }
	}
	p.origin.adapter = binding
	return p, nil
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
	if job.Inference && c.Pipeline.Stages <= 1 && !c.GlobalLoss {
		c.Accumulation = 1 // only a pipeline or a global loss gains from taking several micro-batches at once
	}
	origin, models := originOf(m), unlowered(append([]*ir.Module{m}, shorter...)...)
	layout, err := lower(m, shorter, c, t, job)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	units, hostUnits, err := codegen.ForProgram(layout, m, t, nil)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	if err = runtime.Validate(layout, m); err == nil && layout.Target.IsGPU() {
		err = runtime.CheckLaunchOrder(layout)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: the compiled program cannot run: %w", source, err)
	}
	p := &Program{job: job, source: source, config: c, layout: layout, final: m, units: units, host: hostCode{units: hostUnits}, origin: origin, models: models}
	if err := p.checkMemoryLimit(); err != nil {
		return nil, err
	}
	return p, nil
}

// lower runs the passes, which turn m into the final IR. Each shorter model becomes an entry point of it.
func lower(m *ir.Module, shorter []*ir.Module, c config.Config, t target.Target, job Job) (*program.Program, error) {
	for _, short := range shorter {
		if err := passes.AddLength(m, short); err != nil {
			return nil, err
		}
	}
	if job.adapter != nil { // the front end has had its say, and an adapter could not hold what they would thaw
		job.Trainable = nil
	}
	return passes.Run(m, passes.Job{
		Adapter:  job.adapter,
		Strategy: c.Strategy(), Target: t, Loss: job.Loss, Freeze: job.Freeze, TrainOnly: job.TrainOnly, Outputs: job.Outputs, Warn: job.warn, After: job.AfterPass,
		Inference: job.Inference, LossOnly: job.LossOnly, Trainable: job.Trainable, Output: job.Output, ClassAxis: job.ClassAxis, LabelShape: job.InputShapes[passes.Labels],
	})
}

func checkNames(m *ir.Module) error {
	for _, g := range m.WithRole(ir.Buffer) {
		if m.Global(ir.Param, g.Name) != nil {
			return fmt.Errorf("%q is both a parameter and a buffer, and a weights file could hold only one; rename the other", g.Name)
		}
	}
	return nil
}
