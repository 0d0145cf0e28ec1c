// Package parity checks that a model computes what PyTorch did, by running one step on the batch in its record.
// Package verify reads the record and compares the numbers.
package parity

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/verify"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// ErrDiffers means that a model does not compute what its record says that PyTorch did.
var ErrDiffers = errors.New("would not train as it does in PyTorch")

// Options is those fields of [driver.Job] and [driver.RunOptions] that a comparison takes. A model from python/dscc_export.py needs none.
type Options struct {
	Freeze, Trainable []string
	Threads           int
	Warn              func(message string)
}

// Verification describes a step that agrees with PyTorch's.
type Verification struct {
	Loss      float64
	Gradients int     // the number of parameters that have one
	Error     float64 // of all the gradients together, relative to their norm
	Allowed   float64 // likewise, the error that would have passed

	evaluates bool // the loss in evaluation mode agrees too
}

// Verify compares an ONNX model with a record that python/dscc_export.py wrote: its loss, gradients and buffers after
// one batch. It runs in float32 on this machine's CPU, and alone, even under a launcher. A difference is an [ErrDiffers].
func Verify(ctx context.Context, model, record string, o Options) (*Verification, error) {
	r, err := verify.Read(record)
	if err != nil {
		return nil, err
	}
	outcome, evaluation, err := newVerifier(model, r, o).compare(ctx)
	if err != nil {
		return nil, fmt.Errorf("comparing with %s: %w", record, err)
	}
	if differences := outcome.Differences(); len(differences) > 0 {
		return nil, fmt.Errorf("%s %w, by the record %s:\n  %s\nexport it again with python/dscc_export.py; if it still differs, write that module with other ops",
			model, ErrDiffers, record, strings.Join(differences, "\n  "))
	}
	if evaluation != "" && o.Warn != nil {
		o.Warn(evaluationDiffers(model, evaluation).Error())
	}
	return &Verification{outcome.Loss, outcome.Gradients, outcome.Error, outcome.Allowed, evaluation == ""}, nil
}

type verifier struct {
	model   string
	record  *verify.Record
	job     driver.Job
	options driver.RunOptions
}

func newVerifier(model string, r *verify.Record, o Options) verifier {
	v := verifier{model, r, driver.Job{
		Ranks: 1, Loss: passes.Loss(r.Loss), Device: driver.CPU, Freeze: o.Freeze, Trainable: o.Trainable, Warn: o.Warn, InputShapes: map[string]ir.Shape{},
		Set: []string{"optimizer.type=SGD", "optimizer.params.lr=1"}, // it has no state to make room for
	}, driver.RunOptions{Threads: o.Threads}}
	for name, t := range r.Batch {
		v.job.InputShapes[name] = t.Shape
	}
	return v
}

func (v verifier) load() (*ir.Module, error) {
	model, err := frontend.ONNX.Open(v.model)
	if err != nil {
		return nil, err
	}
	m, err := model.Build(v.job.BuildOptions(v.record.Samples))
	if err == nil {
		verify.PinDraws(m)
	}
	return m, err
}

func (v verifier) compare(ctx context.Context) (outcome *verify.Outcome, evaluation string, err error) {
	m, err := v.load()
	if err != nil {
		return nil, "", err
	}
	err = v.run(ctx, m, func(engine *runtime.Engine, batch runtime.Batch) (err error) {
		if evaluation, err = v.record.CompareEvaluation(ctx, engine, batch); err == nil { // before the buffers move
			outcome, err = v.record.Compare(ctx, m, engine, batch)
		}
		return err
	})
	if err != nil || outcome.State != "" || outcome.Forward+outcome.Updates+outcome.Backward == "" {
		return outcome, evaluation, err
	}
	// Keeping every module's result costs memory and hinders fusion, so it waits until there is something to find.
	probes := v.record.AddProbes(m)
	v.job.Outputs, v.job.Warn = probes.Outputs, nil
	return outcome, evaluation, v.run(ctx, m, func(engine *runtime.Engine, batch runtime.Batch) (err error) {
		outcome.Module, err = probes.FirstDifference(ctx, engine, batch)
		return err
	})
}

// run compiles m, and calls use with an engine and the record's batch.
func (v verifier) run(ctx context.Context, m *ir.Module, use func(*runtime.Engine, runtime.Batch) error) error {
	model, err := frontend.FromModule(v.model, m)
	if err != nil {
		return err
	}
	p, err := driver.CompileModel(model, v.job)
	if err != nil {
		return err
	}
	defer p.Close()
	batch := runtime.Tensors{}
	for _, in := range p.Inputs() {
		if t := v.record.Batch[in.Name]; t != nil {
			batch[in.Name] = t.Convert(in.DType)
		}
	}
	return p.RunAlone(ctx, v.options, func(_ context.Context, engine *runtime.Engine) error { return use(engine, batch) })
}

func evaluationDiffers(model, difference string) error {
	return fmt.Errorf("%s does not evaluate as it does in PyTorch, as when it branches on self.training: %s; to evaluate it, export it again after model.eval(), "+
		"with allow_eval_mode=True, and give that your weights with %v", model, difference, option.Weights)
}

func (v *Verification) String() string {
	return fmt.Sprintf("agrees with PyTorch: a loss of %.6g, and %d gradients within %.1e (%.1e is allowed)", v.Loss, v.Gradients, v.Error, v.Allowed)
}
