package driver

import (
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// lower runs the passes, which turn m into the final IR.
func lower(m *ir.Module, shorter []*ir.Module, c config.Config, t target.Target, job Job) (*program.Program, error) {
	passJob := passes.Job{
		Config: c, Target: t, Loss: job.Loss, Freeze: job.Freeze, Outputs: job.Outputs, Warn: job.warn, After: job.AfterPass,
		Inference: job.Inference, Trainable: job.Trainable, Output: job.Output, ClassAxis: job.ClassAxis, LabelShape: job.InputShapes[passes.Labels],
	}
	layout, err := passes.Run(m, passJob)
	for i := 0; i < len(shorter) && err == nil; i++ {
		err = passes.AddLength(m, layout, shorter[i], passJob)
	}
	return layout, err
}
