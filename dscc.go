// Package dscc compiles a whole training step ahead of time, and runs it across ranks.
//
// [Load] takes a file and [Compile] takes a model built in Go; both give a [Program]. Then
// [Program.Train] trains it on a data set, [Program.Run] hands each rank's engine to a loop of your
// own, [Program.Plan] shows what it would use, and [Program.Save] writes a folder that runs where there is no LLVM.
//
// The structs of options and results are aliases. Each one's comment names its main fields and links to its
// definition, which documents them all. In a terminal, follow the link with go doc, as in
//
//	go doc github.com/dscc-dev/dscc/internal/driver.Job
package dscc

import (
	"context"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Job is everything but the model that decides what is compiled. Its zero value is AdamW in float32 on one rank of
// this machine, for a model whose first output is its loss. [driver.Job] documents the fields:
//   - Config and Set give the DeepSpeed config, LR and BatchSize override it, and Ranks is the world size.
//   - Loss, Output and ClassAxis choose the loss, and Freeze, TrainOnly and Trainable the parameters to train.
//   - Dims, InputShapes and Lengths fix a model's symbolic dimensions.
//   - Device, Target and MemoryLimit describe the machine.
//   - Inference leaves training out, and Outputs keeps outputs in it.
//   - TotalSteps and Epochs give the length of a schedule whose config says "auto".
//   - AllowMismatch and NoVerify relax the checks of weights and of the model.
//   - Warn receives warnings, and AfterPass the IR after each pass.
type Job = driver.Job

// Device is the kind of processor that a job computes on.
type Device = driver.Device

// The devices. With none named, a job's target or its folder decides, and otherwise it is the CPU.
const (
	CPU       Device = driver.CPU
	CUDA      Device = driver.CUDA      // NVIDIA GPUs, in a binary that is built with the cuda tag
	AnyDevice Device = driver.AnyDevice // as with none named, except that a model gets this machine's GPUs if it can
)

// Program is a compiled training step and the model's weights, which training changes. It gets its machine
// code, which takes LLVM, only when it is first run or saved.
type Program struct{ compiled *driver.Program }

// Load compiles an ONNX file or a file of IR text, or opens a folder that [Program.Save] wrote.
// For a folder, whatever the job sets must agree with the job that was compiled.
func Load(path string, job Job) (*Program, error) { return wrap(driver.Load(path, job)) }

// Compile compiles a module whose one function is [ir.Model], as package nn builds them. Any shorter modules are the
// same model, built for shorter sequences, which is what Job.Lengths does for an ONNX file. It changes none of them.
func Compile(m *ir.Module, job Job, shorter ...*ir.Module) (*Program, error) {
	return wrap(driver.Compile(m, job, shorter...))
}

func wrap(compiled *driver.Program, err error) (*Program, error) {
	if err != nil {
		return nil, err
	}
	return &Program{compiled}, nil
}

// Settings is what the config resolved to: Ranks, MicroBatch, Accumulation, the learning rate's Schedule and more.
// [program.Settings] documents the fields.
type Settings = program.Settings

// Settings gives the number of ranks, the batch sizes and the schedule.
func (p *Program) Settings() Settings { return p.compiled.Settings() }

// Inputs lists the tensors of one micro-batch.
func (p *Program) Inputs() []runtime.Input { return p.compiled.Inputs() }

// Save writes p as a folder, whole or not at all. [Load] opens it, and it runs without LLVM.
// It replaces an empty folder, or a compiled one that holds nothing else.
func (p *Program) Save(ctx context.Context, dir string) error {
	return parity.Save(ctx, p.compiled, dir)
}

// Tune times other schedules for p's large kernels on this machine's CPU or GPU, and keeps the fastest. No result changes.
// It must come before p is first run or saved. The winners are cached, so tuning the same kernels again is quick.
// A schedule that faults or hangs on a GPU is an error, after which this process cannot use that GPU.
func (p *Program) Tune(ctx context.Context) error {
	_, err := p.compiled.Tune(ctx, nil)
	return err
}

// Close unloads the program's code. Its engines must be closed first.
func (p *Program) Close() error { return p.compiled.Close() }
