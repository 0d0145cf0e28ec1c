package driver

import (
	"cmp"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// ErrBadInput matches, under [errors.Is], every error that a change to a file or an option would fix.
var ErrBadInput = badinput.Err

// Job is everything but the model that decides what is compiled. Its zero value is AdamW in float32
// on one rank of this machine, for a model whose first output is its loss.
type Job struct {
	Config string      // the path of a DeepSpeed config
	Set    []string    // KEY=VALUE, for dotted config keys
	Ranks  int         // the world size; under a launcher, its own by default
	Loss   passes.Loss // attached to the model's output
	Freeze []string    // globs of the parameters not to train
	Target string      // a name that [target.Parse] reads
	Device Device      // chooses a target that suits this machine, where Target is empty

	// Unless they are 0, these set optimizer.params.lr and train_batch_size. Keys of Config's file that would contradict them
	// give way: a scheduler's own rates, the accumulation, and if need be the micro-batch.
	LR        float64
	BatchSize int

	TrainOnly []string // globs of the only parameters to train
	Adapter   string   // the folder of a PEFT adapter to start from, or to run with
	Classes   []string // the names of a classifier's classes; a Hugging Face encoder gets a head for them

	// These settle what a model leaves open. A job that needs one is refused without it.
	Trainable []string // globs of the tensors to train, where the file cannot tell or marks them as frozen
	Output    string   // the output that is the loss, or that Loss is attached to
	ClassAxis int      // of the logits for cross-entropy: 1, or -1 for the last

	// Outputs names the outputs that Forward computes in training too, for the engine's Output to read.
	Outputs []string

	// Inference compiles only what Evaluate and Predict need: no gradients and no optimizer state.
	// The loss NoLoss implies it.
	Inference bool

	// LossOnly says that evaluation is wanted only for its loss. It then keeps no logits over 1,024 classes or more,
	// unless Outputs names them, which can save more memory than training takes.
	LossOnly bool

	// Lengths are shorter sequences to compile an ONNX model for too. They share one state, and Train
	// runs each step at the shortest that holds its samples without their padding.
	Lengths []int
	// DataLengths are those of a Source of text. They stand in for Lengths in a Hugging Face model, unless it is a pipeline.
	DataLengths []int

	Dims        map[string]int      // the values of an ONNX model's symbolic dimensions
	InputShapes map[string]ir.Shape // the data's shapes, which give the dimensions that Dims does not
	TotalSteps  int                 // for a config with "auto" step counts; without it, such a program only plans or infers
	Epochs      int                 // likewise, with the number of samples that InputShapes gives
	MemoryLimit int                 // the most bytes that a rank may use; 0 for no limit

	// AllowMismatch is globs of the tensors in which weights that are loaded may differ from the model. One that only the
	// weights have is ignored, and one that they lack or have in another shape keeps the model's value.
	AllowMismatch []string

	// NoVerify keeps Train, Evaluate, Predict and Save from first comparing an ONNX model with the record that PyTorch left beside it.
	NoVerify bool

	Warn      func(message string)            // receives warnings and notices, now and when the program runs
	AfterPass func(pass string, m *ir.Module) // sees the IR as each pass leaves it

	adapter  *passes.Adapter // Adapter, or the config's new one, as it fits the model
	defaults config.Defaults // the model's own
}

func (j *Job) warn(message string) {
	if j.Warn != nil {
		j.Warn(message)
	}
}

func (j *Job) configOptions(microBatch int) config.Options {
	o := config.Options{
		Ranks: max(cmp.Or(j.Ranks, launch.Size()), 1), Set: j.Set, LR: j.LR, BatchSize: j.BatchSize, Defaults: j.defaults, DefaultMicroBatch: microBatch, Note: j.warn,
		TotalSteps: j.TotalSteps, Epochs: j.Epochs, OpenEnded: true,
	}
	for _, shape := range j.InputShapes {
		if len(shape) > 0 {
			o.Samples = max(o.Samples, shape[0])
		}
	}
	return o
}

func (j *Job) target() (target.Target, error) {
	if j.Target == "" {
		return j.deviceTarget()
	}
	t, err := target.Parse(j.Target)
	if err != nil {
		return t, badinput.Errorf("%w", err)
	}
	return t, nil
}

// BuildOptions is what a front end needs to know of the job.
func (j *Job) BuildOptions(microBatch int) frontend.Options {
	return frontend.Options{
		MicroBatch: microBatch, Dims: j.Dims, InputShapes: j.InputShapes, Lengths: j.Lengths,
		Freeze: j.Freeze, Trainable: j.Trainable, Inference: j.Inference, Classes: j.Classes, Supplied: slices.Sorted(maps.Keys(j.InputShapes)), Warn: j.warn,
	}
}

// nameShape gives the shape of data that has no name to the model's first input, whose extents are 0
// where they are symbolic. A stream of tokens is cut into samples of that input's length.
func (j *Job) nameShape(input string, extents ir.Shape) {
	shape, ok := j.InputShapes[data.Unnamed]
	if !ok {
		return
	}
	j.InputShapes = maps.Clone(j.InputShapes)
	delete(j.InputShapes, data.Unnamed)
	if len(shape) != 1 || len(extents) != 2 {
		j.InputShapes[input] = shape
	} else if length := extents[1]; length > 0 {
		j.InputShapes[input] = ir.Shape{shape[0] / length, length}
	}
}
