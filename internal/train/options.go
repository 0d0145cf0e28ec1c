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

	// EvalData, if not nil, is evaluated after every EvalEvery steps, or else each epoch, and after the last step.
	EvalData  *data.Source
	EvalEvery int

	Checkpoints Checkpoints
	// Save, if not empty, is a file for rank 0 to write the final weights to, one tensor at a time.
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
}

// Step describes one optimizer step, as rank 0 saw it.
type Step struct {
	runtime.StepResult
	Samples  int           // in the global batch, without padding
	Length   int           // that it ran at, if the program has several
	Duration time.Duration // data included
	Eval     *Evaluation   // of Options.EvalData after this step, or nil
}

// Summary is the outcome of training.
type Summary struct {
	Steps   int  // optimizer steps, from the start of training
	Skipped int  // those that changed nothing
	Stopped bool // Options.Stop ended training early
	// Weights lacks any [runtime.Engine.LostParameters], and training then also returns an error.
	Weights driver.Weights

	SHA256     string // of the weights' safetensors file; empty unless they were saved, or the job is reproducible
	Saved      string // the path of that file, if there is one
	Checkpoint string // the path of the last step's, if there is one
}
