// Package config reads a DeepSpeed config file and resolves it to a strategy for the passes.
package config

import (
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// Config is a resolved config: every default is filled in and every rule between keys holds.
type Config struct {
	Ranks        int // the world: Pipeline.Stages times Replicas times Splits.Ranks
	MicroBatch   int
	Accumulation int
	GlobalLoss   bool // the loss is computed over the whole global batch, so that its samples meet

	Precision ir.DType // what matmuls compute in: F32, BF16 or F16
	AMP       strategy.AMP
	LossScale program.LossScale
	GradType  ir.DType // what gradients accumulate in

	FP8          strategy.FP8Level
	Reproducible strategy.Reproducible

	LoRA        strategy.LoRA
	FrozenDType strategy.FrozenDType

	Backend          Backend
	Reduction        strategy.Reduction
	Sharding         Sharding
	Offload          Offload
	FSDP             FSDP            // under the backend FullySharded
	SlowMo           strategy.SlowMo // under the backend SlowMomentum
	NodeRanks        int             // the consecutive ranks that form a node, for SlowMo and HybridShard; otherwise 0
	BroadcastBuffers bool
	Pipeline         strategy.Pipeline
	Splits           strategy.Splits
	Recompute        strategy.Recompute
	Heartbeat        float64 // the most seconds between forward passes; 0 for no limit
	Timeout          float64 // the most seconds that a rank waits for the others; 0 for no limit

	Clip      float64 // the largest gradient norm; 0 turns clipping off
	Optimizer strategy.Optimizer
	Schedule  program.Schedule

	Run
}

// Replicas is the number of copies of the model, which share out each batch.
func (c Config) Replicas() int { return c.Ranks / max(c.Pipeline.Stages, 1) / c.Splits.Ranks() }

// GlobalBatch is the number of samples in one optimizer step.
func (c Config) GlobalBatch() int { return c.Replicas() * c.Accumulation * c.MicroBatch }

// FSDP says how the model is cut into units, and what each unit shards.
type FSDP struct {
	Strategy   Strategy
	Wrap       []string // globs over module paths; each outermost match of one is a unit
	Ignored    []string // likewise; their parameters stay as under DDP
	CheckOrder bool
	NoSync     bool // compile the backward pass that keeps whole gradients
}

// Sharding says which state is cut among the ranks. Its sizes count elements.
type Sharding struct {
	Stage          int // ZeRO's: 1 cuts masters and moments, 2 also gradients, 3 also the weights that the model reads
	GatherBucket   int // stages 1 and 2: the size at which a bucket of updated weights closes
	PrefetchBucket int // stage 3: the most that is gathered ahead of its use
	MaxLive        int // stage 3: the most that is gathered at once, in use or ahead of it
	Persist        int // stage 3: a parameter no larger than this stays whole on every rank
}
