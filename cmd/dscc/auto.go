package main

import (
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/plan"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/folder"
)

// compile compiles or opens a model. Under --auto it fits the job to the memory that there is.
func (j *jobFlags) compile(model string) (*driver.Program, error) {
	if !j.auto {
		return driver.Load(model, j.Job)
	} else if folder.Files(model) != nil {
		return nil, badinput.Errorf("%s is compiled for one plan; give --auto the model itself", model)
	}
	return plan.Fit(func(job driver.Job) (*driver.Program, error) { return driver.Load(model, job) }, j.Job)
}

// defaultEpochs is one, but a pretrained model with no config gets up to three of a small data set, where one is too few steps to learn from.
func (j *jobFlags) defaultEpochs(p *driver.Program) int {
	const enoughSteps, mostEpochs = 100, 3
	ids := j.InputShapes[hf.InputIDs]
	if j.Config != "" || !hf.IsModel(j.model) || len(ids) == 0 || p.Config().Schedule.Kind != program.Constant {
		return 1
	}
	settings := p.Settings()
	steps := (ids[0]-1)/settings.GlobalBatch() + 1
	return min((enoughSteps-1)/steps+1, mostEpochs)
}
