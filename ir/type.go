package ir

import "fmt"

// DType is the type of a tensor's elements. All that is known of one is its row in the table below.
type DType uint8

// The element types. Their order means nothing, and stored files hold their names.
const (
	Void DType = iota // an op with no tensor result
	Bool
	I32
	I64
	E4M3
	E5M2
	BF16
	F16
	F32
	F64 // for constants and the interpreter; no target computes in it
	NF4 // for frozen weights, which are only ever cast from it
)

var dtypes = []traits{
	Void: {name: "void"},
	Bool: {name: "bool", bits: 8, kind: boolKind},
	I32:  {name: "i32", bits: 32, kind: intKind},
	I64:  {name: "i64", bits: 64, kind: intKind},
	E4M3: float("e4m3", FloatFormat{ExponentBits: 4, MantissaBits: 3, Specials: OnlyNaN, Saturates: true}),
	E5M2: float("e5m2", FloatFormat{ExponentBits: 5, MantissaBits: 2, Saturates: true}),
	BF16: float("bf16", FloatFormat{ExponentBits: 8, MantissaBits: 7}),
	F16:  float("f16", FloatFormat{ExponentBits: 5, MantissaBits: 10}),
	F32:  float("f32", FloatFormat{ExponentBits: 8, MantissaBits: 23}),
	F64:  float("f64", FloatFormat{ExponentBits: 11, MantissaBits: 52}),
	NF4:  {name: "nf4", bits: 4, kind: floatKind},
}

type traits struct {
	name string // in IR text
	bits int    // of an element in memory: 8, 16, 32, 64, or a divisor of 8
	kind kind

	// Only floats that are not quantized have the rest. Integers are in two's complement, and a bool is 0 or 1.
	format                  FloatFormat
	max, minNormal, epsilon float64
	decode                  func(code uint64) float64
	encode                  func(x float64) (code uint64)
}

type kind uint8

const (
	boolKind kind = iota + 1
	intKind
	floatKind
)

// float derives a type's traits from its format.
func float(name string, f FloatFormat) traits {
	decode := f.decoder()
	return traits{name: name, bits: f.bits(), kind: floatKind, format: f, decode: decode, encode: f.encoder(),
		max: decode(f.largestCode()), minNormal: decode(1 << f.MantissaBits), epsilon: powerOfTwo(-f.MantissaBits)}
}

// DTypes lists every element type that ops compute in, which [Void] and the quantized ones are not.
func DTypes() []DType {
	var all []DType
	for d := range dtypes {
		if DType(d) != Void && !DType(d).IsQuantized() {
			all = append(all, DType(d))
		}
	}
	return all
}

func (d DType) String() string { return dtypes[d].name }

// Bits is the width of one element in memory. Elements narrower than a byte share one, the first in its low bits.
func (d DType) Bits() int { return dtypes[d].bits }

// Size is the number of bytes that one element needs when it is alone. For several, see [Type.Bytes].
func (d DType) Size() int { return bytesFor(d.Bits()) }

func bytesFor(bits int) int { return (bits + 7) / 8 }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return dtypes[d].kind == floatKind }

// IsQuantized reports whether d is a float whose elements are stored in blocks that share a scale.
func (d DType) IsQuantized() bool { return d == NF4 }

// Block is the number of elements that are stored together. A tensor can be cut only between blocks.
func (d DType) Block() int {
	if d.IsQuantized() {
		return NF4Block
	}
	return 1
}

// IsFP8 reports whether d is a float of 8 bits.
func (d DType) IsFP8() bool { return d.IsFloat() && d.Bits() == 8 }

// IsInt reports whether d is an integer type. Bool is not one.
func (d DType) IsInt() bool { return dtypes[d].kind == intKind }

// Accumulator is the type that sums of d are kept in.
func (d DType) Accumulator() DType {
	if d.IsFloat() && d.Bits() < F32.Bits() {
		return F32
	}
	return d
}

// Format is the layout of a float type, and zero for any other.
func (d DType) Format() FloatFormat { return dtypes[d].format }

// Max is the largest finite value of a float type, and 0 for any other.
func (d DType) Max() float64 { return dtypes[d].max }

// MinNormal is the least positive normal value of a float type, and 0 for any other.
func (d DType) MinNormal() float64 { return dtypes[d].minNormal }

// Epsilon is the gap from 1 to the next value of a float type, and 0 for any other.
func (d DType) Epsilon() float64 { return dtypes[d].epsilon }

// Holds reports whether d and other are floats, and every finite value of other is exact in d.
func (d DType) Holds(other DType) bool {
	return d.IsFloat() && other.IsFloat() && !other.IsQuantized() && d.Max() >= other.Max() && d.Epsilon() <= other.Epsilon() &&
		d.MinNormal()*d.Epsilon() <= other.MinNormal()*other.Epsilon()
}

// MarshalText gives the name that IR text uses.
func (d DType) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads the name that IR text uses.
func (d *DType) UnmarshalText(text []byte) error {
	for i, info := range dtypes {
		if info.name == string(text) {
			*d = DType(i)
			return nil
		}
	}
	return fmt.Errorf("unknown element type %q", text)
}

// Type is the type of a tensor.
type Type struct {
	DType DType `json:"dtype"`
	Shape Shape `json:"shape"`
}

// TypeOf builds a Type.
func TypeOf(dtype DType, shape ...int) Type { return Type{dtype, shape} }

// Size is the number of elements.
func (t Type) Size() int { return t.Shape.Size() }

// Rank is the number of axes.
func (t Type) Rank() int { return len(t.Shape) }

// Bytes is the storage that one tensor of this type needs.
func (t Type) Bytes() int {
	if t.DType.IsQuantized() {
		return (t.Size() + NF4Block - 1) / NF4Block * NF4BlockBytes
	}
	return bytesFor(t.Size() * t.DType.Bits())
}

// Equal reports whether t and u are the same type.
func (t Type) Equal(u Type) bool { return t.DType == u.DType && t.Shape.Equal(u.Shape) }

func (t Type) String() string { return t.DType.String() + t.Shape.String() }
