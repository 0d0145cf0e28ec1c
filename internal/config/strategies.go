package config

import (
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/passes/strategy"
)

// This file is where the names that upstream users know become placements. No pass sees the names.

// Backend is one of fairseq's ways to keep replicas together.
type Backend string

// The backends.
const (
	DDP          Backend = ""           // pytorch_ddp and c10d; ZeRO's too
	LegacyDDP    Backend = "legacy_ddp" // and no_c10d
	TPU          Backend = "tpu"        // one reduction of all gradients
	SlowMomentum Backend = "slow_mo"
	FullySharded Backend = "fully_sharded"
)

var backends = oneOf(pytorchDDP, string(LegacyDDP), string(SlowMomentum), string(FullySharded)).
	alias(pytorchDDP, "c10d").
	alias(string(LegacyDDP), "no_c10d").
	alias(string(SlowMomentum), "slowmo")

// Strategy is FSDP's sharding strategy.
type Strategy string

// The strategies.
const (
	FullShard   Strategy = "FULL_SHARD"
	ShardGradOp Strategy = "SHARD_GRAD_OP"
	NoShard     Strategy = "NO_SHARD"
	HybridShard Strategy = "HYBRID_SHARD"
)

// fsdpStrategies gives each of them the placement of its units.
var fsdpStrategies = []struct {
	name  Strategy
	units strategy.Placement
}{
	{FullShard, strategy.Placement{Shard: strategy.Replicas, Gather: strategy.AtEachUse}},
	{ShardGradOp, strategy.Placement{Shard: strategy.Replicas, Gather: strategy.InForward}},
	{NoShard, strategy.Placement{}},
	{HybridShard, strategy.Placement{Shard: strategy.NodeRanks, Gather: strategy.AtEachUse}},
}

// zeroStages gives each of ZeRO's stages its placement.
var zeroStages = [...]strategy.Placement{
	1: {Shard: strategy.Replicas},
	2: {Shard: strategy.Replicas, Eager: true},
	3: {Shard: strategy.Replicas, Eager: true, Gather: strategy.AtEachUse},
}

func fsdpNames() (names []string) {
	for _, s := range fsdpStrategies {
		names = append(names, string(s.name))
	}
	return names
}

func (f FSDP) placement() (place strategy.Placement) {
	for _, s := range fsdpStrategies {
		if s.name == f.Strategy {
			place = s.units
		}
	}
	place.Eager = !f.NoSync
	return place
}

// Strategy is all of c that passes need.
func (c Config) Strategy() strategy.Strategy {
	return strategy.Strategy{
		Ranks: c.Ranks, NodeRanks: c.NodeRanks, MicroBatch: c.MicroBatch, Accumulation: c.Accumulation, GlobalLoss: c.GlobalLoss,
		DataParallel: c.dataParallelStrategy(), Reduction: c.Reduction, Pipeline: c.Pipeline, Splits: c.Splits, Recompute: c.Recompute,
		// As in DeepSpeed, stage 1 leaves its gradients on the GPU.
		Offload:   strategy.Offload{Optimizer: c.Offload.Optimizer, Gradients: c.Offload.Optimizer && c.Sharding.Stage != 1, Param: c.Offload.Param},
		Precision: c.Precision, AMP: c.AMP, FP8: c.FP8, LossScale: c.LossScale, GradType: c.GradType, Reproducible: c.Reproducible,
		FrozenDType: c.FrozenDType,
		Clip:        c.Clip, Optimizer: c.Optimizer, Schedule: c.Schedule, Heartbeat: c.Heartbeat, Timeout: c.Timeout,
	}
}

func (c Config) dataParallelStrategy() strategy.DataParallel {
	zero := c.Sharding
	d := strategy.DataParallel{Placement: zeroStages[zero.Stage], Persist: zero.Persist, BroadcastBuffers: c.BroadcastBuffers}
	d.Buckets.AfterUpdate = zero.GatherBucket
	if zero.Stage == 3 { // persistent parameters are gathered in one bucket; of the others, two buckets are live at once
		d.Buckets = strategy.Buckets{AfterUpdate: math.MaxInt, Prefetch: min(zero.PrefetchBucket, zero.MaxLive/2)}
	}
	if d.Placement.Eager {
		d.WhyNotNoSync = fmt.Sprintf("ZeRO stage %d, where no rank has room for a whole gradient; use stage 0 or 1, or gradient_accumulation_steps", zero.Stage)
	}
	switch f := c.FSDP; c.Backend {
	case LegacyDDP:
		d.Buckets.InParameterOrder, d.Buckets.NeverOverflow = true, true
	case SlowMomentum:
		d.SlowMo = &c.SlowMo
	case FullySharded:
		d.Units = &strategy.Units{Wrap: f.Wrap, Ignored: f.Ignored, Placement: f.placement(), CheckOrder: f.CheckOrder}
	}
	return d
}
