package driver

import (
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/passes"
)

// loadConfig resolves the config for a model. A fixed batch size is the micro-batch, unless under dscc.global_loss it is the global one.
func (j *Job) loadConfig(model frontend.Model) (config.Config, error) {
	fixed := frontend.FixedBatch(model, j.Dims)
	free := j.configOptions(0)
	free.Note = nil
	if fixed > 0 {
		if c, err := config.Load(j.Config, free); err == nil && c.GlobalLoss && globalBatch(c) == fixed {
			fixed = c.MicroBatch
		}
	}
	return config.Load(j.Config, j.configOptions(fixed))
}

func globalBatch(c config.Config) int { return c.Replicas() * c.Accumulation * c.MicroBatch }

// batchToBuild is the micro-batch, or the global batch if the loss is to span it and the model's samples meet.
// The passes then cut the model's encoder down to the micro-batch.
func (j *Job) batchToBuild(model frontend.Model, c config.Config) int {
	fixed, batch := frontend.FixedBatch(model, j.Dims), globalBatch(c)
	if c.GlobalLoss && fixed == batch {
		return batch
	} else if !c.GlobalLoss || fixed > 0 || j.Loss == passes.NoLoss {
		return c.MicroBatch
	}
	options := j.BuildOptions(batch)
	options.Warn = nil
	// A model that cannot be built at that size is tried at the other, which either gives the error or shows whether that is enough.
	if m, err := model.Build(options); err != nil || !passes.SamplesMeet(m, passes.Job{Loss: j.Loss, Output: j.Output}) {
		return c.MicroBatch
	}
	return batch
}
