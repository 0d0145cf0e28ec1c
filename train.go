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

	Checkpoints Checkpoints
	// Save, if not empty, is a file for rank 0 to write the final weights to, one tensor at a time.
	Save string
	// DiscardWeights leaves the weights out of the summary, so that no rank needs memory for them all.
	DiscardWeights bool

	// Stop, once closed in any process, ends training at the end of a step, with the weights intact.
	// Cancelling the context ends it at once, and they are lost.
	Stop <-chan struct{}

	OnResume func(*runtime.Resumed) error // called on rank 0 before OnStart, if there is a checkpoint to go on from
	OnStart  func(steps int) error        // called on rank 0, when everything has been checked and compiled
	OnStep   func(Step) error             // called on rank 0, after each optimizer step; an error ends training
}

// Step describes one optimizer step, as rank 0 saw it.
type Step struct {
	runtime.StepResult
	Samples  int           // in the global batch, without padding
	Length   int           // that it ran at, if the program has several
	Duration time.Duration // data included
	Eval     *Evaluation   // of TrainOptions.EvalData after this step, or nil
}

// Summary is the outcome of training.
type Summary struct {
	Steps   int  // optimizer steps, from the start of training
	Skipped int  // those that changed nothing
	Stopped bool // TrainOptions.Stop ended training early
	Weights Weights

	SHA256     string // of the weights' safetensors file; empty unless they were saved, or the job is reproducible
	Checkpoint string // the path of the last step's, if there is one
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
	o.DropLast = o.DropLast || p.config.DropLast
	defer p.monitor(&o)()
	t := &trainer{TrainOptions: o, metadata: metadataOf(source), settings: p.Settings(), set: set, warn: p.job.warn, hashes: p.config.Reproducible.On}
	loader, err := t.loader(0, o.Seed)
	if err != nil {
		return nil, err
	}
	t.perEpoch = loader.StepsPerEpoch()
	if t.heldOut, err = p.newHeldOut(&o, t.perEpoch); err != nil {
		return nil, err
	}
	if left := set.Len() % t.settings.GlobalBatch(); left > 0 && !o.DropLast && !t.settings.Padding && t.lastStep(0) >= t.perEpoch {
		p.job.warn(fmt.Sprintf("each epoch drops %d of the %d samples: they do not fill a batch of %d, and a loss inside the model cannot ignore padding",
			left, set.Len(), t.settings.GlobalBatch()))
	}
	release, err := o.Checkpoints.claim()
	if err != nil {
		return nil, err
	}
	defer release()
	if o.Checkpoints.Dir != "" || launch().Several() {
		t.digest = source.Digest()
	}
	o.Same = o.same(t.digest)
	if err := p.Run(ctx, o.RunOptions, t.runRank); err != nil {
		return nil, err
	}
	return &t.summary, nil
}

// trainer is what the ranks of one run share.
type trainer struct {
	TrainOptions
	settings program.Settings
	set      *data.Set
	digest   string // of the data, if a checkpoint or another process needs it
	heldOut  *heldOut
	perEpoch int
	warn     func(string)
	hashes   bool
	metadata map[string]string // of the saved weights
	summary  Summary           // written by this process's first rank alone
}

func (t *trainer) loader(rank int, seed uint64) (*data.Loader, error) {
	return t.set.Loader(t.settings, rank, data.Order{Shuffle: !t.NoShuffle, Seed: seed, DropLast: t.DropLast || !t.settings.Padding})
}

// lastStep is where training ends. The data may be some batches ahead of the steps, if a checkpoint had another batch size.
func (t *trainer) lastStep(ahead int) int {
	byEpochs := min(max(t.Epochs, 1), math.MaxInt/2/t.perEpoch)*t.perEpoch - ahead
	if t.Steps > 0 && (t.Epochs == 0 || t.Steps < byEpochs) {
		return t.Steps
	}
	return byEpochs
}

// rankTrainer is one rank's part of a run.
type rankTrainer struct {
	*trainer
	engine     *runtime.Engine
	seed       uint64
	batch      cursor
	last       int    // the step that training ends with
	saved      int    // the step of the newest checkpoint
	checkpoint string // and its path
}

func (r *rankTrainer) leads() bool { return r.engine.Rank() == 0 }

func (r *rankTrainer) notify(format string, args ...any) {
	if r.leads() {
		r.warn(fmt.Sprintf(format, args...))
	}
}

func (t *trainer) runRank(ctx context.Context, engine *runtime.Engine) (err error) {
	r := &rankTrainer{trainer: t, engine: engine, seed: t.Seed}
	if err := r.checkShared(ctx); err != nil {
		return err
	}
	if err := r.resume(ctx); err != nil {
		return err
	}
	if r.batch.loader, err = t.loader(engine.Replica(), r.seed); err != nil {
		return err
	}
	r.last = t.lastStep(r.batch.step - engine.Progress().Steps)
	if r.leads() && t.OnStart != nil {
		if err := t.OnStart(r.last); err != nil {
			return err
		}
	}
	for batches := r.batch.at; engine.Progress().Steps < r.last; {
		if err := r.step(ctx, batches); err != nil {
			return err
		}
		if stop, err := engine.Any(ctx, t.stopping()); err != nil {
			return err
		} else if stop {
			break
		}
	}
	return r.finish(ctx)
}

// step reports before it saves, so that a log is never behind a checkpoint.
func (r *rankTrainer) step(ctx context.Context, batches runtime.Batches) error {
	start := time.Now()
	length := fitLength(r.engine, r.batch.loader, r.batch.step)
	result, err := r.engine.TrainBatch(ctx, batches)
	err = r.locate(err)
	step := Step{StepResult: result, Samples: r.samples(r.batch.step), Length: length, Duration: time.Since(start)}
	if r.batch.step++; err == nil {
		step.Eval, err = r.heldOut.after(ctx, r.engine, result.Step, r.last)
	}
	if r.leads() && result.Boundary && r.OnStep != nil {
		err = errors.Join(err, r.OnStep(step))
	}
	if err != nil || result.Step == r.last {
		return err
	}
	return r.saveIfDue(ctx, result.Step)
}

// finish saves the checkpoint and the weights. If either cannot be written, it still tries the other.
func (r *rankTrainer) finish(ctx context.Context) error {
	unsaved := r.saveCheckpoint(ctx)
	if unsaved != nil && !errors.Is(unsaved, runtime.ErrNotSaved) {
		return unsaved
	}
	p := r.engine.Progress()
	if p.Updates == 0 {
		return errors.Join(unsaved, runtime.NoProgress(p.Steps))
	}
	s := Summary{Steps: p.Steps, Skipped: p.Steps - p.Updates, Stopped: p.Steps < r.last, Checkpoint: r.checkpoint}
	var err error
	if r.Save != "" || r.hashes {
		s.SHA256, err = r.engine.SaveWeights(ctx, r.Save, r.metadata)
	}
	if err = errors.Join(unsaved, err); err == nil && !r.DiscardWeights {
		s.Weights, err = r.collectWeights(ctx)
	}
	if r.engine.Rank() == Rank() {
		r.summary = s
	}
	return err
}

// collectWeights has every rank help to gather the weights, and one in each process keep them.
func (r *rankTrainer) collectWeights(ctx context.Context) (Weights, error) {
	weights := Weights{}
	for _, role := range []ir.Role{ir.Param, ir.Buffer} {
		for _, name := range r.engine.Names(role) {
			weight, err := r.engine.Saved(ctx, role, name)
			if err != nil {
				return nil, err
			}
			if r.engine.Rank() == Rank() {
				weights[name] = weight
			}
		}
	}
	return weights, nil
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
func (r *rankTrainer) locate(err error) error {
	if !errors.Is(err, ErrBadInput) || errors.Is(err, collective.ErrAborted) {
		return err
	}
	s, order := &r.settings, ""
	first := r.batch.step%r.perEpoch*s.GlobalBatch() + (r.engine.Replica()*s.Accumulation+r.batch.micro)*s.MicroBatch
	if !r.NoShuffle {
		order = " in shuffled order (--no-shuffle gives their places in the file)"
	}
	return fmt.Errorf("step %d, samples %d to %d%s: %w", r.engine.Progress().Steps+1, first, first+s.MicroBatch-1, order, err)
}

// samples is the size of a step's global batch, which may be short at the end of an epoch.
func (t *trainer) samples(step int) int {
	size := t.settings.GlobalBatch()
	return min(size, t.set.Len()-step%t.perEpoch*size)
}

// cursor is the micro-batch that a rank has reached. Its steps count batches of the data, over all epochs.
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
