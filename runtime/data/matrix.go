package data

import (
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"github.com/dscc-dev/dscc/ir"
)

// The types that a table's cells are stored in.
var (
	f32 = element{kind: float, size: 4}
	f64 = element{kind: float, size: 8}
	i32 = element{kind: signed, size: 4}
)

// matrix is the values of some of a table's columns, row by row. They lie outside Go's heap, where the collector
// would let as much garbage build up again. Only the pages that are written become resident.
type matrix struct {
	element
	values, mapping []byte
	bound           bool // a Set may be reading it

	// These describe the values as the file has them.
	largest             float64 // in magnitude
	rounded, fractional bool
}

func newMatrix(e element, capacity int) (*matrix, error) {
	mapping, err := unix.Mmap(-1, 0, max(capacity, 1)*e.size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("there is no room for its %d cells: %w; save it as .npz or safetensors", capacity, err)
	}
	return &matrix{element: e, values: mapping[:0], mapping: mapping}, nil
}

// free does nothing the second time.
func (m *matrix) free() error {
	mapping := m.mapping
	if m.values, m.mapping = nil, nil; mapping == nil {
		return nil
	}
	return unix.Munmap(mapping)
}

func (m *matrix) add(x float64) {
	m.largest, m.fractional = max(m.largest, math.Abs(x)), m.fractional || x != math.Trunc(x)
	switch {
	case m.size == f64.size:
		m.values = le.AppendUint64(m.values, math.Float64bits(x))
	case m.kind == float:
		m.values, m.rounded = le.AppendUint32(m.values, math.Float32bits(float32(x))), m.rounded || float64(float32(x)) != x
	default:
		m.values = le.AppendUint32(m.values, uint32(int32(x)))
	}
}

type cellParser func(r row, column int) (float64, error)

func (m *matrix) addRow(r row, columns []int, parse cellParser) error {
	for _, column := range columns {
		x, err := parse(r, column)
		if err != nil {
			return err
		}
		m.add(x)
	}
	return nil
}

// storageFor is the type in which an input sees the values as the file has them. Floats of up to 32 bits are
// converted through float32 anyway, so they need no more unless a value is out of range and must be reported.
func (m *matrix) storageFor(input ir.DType) element {
	switch {
	case m.element == i32 && input.IsFloat(): // which would refuse an integer that it must round
		return f64
	case !m.rounded, input.IsFloat() && input != ir.F64 && m.largest <= input.Max():
		return m.element
	case !input.IsFloat() && !m.fractional && m.largest <= math.MaxInt32:
		return i32
	}
	return f64
}
