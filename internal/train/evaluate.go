package train

import (
	"context"
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/parity"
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
}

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
	if left := samples % s.MicroBatch; left > 0 && !s.Padding {
		reason := fmt.Sprintf("they do not fill a micro-batch of %d, and %s", s.MicroBatch, s.WhyWhole())
		if samples -= left; samples == 0 {
			return nil, badinput.Errorf("%s has only %d samples: %s; use a smaller train_micro_batch_size_per_gpu", source.Name(), left, reason)
		}
		p.Warn(fmt.Sprintf("%s: evaluation leaves out the last %d samples: %s", source.Name(), left, reason))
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
			if position := first + i*engine.Settings().MicroBatch; position < v.samples {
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
	return &outcome{evaluationOf(engine, total, v.samples), firstBad}, nil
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

// each calls run with the position of each global batch's first sample, and this replica's part of it.
func (v *sweep) each(ctx context.Context, engine *runtime.Engine, run func(first int, batches runtime.Batches) error) error {
	engine.SetLength(math.MaxInt) // a length that followed the global batch would depend on the ranks
	settings := engine.Settings()
	settings.Padding = true
	loader, err := v.set.Loader(settings, engine.Replica(), data.Order{})
	if err != nil {
		return err
	}
	var batch runtime.Batch = loader
	if !engine.Settings().Padding {
		batch = fullBatch{loader, settings.MicroBatch}
	}
	prefetch := newPrefetcher(v.source)
	for first, size := 0, settings.GlobalBatch(); first < v.samples; first += size {
		batches := func(micro int) runtime.Batch {
			loader.Seek(first/size, micro)
			return batch
		}
		if err := prefetch.agree(ctx, engine, prefetch.read(engine, func() runtime.Batches { return batches })); err != nil {
			return err
		}
		if err := run(first, prefetch.batches); err != nil {
			return err
		}
		if engine.Rank() == 0 && v.onProgress != nil {
			v.onProgress(min(first+size, v.samples), v.samples)
		}
	}
	return nil
}

// fullBatch reports padding as samples, for a model that cannot ignore it. The caller leaves such micro-batches out.
type fullBatch struct {
	runtime.Batch
	size int
}

func (b fullBatch) Fill(inputs []runtime.Input, dst [][]byte) (int, error) {
	_, err := b.Batch.Fill(inputs, dst)
	return b.size, err
}
