// Package weights reads a model's weights lazily. It has the kinds of [ir.Source] that a weight can come from, reads
// any of them in chunks, and matches a file's tensors with a model's. Nothing here holds more than a chunk of a tensor,
// unless it returns a whole one.
package weights

import (
	"bytes"
	"errors"
	"io"
	"sync"

	"github.com/dscc-dev/dscc/ir"
)

// chunk is the most elements that are read at once. It is a megabyte of float32.
const chunk = 1 << 18

var buffers = sync.Pool{New: func() any { return new([8 * chunk]byte) }}

// ValueType is the type in which a tensor is given, returned and saved, whatever type a program keeps it in.
// A parameter's is float32 even where it is frozen and kept in fewer bits.
func ValueType(role ir.Role, whole ir.Type) ir.Type {
	if role == ir.Param && whole.DType.IsFloat() {
		whole.DType = ir.F32
	}
	return whole
}

// Fits reports whether a source can be read as a tensor of some type. Floats of any width are converted.
func Fits(s ir.Source, want ir.Type) bool {
	stored := s.Stored()
	return stored.Shape.Equal(want.Shape) && stored.DType.IsFloat() == want.DType.IsFloat()
}

// Scan calls visit with each chunk of a source in turn, as a flat tensor that is valid until visit returns.
func Scan(s ir.Source, visit func(first int, part *ir.Tensor) error) error {
	t := s.Stored()
	return scanRange(s, 0, t.Size(), visit)
}

func scanRange(s ir.Source, first, end int, visit func(first int, part *ir.Tensor) error) error {
	buffer, dtype := buffers.Get().(*[8 * chunk]byte), s.Stored().DType
	defer buffers.Put(buffer)
	for ; first < end; first += chunk {
		t := ir.TypeOf(dtype, min(chunk, end-first))
		part := &ir.Tensor{Type: t, Data: buffer[:t.Bytes()]}
		if err := s.ReadAt(part.Data, first); err != nil {
			return err
		}
		if err := visit(first, part); err != nil {
			return err
		}
	}
	return nil
}

// Write writes the elements of a source.
func Write(w io.Writer, s ir.Source) error {
	return Scan(s, func(_ int, part *ir.Tensor) error {
		_, err := w.Write(part.Data)
		return err
	})
}

// Zeros returns a new tensor whose shape is its own, so that a caller may change both.
func Zeros(t ir.Type) *ir.Tensor {
	return ir.NewTensor(ir.TypeOf(t.DType, append([]int(nil), t.Shape...)...))
}

// Copy returns the elements of a source in a new tensor, which shares nothing with it.
func Copy(s ir.Source) (*ir.Tensor, error) {
	t := Zeros(s.Stored())
	for first := 0; first < t.Size(); first += chunk {
		if err := s.ReadAt(elements(t.Data, t.DType, first, min(chunk, t.Size()-first)), first); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// errFound ends a scan early.
var errFound = errors.New("found")

// Contains reports whether some element of a source, given its position and its value, passes a test.
func Contains(s ir.Source, test func(position int, x float64) bool) (bool, error) {
	return found(Scan(s, func(first int, part *ir.Tensor) error {
		for i := range part.Size() {
			if test(first+i, part.Float(i)) {
				return errFound
			}
		}
		return nil
	}))
}

// Equal reports whether two sources have the same type and the same bits.
func Equal(a, b ir.Source) (bool, error) {
	if !a.Stored().Equal(b.Stored()) || !isComplete(a) || !isComplete(b) {
		return false, nil
	}
	differs, err := found(Scan(a, func(first int, part *ir.Tensor) error {
		return scanRange(b, first, first+part.Size(), func(_ int, other *ir.Tensor) error {
			if !bytes.Equal(part.Data, other.Data) {
				return errFound
			}
			return nil
		})
	}))
	return !differs && err == nil, err
}

func found(err error) (bool, error) {
	if errors.Is(err, errFound) {
		return true, nil
	}
	return false, err
}

// elements is the bytes of count elements of data, from first on.
func elements(data []byte, dtype ir.DType, first, count int) []byte {
	return data[ir.TypeOf(dtype, first).Bytes():][:ir.TypeOf(dtype, count).Bytes()]
}

// countIn is the number of elements that some bytes have room for.
func countIn(data []byte, dtype ir.DType) int {
	return len(data) / ir.TypeOf(dtype, dtype.Block()).Bytes() * dtype.Block()
}
