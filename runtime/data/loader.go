package data

import (
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/runtime"
)

// Order says how an epoch goes through the samples.
type Order struct {
	Shuffle  bool
	Seed     uint64
	DropLast bool // leave out the samples that do not fill a last batch
}

// Loader gives one rank its share of each step. It is a [runtime.Batch] that moves on each time it is read, so a
// loop of Forward calls goes through the data, epoch after epoch. What a step holds depends only on its number,
// so a run can start at any step. A loader allocates nothing, and is not safe for concurrent use.
type Loader struct {
	set      *Set
	settings program.Settings
	rank     int
	order    Order
	steps    int       // in an epoch
	grouping *grouping // nil unless shuffled text has several lengths

	next    int             // the micro-batch that Fill writes, counted over all steps
	step    int             // the one that batches reads
	batches runtime.Batches // l.batch, which would be allocated each time it was taken
}

// Loader binds s to an engine's inputs, and returns that rank's loader. It starts at the step that the engine
// has reached, and puts the engine at its full length. Ranks may call it at the same time, and share one [Set].
func (s *Source) Loader(engine *runtime.Engine, o Order) (*Loader, error) {
	engine.SetLength(math.MaxInt)
	set, err := s.shared(engine.Inputs())
	if err != nil {
		return nil, err
	}
	l, err := set.Loader(engine.Settings(), engine.Replica(), o)
	if err != nil {
		return nil, err
	}
	l.Seek(engine.Progress().Steps, 0)
	return l, nil
}

// Loader returns the loader of one replica, which is a rank unless the model is shared out among several.
func (s *Set) Loader(settings program.Settings, rank int, o Order) (*Loader, error) {
	batch := settings.GlobalBatch()
	if rank < 0 || rank >= settings.Replicas() || settings.MicroBatch < 1 || settings.Accumulation < 1 {
		return nil, fmt.Errorf("no data for rank %d of %d, with %d micro-batches of %d", rank, settings.Replicas(), settings.Accumulation, settings.MicroBatch)
	}
	steps := s.samples / batch
	switch short := s.samples%batch > 0; {
	case steps == 0 && (o.DropLast || !settings.Padding):
		return nil, badinput.Errorf("%s: there are %d samples, and one step takes %d; use more data, or a smaller train_batch_size", s.path, s.samples, batch)
	case !short || o.DropLast:
	case !settings.Padding:
		return nil, badinput.Errorf("%s: %d samples leave a short last batch, and %s; "+
			"drop that batch, or use a multiple of %d samples", s.path, s.samples, settings.WhyWhole(), batch)
	default:
		steps++
	}
	l := &Loader{set: s, settings: settings, rank: rank, order: o, steps: steps}
	if l.batches = l.batch; o.Shuffle {
		l.grouping = newGrouping(s.rows, o.Seed, batch)
	}
	return l, nil
}

// StepsPerEpoch is the number of optimizer steps in one pass over the samples.
func (l *Loader) StepsPerEpoch() int { return l.steps }

// Seek moves to a micro-batch of a step. Both count from 0, and steps count on over all epochs.
func (l *Loader) Seek(step, micro int) { l.next = step*l.settings.Accumulation + micro }

// Batches gives a step's micro-batches to [runtime.Engine.TrainBatch] and its like. The result is valid until
// the next call, and may be used more than once.
func (l *Loader) Batches(step int) runtime.Batches {
	l.step = step
	return l.batches
}

func (l *Loader) batch(micro int) runtime.Batch {
	l.Seek(l.step, micro)
	return l
}

// Fill implements [runtime.Batch]: it writes the micro-batch at the loader's position, and moves to the next.
// In the short last batch of an epoch, the rows after the samples repeat a valid sample. An engine at a
// shorter length gets the start of each row.
func (l *Loader) Fill(inputs []program.Tensor, dst [][]byte) (samples int, err error) {
	if !slices.EqualFunc(l.set.feeds, inputs, feed.fills) {
		return 0, badinput.Errorf("%s is bound to the inputs of another program; take a loader from this one", l.set.path)
	}
	if l.next < 0 {
		return 0, badinput.Errorf("%s: the loader is before its first step; steps and micro-batches count from 0", l.set.path)
	}
	s := &l.settings
	step, micro := l.next/s.Accumulation, l.next%s.Accumulation
	first, samples := (l.rank*s.Accumulation+micro)*s.MicroBatch, l.size(step)
	for row := range s.MicroBatch {
		sample := l.sample(step, min(first+row, samples-1))
		for i := range l.set.feeds {
			size := len(dst[i]) / s.MicroBatch
			l.set.feeds[i].copySample(dst[i][row*size:][:size], sample)
		}
	}
	l.next++
	return min(max(samples-first, 0), s.MicroBatch), nil
}

// size is the number of samples in a step's global batch.
func (l *Loader) size(step int) int {
	batch := l.settings.GlobalBatch()
	return min(batch, l.set.samples-step%l.steps*batch)
}

// sample is the one at a place in a step's global batch.
func (l *Loader) sample(step, i int) int {
	epoch, step := step/l.steps, step%l.steps
	index := step*l.settings.GlobalBatch() + i
	switch {
	case !l.order.Shuffle:
		return index
	case l.grouping != nil && step < l.grouping.steps:
		return l.grouping.at(epoch, step, i)
	}
	return newPermutation(l.set.samples, l.order.Seed, epoch).at(index)
}

// FitLength moves an engine to the shortest compiled length that holds every sample of a step, on every rank,
// and returns it. Like [runtime.Engine.SetLength], it returns 0 for a program with one length.
func (l *Loader) FitLength(engine *runtime.Engine, step int) int {
	full := engine.SetLength(math.MaxInt)
	if full == 0 {
		return 0
	}
	return engine.SetLength(l.Longest(step, full))
}
