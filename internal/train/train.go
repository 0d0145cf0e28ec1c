// Package train runs a compiled program over a data set: it trains, evaluates and predicts. Training also resumes from
// checkpoints, watches for divergence, and stores sound weights however the run ends.
package train

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// Train trains on a data set, on the ranks that [driver.Program.Run] gives this process. The program then has the
// trained weights, so a second Train goes on from them, with a new optimizer; see [driver.RunOptions.KeepInitialWeights].
//
// A run that fails with sound weights, as when its data changes, still stores them, and returns a summary with the error.
// It replaces no file at Save, and the program has those weights.
func Train(ctx context.Context, p *driver.Program, source *data.Source, o Options) (*Summary, error) {
	if o.Steps < 0 || o.Epochs < 0 {
		return nil, badinput.Errorf("the numbers of steps and epochs are %d and %d; neither may be negative", o.Steps, o.Epochs)
	}
	if err := checkTrains(p); err != nil {
		return nil, err
	}
	if err := p.CheckWeights(); err != nil {
		return nil, err
	}
	if o.Checkpoints.Resume {
		if err := p.MakeRoomFor(o.Checkpoints.Dir); err != nil {
			return nil, err
		}
	}
	saver, err := p.Saver(source)
	if err != nil {
		return nil, err
	}
	if err := checkOutputs(p, source, saver, &o); err != nil {
		return nil, err
	}
	set, err := bind(p, source, source.Bind)
	if err != nil {
		return nil, err
	}
	if unused := set.Unused(); len(unused) > 0 {
		p.Warn("no input of the model reads the data's " + show.Names(unused))
	}
	o.DropLast = o.DropLast || p.Config().DropLast
	defer monitor(p, &o)()
	t := &trainer{
		Options: o, saver: saver, settings: p.Settings(), source: source, set: set, warn: p.Warn, hashes: p.Config().Reproducible.On,
		lagging:      slices.ContainsFunc(p.WeightGlobals(), func(g *ir.Global) bool { return p.UpdatesBuffer(g.Name) }),
		attachedLoss: p.Job().Loss != passes.LossInGraph,
	}
	loader, err := t.newLoader(0, o.Seed)
	if err != nil {
		return nil, err
	}
	t.perEpoch = loader.StepsPerEpoch()
	if t.heldOut, err = newHeldOut(p, &o); err != nil {
		return nil, err
	}
	if left := set.Len() % t.settings.GlobalBatch(); left > 0 && !o.DropLast && !t.settings.Padding && t.lastStep(0) >= t.perEpoch {
		p.Warn(fmt.Sprintf("each epoch drops %d of the %d samples: they do not fill a batch of %d, and %s",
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
		if t.record, err = newRecord(p, t); err != nil {
			return nil, err
		}
	}
	o.Same = o.same(t.digest)
	if err := parity.Check(ctx, p, o.Threads); err != nil {
		return nil, err
	}
	if o.EvalData != nil {
		if err := parity.CheckEvaluation(ctx, p, o.Threads); err != nil {
			return nil, err
		}
	}
	if err := run(ctx, p, o.RunOptions, t.runRank); err != nil {
		return nil, err
	}
	if t.summary != nil && !o.KeepInitialWeights {
		p.AdoptWeights(t.summary.Weights, t.summary.stored(), saver.Metadata)
	}
	return t.summary, t.failure
}

// checkOutputs refuses, before the first step, an output that cannot be written or that would overwrite an input.
func checkOutputs(p *driver.Program, source *data.Source, saver *driver.Saver, o *Options) error {
	if launch.Rank() != 0 {
		return nil
	}
	if o.Save == "" && o.Checkpoints.Dir == "" && o.Fallback != "" {
		if err := atomicfile.CheckNew(o.Fallback); err != nil {
			return fmt.Errorf("there is no %v, and the weights have nowhere to go: %w with %v, or discard them with %v", option.Save, err, option.Save.Taking("FILE"), option.NoSave)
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
	return saver.Check(o.Save, p.InputFiles(source, o.EvalData))
}

// trainer is what the ranks of one run share.
type trainer struct {
	Options
	settings program.Settings
	source   *data.Source
	set      *data.Set
	digest   string // of the data, if a checkpoint or another process needs it
	record   record // for checkpoints
	heldOut  *heldOut
	perEpoch int
	warn     func(string)
	hashes   bool
	saver    *driver.Saver

	lagging      bool // the model keeps running statistics
	attachedLoss bool // the job names a loss, so it is not the model's own

	// This process's first rank alone writes these.
	summary *Summary
	failure error
}

func (t *trainer) newLoader(rank int, seed uint64) (*data.Loader, error) {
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

func checkTrains(p *driver.Program) error {
	if !slices.ContainsFunc(p.WeightGlobals(), func(g *ir.Global) bool { return g.Role == ir.Param && !g.Frozen }) {
		return badinput.Errorf("%s is compiled for inference, and cannot train; compile it with a loss, and without Inference", p.Name())
	}
	return checkLengths(p)
}

// checkLengths refuses a model for which training cannot tell padding from data.
func checkLengths(p *driver.Program) error {
	if inputs := p.ShrinkingInputs(); len(inputs) > 0 && !data.CanTrim(inputs, p.Settings().Tokens > 0) {
		return badinput.Errorf("%s would see its padding, so it cannot be cut short; %v needs %v causal_lm, or an attention_mask and labels that are classes", p.Name(), option.Lengths, option.Loss)
	}
	return nil
}

// run is [driver.Program.Run] without its copy of the final weights, which would cost every rank the whole model.
func run(ctx context.Context, p *driver.Program, o driver.RunOptions, rank func(context.Context, *runtime.Engine) error) error {
	o.KeepInitialWeights = true
	return p.Run(ctx, o, rank)
}
