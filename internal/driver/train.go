package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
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
	// Fallback, if not empty, is a file for final weights that would otherwise be on no disk: there is no Save and no
	// checkpoint, or they could not be written. It replaces nothing, but gets a number if its name is taken.
	Fallback string
	// DiscardWeights leaves the weights out of the summary, so that no rank needs memory for them all.
	// The program reads them back from their file or checkpoint if it is used again.
	DiscardWeights bool
	// AllowDivergence saves the weights however bad they become, in place of failing with [ErrDiverged].
	AllowDivergence bool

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
	Saved      string // the path of that file, if there is one
	Checkpoint string // the path of the last step's, if there is one
}

// Train trains on a data set, on the ranks that [Program.Run] gives this process. The program then has the
// trained weights, so a second Train goes on from them, with a new optimizer; see [RunOptions.KeepInitialWeights].
//
// A run that fails with sound weights, as when its data changes, still stores them, and returns a summary with the error.
// It replaces no file at Save, and the program has those weights.
func (p *Program) Train(ctx context.Context, source *data.Source, o TrainOptions) (*Summary, error) {
	if o.Steps < 0 || o.Epochs < 0 {
		return nil, badinput.Errorf("the numbers of steps and epochs are %d and %d; neither may be negative", o.Steps, o.Epochs)
	}
	if err := p.checkTrains(); err != nil {
		return nil, err
	}
	if err := p.CheckWeights(); err != nil {
		return nil, err
	}
	if err := p.checkOutputs(source, &o); err != nil {
		return nil, err
	}
	set, err := p.bind(source, source.Bind)
	if err != nil {
		return nil, err
	}
	if unused := set.Unused(); len(unused) > 0 {
		p.job.warn("no input of the model reads the data's " + show.Names(unused))
	}
	o.DropLast = o.DropLast || p.config.DropLast
	defer p.monitor(&o)()
	t := &trainer{
		TrainOptions: o, metadata: TableMetadata(source), settings: p.Settings(), source: source, set: set, warn: p.job.warn, hashes: p.config.Reproducible.On,
		lagging:      slices.ContainsFunc(p.WeightGlobals(), func(g *ir.Global) bool { return p.UpdatesBuffer(g.Name) }),
		attachedLoss: p.job.Loss != passes.LossInGraph,
	}
	loader, err := t.loader(0, o.Seed)
	if err != nil {
		return nil, err
	}
	t.perEpoch = loader.StepsPerEpoch()
	if t.heldOut, err = p.newHeldOut(&o, t.perEpoch); err != nil {
		return nil, err
	}
	if left := set.Len() % t.settings.GlobalBatch(); left > 0 && !o.DropLast && !t.settings.Padding && t.lastStep(0) >= t.perEpoch {
		p.job.warn(fmt.Sprintf("each epoch drops %d of the %d samples: they do not fill a batch of %d, and %s",
			left, set.Len(), t.settings.GlobalBatch(), t.settings.WhyWhole()))
	}
	release, err := o.Checkpoints.claim()
	if err != nil {
		return nil, err
	}
	defer release()
	if o.Checkpoints.Dir != "" || launch.Several() {
		t.digest = digestOf(source)
	}
	if o.Checkpoints.Dir != "" {
		if t.record, err = p.newRecord(t); err != nil {
			return nil, err
		}
	}
	o.Same = o.same(t.digest)
	if err := p.verifyOnce(ctx, o.Threads); err != nil {
		return nil, err
	}
	if o.EvalData != nil {
		if err := p.verifyEvaluationOnce(ctx, o.Threads); err != nil {
			return nil, err
		}
	}
	if err := p.run(ctx, o.RunOptions, t.runRank); err != nil {
		return nil, err
	}
	if t.summary != nil && !o.KeepInitialWeights {
		p.AdoptWeights(t.summary.Weights, cmp.Or(t.summary.Checkpoint, t.summary.Saved), t.metadata)
	}
	return t.summary, t.failure
}

// checkOutputs finds now what would otherwise lose a finished run, or destroy one of its inputs.
func (p *Program) checkOutputs(source *data.Source, o *TrainOptions) error {
	if launch.Rank() != 0 {
		return nil
	}
	if o.Save == "" && o.Checkpoints.Dir == "" && o.Fallback != "" {
		if err := atomicfile.CheckNew(o.Fallback); err != nil {
			return fmt.Errorf("there is no --save, and the weights have nowhere to go: %w with --save FILE, or discard them with --no-save", err)
		}
	}
	if o.Save == "" {
		return nil
	}
	if dir := o.Checkpoints.Dir; dir != "" { // Save may be in it
		if err := atomicfile.MakeDir(dir); err != nil {
			return err
		}
	}
	return cmp.Or(p.InputFiles(source, o.EvalData).Write("--save", o.Save), atomicfile.Check(o.Save))
}

// trainer is what the ranks of one run share.
type trainer struct {
	TrainOptions
	settings program.Settings
	source   *data.Source
	set      *data.Set
	digest   string // of the data, if a checkpoint or another process needs it
	record   record // for checkpoints
	heldOut  *heldOut
	perEpoch int
	warn     func(string)
	hashes   bool
	metadata map[string]string // of the saved weights

	lagging      bool // the model keeps running statistics
	attachedLoss bool // the job names a loss, so it is not the model's own

	// This process's first rank alone writes these.
	summary *Summary
	failure error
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
	next       int // the batch of the data to train on, counted over all epochs
	reading    cursor
	prefetch   *prefetcher
	batches    runtime.Batches // those that were read last
	length     int             // and theirs, if the program has several
	guard      guard
	overflows  int    // steps with a gradient that was not finite, since the last update
	last       int    // the step that training ends with
	saved      int    // the step of the newest checkpoint
	checkpoint string // and its path
	unsaved    bool   // the last one that was due could not be written
}

func (r *rankTrainer) leads() bool { return r.engine.Rank() == 0 }

func (r *rankTrainer) notify(format string, args ...any) {
	if r.leads() {
		r.warn(fmt.Sprintf(format, args...))
	}
}

func (t *trainer) runRank(ctx context.Context, engine *runtime.Engine) error {
	r := &rankTrainer{trainer: t, engine: engine, seed: t.Seed, prefetch: newPrefetcher(t.source)}
	r.batches = r.prefetch.at
	if err := r.checkShared(ctx); err != nil {
		return err
	}
	earlier, err := r.resume(ctx)
	if err != nil {
		return err
	}
	if r.reading.loader, err = t.loader(engine.Replica(), r.seed); err != nil {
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
	return r.finish(ctx, r.takeSteps(ctx))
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

// read makes one of the data's batches ready in r.batches.
func (r *rankTrainer) read(batch int) error {
	return r.prefetch.read(r.engine, func() batchSource {
		r.reading.step, r.length = batch, r.reading.loader.FitLength(r.engine, batch)
		return &r.reading
	})
}

// step reports before it saves, so that a log is never behind a checkpoint.
func (r *rankTrainer) step(ctx context.Context, start time.Time) error {
	if err := r.engine.CountLabels(ctx, r.batches); err != nil {
		return r.locate(err, r.engine.Progress().Steps+1)
	}
	result, err := r.engine.TrainBatch(ctx, r.batches)
	if errors.Is(err, runtime.ErrNoProgress) {
		err = shared{err}
	} else if err != nil {
		return r.locate(err, r.engine.Progress().Steps+1)
	}
	step := Step{StepResult: result, Samples: r.samples(r.next), Length: r.length, Duration: time.Since(start)}
	if r.next++; result.Overflow {
		r.overflows++
	} else if !result.Skipped {
		r.overflows = 0
	}
	if err == nil {
		step.Eval, err = r.heldOut.after(ctx, r.engine, result.Step, r.last)
	}
	if r.leads() && r.OnStep != nil {
		if own := r.OnStep(step); own != nil {
			return own
		}
	}
	if err == nil {
		err = r.watch(ctx, result)
	}
	if err != nil || result.Step == r.last {
		return err
	}
	return r.saveIfDue(ctx, result.Step)
}

func (t *trainer) stopping() bool {
	select {
	case <-t.Stop:
		return true
	default:
		return false
	}
}

// locate adds the place in the data to an error that this rank's share of a step's batch caused.
func (r *rankTrainer) locate(err error, step int) error {
	if !errors.Is(err, ErrBadInput) || errors.Is(err, collective.ErrAborted) {
		return err
	}
	s, order := &r.settings, ""
	first := r.reading.step%r.perEpoch*s.GlobalBatch() + (r.engine.Replica()*s.Accumulation+r.prefetch.micro)*s.MicroBatch
	if !r.NoShuffle {
		order = " in shuffled order (--no-shuffle gives their places in the file)"
	}
	return fmt.Errorf("step %d, samples %d to %d%s: %w", step, first, first+s.MicroBatch-1, order, err)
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

func (c *cursor) Fill(inputs []program.Tensor, dst [][]byte) (int, error) {
	c.loader.Seek(c.step, c.micro)
	return c.loader.Fill(inputs, dst)
}

// checkLengths refuses a model for which training cannot tell padding from data.
func (p *Program) checkLengths() error {
	if inputs := p.ShrinkingInputs(); len(inputs) > 0 && !data.CanTrim(inputs, p.Settings().Tokens > 0) {
		return badinput.Errorf("%s would see its padding, so it cannot be cut short; --lengths needs --loss causal_lm, or an attention_mask and labels that are classes", p.source)
	}
	return nil
}
