package train

import (
	"context"
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// EvalOptions says how to run a model over a data set.
type EvalOptions struct {
	driver.RunOptions
	OnProgress func(done, samples int) // called on rank 0 after each global batch
}

// Evaluation is a model's loss on a data set.
type Evaluation struct {
	Loss    float64 `json:"loss"`    // the mean over all counted labels
	Samples int     `json:"samples"` // that it covers
	runtime.Metrics
}

func evaluationOf(engine *runtime.Engine, t runtime.Tally, samples int) Evaluation {
	return Evaluation{Loss: t.Sum / t.Count, Samples: samples, Metrics: engine.Metrics(t)}
}

// Evaluate computes the loss of p's weights on a data set, without dropout. Each sample counts once.
// For a given micro-batch size, the result has the same bits on any number of ranks. It is nil in a
// process that does not hold rank 0. A loss that is not finite is [ErrNotFinite].
func Evaluate(ctx context.Context, p *driver.Program, source *data.Source, o EvalOptions) (*Evaluation, error) {
	v, err := newEvaluator(p, source)
	if err != nil {
		return nil, err
	}
	if err := parity.CheckEvaluation(ctx, p, o.Threads); err != nil {
		return nil, err
	}
	var result *Evaluation
	v.onProgress = o.OnProgress
	err = run(ctx, p, o.same(source), func(ctx context.Context, engine *runtime.Engine) error {
		evaluation, err := v.evaluate(ctx, engine)
		if err == nil && !driver.IsFinite(evaluation.Loss) {
			return notFinite(p, v.locate(evaluation, engine))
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
	samples    int // how many count, from the first
	onProgress func(done, samples int)
	fit        fit
}

// fit says which of a program's sequence lengths a sweep runs at.
type fit int

const (
	fullLength fit = iota
	wholeBatch     // the shortest that holds a global batch
	// ownLength is the shortest that holds each micro-batch, so that no result depends on the ranks. A global batch ends
	// where that changes, which is seldom if the samples are sorted by length.
	ownLength
)

func newEvaluator(p *driver.Program, source *data.Source) (*sweep, error) {
	if p.Job().Loss == passes.NoLoss || p.Job().Loss == passes.OutputGradient {
		return nil, badinput.Errorf("%s is compiled without a loss, so it cannot be evaluated; compile it with one", p.Name())
	}
	set, err := bind(p, source, source.Bind)
	if err != nil {
		return nil, err
	}
	if unused := set.Unused(); len(unused) > 0 {
		p.Warn(fmt.Sprintf("%s: no input of the model reads %s", source.Name(), show.Names(unused)))
	}
	s, samples := p.Settings(), set.Len()
	unit, size, key := "micro-batch", s.MicroBatch, "train_micro_batch_size_per_gpu"
	if s.GlobalLoss {
		unit, size, key = "batch", s.GlobalBatch(), "train_batch_size"
	}
	if left := samples % size; left > 0 && !s.Padding {
		reason := fmt.Sprintf("they do not fill a %s of %d, and %s", unit, size, s.WhyWhole())
		if samples -= left; samples == 0 {
			return nil, badinput.Errorf("%s has only %d samples: %s; use a smaller %s", source.Name(), left, reason, key)
		}
		p.Warn(fmt.Sprintf("%s: evaluation leaves out the last %d samples: %s", source.Name(), left, reason))
	}
	v := &sweep{source: source, set: set, samples: samples}
	if source.Lengths() != nil && s.Padding && data.CanTrim(p.ShrinkingInputs(), s.Tokens > 0) {
		if v.fit = ownLength; s.GlobalLoss {
			v.fit = wholeBatch
		}
	}
	return v, nil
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
			if position := first + i*engine.Settings().MicroBatch; position < v.samples || engine.Settings().GlobalLoss { // each then has an equal share of the loss
				if driver.IsFinite(total.Sum) {
					firstBad = position
				}
				total = total.Add(t)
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
	return &outcome{evaluationOf(engine, total, v.set.Samples(v.samples)), firstBad}, nil
}

// countLabels goes through the data first, if the loss must know its counts.
func (v *sweep) countLabels(ctx context.Context, engine *runtime.Engine) error {
	s, quiet := engine.Settings(), sweep{source: v.source, set: v.set, samples: v.samples, fit: v.fit}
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

// each calls run with the position of each global batch's first sample, and this replica's part of it.
func (v *sweep) each(ctx context.Context, engine *runtime.Engine, run func(first int, batches runtime.Batches) error) error {
	s := engine.Settings()
	loader, err := v.set.Loader(program.Settings{Ranks: 1, MicroBatch: s.MicroBatch, Accumulation: 1, Padding: true}, 0, data.Order{})
	if err != nil {
		return err
	}
	var batch, spare runtime.Batch = loader, countedAs{loader, 0}
	if !s.Padding { // the caller leaves out the micro-batches that have any
		batch, spare = countedAs{loader, s.MicroBatch}, countedAs{loader, s.MicroBatch}
	}
	prefetch := newPrefetcher(v.source)
	for first, end := 0, 0; first < v.samples; first = end {
		end = v.setLength(engine, loader, first)
		batches := func(micro int) runtime.Batch {
			position := first + (engine.Replica()*s.Accumulation+micro)*s.MicroBatch
			if position >= end {
				loader.Seek(first/s.MicroBatch, 0)
				return spare
			}
			loader.Seek(position/s.MicroBatch, 0)
			return batch
		}
		if err := prefetch.agree(ctx, engine, prefetch.read(engine, func() runtime.Batches { return batches })); err != nil {
			return err
		}
		if err := run(first, prefetch.batches); err != nil {
			return err
		}
		if engine.Rank() == 0 && v.onProgress != nil {
			v.onProgress(end, v.samples)
		}
	}
	return nil
}

// setLength readies an engine for the global batch that begins at a sample, and returns where that ends.
// Each of the loader's steps is one micro-batch.
func (v *sweep) setLength(engine *runtime.Engine, loader *data.Loader, first int) (end int) {
	s := engine.Settings()
	end = min(first+s.GlobalBatch(), v.samples)
	if v.fit == fullLength {
		engine.SetLength(math.MaxInt)
		return end
	}
	longest := loader.FitLength(engine, first/s.MicroBatch)
	for next := first + s.MicroBatch; next < end; next += s.MicroBatch {
		if length := loader.FitLength(engine, next/s.MicroBatch); v.fit == wholeBatch {
			longest = max(longest, length)
		} else if length != longest {
			end = next
		}
	}
	engine.SetLength(longest)
	return end
}

// countedAs reports a micro-batch as so many samples, whatever it has.
type countedAs struct {
	runtime.Batch
	size int
}

func (b countedAs) Fill(inputs []runtime.Input, dst [][]byte) (int, error) {
	_, err := b.Batch.Fill(inputs, dst)
	return b.size, err
}
