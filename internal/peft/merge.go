package peft

import (
	"encoding/binary"
	"math"

	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// Merged is a layer's weight with its update added, in float32. Only the factors are held in memory.
func Merged(weight ir.Source, u passes.Update, values map[string]ir.Source) (ir.Source, error) {
	down, up := u.Factors()
	a, err := floats(values[down], u.Kind != passes.Linear)
	if err != nil {
		return nil, err
	}
	b, err := floats(values[up], u.Kind != passes.Linear)
	m := &merged{Source: weights.As(weight, ir.F32), left: b, right: a, rank: u.Rank, scale: float32(u.Scale)}
	if u.Kind != passes.Linear { // the weight is [in, out], so it gains Aᵀ·Bᵀ
		m.left, m.right = a, b
	}
	return m, err
}

// merged is a matrix plus scale·left·right, where left is [rows, rank] and right is [rank, columns].
type merged struct {
	ir.Source
	left, right []float32
	rank        int
	scale       float32
}

func (m *merged) ReadAt(dst []byte, first int) error {
	if err := m.Source.ReadAt(dst, first); err != nil {
		return err
	}
	columns := m.Stored().Shape[1]
	scratch := make([]float32, columns)
	for len(dst) > 0 {
		row, column := first/columns, first%columns
		sums := scratch[:min(columns-column, len(dst)/4)]
		clear(sums)
		for k, x := range m.left[row*m.rank:][:m.rank] {
			for j, y := range m.right[k*columns+column:][:len(sums)] {
				sums[j] += float32(x * y) // the conversion keeps it from being fused, so every machine gives the same bits
			}
		}
		for j, sum := range sums {
			weight := math.Float32frombits(binary.LittleEndian.Uint32(dst[4*j:]))
			binary.LittleEndian.PutUint32(dst[4*j:], math.Float32bits(weight+float32(m.scale*sum)))
		}
		dst, first = dst[4*len(sums):], first+len(sums)
	}
	return nil
}

// floats reads a matrix in row-major order, or its transpose.
func floats(s ir.Source, transposed bool) ([]float32, error) {
	shape := s.Stored().Shape
	out := make([]float32, shape.Size())
	return out, weights.Scan(s, func(first int, part *ir.Tensor) error {
		for i := range part.Size() {
			at := first + i
			if transposed {
				at = at%shape[1]*shape[0] + at/shape[1]
			}
			out[at] = float32(part.Float(i))
		}
		return nil
	})
}
