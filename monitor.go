package dscc

import (
	"fmt"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/tensorboard"
)

// monitor has o's callbacks also write the events that the config's tensorboard key asks for, under
// DeepSpeed's tags and against its count of samples. Call stop when training is over.
func (p *Program) monitor(o *TrainOptions) (stop func()) {
	board := p.config.TensorBoard
	if !board.Enabled {
		return func() {}
	}
	var events *tensorboard.Writer
	stop = func() {
		if events != nil {
			_ = events.Close() // every write has been checked
			events = nil
		}
	}
	onStart, onStep := o.OnStart, o.OnStep
	o.OnStart = func(steps int) (err error) {
		if events, err = tensorboard.Create(filepath.Join(board.OutputPath, board.JobName, ".")); err != nil {
			return badinput.Errorf("tensorboard: %w; choose another tensorboard.output_path", err)
		} else if onStart != nil {
			return onStart(steps)
		}
		return nil
	}
	o.OnStep = func(s Step) error {
		if events != nil {
			if err := events.Write(s.Step*p.layout.Settings.GlobalBatch(), scalarsOf(s)...); err != nil {
				p.job.warn(fmt.Sprintf("tensorboard: %v; training goes on without it", err))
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

func scalarsOf(s Step) (scalars []tensorboard.Scalar) {
	add := func(name string, value float64) {
		scalars = append(scalars, tensorboard.Scalar{Tag: "Train/Samples/" + name, Value: value})
	}
	add("train_loss", s.Loss)
	add("lr", s.LR)
	add("loss_scale", s.LossScale)
	add("samples_per_second", float64(s.Samples)/s.Duration.Seconds())
	if !s.Skipped {
		add("grad_norm", s.GradNorm)
	}
	if s.Eval != nil {
		add("eval_loss", s.Eval.Loss)
	}
	return scalars
}
