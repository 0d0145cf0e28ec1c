package driver

import (
	"cmp"
	"maps"

	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/frontend"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime/data"
)

// suit fills in what the job leaves open and the model can tell.
func (j *Job) suit(model frontend.Model) {
	pretrained, ok := model.(frontend.Pretrained)
	if !ok {
		return
	}
	j.Loss = cmp.Or(j.Loss, j.lossOf(pretrained))
	j.defaults = j.fineTuning(pretrained)
	if len(j.InputShapes[data.Unnamed]) == 1 && j.Dims[hf.Sequence] == 0 { // a stream of tokens has no length of its own
		dims := map[string]int{hf.Sequence: pretrained.DefaultLength()}
		maps.Copy(dims, j.Dims)
		j.Dims = dims
	}
}

// lossOf is the loss that transformers attaches to the model's head.
func (j *Job) lossOf(model frontend.Pretrained) passes.Loss {
	switch {
	case j.Classes != nil:
		return passes.CrossEntropy
	case model.Task() == hf.CausalLM:
		return passes.CausalLM
	case model.Task() == hf.Embedding:
		return passes.LossInGraph // there is none, and the passes will ask for one
	case model.ProblemType() == hf.Regression:
		return passes.MSE
	case model.ProblemType() == hf.MultiLabel:
		return passes.BCE
	}
	return passes.CrossEntropy
}

// fineTuning has rates far below those for new weights, which would undo the pretraining. An adapter's is about ten times the model's.
func (j *Job) fineTuning(model frontend.Pretrained) config.Defaults {
	d := config.Defaults{Set: []string{"optimizer.params.weight_decay=0", "gradient_clipping=1"}, LR: 2e-5, LoRALR: 3e-4}
	if j.Adapter != "" {
		d.LR = d.LoRALR
	} else if model.IsEncoder() {
		d.LR = 5e-5
	}
	return d
}
