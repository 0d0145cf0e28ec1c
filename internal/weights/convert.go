package weights

import (
	"encoding/binary"
	"math"

	"github.com/dscc-dev/dscc/ir"
)

var le = binary.LittleEndian

// As is a source with each element cast to dtype, as [ir.Tensor.Convert] casts it.
func As(s ir.Source, dtype ir.DType) ir.Source {
	if s.Stored().DType == dtype {
		return s
	}
	return derived{s, dtype, convert}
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
	return scanRange(d.from, first, first+countIn(dst, d.dtype), func(at int, part *ir.Tensor) error {
		d.apply(&ir.Tensor{Type: ir.Type{DType: d.dtype, Shape: part.Shape}, Data: elements(dst, d.dtype, at-first, part.Size())}, part)
		return nil
	})
}

// convert has loops of its own between bf16 and float32, which most large models go through and which are several times faster.
func convert(dst, src *ir.Tensor) {
	switch n := src.Size(); {
	case src.DType == ir.BF16 && dst.DType == ir.F32:
		for i := range n {
			if bits := uint32(le.Uint16(src.Data[2*i:])) << 16; isNaN(bits) {
				dst.SetFloat(i, src.Float(i))
			} else {
				le.PutUint32(dst.Data[4*i:], bits)
			}
		}
	case src.DType == ir.F32 && dst.DType == ir.BF16:
		for i := range n {
			if bits := le.Uint32(src.Data[4*i:]); isNaN(bits) {
				dst.SetFloat(i, math.NaN())
			} else {
				le.PutUint16(dst.Data[2*i:], uint16((bits+0x7fff+bits>>16&1)>>16)) // to nearest, ties to even
			}
		}
	case src.DType.IsFloat():
		for i := range n {
			dst.SetFloat(i, src.Float(i))
		}
	default:
		for i := range n {
			dst.SetInt(i, src.Int(i))
		}
	}
}

func isNaN(bits uint32) bool { return bits<<1 > 0xff<<24 }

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
