// Package config reads a DeepSpeed config file and resolves it to the choices that passes act on.
package config

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Config is a resolved config: every default is filled in and every rule between keys holds.
type Config struct {
	Ranks        int // the world: Pipeline.Stages times Replicas
	MicroBatch   int
	Accumulation int

	Precision ir.DType // what matmuls compute in: F32, BF16 or F16
	AMP       AMP
	LossScale program.LossScale
	GradType  ir.DType // what gradients accumulate in

	FP8          FP8Level
	Reproducible Reproducible

	Backend          Backend
	Reduction        Reduction
	Sharding         Sharding
	Offload          Offload
	FSDP             FSDP   // under the backend FullySharded
	SlowMo           SlowMo // under the backend SlowMomentum
	NodeRanks        int    // the consecutive ranks that form a node, for SlowMo and HybridShard; otherwise 0
	BroadcastBuffers bool
	Pipeline         Pipeline
	Recompute        Recompute
	Heartbeat        float64 // the most seconds between forward passes; 0 for no limit
	Timeout          float64 // the most seconds that a rank waits for the others; 0 for no limit

	Clip      float64 // the largest gradient norm; 0 turns clipping off
	Optimizer Optimizer
	Schedule  program.Schedule

	Run
}

// Replicas is the number of copies of the model, which share out each batch.
func (c Config) Replicas() int { return c.Ranks / max(c.Pipeline.Stages, 1) }

// Mesh arranges the ranks. It leaves out the axes of size 1.
func (c Config) Mesh() *ir.Mesh {
	local := cmp.Or(c.NodeRanks, c.Replicas(), 1)
	axes := []ir.MeshAxis{{Name: ir.PipelineAxis, Size: c.Pipeline.Stages}, {Name: ir.NodeAxis, Size: c.Replicas() / local}, {Name: ir.DataAxis, Size: local}}
	return &ir.Mesh{Axes: slices.DeleteFunc(axes, func(axis ir.MeshAxis) bool { return axis.Size <= 1 })}
}

// AMP chooses each op's precision from lists, as Paddle does.
type AMP struct {
	Level        Level
	White, Black []string // the user's names of ops to run in 16 bits, and in float32
}

// Level is a way to mix precisions.
type Level string

// The levels.
const (
	NoLevel Level = ""   // 16-bit weights and matmuls, and float32 between them
	O1      Level = "O1" // float32 weights, rounded at each op that runs in 16 bits
	O2      Level = "O2" // 16-bit weights, with float32 masters
)

// FP8Level is MS-AMP's level, from 1 to 3, or 0 for no FP8. It is unrelated to Paddle's.
type FP8Level int

// Backend is one of fairseq's ways to keep replicas together.
type Backend string

// The backends.
const (
	DDP          Backend = ""           // pytorch_ddp and c10d: buckets in the order backward fills them; ZeRO's too
	LegacyDDP    Backend = "legacy_ddp" // and no_c10d: buckets in the order of the parameters, closed before they overflow
	TPU          Backend = "tpu"        // one reduction of all gradients
	SlowMomentum Backend = "slow_mo"
	FullySharded Backend = "fully_sharded"
)

// FSDP says how the model is cut into units, and what each unit shards.
type FSDP struct {
	Strategy   Strategy
	Wrap       []string // globs over module paths; each outermost match of one is a unit
	Ignored    []string // likewise; their parameters stay as under DDP
	CheckOrder bool
	NoSync     bool // compile the backward pass that keeps whole gradients
}

// Strategy is FSDP's sharding strategy.
type Strategy string

// The strategies.
const (
	FullShard   Strategy = "FULL_SHARD"
	ShardGradOp Strategy = "SHARD_GRAD_OP"
	NoShard     Strategy = "NO_SHARD"
	HybridShard Strategy = "HYBRID_SHARD"
)

// SlowMo says how nodes, which each train their own weights, are kept together.
type SlowMo struct {
	Gossip    bool // SGP, and otherwise LocalSGD
	Frequency int  // LocalSGD averages after every so many updates
	Momentum  float64
	Rate      float64
	Period    int // updates between slow steps
}

// Pipeline says how the model is cut into stages.
type Pipeline struct {
	Stages    int // 1 for no pipeline
	Partition Partition
	Pattern   string // for ByType: a regular expression, matched in any case
}

// Partition is what stages are balanced by.
type Partition string

// The partitions.
const (
	ByParameters Partition = "parameters"
	Uniform      Partition = "uniform"
	ByType       Partition = "type"
	ByCost       Partition = "cost"
)

// Recompute names the modules whose activations backward computes again.
type Recompute struct {
	Modules []string // globs, as in FSDP.Wrap
	Blocks  bool     // every outermost numbered module, such as transformer.h.3
}

// Reduction says how gradients are summed over ranks.
type Reduction struct {
	Wire        ir.DType // the type they travel and are added in
	Predivide   float64  // each rank's is divided by this before the sum; the rest of the averaging follows it
	BucketBytes int      // a bucket closes on reaching this size, in the wire type
}

// Sharding says which state is cut among the ranks. Its sizes count elements.
type Sharding struct {
	Stage          int // ZeRO's: 1 cuts masters and moments, 2 also gradients, 3 also the weights that the model reads
	GatherBucket   int // stages 1 and 2: the size at which a bucket of updated weights closes
	PrefetchBucket int // stage 3: the most that is gathered ahead of its use
	MaxLive        int // stage 3: the most that is gathered at once, in use or ahead of it
	Persist        int // stage 3: a parameter no larger than this stays whole on every rank
}

// Algorithm is an update rule.
type Algorithm string

// The update rules. DeepSpeed's "Adam" is AdamW unless its adam_w_mode is false.
const (
	Adam    Algorithm = "Adam"  // weight decay is added to the gradient
	AdamW   Algorithm = "AdamW" // weight decay is applied to the weight
	SGD     Algorithm = "SGD"
	Lion    Algorithm = "Lion"
	Lamb    Algorithm = "Lamb"
	Adagrad Algorithm = "Adagrad"
)

// Optimizer holds an update rule and its constants. The learning rate is in [Config.Schedule].
type Optimizer struct {
	Algorithm   Algorithm
	WeightDecay float64
	NoDecay     bool    // parameters with fewer than two axes, which are biases and norms, do not decay
	Groups      []Group // a parameter belongs to the first that matches it

	Betas          [2]float64 // Adam, AdamW, Lion, Lamb
	Epsilon        float64    // Adam, AdamW, Lamb, Adagrad
	BiasCorrection bool       // Adam, AdamW, Lamb

	Momentum float64 // SGD
	Nesterov bool

	MinTrust, MaxTrust float64 // Lamb: bounds on the ratio of a weight's norm to its update's
	EpsilonInsideSqrt  bool

	InitialSum float64 // Adagrad: what the sum of squares starts from
}

// Group is some parameters with their own settings.
type Group struct {
	Params      []string // globs over parameter names
	WeightDecay *float64 // nil for what the parameter would have outside the group
	LRScale     float64  // times the schedule's rate
}
