package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// rankTrainer is one rank's part of a run.
type rankTrainer struct {
	*trainer
	engine     *runtime.Engine
	saver      *driver.Saver // the trainer's, as resuming leaves it
	seed       uint64
	next       int // the batch of the data to train on, counted over all epochs
	loader     *data.Loader
	prefetch   *prefetcher
	batch      int // the one that was read last
	length     int // its sequence length, if the program has several
	guard      guard
	overflows  int    // steps with a gradient that was not finite, since the last update
	last       int    // the step that training ends with
	saved      int    // the step of the newest checkpoint
	checkpoint string // and its path
	unsaved    bool   // the last checkpoint that was due could not be written

	course   course
	standing standing
	latest   *Score // this run's last on held-out data
	stashed  int    // the step whose weights the engine has a copy of
	early    bool   // Patience has moved the last step
}

func (r *rankTrainer) leads() bool { return r.engine.Rank() == 0 }

func (r *rankTrainer) notify(format string, args ...any) {
	if r.leads() {
		r.warn(fmt.Sprintf(format, args...))
	}
}

func (t *trainer) runRank(ctx context.Context, engine *runtime.Engine) error {
	r := &rankTrainer{trainer: t, engine: engine, saver: t.saver, seed: t.Seed, prefetch: newPrefetcher(t.source)}
	if err := r.checkShared(ctx); err != nil {
		return err
	}
	earlier, err := r.resume(ctx)
	if err != nil {
		return err
	}
	if r.loader, err = t.newLoader(engine.Replica(), r.seed); err != nil {
		return err
	}
	if err := r.checkColumnOrder(ctx); err != nil {
		return err
	}
	r.last = t.lastStep(r.next - engine.Progress().Steps)
	if err := r.startGuard(ctx, earlier); err != nil {
		return err
	}
	if r.leads() && t.OnStart != nil {
		if err := t.OnStart(r.last); err != nil {
			return err
		}
	}
	if err = r.startHeldOut(ctx); err == nil {
		err = r.takeSteps(ctx)
	}
	return r.finish(ctx, err)
}

func (r *rankTrainer) takeSteps(ctx context.Context) error {
	for first := true; r.engine.Progress().Steps < r.last; first = false {
		start := time.Now()
		changed := r.read(r.next)
		if ends, err := r.engine.Any(ctx, changed != nil || !first && r.stopping()); err != nil {
			return err
		} else if ends {
			return r.prefetch.agree(ctx, r.engine, changed)
		}
		if err := r.step(ctx, start); err != nil {
			return err
		}
	}
	return nil
}

// read makes one of the data's batches ready in the prefetcher.
func (r *rankTrainer) read(batch int) error {
	return r.prefetch.read(r.engine, func() runtime.Batches {
		r.batch, r.length = batch, r.loader.FitLength(r.engine, batch)
		return r.loader.Batches(batch)
	})
}

// step reports before it saves, so that a log is never behind a checkpoint.
func (r *rankTrainer) step(ctx context.Context, start time.Time) error {
	if err := r.engine.CountLabels(ctx, r.prefetch.batches); err != nil {
		return r.locate(err, r.engine.Progress().Steps+1)
	}
	result, err := r.engine.TrainBatch(ctx, r.prefetch.batches)
	if errors.Is(err, runtime.ErrNoProgress) {
		err = shared{err}
	} else if err != nil {
		return r.locate(err, r.engine.Progress().Steps+1)
	}
	step := Step{StepResult: result, Samples: r.samples(r.next), Tokens: r.tokens(r.next), Length: r.length, Duration: time.Since(start)}
	r.course.add(&step)
	if r.next++; result.Overflow {
		r.overflows++
	} else if !result.Skipped {
		r.overflows = 0
	}
	var score *Score
	if err == nil {
		if score, err = r.evaluateIfDue(ctx, result.Step); score != nil {
			step.Eval = new(score.Evaluation)
		}
	}
	if r.leads() && r.OnStep != nil {
		if own := r.OnStep(step); own != nil {
			return own
		}
	}
	if own := r.announce(score); own != nil {
		return own
	}
	if err == nil {
		err = r.watch(ctx, result)
	}
	if err != nil || result.Step == r.last {
		return err
	}
	if err := r.saveIfDue(ctx, result.Step); err != nil {
		return err
	}
	return r.stashIfBest(ctx, result.Step)
}

func (t *trainer) stopping() bool {
	select {
	case <-t.Stop:
		return true
	default:
		return false
	}
}

// locate adds the position in the data to an error that this rank's share of a step's batch caused.
func (r *rankTrainer) locate(err error, step int) error {
	if !errors.Is(err, badinput.Err) || errors.Is(err, collective.ErrAborted) {
		return err
	}
	s, order := &r.settings, ""
	first := r.batch%r.perEpoch*s.GlobalBatch() + (r.engine.Replica()*s.Accumulation+r.prefetch.micro)*s.MicroBatch
	if !r.NoShuffle {
		order = fmt.Sprintf(" in shuffled order (%v gives their places in the file)", option.NoShuffle)
	}
	return fmt.Errorf("step %d, samples %d to %d%s: %w", step, first, first+s.MicroBatch-1, order, err)
}

// tokens counts those of the batch that was read last, or is 0 unless the model is a language model.
func (r *rankTrainer) tokens(batch int) int {
	if r.settings.Tokens == 0 {
		return 0
	}
	return cmp.Or(r.loader.Tokens(batch), r.samples(batch)*min(r.settings.Tokens, cmp.Or(r.length, r.settings.Tokens)))
}

// samples is the size of a step's global batch, which may be short at the end of an epoch.
func (t *trainer) samples(step int) int {
	size := t.settings.GlobalBatch()
	return min(size, t.set.Len()-step%t.perEpoch*size)
}
