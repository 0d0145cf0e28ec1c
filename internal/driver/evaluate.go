package driver

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// EvalOptions says how to run a model over a data set, and whom to tell.
type EvalOptions struct {
	RunOptions
	OnProgress func(done, samples int) // called on rank 0 after each global batch
}

// Evaluation is a model's loss on a data set.
type Evaluation struct {
	Loss    float64 // the mean over all counted labels
	Samples int     // that it covers
}

// Evaluate computes the loss of p's weights on a data set, without dropout. Each sample counts once.
// For a given micro-batch size, the result has the same bits on any number of ranks. It is nil in a
// process that does not hold rank 0. A loss that is not finite is [ErrNotFinite].
func (p *Program) Evaluate(ctx context.Context, source *data.Source, o EvalOptions) (*Evaluation, error) {
	v, err := p.newEvaluator(source)
	if err != nil {
		return nil, err
	}
	if err := p.verifyEvaluationOnce(ctx, o.Threads); err != nil {
		return nil, err
	}
	var result *Evaluation
	v.onProgress = o.OnProgress
	err = p.run(ctx, o.same(source), func(ctx context.Context, engine *runtime.Engine) error {
		evaluation, err := v.evaluate(ctx, engine)
		if err == nil && !IsFinite(evaluation.Loss) {
			return p.notFinite(v.locate(evaluation, engine))
		} else if err == nil && engine.Rank() == 0 {
			result = &evaluation.Evaluation
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

// sweep is one pass over a data set, in the file's order. Ranks may share one.
type sweep struct {
	source     *data.Source
	set        *data.Set
	samples    int // the first so many count
	onProgress func(done, samples int)
}

func (p *Program) newEvaluator(source *data.Source) (*sweep, error) {
	if p.job.Loss == passes.NoLoss || p.job.Loss == passes.OutputGradient {
		return nil, badinput.Errorf("%s is compiled without a loss, so it cannot be evaluated; compile it with one", p.source)
	}
	set, err := p.bind(source, source.Bind)
	if err != nil {
		return nil, err
	}
	if unused := set.Unused(); len(unused) > 0 {
		p.job.warn(fmt.Sprintf("%s: no input of the model reads %s", source.Name(), show.Names(unused)))
	}
	s, samples := p.Settings(), set.Len()
	if left := samples % s.MicroBatch; left > 0 && !s.Padding {
		reason := fmt.Sprintf("they do not fill a micro-batch of %d, and %s", s.MicroBatch, s.WhyWhole())
		if samples -= left; samples == 0 {
			return nil, badinput.Errorf("%s has only %d samples: %s; use a smaller train_micro_batch_size_per_gpu", source.Name(), left, reason)
		}
		p.job.warn(fmt.Sprintf("%s: evaluation leaves out the last %d samples: %s", source.Name(), left, reason))
	}
	return &sweep{source: source, set: set, samples: samples}, nil
}

// outcome is an evaluation whose loss may not be finite.
type outcome struct {
	Evaluation
	firstBad int // then, the first sample of the micro-batch that made it so
}

// locate names a loss that is not finite.
func (v *sweep) locate(o *outcome, engine *runtime.Engine) string {
	return fmt.Sprintf("the loss on %s, first for samples %d to %d,", v.source.Name(), o.firstBad, min(o.firstBad+engine.Settings().MicroBatch, v.samples)-1)
}

func (v *sweep) evaluate(ctx context.Context, engine *runtime.Engine) (*outcome, error) {
	defer engine.ForgetLabels()
	if err := v.countLabels(ctx, engine); err != nil {
		return nil, err
	}
	var total runtime.Tally
	firstBad := 0
	err := v.each(ctx, engine, func(first int, batches runtime.Batches) error {
		tallies, err := engine.EvalTallies(ctx, batches)
		for i, t := range tallies {
			if place := first + i*engine.Settings().MicroBatch; place < v.samples {
				if IsFinite(total.Sum) {
					firstBad = place
				}
				total.Sum, total.Count = total.Sum+t.Sum, total.Count+t.Count
			}
		}
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case total.Count == 0:
		return nil, shared{badinput.Errorf("%s has no label to count; -100 marks a label to ignore, so give some another value", v.set.Name())}
	}
	return &outcome{Evaluation{Loss: total.Sum / total.Count, Samples: v.samples}, firstBad}, nil
}

// countLabels goes through the data first, if the loss must know its counts.
func (v *sweep) countLabels(ctx context.Context, engine *runtime.Engine) error {
	s, quiet := engine.Settings(), sweep{source: v.source, set: v.set, samples: v.samples}
	if s.Counts == 0 {
		return nil
	}
	return quiet.each(ctx, engine, func(first int, batches runtime.Batches) error {
		return engine.CountLabels(ctx, func(micro int) runtime.Batch {
			if first+(engine.Replica()*s.Accumulation+micro)*s.MicroBatch >= v.samples {
				return nil
			}
			return batches(micro)
		})
	})
}

// each calls run with the place of each global batch's first sample, and this replica's part of it.
func (v *sweep) each(ctx context.Context, engine *runtime.Engine, run func(first int, batches runtime.Batches) error) error {
	engine.SetLength(math.MaxInt) // a length that followed the global batch would depend on the ranks
	settings := engine.Settings()
	batch := &sweepBatch{whole: !settings.Padding, size: settings.MicroBatch}
	settings.Padding = true
	var err error
	if batch.loader, err = v.set.Loader(settings, engine.Replica(), data.Order{}); err != nil {
		return err
	}
	prefetch := newPrefetcher(v.source)
	for first, size := 0, settings.GlobalBatch(); first < v.samples; first += size {
		if err := prefetch.agree(ctx, engine, prefetch.read(engine, func() batchSource { return batch })); err != nil {
			return err
		}
		if err := run(first, prefetch.at); err != nil {
			return err
		}
		if batch.step++; engine.Rank() == 0 && v.onProgress != nil {
			v.onProgress(min(first+size, v.samples), v.samples)
		}
	}
	return nil
}

// sweepBatch is the micro-batch that a rank has reached in a sweep.
type sweepBatch struct {
	loader      *data.Loader
	step, micro int
	size        int
	whole       bool // the model takes padding for samples, so the caller must leave it out
}

func (b *sweepBatch) at(micro int) runtime.Batch {
	b.micro = micro
	return b
}

func (b *sweepBatch) Fill(inputs []program.Tensor, dst [][]byte) (int, error) {
	b.loader.Seek(b.step, b.micro)
	if samples, err := b.loader.Fill(inputs, dst); err != nil || !b.whole {
		return samples, err
	}
	return b.size, nil
}

func (p *Program) checkTrains() error {
	if !slices.ContainsFunc(p.WeightGlobals(), func(g *ir.Global) bool { return g.Role == ir.Param && !g.Frozen }) {
		return badinput.Errorf("%s is compiled for inference, and cannot train; compile it with a loss, and without Inference", p.source)
	}
	return p.checkLengths()
}

// heldOut is the data that a training run is evaluated on. A nil one is never due.
type heldOut struct {
	*sweep
	every int // steps
	warn  func(string)
}

func (p *Program) newHeldOut(o *TrainOptions, perEpoch int) (*heldOut, error) {
	switch {
	case o.EvalEvery < 0:
		return nil, badinput.Errorf("--eval-every is %d; it must not be negative", o.EvalEvery)
	case o.EvalData == nil && o.EvalEvery > 0:
		return nil, badinput.Errorf("--eval-every needs data to evaluate on; give it with --eval-data FILE")
	case o.EvalData == nil:
		return nil, nil
	}
	v, err := p.newEvaluator(o.EvalData)
	return &heldOut{v, cmp.Or(o.EvalEvery, perEpoch), p.job.warn}, err
}

// after evaluates the weights that a step left, if that is due. Every rank calls it.
func (h *heldOut) after(ctx context.Context, engine *runtime.Engine, step, last int) (*Evaluation, error) {
	if h == nil || step%h.every != 0 && step != last {
		return nil, nil
	}
	result, err := h.evaluate(ctx, engine)
	if err != nil {
		return nil, err
	}
	if !IsFinite(result.Loss) && engine.Rank() == 0 {
		h.warn(notFiniteInData(h.locate(result, engine)).Error())
	}
	return &result.Evaluation, nil
}
