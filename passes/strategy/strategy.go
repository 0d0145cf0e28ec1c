// Package strategy says how a model is to be trained, in the terms that passes act on: where state lives, when it
// moves, and in which types. It is resolved once from the config, and knows none of that file's keys or backends.
package strategy

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Strategy is every choice that passes follow. It is a plain value, so a search can enumerate it.
type Strategy struct {
	Ranks        int // the world: Pipeline.Stages times Replicas times Splits.Ranks
	NodeRanks    int // the consecutive ranks that form a node, if the strategy tells nodes apart; otherwise 0
	MicroBatch   int
	Accumulation int
	GlobalLoss   bool // the loss is computed over the whole global batch, so that its samples meet

	DataParallel
	Reduction Reduction
	Pipeline  Pipeline
	Splits    Splits
	Recompute Recompute
	Offload   Offload

	Precision    ir.DType // what matmuls compute in: F32, BF16 or F16
	AMP          AMP
	FP8          FP8Level
	LossScale    program.LossScale
	GradType     ir.DType // what gradients accumulate in
	Reproducible Reproducible

	FrozenDType FrozenDType

	Clip      float64 // the largest gradient norm; 0 turns clipping off
	Optimizer Optimizer
	Schedule  program.Schedule

	Heartbeat float64 // the most seconds between forward passes; 0 for no limit
	Timeout   float64 // the most seconds that a rank waits for the others; 0 for no limit
}

// Replicas is the number of copies of the model, which share out each batch.
func (s *Strategy) Replicas() int { return s.Ranks / max(s.Pipeline.Stages, 1) / s.Splits.Ranks() }

// Mesh arranges the ranks. It leaves out the axes of size 1.
func (s *Strategy) Mesh() *ir.Mesh {
	local, experts := cmp.Or(s.NodeRanks/s.Splits.Ranks(), s.Replicas(), 1), max(s.Splits.Experts, 1)
	axes := []ir.MeshAxis{
		{Name: ir.PipelineAxis, Size: s.Pipeline.Stages}, {Name: ir.NodeAxis, Size: s.Replicas() / local}, {Name: ir.DataAxis, Size: local / experts},
		{Name: ir.ExpertAxis, Size: experts}, {Name: ir.SequenceAxis, Size: s.Splits.Sequence}, {Name: ir.TensorAxis, Size: s.Splits.Tensor},
	}
	return &ir.Mesh{Axes: slices.DeleteFunc(axes, func(axis ir.MeshAxis) bool { return axis.Size <= 1 })}
}

// Splits says how many ranks share out each part of a model. Both 0 and 1 leave that part whole.
type Splits struct {
	Tensor   int // the weights of a replica
	Sequence int // the tokens of a replica
	Experts  int // the experts of a layer; these ranks are replicas, each with its own samples
}

// Ranks is how many consecutive ranks work on one replica's samples in one stage.
func (s Splits) Ranks() int { return max(s.Tensor, 1) * max(s.Sequence, 1) }

// Offload says which state a GPU leaves in host memory. A CPU ignores it.
type Offload struct {
	Optimizer bool // masters and moments, which the host then updates
	Gradients bool // with Optimizer: the reduced gradients too
	Param     bool // the weights that the model reads, between their uses
}

// Pipeline says how the model is cut into stages.
type Pipeline struct {
	Stages    int // 1 for no pipeline
	Partition Partition
	Pattern   string // for ByType: a regular expression, matched in any case
	Schedule  PipelineSchedule
	Chunks    int // for Interleaved: how many parts of the model each stage holds
}

// PipelineSchedule is the order in which the stages run their passes.
type PipelineSchedule string

// The schedules. The zero value means the first.
const (
	OneForwardOneBackward PipelineSchedule = "1f1b"
	Interleaved           PipelineSchedule = "interleaved"
	ZeroBubble            PipelineSchedule = "zero_bubble"
)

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
	Modules []string // globs, as in [Units.Wrap]
	Blocks  bool     // every outermost numbered module, such as transformer.h.3
}
