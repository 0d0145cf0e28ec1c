package driver

import (
	"maps"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/passes"
)

// loadConfig resolves the config for a model. A fixed batch size is the micro-batch, or failing that, under dscc.global_loss, the global one.
func (j *Job) loadConfig(model frontend.Model) (config.Config, error) {
	fixed := frontend.FixedBatch(model, j.Dims)
	c, err := config.Load(j.Config, j.configOptions(fixed))
	if err == nil || fixed == 0 {
		return c, err
	}
	quiet := j.configOptions(0)
	quiet.Note = nil
	if c, failed := config.Load(j.Config, quiet); failed == nil && c.GlobalLoss && c.GlobalBatch() == fixed {
		return config.Load(j.Config, j.configOptions(0))
	}
	return c, err
}

// batchToBuild is the micro-batch, or the global batch if the loss is to span it and the model's samples meet.
// The passes then cut the model's encoder down to the micro-batch. The job then no longer fixes the first dimension.
func (j *Job) batchToBuild(model frontend.Model, c config.Config) int {
	batch := c.GlobalBatch()
	if c.GlobalLoss && frontend.FixedBatch(model, j.Dims) == batch {
		return batch
	} else if !c.GlobalLoss || frontend.FixedBatch(model, nil) > 0 || j.Loss == passes.NoLoss {
		return c.MicroBatch
	}
	options := j.BuildOptions(batch)
	options.Dims, options.Warn = maps.Clone(j.Dims), nil
	for _, in := range model.Inputs() {
		if len(in.Dims) > 0 && j.Dims[in.Dims[0].Name] == c.MicroBatch {
			delete(options.Dims, in.Dims[0].Name)
		}
	}
	// A model that cannot be built at that size is tried at the other, which either gives the error or shows whether that is enough.
	if m, err := model.Build(options); err != nil || !passes.SamplesMeet(m, passes.Job{Loss: j.Loss, Output: j.Output}) {
		return c.MicroBatch
	}
	j.Dims = options.Dims
	return batch
}
