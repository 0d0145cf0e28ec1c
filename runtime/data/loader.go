package data

import (
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
)

// Order says how an epoch goes through the samples.
type Order struct {
	Shuffle  bool
	Seed     uint64
	DropLast bool // leave out the samples that do not fill a last batch
}

// Loader gives one rank its share of each step. It keeps no position, so a run can start at any step.
type Loader struct {
	set      *Set
	settings program.Settings
	rank     int
	order    Order
	steps    int
}

// Loader returns the loader of one data-parallel rank, which in a pipeline is a replica.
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
	return &Loader{s, settings, rank, o, steps}, nil
}

// StepsPerEpoch is the number of optimizer steps in one pass over the samples.
func (l *Loader) StepsPerEpoch() int { return l.steps }

// Fill writes a micro-batch of a step, both counted from 0, to dst, which has one slice for each
// input in the order given to [Source.Bind]. It returns how many rows are real. The others, in the
// short last batch of an epoch, repeat a valid sample. Fill allocates nothing.
func (l *Loader) Fill(step, micro int, dst [][]byte) (samples int) {
	s, n := &l.settings, l.set.samples
	first := step%l.steps*s.GlobalBatch() + (l.rank*s.Accumulation+micro)*s.MicroBatch
	shuffle := newPermutation(n, l.order.Seed, step/l.steps)
	for row := range s.MicroBatch {
		sample := min(first+row, n-1)
		if l.order.Shuffle {
			sample = shuffle.at(sample)
		}
		for i := range l.set.feeds {
			size := len(dst[i]) / s.MicroBatch
			l.set.feeds[i].copySample(dst[i][row*size:][:size], sample)
		}
	}
	return min(max(n-first, 0), s.MicroBatch)
}
