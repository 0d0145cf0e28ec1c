package train

import (
	"fmt"
	"maps"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/runtime/data"
)

// same adds to o.Same whatever decides which samples a step takes, and which step is the last.
func (o *Options) same(digest string) map[string]string {
	if !launch.Several() {
		return o.Same
	}
	values := map[option.Name]any{
		option.Steps: o.Steps, option.Epochs: o.Epochs, option.NoShuffle: o.NoShuffle, option.DropLast: o.DropLast,
		option.Save: o.Save != "", option.NoSave: o.Fallback == "", option.AllowDivergence: o.AllowDivergence,
		option.CheckpointDir: o.Checkpoints.Dir != "", option.CheckpointEvery: o.Checkpoints.Every,
		option.Resume: o.Checkpoints.Resume, option.AllowChange: o.Checkpoints.AllowChange,
	}
	if o.EvalData != nil {
		values[option.EvalData], values[option.EvalEvery] = digestOf(o.EvalData), o.EvalEvery
		values[option.Patience] = o.Patience
	}
	same := map[string]string{"the data": digest, "DiscardWeights": fmt.Sprint(o.DiscardWeights)}
	for name, value := range values {
		same[name.String()] = fmt.Sprint(value)
	}
	maps.Copy(same, o.Same)
	return same
}

// same adds the data to o.Same.
func (o *EvalOptions) same(source *data.Source) driver.RunOptions {
	run := o.RunOptions
	if launch.Several() {
		run.Same = map[string]string{"the data": digestOf(source)}
		maps.Copy(run.Same, o.Same)
	}
	return run
}
