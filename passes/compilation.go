package passes

import (
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// compilation is what passes work on: the whole model, or one stage of a pipeline.
type compilation struct {
	Job
	*ir.Module
	*shared
	program program.Program
	stage   int
}

// shared is what all stages know.
type shared struct {
	mesh    *ir.Mesh
	stages  []*compilation
	inputs  map[string]*program.Tensor // what is known of each input's data
	ties    map[string][]int           // the stages that hold each parameter that several do
	fp8     map[string]bool            // the parameters that are matmul operands in FP8
	uses    map[string]int             // of each parameter, in a reproducible job
	kernels kernelSet

	recomputedInStages []string // found before the cut, since a glob need not match in every stage
}

func newCompilation(m *ir.Module, job Job) *compilation {
	mesh := job.Config.Mesh()
	if m.Mesh != nil {
		mesh = m.Mesh
	} else if mesh.Ranks() > 1 {
		m.Mesh = mesh
	}
	return &compilation{Job: job, Module: m, shared: &shared{
		mesh:   mesh,
		inputs: map[string]*program.Tensor{}, ties: map[string][]int{}, fp8: map[string]bool{}, uses: map[string]int{},
		kernels: kernelSet{module: m, byText: map[string]*ir.Func{}},
	}}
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

// result is the program, in which stages leave what they have in common to the pipeline.
func (c *compilation) result() *program.Program {
	c.program.Mesh = *c.mesh
	for _, stage := range c.stages {
		c.program.Settings, stage.program.Settings = stage.program.Settings, program.Settings{}
		c.program.Stages = append(c.program.Stages, &stage.program)
	}
	return &c.program
}
