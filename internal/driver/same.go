package driver

import (
	"fmt"
	"maps"

	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/runtime/data"
)

// same adds to o.Same whatever decides which samples a step takes, and which step is the last.
func (o *TrainOptions) same(digest string) map[string]string {
	if !launch.Several() {
		return o.Same
	}
	same := map[string]string{
		"the data": digest, "--steps": fmt.Sprint(o.Steps), "--epochs": fmt.Sprint(o.Epochs),
		"--no-shuffle": fmt.Sprint(o.NoShuffle), "--drop-last": fmt.Sprint(o.DropLast),
		"--save": fmt.Sprint(o.Save != ""), "--checkpoint-dir": fmt.Sprint(o.Checkpoints.Dir != ""),
		"--checkpoint-every": fmt.Sprint(o.Checkpoints.Every), "--resume": fmt.Sprint(o.Checkpoints.Resume), "DiscardWeights": fmt.Sprint(o.DiscardWeights),
	}
	same["--no-save"], same["--allow-divergence"] = fmt.Sprint(o.Fallback == ""), fmt.Sprint(o.AllowDivergence)
	same["--allow-change"] = fmt.Sprint(o.Checkpoints.AllowChange)
	if o.EvalData != nil {
		same["--eval-data"], same["--eval-every"] = digestOf(o.EvalData), fmt.Sprint(o.EvalEvery)
	}
	maps.Copy(same, o.Same)
	return same
}

// same adds the data to o.Same.
func (o *EvalOptions) same(source *data.Source) RunOptions {
	run := o.RunOptions
	if launch.Several() {
		run.Same = map[string]string{"the data": digestOf(source)}
		maps.Copy(run.Same, o.Same)
	}
	return run
}
