package config

import (
	"encoding/json"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

type object = map[string]any

// MarshalJSON writes c under DeepSpeed's keys. Given the same ranks, [Parse] reads it back as c.
func (c Config) MarshalJSON() ([]byte, error) {
	root := object{
		keyBatch:            c.MicroBatch * c.Accumulation * c.Ranks,
		keyMicroBatch:       c.MicroBatch,
		keyAccumulation:     c.Accumulation,
		"gradient_clipping": c.Clip,
		"bf16":              object{"enabled": c.Precision == ir.BF16},
		"optimizer":         object{"type": c.Optimizer.Algorithm, "params": c.Optimizer.params(c.Schedule.MaxLR)},
		"dscc":              object{"bucket_cap_mb": float64(c.BucketBytes) / mebibyte},
	}
	if s := c.Schedule; s.Kind != program.Constant {
		params := object{"warmup_min_lr": s.MinLR, "warmup_max_lr": s.MaxLR, "warmup_num_steps": s.WarmupSteps, "warmup_type": "log"}
		if s.LinearWarmup {
			params["warmup_type"] = "linear"
		}
		root["scheduler"] = object{"type": s.Kind, "params": params}
	}
	return json.Marshal(root)
}

func (o Optimizer) params(lr float64) object {
	params := object{"lr": lr, "weight_decay": o.WeightDecay}
	if o.Algorithm == SGD {
		params["momentum"], params["nesterov"] = o.Momentum, o.Nesterov
		return params
	}
	params["betas"], params["eps"], params["bias_correction"] = o.Betas, o.Epsilon, o.BiasCorrection
	if o.Algorithm == Adam {
		params["adam_w_mode"] = false
	}
	return params
}
