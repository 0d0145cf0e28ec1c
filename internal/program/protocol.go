package program

import (
	"fmt"

	"github.com/dscc-dev/dscc/ir"
)

// Call is something that a user of the engine asks for.
type Call string

// The calls.
const (
	Load           Call = "load" // parameters were written; derive whatever follows from them
	Forward        Call = "forward"
	Evaluate       Call = "evaluate"         // forward, with no dropout, for its outputs and not for a backward pass
	Backward       Call = "backward"         // accumulate gradients and reduce them
	Accumulate     Call = "accumulate"       // likewise, but put off every reduction that can wait
	BackwardNoSync Call = "backward_no_sync" // accumulate gradients on this rank only
	Reduce         Call = "reduce"           // do the reductions that were put off
	Inspect        Call = "inspect"          // compute GradFactor
	Clear          Call = "clear"            // drop the gradients
	CountLabels    Call = "count_labels"     // compute each LabelTotal; see Settings.Counts
	Update         Call = "update"           // apply the optimizer and clear the gradients

	// A pipeline has these in place of single passes. Each runs its routines and then its [PipelineSchedule].
	TrainBatch Call = "train_batch" // forward and backward for a step's micro-batches, putting off every reduction that can wait
	EvalBatch  Call = "eval_batch"
)

// Start is the state of a new engine.
const Start = "unloaded"

// Transition says that a call is legal in a state, what it runs, and what state follows.
// A call with no transition from the current state is an error.
type Transition struct {
	From string   `json:"from"`
	Call Call     `json:"call"`
	Run  []string `json:"run"` // names of routines
	To   string   `json:"to"`
}

// PipelineSchedule is a stage's schedule for the call of the same name.
type PipelineSchedule struct {
	ir.Schedule
	Feeds     string   `json:"feeds"`                // the routine that reads the data, in the stage's last chunk
	AlsoFeeds []string `json:"also_feeds,omitempty"` // those of its earlier chunks
}

// Hook is a routine that runs with some updates.
type Hook struct {
	Routine string `json:"routine"`
	ir.Hook
}

// Control scalars, which are float32 unless marked. A program has only those that it uses.
// See also ir.RandomKey and ir.MicroBatch.
const (
	// The runtime writes this before Forward.
	Samples = ir.Samples // i32: how many rows of the micro-batch are real; the rest is padding

	// The runtime writes this before each call.
	Scale = "loss_scale"

	// The runtime reads these after Forward and Evaluate.
	Loss     = "loss"      // the micro-batch's own mean
	Count    = "count"     // after Evaluate: how many terms that mean has
	Graded   = "graded"    // after Evaluate: how many labels a classifier's accuracy covers
	Correct  = "correct"   // and how many of those it predicted
	BadIndex = "bad_index" // i32: 0, or 1 + the position in Settings.IndexChecks of a check that failed

	// The runtime writes these before Update; see Settings.Scalars.
	LR          = "lr"
	Beta1       = "beta1"
	Beta2       = "beta2"
	Rest1       = "one_minus_beta1" // rounded from float64: 1 - float32(β) would lose digits
	Rest2       = "one_minus_beta2"
	Correction1 = "bias_correction1"
	Correction2 = "bias_correction2"

	// The runtime writes this before Update too.
	RoundingKey = "rounding_key" // i64: the key of the noise with which scaled masters and moments are rounded

	// The runtime reads these after Update.
	StepLoss  = "step_loss"  // the mean over the global batch
	GradNorm  = "grad_norm"  // before clipping
	Skipped   = "skipped"    // bool: no label counted, or the gradient or a buffer was not finite, so nothing changed
	Overflow  = "overflow"   // bool: the gradient was not finite
	BadBuffer = "bad_buffer" // bool: the forward passes made a buffer infinite or NaN

	// And of a classifier, these: Correct and Graded, over the global batch.
	StepCorrect = "step_correct"
	StepGraded  = "step_graded"

	// The runtime reads this after Inspect.
	GradFactor = "grad_factor" // what turns the stored gradients into those of the mean loss
)

// LabelTotal names the control that the runtime reads after CountLabels: one of the micro-batch's counts.
func LabelTotal(count int) string { return fmt.Sprint("label_total.", count) }

// LabelDensity names the control that the runtime writes before Forward: that count for each sample of the step, or else 0.
func LabelDensity(count int) string { return fmt.Sprint("label_density.", count) }
