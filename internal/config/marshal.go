package config

import (
	"cmp"
	"encoding/json"
	"math"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

type object = map[string]any

// MarshalJSON writes c under DeepSpeed's keys. Given the same ranks, [Parse] reads it back as c.
func (c Config) MarshalJSON() ([]byte, error) {
	own := c.backendKeys()
	sharding := c.Sharding.object()
	c.offloadKeys(sharding, own)
	own["no_decay"] = c.Optimizer.NoDecay
	root := object{
		keyBatch:            c.GlobalBatch(),
		keyMicroBatch:       c.MicroBatch,
		keyAccumulation:     c.Accumulation,
		keyClipping:         c.Clip,
		"bf16":              object{"enabled": c.Precision == ir.BF16},
		"fp16":              fp16Object(c.Precision, c.LossScale),
		"data_types":        object{"grad_accum_dtype": dtypeNames[c.GradType]},
		keyWire:             dtypeNames[c.Reduction.Wire],
		"zero_optimization": sharding,
		"optimizer":         object{"type": c.Optimizer.Algorithm, "params": paramsObject(c.Optimizer, c.Schedule)},
		"dscc":              own,
	}
	c.addTo(root)
	addSplits(root, c.Splits)
	if c.GlobalLoss {
		own["global_loss"] = true
	}
	if c.Reduction.Predivide != 1 {
		root[keyPredivide] = c.Reduction.Predivide
	}
	if c.Schedule.Kind != program.Constant {
		root["scheduler"] = object{"type": c.Schedule.Kind, "params": scheduleParams(c.Schedule, c.Optimizer.Algorithm)}
	}
	if a := c.AMP; a.Level != strategy.NoLevel {
		own["amp_level"] = a.Level
		own["custom_white_list"], own["custom_black_list"] = append([]string{}, a.White...), append([]string{}, a.Black...)
	}
	if c.FP8 > 0 {
		root["msamp"] = object{"enabled": true, "opt_level": fp8Levels[c.FP8-1]}
	}
	if c.Reproducible.On {
		own["reproducible"], own["reproducible_limit"] = true, c.Reproducible.Limit
	}
	if c.LoRA.Rank > 0 {
		own["lora"] = loraObject(c.LoRA)
	}
	if c.FrozenDType != strategy.FrozenAsRead {
		own["frozen_dtype"] = c.FrozenDType
	}
	if c.Pipeline.Stages > 1 {
		root["pipeline"] = pipelineObject(c.Pipeline)
	}
	if c.Recompute.Blocks {
		own["recompute"] = true
	} else if len(c.Recompute.Modules) > 0 {
		own["recompute"] = c.Recompute.Modules
	}
	var groups []object
	for _, g := range c.Optimizer.Groups {
		groups = append(groups, groupObject(g))
	}
	if groups != nil {
		own["param_groups"] = groups
	}
	return json.Marshal(root)
}

// backendKeys gives the keys of the dscc object that say how replicas are kept together.
func (c Config) backendKeys() object {
	o := object{"collective_timeout": c.Timeout}
	if c.Heartbeat > 0 {
		o["heartbeat_timeout"] = c.Heartbeat
	}
	if c.Backend == TPU {
		o["tpu"] = true
		return o
	}
	o["ddp_backend"], o["bucket_cap_mb"] = cmp.Or(c.Backend, pytorchDDP), float64(c.Reduction.BucketBytes)/mebibyte
	if c.BroadcastBuffers {
		o["broadcast_buffers"] = true
	}
	if c.NodeRanks > 0 {
		o["nprocs_per_node"] = c.NodeRanks
	}
	switch f, s := c.FSDP, c.SlowMo; c.Backend {
	case FullySharded:
		o["sharding_strategy"], o["check_order"], o["no_sync"] = f.Strategy, f.CheckOrder, f.NoSync
		o["wrap"], o["ignored_modules"] = append([]string{}, f.Wrap...), append([]string{}, f.Ignored...)
	case SlowMomentum:
		o["slowmo_momentum"], o["slowmo_lr"], o["slowmo_frequency"] = s.Momentum, s.Rate, s.Period
		if s.Gossip {
			o["slowmo_algorithm"] = sgp
		} else {
			o["slowmo_algorithm"], o["localsgd_frequency"] = localSGD, s.Frequency
		}
	}
	return o
}

func pipelineObject(p strategy.Pipeline) object {
	partition := string(p.Partition)
	if p.Partition == strategy.ByType {
		partition += ":" + p.Pattern
	}
	o := object{"stages": p.Stages, "partition": partition}
	if p.Schedule != "" {
		o["schedule"] = p.Schedule
	}
	if p.Schedule == strategy.Interleaved {
		o["chunks"] = p.Chunks
	}
	return o
}

func fp16Object(precision ir.DType, s program.LossScale) object {
	switch {
	case precision != ir.F16:
		return object{"enabled": false}
	case !s.Dynamic:
		return object{"enabled": true, "loss_scale": s.Initial}
	}
	return object{
		"enabled": true, "loss_scale": 0, "initial_scale_power": math.Ilogb(s.Initial), "loss_scale_window": s.Window,
		"hysteresis": s.Hysteresis, "consecutive_hysteresis": s.Consecutive, "min_loss_scale": s.Min,
	}
}

func (s Sharding) object() object {
	o := object{"stage": s.Stage}
	switch s.Stage {
	case 1, 2:
		o["allgather_bucket_size"] = s.GatherBucket
	case 3:
		o["stage3_prefetch_bucket_size"] = s.PrefetchBucket
		o["stage3_max_live_parameters"] = s.MaxLive
		o["stage3_param_persistence_threshold"] = s.Persist
	}
	return o
}

func groupObject(g strategy.Group) object {
	o := object{"params": g.Params, "lr_scale": g.LRScale}
	if g.WeightDecay != nil {
		o["weight_decay"] = *g.WeightDecay
	}
	return o
}

func paramsObject(o strategy.Optimizer, s program.Schedule) object {
	p := object{"weight_decay": o.WeightDecay}
	if !ownsRate(s.Kind) {
		p["lr"] = s.MaxLR
	}
	if hasBetas(o.Algorithm) {
		p["betas"] = o.Betas
	}
	switch o.Algorithm {
	case strategy.Adam:
		p["eps"], p["bias_correction"], p["adam_w_mode"] = o.Epsilon, o.BiasCorrection, false
	case strategy.AdamW:
		p["eps"], p["bias_correction"] = o.Epsilon, o.BiasCorrection
	case strategy.SGD:
		p["momentum"], p["nesterov"] = o.Momentum, o.Nesterov
	case strategy.Lamb:
		p["eps"], p["eps_inside_sqrt"], p["bias_correction"] = o.Epsilon, o.EpsilonInsideSqrt, o.BiasCorrection
		p["min_coeff"], p["max_coeff"] = o.MinTrust, o.MaxTrust
	case strategy.Adagrad:
		p["eps"], p["initial_accumulator_value"] = o.Epsilon, o.InitialSum
	}
	return p
}

func scheduleParams(s program.Schedule, a strategy.Algorithm) (p object) {
	switch {
	case s.Kind == program.LRRangeTest:
		p = object{
			"lr_range_test_min_lr": s.MinLR, "lr_range_test_step_size": s.Ramp.Steps,
			"lr_range_test_step_rate": s.Ramp.Rate, "lr_range_test_staircase": s.Ramp.Staircase,
		}
	case s.Kind == program.OneCycle:
		p = cycleParams(s, a)
	case s.Kind.IsTorch():
		p = torchParams(s, a)
	default:
		p = warmupParams(s)
	}
	if _, length := splitPath(lengthKey(s.Kind)); length != "" {
		if p[length] = "auto"; s.TotalSteps > 0 {
			p[length] = s.TotalSteps
		}
	}
	return p
}

func warmupParams(s program.Schedule) object {
	p := object{"warmup_num_steps": s.WarmupSteps, "warmup_type": "log"}
	if s.LinearWarmup {
		p["warmup_type"] = "linear"
	}
	if s.Kind == program.WarmupCosineLR {
		p["warmup_min_ratio"], p["cos_min_ratio"] = s.StartRatio, s.EndRatio
	} else {
		p["warmup_min_lr"], p["warmup_max_lr"] = s.MinLR, s.MaxLR
	}
	return p
}

func cycleParams(s program.Schedule, a strategy.Algorithm) object {
	c := s.Cycle
	p := object{
		"cycle_min_lr": s.MinLR, "cycle_max_lr": s.MaxLR, "decay_step_size": c.DecaySteps,
		"cycle_first_step_size": c.Up.Steps, "cycle_first_stair_count": c.Up.Stairs,
		"cycle_second_step_size": c.Down.Steps, "cycle_second_stair_count": c.Down.Stairs,
	}
	if c.DecaySteps > 0 {
		p["decay_lr_rate"] = c.LRDecay
	}
	if hasBetas(a) {
		p["cycle_momentum"] = c.Momentum
	}
	if c.Momentum {
		p["cycle_min_mom"], p["cycle_max_mom"] = c.MinBeta, c.MaxBeta
	}
	if c.Momentum && c.DecaySteps > 0 {
		p["decay_mom_rate"] = c.BetaGrowth
	}
	return p
}
