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

// Float returns element i as a float64.
func (t *Tensor) Float(i int) float64 {
	switch t.DType {
	case E4M3, E5M2:
		return fp8Value(t.DType, t.Data[i])
	case BF16:
		return float64(math.Float32frombits(uint32(le.Uint16(t.Data[2*i:])) << 16))
	case F16:
		return f16Value(le.Uint16(t.Data[2*i:]))
	case F32:
		return float64(math.Float32frombits(le.Uint32(t.Data[4*i:])))
	case F64:
		return math.Float64frombits(le.Uint64(t.Data[8*i:]))
	}
	return float64(t.Int(i))
}

// Int returns element i as an int64. A float is cut toward zero.
func (t *Tensor) Int(i int) int64 {
	switch t.DType {
	case Bool:
		return int64(min(t.Data[i], 1))
	case I32:
		return int64(int32(le.Uint32(t.Data[4*i:])))
	case I64:
		return int64(le.Uint64(t.Data[8*i:]))
	}
	return saturate(t.Float(i), 63)
}

// SetFloat converts x as [OpCast] does and stores it in element i.
func (t *Tensor) SetFloat(i int, x float64) {
	switch t.DType {
	case E4M3, E5M2:
		t.Data[i] = fp8Bits(t.DType, float32(x))
	case BF16:
		le.PutUint16(t.Data[2*i:], bf16Bits(float32(x)))
	case F16:
		le.PutUint16(t.Data[2*i:], f16Bits(float32(x)))
	case F32:
		le.PutUint32(t.Data[4*i:], math.Float32bits(float32(x)))
	case F64:
		le.PutUint64(t.Data[8*i:], math.Float64bits(x))
	case Bool:
		t.SetBool(i, x != 0)
	default:
		t.SetInt(i, saturate(x, 8*t.DType.Size()-1))
	}
}

// SetInt converts x as [OpCast] does and stores it in element i.
func (t *Tensor) SetInt(i int, x int64) {
	switch t.DType {
	case Bool:
		t.SetBool(i, x != 0)
	case I32:
		le.PutUint32(t.Data[4*i:], uint32(x))
	case I64:
		le.PutUint64(t.Data[8*i:], uint64(x))
	case F64:
		t.SetFloat(i, float64(x))
	default:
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

// Element returns the bytes of element i.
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
	for i := range t.Size() {
		if t.DType.IsFloat() {
			out.SetFloat(i, t.Float(i))
		} else {
			out.SetInt(i, t.Int(i))
		}
	}
	return out
}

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
