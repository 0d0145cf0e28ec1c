package driver

import "github.com/dscc-dev/dscc/internal/frontend"

// suit fills in what the job leaves open and the model can tell.
func (j *Job) suit(frontend.Model) {}
