// Package config reads a DeepSpeed config file and resolves it to the choices that passes act on.
package config

import (
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// Config is a resolved config: every default is filled in and every rule between keys holds.
type Config struct {
	Ranks        int
	MicroBatch   int
	Accumulation int

	Precision   ir.DType // what matmuls compute in: F32 or BF16
	Clip        float64  // the largest gradient norm; 0 turns clipping off
	BucketBytes int      // a bucket of gradients closes when it reaches this size

	Optimizer Optimizer
	Schedule  program.Schedule
}

// Algorithm is an update rule.
type Algorithm string

// The update rules. DeepSpeed's "Adam" is AdamW unless its adam_w_mode is false.
const (
	Adam  Algorithm = "Adam"  // weight decay is added to the gradient
	AdamW Algorithm = "AdamW" // weight decay is applied to the weight
	SGD   Algorithm = "SGD"
)

// Optimizer holds an update rule and its constants. The learning rate is in [Config.Schedule].
type Optimizer struct {
	Algorithm   Algorithm
	WeightDecay float64

	Betas          [2]float64
	Epsilon        float64
	BiasCorrection bool

	Momentum float64
	Nesterov bool
}
