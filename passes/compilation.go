package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// compilation is a pass's view of the module: the whole model or one stage of a pipeline, as one entry point sees it.
// It holds nothing that the module does not say, so a pass can start from printed IR.
type compilation struct {
	*Job
	*ir.Module
	*shared
	stage int
	entry string
}

// shared is what all views of a module have in common.
type shared struct {
	root    *ir.Module
	mesh    *ir.Mesh       // the root's, or that of one rank
	stages  []*compilation // nil until the model is cut
	kernels *kernelSet
	parts   []*program.Program // the result of the last pass, one for each stage
}

func newCompilation(m *ir.Module, job *Job) (*compilation, error) {
	mesh := job.Strategy.Mesh()
	switch {
	case m.Mesh != nil && !slices.Equal(m.Mesh.Axes, mesh.Axes):
		return nil, badinput.Errorf("the IR is for the mesh %v, and the job for %v; give the job that it was compiled for", m.Mesh.Axes, mesh.Axes)
	case m.Mesh != nil:
		mesh = m.Mesh
	case mesh.Ranks() > 1:
		m.Mesh = mesh
	}
	c := &compilation{Job: job, Module: m, shared: &shared{root: m, mesh: mesh, kernels: newKernelSet(m)}}
	for _, stage := range m.Stages {
		c.addStage(stage)
	}
	return c, nil
}

func (c *compilation) addStage(m *ir.Module) *compilation {
	stage := &compilation{Job: c.Job, Module: m, shared: c.shared, stage: len(c.stages)}
	c.stages = append(c.stages, stage)
	return stage
}

// staged reports whether the model has been cut into a pipeline.
func (s *shared) staged() bool { return len(s.stages) > 0 }

// run applies a pass to c, or to each of its stages.
func (c *compilation) run(p pass) {
	if !c.staged() {
		p.run(c)
		return
	}
	for _, stage := range c.stages {
		p.run(stage)
	}
}

// entries gives a view for each entry point, the main one first.
func (c *compilation) entries() (views []*compilation) {
	for _, entry := range c.Entries() {
		view := *c
		view.entry, views = entry, append(views, &view)
	}
	return views
}

// eachEntry makes a pass of one that knows of a single entry point.
func eachEntry(run func(*compilation)) func(*compilation) {
	return func(c *compilation) {
		for _, view := range c.entries() {
			run(view)
		}
	}
}

func (c *compilation) isMain() bool { return c.entry == "" }

// These are the module's methods, for the view's entry point.

func (c *compilation) Global(role ir.Role, name string) *ir.Global {
	return c.GlobalOf(c.entry, role, name)
}

func (c *compilation) Declare(role ir.Role, name string, t ir.Type) *ir.Global {
	return c.DeclareIn(c.entry, role, name, t)
}

func (c *compilation) WithRole(role ir.Role) []*ir.Global { return c.WithRoleOf(c.entry, role) }

func (c *compilation) Func(name string) *ir.Func { return c.FuncOf(c.entry, name) }

// extend returns a builder that appends to a function.
func (c *compilation) extend(name string) *ir.Builder {
	f := c.Func(name)
	if f == nil {
		ir.Fail("there is no function @%s", name)
	}
	return &ir.Builder{Module: c.Module, Func: f}
}

// insertAfter adds some functions after another.
func (c *compilation) insertAfter(f *ir.Func, added ...*ir.Func) {
	c.Funcs = slices.Insert(c.Funcs, slices.Index(c.Funcs, f)+1, added...)
}

func (c *compilation) control(name string, dtype ir.DType) *ir.Global {
	return c.Declare(ir.Control, name, ir.TypeOf(dtype))
}

// tally declares a control that accumulates over a step.
func (c *compilation) tally(name string, t ir.Type) *ir.Global {
	g := c.Declare(ir.Control, name, t)
	g.Kind = ir.Tally
	return g
}

// refuse ends the compilation for a reason that the user can fix.
func refuse(format string, args ...any) { ir.Fail("%w", badinput.Errorf(format, args...)) }

// warn speaks for the main entry point alone, since the others would only repeat it.
func (c *compilation) warn(format string, args ...any) {
	if c.Warn != nil && c.isMain() {
		c.Warn(fmt.Sprintf(format, args...))
	}
}
