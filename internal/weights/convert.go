package weights

import (
	"sync"

	"github.com/dscc-dev/dscc/ir"
)

// As is a source with each element cast to dtype, as [ir.Tensor.Convert] casts it. One of a quantized type can only be read from the start of a block.
func As(s ir.Source, dtype ir.DType) ir.Source {
	if s.Stored().DType == dtype {
		return s
	} else if dtype.IsQuantized() {
		return derived{s, dtype, quantize}
	}
	return derived{s, dtype, (*ir.Tensor).SetElements}
}

// quantize shares a chunk out among the cores, since it takes several times as long as reading one.
func quantize(dst, src *ir.Tensor) {
	const piece = chunk / 16
	var pieces sync.WaitGroup
	for first := 0; first < src.Size(); first += piece {
		n := min(piece, src.Size()-first)
		to, from := rangeOf(dst, first, n), rangeOf(src, first, n)
		pieces.Go(func() { to.SetElements(from) })
	}
	pieces.Wait()
}

// Holds reports whether every element of a source is exact in a float type. It reads them only if their own type leaves that open.
func Holds(dtype ir.DType, s ir.Source) (bool, error) {
	if dtype.Holds(s.Stored().DType) {
		return true, nil
	}
	return Equal(As(As(s, dtype), ir.F32), As(s, ir.F32))
}

// Scaled is a source with each element multiplied by factor, and then rounded once to dtype.
func Scaled(s ir.Source, factor float64, dtype ir.DType) ir.Source {
	return derived{s, dtype, func(dst, src *ir.Tensor) {
		for i := range src.Size() {
			dst.SetFloat(i, src.Float(i)*factor)
		}
	}}
}

// derived is an elementwise function of another source.
type derived struct {
	from  ir.Source
	dtype ir.DType
	apply func(dst, src *ir.Tensor)
}

func (d derived) Stored() ir.Type { return ir.Type{DType: d.dtype, Shape: d.from.Stored().Shape} }

func (d derived) ReadAt(dst []byte, first int) error {
	return scanRange(d.from, first, min(first+countIn(dst, d.dtype), d.from.Stored().Size()), func(at int, part *ir.Tensor) error {
		d.apply(&ir.Tensor{Type: ir.Type{DType: d.dtype, Shape: part.Shape}, Data: elements(dst, d.dtype, at-first, part.Size())}, part)
		return nil
	})
}

// Mean is the mean of some sources of one type, summed in float64.
func Mean(sources []ir.Source) ir.Source {
	if len(sources) == 1 {
		return sources[0]
	}
	return mean(sources)
}

type mean []ir.Source

func (m mean) Stored() ir.Type { return m[0].Stored() }

func (m mean) ReadAt(dst []byte, first int) error {
	dtype := m.Stored().DType
	sums := make([]float64, countIn(dst, dtype))
	term := &ir.Tensor{Type: ir.TypeOf(dtype, len(sums)), Data: dst}
	for _, s := range m {
		if err := s.ReadAt(dst, first); err != nil {
			return err
		}
		for i := range sums {
			sums[i] += term.Float(i)
		}
	}
	for i, sum := range sums {
		term.SetFloat(i, sum/float64(len(m)))
	}
	return nil
}
