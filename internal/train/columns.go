package train

import (
	"bytes"
	"context"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// A table's columns are sorted by name for a model that has learnt no order. A model's file does not say
// whether it has, so this file measures the loss under each order.

const (
	leastTrialSamples = 32 // on fewer, an untrained model may be lucky
	mostTrialSamples  = 512
	learntRatio       = 1.5 // by which the file's order must lower the loss
)

// checkColumnOrder refuses to sort the columns of a model that predicts the labels from the file's order. It must
// do better with that than with the sorted order, and than with other samples' features, which shows that it reads them.
func (r *rankTrainer) checkColumnOrder(ctx context.Context) error {
	order := r.source.FileOrder()
	if order == nil || r.set.Len() < leastTrialSamples || r.saved > 0 {
		return nil
	}
	own, err := r.newLoader(r.engine.Replica(), 0)
	if err != nil {
		return err
	}
	others, err := r.set.Loader(r.settings, r.engine.Replica(), data.Order{Shuffle: true, Seed: 1, DropLast: r.DropLast || !r.settings.Padding})
	if err != nil {
		return err
	}
	var losses [3]float64
	for i, t := range []trial{{labels: own, features: own, order: order}, {labels: own, features: own}, {labels: own, features: others, order: order}} {
		if losses[i], err = r.trialLoss(ctx, &t); err != nil {
			return err
		}
	}
	if inFile, sorted, unpaired := losses[0], losses[1], losses[2]; 0 <= inFile && learntRatio*inFile < min(sorted, unpaired) {
		return badinput.Errorf("%s: the model has learnt the columns in the file's order: its loss is %.3g with that, and %.3g with the order of their names; "+
			"add %v file, or %[4]v name to train it anew", r.source.Name(), inFile, sorted, option.ColumnOrder)
	}
	return nil
}

func (r *rankTrainer) trialLoss(ctx context.Context, t *trial) (float64, error) {
	defer r.Profile.Omit(r.engine.Rank())()
	var sum, count float64
	for ; t.step < r.perEpoch && t.step*r.settings.GlobalBatch() < mostTrialSamples; t.step++ {
		tallies, err := r.engine.EvalTallies(ctx, t.at)
		if err != nil {
			return 0, err
		}
		for _, tally := range tallies {
			sum, count = sum+tally.Sum, count+tally.Count
		}
	}
	return sum / count, nil
}

// trial is a table's batches, fed in one way.
type trial struct {
	labels, features *data.Loader
	order            []int // the column that each feature comes from; nil leaves them sorted
	step, micro      int
}

func (t *trial) at(micro int) runtime.Batch {
	t.micro = micro
	return t
}

func (t *trial) Fill(inputs []runtime.Input, dst [][]byte) (int, error) {
	x := slices.IndexFunc(inputs, func(in runtime.Input) bool { return !in.Labels && in.Name != passes.Labels })
	if _, err := t.features.Batches(t.step)(t.micro).Fill(inputs, dst); err != nil {
		return 0, err
	}
	features := bytes.Clone(dst[x])
	samples, err := t.labels.Batches(t.step)(t.micro).Fill(inputs, dst)
	size := len(features) / inputs[x].Size()
	for i := range inputs[x].Size() {
		from := i
		if n := len(t.order); n > 0 {
			from = i - i%n + t.order[i%n]
		}
		copy(dst[x][i*size:][:size], features[from*size:])
	}
	return samples, err
}
