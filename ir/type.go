package ir

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// DType is the type of a tensor's elements.
type DType uint8

// The element types. F64 exists for constants and the interpreter; no target computes in it.
const (
	Void DType = iota // an op with no tensor result
	Bool
	I32
	I64
	E4M3 // 8 bits, with no infinity
	E5M2 // 8 bits: the high byte of an F16
	BF16
	F16
	F32
	F64
)

var dtypes = [...]struct {
	name string
	size int
}{
	Void: {"void", 0}, Bool: {"bool", 1}, I32: {"i32", 4}, I64: {"i64", 8},
	E4M3: {"e4m3", 1}, E5M2: {"e5m2", 1}, BF16: {"bf16", 2}, F16: {"f16", 2}, F32: {"f32", 4}, F64: {"f64", 8},
}

func (d DType) String() string { return dtypes[d].name }

// Size is the number of bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return d >= E4M3 }

// IsFP8 reports whether d is one of the 8-bit floats. A cast to one saturates.
func (d DType) IsFP8() bool { return d == E4M3 || d == E5M2 }

// IsInt reports whether d is an integer type. Bool is not one.
func (d DType) IsInt() bool { return d == I32 || d == I64 }

// Accumulator is the type that sums of d are kept in.
func (d DType) Accumulator() DType {
	if d.IsFloat() && d.Size() < F32.Size() {
		return F32
	}
	return d
}

// Max is the largest finite value of a float type, and 0 for any other.
func (d DType) Max() float64 {
	return [...]float64{E4M3: 448, E5M2: 57344, BF16: 0x1.fep127, F16: 65504, F32: math.MaxFloat32, F64: math.MaxFloat64}[d]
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

// Limits on one tensor. They keep every size and offset far from overflow.
const (
	MaxRank     = 12
	MaxElements = 1 << 40
)

// Shape is the extent of each axis, outermost first. Tensors are dense and row-major.
type Shape []int

// Size is the number of elements.
func (s Shape) Size() int {
	n := 1
	for _, d := range s {
		n *= d
	}
	return n
}

// Equal reports whether s and t have the same axes.
func (s Shape) Equal(t Shape) bool { return slices.Equal(s, t) }

// With returns a copy of s in which axis has the given extent.
func (s Shape) With(axis, extent int) Shape {
	t := slices.Clone(s)
	t[axis] = extent
	return t
}

// Strides is the distance, in elements, between neighbours along each axis.
func (s Shape) Strides() []int {
	strides, n := make([]int, len(s)), 1
	for axis := len(s) - 1; axis >= 0; axis-- {
		strides[axis] = n
		n *= s[axis]
	}
	return strides
}

// Repeats is n if stretching s to wide repeats each element n times in a row, and otherwise 0.
func (s Shape) Repeats(wide Shape) int {
	n := 1
	for axis := 1; axis <= len(wide) && (axis > len(s) || s[len(s)-axis] == 1); axis++ {
		n *= wide[len(wide)-axis]
	}
	if n*s.Size() != wide.Size() {
		return 0
	}
	return n
}

// Check refuses a negative extent, and a shape past [MaxRank] or [MaxElements].
func (s Shape) Check() error {
	if len(s) > MaxRank {
		return fmt.Errorf("a shape has %d axes; the limit is %d", len(s), MaxRank)
	}
	n := 1
	for _, d := range s {
		if d < 0 {
			return fmt.Errorf("shape %v has a negative extent", s)
		}
		if d > MaxElements/n {
			return fmt.Errorf("shape %v is over the limit of %d elements", s, MaxElements)
		}
		n *= max(d, 1)
	}
	return nil
}

func (s Shape) String() string {
	words := make([]string, len(s))
	for i, d := range s {
		words[i] = strconv.Itoa(d)
	}
	return "[" + strings.Join(words, ",") + "]"
}

// BroadcastShapes joins shapes by NumPy's rule: aligned at the last axis, with extent 1 stretching.
func BroadcastShapes(shapes ...Shape) (Shape, bool) {
	var joined Shape
	for _, s := range shapes {
		for len(joined) < len(s) {
			joined = slices.Insert(joined, 0, 1)
		}
		tail := joined[len(joined)-len(s):]
		for i, d := range s {
			if tail[i] == 1 {
				tail[i] = d
			} else if d != 1 && d != tail[i] {
				return nil, false
			}
		}
	}
	return joined, true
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
func (t Type) Bytes() int { return t.Size() * t.DType.Size() }

// Equal reports whether t and u are the same type.
func (t Type) Equal(u Type) bool { return t.DType == u.DType && t.Shape.Equal(u.Shape) }

func (t Type) String() string { return t.DType.String() + t.Shape.String() }
