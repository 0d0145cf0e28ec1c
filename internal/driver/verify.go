package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"strings"

	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/verify"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// ErrDiffers means that a model does not compute what its record says that PyTorch did.
var ErrDiffers = errors.New("would not train as it does in PyTorch")

// VerifyOptions are those fields of [Job] and [RunOptions] that a comparison takes. A model from the helper needs none.
type VerifyOptions struct {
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
func Verify(ctx context.Context, model, record string, o VerifyOptions) (*Verification, error) {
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
	job     Job
	options RunOptions
}

func newVerifier(model string, r *verify.Record, o VerifyOptions) verifier {
	v := verifier{model, r, Job{
		Ranks: 1, Loss: passes.Loss(r.Loss), Device: CPU, Freeze: o.Freeze, Trainable: o.Trainable, Warn: o.Warn, InputShapes: map[string]ir.Shape{},
		Set: []string{"optimizer.type=SGD", "optimizer.params.lr=1"}, // it has no state to make room for
	}, RunOptions{Threads: o.Threads}}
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
	p, err := CompileModel(model, v.job)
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

// verifyOnce compares p's model with the record that it names, if any. Under a launcher that is left to rank 0, whose
// failure reaches the others as they join it.
func (p *Program) verifyOnce(ctx context.Context, threads int) error {
	if p.job.NoVerify || p.job.Inference || launch.Rank() != 0 || p.Verified.Training.Load() {
		return nil
	}
	model := p.origin.path
	record := onnx.Record(model)
	if record == "" {
		return nil
	}
	if _, err := os.Stat(record); errors.Is(err, fs.ErrNotExist) {
		p.job.warn(fmt.Sprintf("%s is not compared with PyTorch, because its record %s is missing; copy that beside it", model, record))
		return nil
	}
	defer debug.FreeOSMemory()
	result, err := Verify(ctx, model, record, VerifyOptions{Threads: threads})
	if err != nil {
		return fmt.Errorf("%w; --no-verify goes on without the comparison", err)
	}
	p.Verified.Training.Store(true)
	p.Verified.Evaluation.Store(result.evaluates)
	p.job.warn(fmt.Sprintf("%s %v", model, result))
	return nil
}

// verifyEvaluation refuses to evaluate a model whose record shows that PyTorch computes something else then.
func verifyEvaluation(ctx context.Context, model string, threads int) error {
	record := onnx.Record(model)
	if _, err := os.Stat(record); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	r, err := verify.Read(record)
	if err != nil || !r.HasEvaluation() {
		return err
	}
	defer debug.FreeOSMemory()
	v := newVerifier(model, r, VerifyOptions{Threads: threads})
	v.job.Inference = true
	m, err := v.load()
	if err != nil {
		return err
	}
	var difference string
	err = v.run(ctx, m, func(engine *runtime.Engine, batch runtime.Batch) (err error) {
		difference, err = r.CompareEvaluation(ctx, engine, batch)
		return err
	})
	if err == nil && difference != "" {
		return evaluationDiffers(model, difference)
	}
	return err
}

// verifyEvaluationOnce is to verifyEvaluation as verifyOnce is to Verify.
func (p *Program) verifyEvaluationOnce(ctx context.Context, threads int) error {
	if p.job.NoVerify || launch.Rank() != 0 || p.Verified.Evaluation.Load() {
		return nil
	}
	if err := verifyEvaluation(ctx, p.origin.path, threads); err != nil {
		return fmt.Errorf("%w; --no-verify goes on without the comparison", err)
	}
	p.Verified.Evaluation.Store(true)
	return nil
}

func evaluationDiffers(model, difference string) error {
	return fmt.Errorf("%s does not evaluate as it does in PyTorch, as when it branches on self.training: %s; to evaluate it, export it again after model.eval(), "+
		"with allow_eval_mode=True, and give that your weights with --weights", model, difference)
}

func (v *Verification) String() string {
	return fmt.Sprintf("agrees with PyTorch: a loss of %.6g, and %d gradients within %.1e (%.1e is allowed)", v.Loss, v.Gradients, v.Error, v.Allowed)
}

// Save is WriteFolder for a model that agrees with its record.
func (p *Program) Save(ctx context.Context, dir string) error {
	return p.WriteFolder(ctx, dir, func() error { return p.verifyOnce(ctx, 0) })
}

// ExportONNX is Export for a model that agrees with its record.
func ExportONNX(output, model, weights string, warn func(string), allowMismatch ...string) error {
	return Export(output, model, weights, func() error { return verifyEvaluation(context.Background(), model, 0) }, warn, allowMismatch...)
}
