package train

import (
	"fmt"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/train/tensorboard"
	"github.com/dscc-dev/dscc/runtime"
)

// tensorBoardDir is the folder that [Train] writes event files to, or "" if the config asks for none.
func tensorBoardDir(p *driver.Program) string {
	if board := p.Config().TensorBoard; board.Enabled {
		return filepath.Join(board.OutputPath, board.JobName, ".")
	}
	return ""
}

// monitor has o's callbacks also write the events that the config's tensorboard key asks for, under
// DeepSpeed's tags and against its count of samples. Call stop when training is over.
func monitor(p *driver.Program, o *Options) (stop func()) {
	dir := tensorBoardDir(p)
	if dir == "" {
		return func() {}
	}
	var events *tensorboard.Writer
	stop = func() {
		if events != nil {
			_ = events.Close() // every write has been checked
			events = nil
		}
	}
	onResume, onStart, onStep, resumed := o.OnResume, o.OnStart, o.OnStep, false
	o.OnResume = func(from *runtime.Resumed) error {
		if resumed = true; onResume != nil {
			return onResume(from)
		}
		return nil
	}
	o.OnStart = func(steps int) (err error) {
		if !resumed {
			var earlier string
			if earlier, err = tensorboard.SetAside(dir); earlier != "" {
				p.Warn("the earlier run's TensorBoard curves are now in " + earlier)
			}
		}
		if err == nil {
			events, err = tensorboard.Create(dir)
		}
		if err != nil {
			return badinput.Errorf("tensorboard: %w; choose another tensorboard.output_path", err)
		} else if onStart != nil {
			return onStart(steps)
		}
		return nil
	}
	o.OnStep = func(s Step) error {
		if events != nil {
			if err := events.Write(s.Step*p.Layout().Settings.GlobalBatch(), scalarsOf(s)...); err != nil {
				p.Warn(fmt.Sprintf("tensorboard: %v; training goes on without it", err))
				stop()
			}
		}
		if onStep != nil {
			return onStep(s)
		}
		return nil
	}
	return stop
}

func scalar(name string, value float64) tensorboard.Scalar {
	return tensorboard.Scalar{Tag: "Train/Samples/" + name, Value: value}
}

func scalarsOf(s Step) []tensorboard.Scalar {
	scalars := append(lossScalars("train", s.Loss, s.Metrics),
		scalar("lr", s.LR), scalar("loss_scale", s.LossScale), scalar("samples_per_second", float64(s.Samples)/s.Duration.Seconds()))
	if !s.Skipped {
		scalars = append(scalars, scalar("grad_norm", s.GradNorm))
	}
	if s.Eval != nil {
		scalars = append(scalars, lossScalars("eval", s.Eval.Loss, s.Eval.Metrics)...)
	}
	return scalars
}

// lossScalars is a loss and its metrics, on the data that a prefix names.
func lossScalars(prefix string, loss float64, m runtime.Metrics) []tensorboard.Scalar {
	scalars := []tensorboard.Scalar{scalar(prefix+"_loss", loss)}
	if m.Graded > 0 {
		scalars = append(scalars, scalar(prefix+"_accuracy", m.Accuracy))
	}
	if m.Perplexity > 0 {
		scalars = append(scalars, scalar(prefix+"_perplexity", m.Perplexity))
	}
	return scalars
}
