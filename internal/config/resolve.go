package config

import (
	"math"

	"github.com/dscc-dev/dscc/passes/strategy"
)

// resolver applies the defaults, and the rules that tie keys together. It reads a key only
// where the key has an effect, so that the others can be reported.
type resolver struct {
	*values
	Options
	hasFile bool
}

func (r resolver) resolve() (c Config, err error) {
	c = Config{Ranks: r.Ranks, Clip: get(r.values, keyClipping, 0.0), Sharding: r.sharding(), Run: r.run()}
	if c.Clip > math.MaxFloat32 { // no norm passes it
		c.Clip = 0
	}
	if c.Pipeline, err = r.pipeline(); err != nil {
		return c, err
	}
	if c.Splits, err = r.splits(c.Pipeline.Stages); err != nil {
		return c, err
	}
	if err = r.dataParallel(&c); err != nil {
		return c, err
	}
	c.Recompute, c.Offload, c.GlobalLoss = r.recompute(), r.offload(c), get(r.values, keyGlobalLoss, false)
	r.fitBatch(c.Replicas())
	if c.MicroBatch, c.Accumulation, err = r.batch(c); err != nil {
		return c, err
	}
	if r.Epochs > 0 && r.Samples > 0 {
		perEpoch := 1 + (r.Samples-1)/(c.Replicas()*c.MicroBatch*c.Accumulation)
		if c.DropLast {
			perEpoch = max(r.Samples/(c.Replicas()*c.MicroBatch*c.Accumulation), 1)
		}
		if steps := min(r.Epochs, maxSteps/perEpoch) * perEpoch; r.TotalSteps == 0 || steps < r.TotalSteps {
			r.TotalSteps = steps
		}
	}
	if c.AMP, err = r.amp(); err != nil {
		return c, err
	}
	if c.Precision, err = r.precision(c.AMP.Level); err != nil {
		return c, err
	}
	if err = r.checkDataTypes(c.Precision); err != nil {
		return c, err
	}
	if c.LossScale, err = r.lossScale(c.Precision); err != nil {
		return c, err
	}
	if c.GradType, err = r.gradType(c.Precision, c.AMP.Level); err != nil {
		return c, err
	}
	if err = r.checkPipeline(c); err != nil {
		return c, err
	}
	if c.Optimizer, err = r.optimizer(); err != nil {
		return c, err
	}
	if c.FP8, err = r.fp8(c); err != nil {
		return c, err
	}
	if c.Reduction, err = r.reduction(c); err != nil {
		return c, err
	}
	if c.Reproducible, err = r.reproducible(c); err != nil {
		return c, err
	}
	if c.LoRA, err = r.lora(); err != nil {
		return c, err
	}
	c.FrozenDType = strategy.FrozenDType(get(r.values, keyFrozenDType, ""))
	r.fitRate()
	if c.Schedule, err = r.schedule(c.Optimizer.Algorithm); err != nil {
		return c, err
	}
	r.noteDefaults(c)
	return c, nil
}
