package driver

import (
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Job is the job that p was compiled for.
func (p *Program) Job() Job { return p.job }

// Name names the model in messages.
func (p *Program) Name() string { return p.source }

// Path is the file or folder that p was loaded from, if there is one.
func (p *Program) Path() string { return p.origin.path }

// Config is the resolved DeepSpeed config.
func (p *Program) Config() config.Config { return p.config }

// Layout is what an engine executes: the memory plan, the routines and the list of kernels.
func (p *Program) Layout() *program.Program { return p.layout }

// Final is the IR after the last pass.
func (p *Program) Final() *ir.Module { return p.final }

// Warn passes a warning or a notice to the job's Warn.
func (p *Program) Warn(message string) { p.job.warn(message) }
