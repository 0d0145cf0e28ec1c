// Package driver takes a model through the passes and code generation, and opens engines on the result.
package driver

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// Program is a compiled training step and the model's weights, which training changes. It gets its machine
// code, which takes LLVM, only when it is first run or saved.
type Program struct {
	job    Job
	source string // names the model in messages
	config config.Config
	layout *program.Program
	final  *ir.Module
	units  codegen.Units
	origin origin
	models []*ir.Module // before any pass, if [Program.widenFor] may need them

	// Verified says in which modes the model has been found to agree with PyTorch's record of it.
	Verified struct{ Training, Evaluation atomic.Bool }

	mu          sync.Mutex // guards the rest
	code        []byte     // a shared object, or PTX
	host        hostCode
	library     *cpu.Library
	retired     []*cpu.Library // which an engine may still be running
	interpreted bool
	weights     heldWeights
	original    map[string]ir.Source // see [Program.originalWeights]
	metadata    map[string]string    // the layout of the table that the weights learnt, if any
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
