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
	Ranks        int // the world: Pipeline.Stages times Replicas
	NodeRanks    int // the consecutive ranks that form a node, if the strategy tells nodes apart; otherwise 0
	MicroBatch   int
	Accumulation int

	DataParallel
	Reduction Reduction
	Pipeline  Pipeline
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
func (s *Strategy) Replicas() int { return s.Ranks / max(s.Pipeline.Stages, 1) }

// Mesh arranges the ranks. It leaves out the axes of size 1.
func (s *Strategy) Mesh() *ir.Mesh {
	local := cmp.Or(s.NodeRanks, s.Replicas(), 1)
	axes := []ir.MeshAxis{
		{Name: ir.PipelineAxis, Size: s.Pipeline.Stages}, {Name: ir.NodeAxis, Size: s.Replicas() / local}, {Name: ir.DataAxis, Size: local},
	}
	return &ir.Mesh{Axes: slices.DeleteFunc(axes, func(axis ir.MeshAxis) bool { return axis.Size <= 1 })}
}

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
	Modules []string // globs, as in [Units.Wrap]
	Blocks  bool     // every outermost numbered module, such as transformer.h.3
}
