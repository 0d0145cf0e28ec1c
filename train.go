package dscc

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// TrainOptions says how long to train, in what order, and whom to tell.
type TrainOptions struct {
	RunOptions
	Steps     int // training ends at the earlier of Steps and Epochs; with neither, after one epoch
	Epochs    int
	NoShuffle bool
	DropLast  bool // leave out the samples that do not fill an epoch's last batch

	// EvalData, if not nil, is evaluated after every EvalEvery steps, or else each epoch, and after the last step.
	EvalData  *data.Source
	EvalEvery int

	// Stop, once closed in any process, ends training at the end of a step, with the weights intact.
	// Cancelling the context ends it at once, and they are lost.
	Stop <-chan struct{}

	OnStart func(steps int) error // called on rank 0, when everything has been checked and compiled
	OnStep  func(Step) error      // called on rank 0, after each optimizer step; an error ends training
}

// Step describes one optimizer step, as rank 0 saw it.
type Step struct {
	runtime.StepResult
	Samples  int           // in the global batch, without padding
	Duration time.Duration // data included
	Eval     *Evaluation   // of TrainOptions.EvalData after this step, or nil
}

// Summary is the outcome of training.
type Summary struct {
	Steps   int  // optimizer steps taken
	Skipped int  // those that changed nothing
	Stopped bool // TrainOptions.Stop ended training early
	Weights Weights
}

// Train trains on a data set, on the ranks that [Program.Run] gives this process. The program's own weights stay as they were.
func (p *Program) Train(ctx context.Context, source *data.Source, o TrainOptions) (*Summary, error) {
	if o.Steps < 0 || o.Epochs < 0 {
		return nil, badinput.Errorf("the numbers of steps and epochs are %d and %d; neither may be negative", o.Steps, o.Epochs)
	}
	if err := p.checkTrains(); err != nil {
		return nil, err
	}
	if _, err := p.initialState(); err != nil {
		return nil, err
	}
	set, err := source.Bind(p.Inputs())
	if err != nil {
		return nil, err
	}
	if unused := set.Unused(); len(unused) > 0 {
		p.job.warn("no input of the model reads the data's " + someOf(unused))
	}
	t := &trainer{TrainOptions: o, settings: p.Settings(), set: set, summary: Summary{Weights: Weights{}}}
	loader, err := t.loader(0)
	if err != nil {
		return nil, err
	}
	t.perEpoch = loader.StepsPerEpoch()
	t.total = t.totalSteps()
	if t.heldOut, err = p.newHeldOut(&o, t.perEpoch, t.total); err != nil {
		return nil, err
	}
	if left := set.Len() % t.settings.GlobalBatch(); left > 0 && !o.DropLast && !t.settings.Padding && t.total >= t.perEpoch {
		p.job.warn(fmt.Sprintf("each epoch drops %d of the %d samples: they do not fill a batch of %d, and a loss inside the model cannot ignore padding",
			left, set.Len(), t.settings.GlobalBatch()))
	}
	o.Same = o.same(source)
	if err := p.Run(ctx, o.RunOptions, t.runRank); err != nil {
		return nil, err
	}
	if t.summary.Skipped == t.summary.Steps {
		return nil, runtime.NoProgress(t.summary.Steps)
	}
	t.summary.Stopped = t.summary.Steps < t.total
	return &t.summary, nil
}

// trainer is what the ranks of one run share.
type trainer struct {
	TrainOptions
	settings program.Settings
	set      *data.Set
	heldOut  *heldOut
	perEpoch int
	total    int
	summary  Summary // written by this process's first rank alone
}

func (t *trainer) loader(rank int) (*data.Loader, error) {
	return t.set.Loader(t.settings, rank, data.Order{Shuffle: !t.NoShuffle, Seed: t.Seed, DropLast: t.DropLast || !t.settings.Padding})
}

func (t *trainer) totalSteps() int {
	byEpochs := min(max(t.Epochs, 1), math.MaxInt/t.perEpoch) * t.perEpoch
	if t.Steps > 0 && (t.Epochs == 0 || t.Steps < byEpochs) {
		return t.Steps
	}
	return byEpochs
}

func (t *trainer) runRank(ctx context.Context, engine *runtime.Engine) error {
	loader, err := t.loader(engine.Replica())
	if err != nil {
		return err
	}
	leads, first, batch := engine.Rank() == 0, engine.Rank() == Rank(), &cursor{loader: loader}
	batches := batch.at
	if leads && t.OnStart != nil {
		if err := t.OnStart(t.total); err != nil {
			return err
		}
	}
	for stop := false; !stop && batch.step < t.total; batch.step++ {
		start := time.Now()
		result, err := engine.TrainBatch(ctx, batches)
		err = t.locate(err, engine.Replica(), batch)
		step := Step{StepResult: result, Samples: t.samples(batch.step), Duration: time.Since(start)}
		if err == nil {
			step.Eval, err = t.heldOut.after(ctx, engine, result.Step)
		}
		if first && result.Boundary {
			err = errors.Join(err, t.report(leads, step))
		}
		if err == nil {
			stop, err = engine.Any(ctx, t.stopping())
		}
		if err != nil {
			return err
		}
	}
	return t.collectWeights(ctx, engine)
}

// collectWeights has every rank help to gather the weights, and one in each process keep them.
func (t *trainer) collectWeights(ctx context.Context, engine *runtime.Engine) error {
	for _, role := range []ir.Role{ir.Param, ir.Buffer} {
		for _, name := range engine.Names(role) {
			weight, err := engine.Saved(ctx, role, name)
			if err != nil {
				return err
			}
			if engine.Rank() == Rank() {
				t.summary.Weights[name] = weight
			}
		}
	}
	return nil
}

func (t *trainer) stopping() bool {
	select {
	case <-t.Stop:
		return true
	default:
		return false
	}
}

// locate adds the place in the data to an error that this rank's data caused.
func (t *trainer) locate(err error, rank int, batch *cursor) error {
	if !errors.Is(err, ErrBadInput) || errors.Is(err, collective.ErrAborted) {
		return err
	}
	s, order := &t.settings, ""
	first := batch.step%t.perEpoch*s.GlobalBatch() + (rank*s.Accumulation+batch.micro)*s.MicroBatch
	if !t.NoShuffle {
		order = " in shuffled order (--no-shuffle gives their places in the file)"
	}
	return fmt.Errorf("step %d, samples %d to %d%s: %w", batch.step+1, first, first+s.MicroBatch-1, order, err)
}

// samples is the size of a step's global batch, which may be short at the end of an epoch.
func (t *trainer) samples(step int) int {
	size := t.settings.GlobalBatch()
	return min(size, t.set.Len()-step%t.perEpoch*size)
}

func (t *trainer) report(leads bool, s Step) error {
	t.summary.Steps = s.Step
	if s.Skipped {
		t.summary.Skipped++
	}
	if !leads || t.OnStep == nil {
		return nil
	}
	return t.OnStep(s)
}

// cursor is the micro-batch that a rank has reached.
type cursor struct {
	loader      *data.Loader
	step, micro int
}

func (c *cursor) at(micro int) runtime.Batch {
	c.micro = micro
	return c
}

func (c *cursor) Fill(_ []program.Tensor, dst [][]byte) (int, error) {
	return c.loader.Fill(c.step, c.micro, dst), nil
}
