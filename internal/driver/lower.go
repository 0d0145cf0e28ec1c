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
	for _, short := range shorter {
		if err := passes.AddLength(m, short); err != nil {
			return nil, err
		}
	}
	return passes.Run(m, passes.Job{
		Strategy: c.Strategy(), Target: t, Loss: job.Loss, Freeze: job.Freeze, Outputs: job.Outputs, Warn: job.warn, After: job.AfterPass,
		Inference: job.Inference, Trainable: job.Trainable, Output: job.Output, ClassAxis: job.ClassAxis, LabelShape: job.InputShapes[passes.Labels],
	})
}
