// Package driver takes a model through the passes and code generation, and opens engines on the result.
package driver

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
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

	// These settle what a model leaves open. A job that needs one is refused without it.
	Trainable []string // globs of the tensors to train, where the file cannot tell or marks them as frozen
	Output    string   // the output that is the loss, or that Loss is attached to
	ClassAxis int      // of the logits for cross-entropy: 1, or -1 for the last

	// Outputs names the outputs that Forward computes in training too, for the engine's Output to read.
	Outputs []string

	// Inference compiles only what Evaluate and Predict need: no gradients and no optimizer state.
	// The loss NoLoss implies it.
	Inference bool

	// Lengths are shorter sequences to compile an ONNX model for too. They share one state, and Train
	// runs each step at the shortest that holds its samples without their padding.
	Lengths []int

	Dims        map[string]int      // the values of an ONNX model's symbolic dimensions
	InputShapes map[string]ir.Shape // the data's shapes, which give the dimensions that Dims does not
	TotalSteps  int                 // for a config with "auto" step counts; without it, such a program only plans or infers
	Epochs      int                 // likewise, with the number of samples that InputShapes gives
	MemoryLimit int                 // the most bytes that a rank may use; 0 for no limit

	// AllowMismatch is globs of the tensors in which weights that are loaded may differ from the model. One that only the
	// weights have is ignored, and one that they lack or have in another shape keeps the model's value.
	AllowMismatch []string

	// NoVerify keeps Train, Evaluate, Predict and Save from first comparing an ONNX model with its record; see [Verify].
	NoVerify bool

	Warn      func(message string)            // receives warnings and notices, now and when the program runs
	AfterPass func(pass string, m *ir.Module) // sees the IR as each pass leaves it
}

func (j *Job) warn(message string) {
	if j.Warn != nil {
		j.Warn(message)
	}
}

func (j *Job) configOptions(microBatch int) config.Options {
	o := config.Options{
		Ranks: max(cmp.Or(j.Ranks, launch().Size), 1), Set: j.Set, DefaultMicroBatch: microBatch, Note: j.warn,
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

// Program is a compiled training step and the model's weights, which training changes. It gets its machine
// code, which takes LLVM, only when it is first run or saved.
type Program struct {
	job    Job
	source string // names the model in messages
	config config.Config
	layout *program.Program
	final  *ir.Module
	units  []string // LLVM IR
	origin origin

	verified  atomic.Bool // the model has been compared with its record
	evaluates atomic.Bool // and so has its evaluation

	mu          sync.Mutex // guards the rest
	code        []byte     // a shared object, or PTX
	host        hostCode
	library     *cpu.Library
	interpreted bool
	weights     heldWeights
	metadata    map[string]string // the layout of the table that the weights learnt, if any
}

// Compile compiles a model: a module whose one function is [ir.Model], as package nn builds them.
// Any shorter models are the same one, built for shorter sequences; see [Job.Lengths]. It changes none of them.
func Compile(m *ir.Module, job Job, shorter ...*ir.Module) (*Program, error) {
	return compileModule("the model", m, job, shorter...)
}

func compileModule(source string, m *ir.Module, job Job, shorter ...*ir.Module) (*Program, error) {
	if len(job.Lengths) > 0 {
		return nil, badinput.Errorf("%s has fixed shapes, and --lengths needs an ONNX model with a symbolic one; in Go, give Compile a model for each length", source)
	}
	models := append([]*ir.Module{m}, shorter...)
	for i, model := range models {
		if err := model.Verify(); err != nil {
			return nil, badinput.Errorf("%s: %w", source, err)
		}
		models[i] = model.Clone()
	}
	microBatch := 0
	if inputs := m.WithRole(ir.Input); len(inputs) > 0 && inputs[0].Rank() > 0 {
		microBatch = inputs[0].Shape[0]
		job.nameShape(inputs[0].Name, inputs[0].Shape)
	}
	c, err := config.Load(job.Config, job.configOptions(microBatch))
	if err != nil {
		return nil, err
	}
	return compile(source, models[0], c, job, models[1:]...)
}

// compile turns m, in place, into the final IR.
func compile(source string, m *ir.Module, c config.Config, job Job, shorter ...*ir.Module) (*Program, error) {
	t, err := job.target()
	if err != nil {
		return nil, err
	}
	if err := job.checkDevice(source, t); err != nil {
		return nil, err
	}
	if err := checkNames(m); err != nil {
		return nil, badinput.Errorf("%s: %w", source, err)
	}
	if job.Inference = job.Inference || job.Loss == passes.NoLoss; job.Inference && c.Pipeline.Stages <= 1 {
		c.Accumulation = 1 // only a pipeline gains from taking several micro-batches at once
	}
	passJob := passes.Job{
		Config: c, Target: t, Loss: job.Loss, Freeze: job.Freeze, Outputs: job.Outputs, Warn: job.warn, After: job.AfterPass,
		Inference: job.Inference, Trainable: job.Trainable, Output: job.Output, ClassAxis: job.ClassAxis, LabelShape: job.InputShapes[passes.Labels],
	}
	origin := originOf(m)
	layout, err := passes.Run(m, passJob)
	for i := 0; i < len(shorter) && err == nil; i++ {
		err = passes.AddLength(m, layout, shorter[i], passJob)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	units, host, err := generate(m, t, layout)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	if err := runtime.Validate(layout, m); err != nil {
		return nil, fmt.Errorf("%s: the compiled program cannot run: %w", source, err)
	}
	p := &Program{job: job, source: source, config: c, layout: layout, final: m, units: units, host: host, origin: origin}
	if err := p.checkMemoryLimit(); err != nil {
		return nil, err
	}
	return p, nil
}

func checkNames(m *ir.Module) error {
	for _, g := range m.WithRole(ir.Buffer) {
		if m.Global(ir.Param, g.Name) != nil {
			return fmt.Errorf("%q is both a parameter and a buffer, and a weights file could hold only one; rename the other", g.Name)
		}
	}
	return nil
}

// checkSchedule refuses a schedule with no end, which is good enough for a plan.
func (p *Program) checkSchedule() error {
	if err := p.config.CheckEnd(); err != nil && !p.job.Inference {
		return badinput.Errorf("%s: %w", cmp.Or(p.job.Config, "config"), err)
	}
	return nil
}

// Settings gives the number of ranks, the batch sizes and the schedule.
func (p *Program) Settings() program.Settings { return p.layout.Settings }

// Inputs lists the tensors of one micro-batch.
func (p *Program) Inputs() []program.Tensor { return runtime.Inputs(p.layout.PartOf(0)) }

// Target is the machine that p is compiled for.
func (p *Program) Target() target.Target { return p.layout.Target }
