package train

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/runtime"
	"github.com/dscc-dev/dscc/runtime/data"
)

// maxPrefetch is the most bytes of a step's micro-batches that a rank copies ahead.
const maxPrefetch = 256 << 20

// prefetcher copies a rank's share of a global batch out of the data's files before any of it runs. If a file has
// changed, the ranks can then agree to stop while their state is consistent. In the middle of a step they could not.
type prefetcher struct {
	name    string
	watch   mapfile.Watch
	source  runtime.Batches
	batches runtime.Batches // f.at, which would be allocated each time it was taken

	inputs  [][]byte // of each micro-batch in turn
	samples []int    // in each micro-batch that was copied
	buffer  []byte
	micro   int
}

func newPrefetcher(source *data.Source) *prefetcher {
	f := &prefetcher{name: source.Name(), watch: watchData(source)}
	f.batches = f.at
	return f
}

// read copies the micro-batches that a function gives. It may first set the engine's length.
func (f *prefetcher) read(engine *runtime.Engine, batches func() runtime.Batches) error {
	return f.watch.Read(func() error {
		f.source = batches()
		inputs, size := engine.Inputs(), 0
		for _, in := range inputs {
			size += in.Bytes()
		}
		count := min(engine.Settings().Accumulation, max(maxPrefetch/max(size, 1), 1))
		if len(f.buffer) < count*size {
			f.buffer = make([]byte, count*size)
		}
		f.inputs, f.samples = f.inputs[:0], f.samples[:0]
		for micro, rest := 0, f.buffer; micro < count; micro++ {
			for _, in := range inputs {
				f.inputs, rest = append(f.inputs, rest[:in.Bytes()]), rest[in.Bytes():]
			}
			samples, err := f.source(micro).Fill(inputs, f.inputs[micro*len(inputs):])
			if err != nil {
				return err
			}
			f.samples = append(f.samples, samples)
		}
		return nil
	})
}

// agree takes each rank's error from read, and returns one on all ranks if any had one.
func (f *prefetcher) agree(ctx context.Context, engine *runtime.Engine, own error) error {
	failed, err := engine.Any(ctx, own != nil)
	switch {
	case err != nil || !failed:
		return err
	case own == nil:
		own = f.watch.Read(func() error { return nil })
	}
	if own == nil {
		own = fmt.Errorf("%s %w on another host", f.name, driver.ErrInputChanged)
	}
	return shared{own}
}

// shared is an error that every rank has at the same point, and that leaves the engines usable.
type shared struct{ error }

func (s shared) Unwrap() error { return s.error }

func (f *prefetcher) at(micro int) runtime.Batch {
	f.micro = micro
	return f
}

func (f *prefetcher) Fill(inputs []runtime.Input, dst [][]byte) (samples int, err error) {
	if f.micro >= len(f.samples) {
		err = f.watch.Read(func() error {
			samples, err = f.source(f.micro).Fill(inputs, dst)
			return err
		})
		return samples, err
	}
	for i := range dst {
		copy(dst[i], f.inputs[f.micro*len(dst)+i])
	}
	return f.samples[f.micro], nil
}
