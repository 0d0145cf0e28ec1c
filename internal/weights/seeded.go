package weights

import (
	"math/rand/v2"
	"sync"

	"github.com/dscc-dev/dscc/ir"
)

// markEvery is how many elements lie between two saved states of a generator.
const markEvery = 1 << 14

// Seeded is a source whose elements are drawn in order from a generator, each time they are read.
// draw must depend on nothing but its argument.
func Seeded(t ir.Type, start rand.PCG, draw func(*rand.Rand) float64) ir.Source {
	return &seeded{Type: t, draw: draw, marks: []rand.PCG{start}}
}

// A draw may take any number of the generator's outputs, so there is no formula for where an element's draw begins.
// The first reader to pass each mark saves the generator's state there, and later ones start from the nearest.
type seeded struct {
	ir.Type
	draw func(*rand.Rand) float64

	mu    sync.Mutex
	marks []rand.PCG
}

func (s *seeded) Stored() ir.Type { return s.Type }

func (s *seeded) origin() Origin { return Model }

func (s *seeded) ReadAt(dst []byte, first int) error {
	s.mu.Lock()
	mark := min(first/markEvery, len(s.marks)-1)
	state := s.marks[mark]
	s.mu.Unlock()
	random, out := rand.New(&state), &ir.Tensor{Type: s.Type, Data: dst}
	for i, end := mark*markEvery, first+countIn(dst, s.DType); i < end; i++ {
		if x := s.draw(random); i >= first {
			out.SetFloat(i-first, x)
		}
		if (i+1)%markEvery == 0 {
			s.save((i+1)/markEvery, state)
		}
	}
	return nil
}

func (s *seeded) save(mark int, state rand.PCG) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if mark == len(s.marks) {
		s.marks = append(s.marks, state)
	}
}
