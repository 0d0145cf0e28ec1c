package train

import (
	"time"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Options says how long to train, in what order, and what to save.
type Options struct {
	driver.RunOptions
	Steps     int // training ends at the earlier of Steps and Epochs; with neither, after one epoch
	Epochs    int
	NoShuffle bool
	DropLast  bool // leave out the samples that do not fill an epoch's last batch

	// EvalData, if not nil, is evaluated before the first step, after every EvalEvery steps or else each epoch, and after the last.
	// With a folder for Checkpoints, the step with the lowest loss gets one, which is kept.
	EvalData  *data.Source
	EvalEvery int
	// EvalOften shortens that default of an epoch to a tenth of the run, as far as evaluation stays a small part of the time.
	EvalOften bool
	// Patience, if not 0, ends training after so many evaluations in a row that set no new lowest loss. However the run then ends,
	// its weights, in Save and in the summary, are the best if a later evaluation was worse.
	Patience int

	Checkpoints Checkpoints
	// Save, if not empty, is where rank 0 writes the final weights, one tensor at a time; of a job with LoRA, only the adapter.
	// For that or a Hugging Face model, a name that does not end in .safetensors gets a folder that PEFT or transformers loads.
	Save string
	// Fallback, if not empty, is a file for final weights that would otherwise be on no disk: there is no Save and no
	// checkpoint, or they could not be written. It replaces nothing, but gets a number if its name is taken.
	Fallback string
	// DiscardWeights leaves the weights out of the summary, so that no rank needs memory for them all.
	// The program reads them back from their file or checkpoint if it is used again.
	DiscardWeights bool
	// AllowDivergence saves the weights however bad they become, in place of failing with [ErrDiverged].
	AllowDivergence bool

	// Stop, once closed in any process, ends training at the end of a step, with the weights intact.
	// Cancelling the context ends it at once, and they are lost.
	Stop <-chan struct{}

	OnResume func(*runtime.Resumed) error // called on rank 0 before OnStart, if there is a checkpoint to go on from
	OnStart  func(steps int) error        // called on rank 0, when everything has been checked and compiled
	OnStep   func(Step) error             // called on rank 0, after each optimizer step; an error ends training
	OnEval   func(Score) error            // called on rank 0 with each evaluation of EvalData, after OnStart or OnStep
}

// Step describes one optimizer step, as rank 0 saw it.
type Step struct {
	runtime.StepResult
	Samples  int           // in the global batch, without padding
	Tokens   int           // in those, if the model is a language model
	Length   int           // that it ran at, if the program has several
	Duration time.Duration // data included
	Eval     *Evaluation   // of Options.EvalData after this step, or nil
}

// Score is the evaluation of the weights that some number of steps left.
type Score struct {
	Step int `json:"step"`
	Evaluation
}

// HeldOut is how a run did on [Options.EvalData].
type HeldOut struct {
	Before     *Score // of the first weights; nil if their loss was not finite
	Best       *Score // of trained weights, since before any resuming; nil if none had a finite loss
	Last       *Score // nil if this run ended before its first
	Checkpoint string // the path of Best's, if there is one
	EndedEarly bool   // Options.Patience ended training
}

// Summary is the outcome of training.
type Summary struct {
	Steps   int  // optimizer steps, from the start of training
	Skipped int  // those that changed nothing
	Stopped bool // Options.Stop ended training early

	Course  Course
	HeldOut *HeldOut // nil without Options.EvalData

	// Weights lacks any [runtime.Engine.LostParameters], and training then also returns an error.
	Weights     driver.Weights
	WeightsStep int // that left them: the last, or under Options.Patience the best

	SHA256     string // of the weights' safetensors file; empty unless they were saved, or the job is reproducible
	Saved      string // the path of that file, if there is one
	Checkpoint string // the path of the last step's, if there is one
}
