package ir

import (
	"bytes"
	"encoding/binary"
	"math"
)

// Tensor is a typed block of little-endian elements in host memory.
type Tensor struct {
	Type
	Data []byte
}

// NewTensor returns a tensor of zeros.
func NewTensor(t Type) *Tensor { return &Tensor{t, make([]byte, t.Bytes())} }

// TensorOf returns a tensor that holds the given elements, converted to t's element type.
func TensorOf[E int | int64 | float32 | float64](t Type, elements ...E) *Tensor {
	out := NewTensor(t)
	for i, e := range elements {
		if t.DType.IsFloat() {
			out.SetFloat(i, float64(e))
		} else {
			out.SetInt(i, int64(e))
		}
	}
	return out
}

var le = binary.LittleEndian

// code returns the bits of element i.
func (t *Tensor) code(i int) uint64 {
	switch bits := t.DType.Bits(); bits {
	case 64:
		return le.Uint64(t.Data[8*i:])
	case 32:
		return uint64(le.Uint32(t.Data[4*i:]))
	case 16:
		return uint64(le.Uint16(t.Data[2*i:]))
	default:
		return uint64(t.Data[i*bits/8]>>(i*bits%8)) & (1<<bits - 1)
	}
}

// setCode stores the low bits of code in element i.
func (t *Tensor) setCode(i int, code uint64) {
	switch bits := t.DType.Bits(); bits {
	case 64:
		le.PutUint64(t.Data[8*i:], code)
	case 32:
		le.PutUint32(t.Data[4*i:], uint32(code))
	case 16:
		le.PutUint16(t.Data[2*i:], uint16(code))
	case 8:
		t.Data[i] = byte(code)
	default:
		shared, shift := &t.Data[i*bits/8], i*bits%8
		mask := byte(1<<bits-1) << shift
		*shared = *shared&^mask | byte(code)<<shift&mask
	}
}

// Float returns element i as a float64.
func (t *Tensor) Float(i int) float64 {
	switch {
	case t.DType.IsQuantized():
		return decodeNF4(t.Data, i)
	case t.DType.IsFloat():
		return dtypes[t.DType].decode(t.code(i))
	}
	return float64(t.Int(i))
}

// Int returns element i as an int64. A float is cut toward zero.
func (t *Tensor) Int(i int) int64 {
	switch dtypes[t.DType].kind {
	case boolKind:
		return int64(min(t.code(i), 1))
	case floatKind:
		return saturate(t.Float(i), 63)
	}
	unused := 64 - t.DType.Bits()
	return int64(t.code(i)) << unused >> unused
}

// SetFloat converts x as [OpCast] does and stores it in element i. A quantized tensor can only be set whole, by [Tensor.SetElements].
func (t *Tensor) SetFloat(i int, x float64) {
	switch dtypes[t.DType].kind {
	case floatKind:
		t.setCode(i, dtypes[t.DType].encode(x))
	case boolKind:
		t.SetBool(i, x != 0)
	default:
		t.SetInt(i, saturate(x, t.DType.Bits()-1))
	}
}

// SetInt converts x as [OpCast] does and stores it in element i.
func (t *Tensor) SetInt(i int, x int64) {
	switch {
	case t.DType.IsInt():
		t.setCode(i, uint64(x))
	case t.DType.Bits() == 64:
		t.SetFloat(i, float64(x))
	default: // by way of float64, it would be rounded twice
		t.SetFloat(i, float64(float32(x)))
	}
}

// SetBool stores x in element i of a Bool tensor.
func (t *Tensor) SetBool(i int, x bool) {
	t.Data[i] = 0
	if x {
		t.Data[i] = 1
	}
}

// setUnsaturated stores x in element i of a float tensor, and reports whether it is in the type's range.
// Unlike a cast, it keeps an infinity in any type that has one.
func (t *Tensor) setUnsaturated(i int, x float64) (fits bool) {
	t.SetFloat(i, x)
	switch f := t.DType.Format(); {
	case math.IsNaN(x):
		return f.Specials != OnlyFinite
	case !f.Saturates:
		return math.IsInf(x, 0) || !math.IsInf(t.Float(i), 0)
	case math.IsInf(x, 0) && f.Specials == InfinityAndNaN:
		t.setCode(i, t.code(i)+1) // the code after the largest
		return true
	}
	return math.Abs(x) <= t.DType.Max()
}

// Element returns the bytes of element i, whose type must fill whole bytes.
func (t *Tensor) Element(i int) []byte {
	size := t.DType.Size()
	return t.Data[i*size : (i+1)*size]
}

// Floats returns every element as a float64.
func (t *Tensor) Floats() []float64 {
	out := make([]float64, t.Size())
	for i := range out {
		out[i] = t.Float(i)
	}
	return out
}

// Convert returns t with each element cast to dtype, or t itself if it has that type.
func (t *Tensor) Convert(dtype DType) *Tensor {
	if t.DType == dtype {
		return t
	}
	out := NewTensor(Type{dtype, t.Shape})
	out.SetElements(t)
	return out
}

// SetElements casts each element of src to t's type, and stores it at the same index in t.
// It has loops of its own between bf16 and float32, which most large models go through and which are several times faster.
func (t *Tensor) SetElements(src *Tensor) {
	switch n := src.Size(); {
	case src.DType == F32 && t.DType == F32:
		copy(t.Data, src.Data[:4*n])
	case t.DType.IsQuantized():
		encodeNF4(t.Data, src)
	case src.DType == BF16 && t.DType == F32:
		for i := range n {
			if bits := uint32(le.Uint16(src.Data[2*i:])) << 16; isNaN(bits) {
				t.SetFloat(i, src.Float(i))
			} else {
				le.PutUint32(t.Data[4*i:], bits)
			}
		}
	case src.DType == F32 && t.DType == BF16:
		for i := range n {
			if bits := le.Uint32(src.Data[4*i:]); isNaN(bits) {
				t.SetFloat(i, math.NaN())
			} else {
				le.PutUint16(t.Data[2*i:], uint16((bits+0x7fff+bits>>16&1)>>16)) // to nearest, ties to even
			}
		}
	case src.DType.IsFloat():
		for i := range n {
			t.SetFloat(i, src.Float(i))
		}
	default:
		for i := range n {
			t.SetInt(i, src.Int(i))
		}
	}
}

func isNaN(f32 uint32) bool { return f32<<1 > 0xff<<24 }

// Equal reports whether t and u have the same type and the same bits.
func (t *Tensor) Equal(u *Tensor) bool {
	if t == nil || u == nil {
		return t == u
	}
	return t.Type.Equal(u.Type) && bytes.Equal(t.Data, u.Data)
}

// saturate cuts x toward zero and clamps it to a signed integer with this many value bits. NaN is 0.
func saturate(x float64, bits int) int64 {
	switch limit := math.Ldexp(1, bits); {
	case math.IsNaN(x):
		return 0
	case x >= limit:
		return int64(uint64(1)<<bits - 1)
	case x <= -limit:
		return -1 << bits
	}
	return int64(x)
}
