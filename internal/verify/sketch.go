package verify

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// python/dscc_export.py has the same constants. The period is prime, and the stride is that over the golden ratio.
const (
	period  = 65521
	stride  = 40493
	buckets = 64
)

// sketch is signed sums of a tensor's elements. It is linear, and two tensors are about as far apart as their sketches.
type sketch [buckets]float64

// sketchOf takes an infinity, as in a mask, for zero.
func sketchOf(t *ir.Tensor) (s sketch) {
	size := t.Size()
	folded := make([]float64, min(size, period))
	for i := range size {
		if x := t.Float(i); !math.IsInf(x, 0) {
			folded[i%period] += x
		}
	}
	for position, x := range folded {
		s[position%buckets] += x * float64(1-position*position*stride%period%2*2)
	}
	return s
}

func (s sketch) minus(other sketch) sketch {
	for i, x := range other {
		s[i] -= x
	}
	return s
}

func (s sketch) norm() (n float64) {
	for _, x := range s {
		n = math.Hypot(n, x)
	}
	return n
}
