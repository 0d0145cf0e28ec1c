package parity

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/verify"
	"github.com/dscc-dev/dscc/ir/onnx"
	"github.com/dscc-dev/dscc/runtime"
)

// Check compares p's model, once, with the record that it names, if any. Under a launcher that is left to rank 0, whose
// failure reaches the others as they join it.
func Check(ctx context.Context, p *driver.Program, threads int) error {
	if p.Job().NoVerify || p.Job().Inference || launch.Rank() != 0 || p.Verified.Training.Load() {
		return nil
	}
	model := p.Path()
	record := onnx.Record(model)
	if record == "" {
		return nil
	}
	if _, err := os.Stat(record); errors.Is(err, fs.ErrNotExist) {
		p.Warn(fmt.Sprintf("%s is not compared with PyTorch, because its record %s is missing; copy that beside it", model, record))
		return nil
	}
	defer debug.FreeOSMemory()
	result, err := Verify(ctx, model, record, Options{Threads: threads})
	if err != nil {
		return fmt.Errorf("%w; %v goes on without the comparison", err, option.NoVerify)
	}
	p.Verified.Training.Store(true)
	p.Verified.Evaluation.Store(result.evaluates)
	p.Warn(fmt.Sprintf("%s %v", model, result))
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
	v := newVerifier(model, r, Options{Threads: threads})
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

// CheckEvaluation is [Check] for the model in evaluation mode.
func CheckEvaluation(ctx context.Context, p *driver.Program, threads int) error {
	if p.Job().NoVerify || launch.Rank() != 0 || p.Verified.Evaluation.Load() {
		return nil
	}
	if err := verifyEvaluation(ctx, p.Path(), threads); err != nil {
		return fmt.Errorf("%w; %v goes on without the comparison", err, option.NoVerify)
	}
	p.Verified.Evaluation.Store(true)
	return nil
}

// Save is [driver.Program.WriteFolder] for a model that agrees with its record.
func Save(ctx context.Context, p *driver.Program, dir string) error {
	return p.WriteFolder(ctx, dir, func() error { return Check(ctx, p, 0) })
}

// Export is [driver.Export] for a model that agrees with its record, if it has one.
func Export(output, model string, o driver.ExportOptions) error {
	return driver.Export(output, model, o, func() error { return verifyEvaluation(context.Background(), model, 0) })
}
