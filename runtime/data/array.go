package data

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// element is a type that files store numbers in. Files have more of them than the IR does.
type element struct {
	kind    kind
	size    int
	swapped bool // big-endian
}

type kind string

const (
	boolean  kind = "bool"
	signed   kind = "i"
	unsigned kind = "u"
	float    kind = "f"
	bfloat   kind = "bf"
)

func (e element) String() string {
	if e.kind == boolean {
		return string(boolean)
	}
	return fmt.Sprint(e.kind, 8*e.size)
}

func (e element) isFloat() bool { return e.kind == float || e.kind == bfloat }

// verbatim gives the IR's types that a file's bytes can be copied to. Bool is not one: kernels need it to be 0 or 1.
var verbatim = map[element]ir.DType{
	{kind: signed, size: 4}: ir.I32, {kind: signed, size: 8}: ir.I64, {kind: bfloat, size: 2}: ir.BF16,
	{kind: float, size: 2}: ir.F16, {kind: float, size: 4}: ir.F32, {kind: float, size: 8}: ir.F64,
}

// array is a tensor as it lies in a file, or in several.
type array struct {
	element
	shape       ir.Shape
	columnMajor bool
	parts       [][]byte // end to end
	ends        []int    // of all parts but the last, in elements

	// load, if not nil, must give the array its parts before they are read. It may also say that the type is unusable.
	load func(*array) error
}

func newArray(e element, shape ir.Shape, data []byte) *array {
	return &array{element: e, shape: shape, parts: [][]byte{data}}
}

func (a *array) String() string { return a.element.String() + a.shape.String() }

func (a *array) ready() error {
	if a.load != nil {
		if err := a.load(a); err != nil {
			return err
		}
		a.load = nil
	}
	return nil
}

// append joins more elements to an array of one axis.
func (a *array) append(more *array) {
	a.parts, a.ends = append(a.parts, more.parts[0]), append(a.ends, a.shape[0])
	a.shape = ir.Shape{a.shape[0] + more.shape[0]}
}

// reshaped is a view of the first elements.
func (a *array) reshaped(shape ...int) *array {
	view := *a
	view.shape, view.columnMajor = shape, false
	return &view
}

// from returns the bytes from element i, in row-major order, to the end of its part.
func (a *array) from(i int) []byte {
	if a.columnMajor {
		at := 0
		for _, n := range slices.Backward(a.shape) {
			at, i = at*n+i%n, i/n
		}
		i = at
	}
	part, _ := slices.BinarySearch(a.ends, i+1)
	if part > 0 {
		i -= a.ends[part-1]
	}
	return a.parts[part][i*a.size:]
}

var le = binary.LittleEndian

func (e element) bits(b []byte) (x uint64) {
	switch e.size {
	case 1:
		x = uint64(b[0])
	case 2:
		x = uint64(le.Uint16(b))
	case 4:
		x = uint64(le.Uint32(b))
	default:
		x = le.Uint64(b)
	}
	if e.swapped {
		return bits.ReverseBytes64(x) >> (64 - 8*e.size)
	}
	return x
}

// whole returns element i, and whether an int64 holds it exactly.
func (a *array) whole(i int) (int64, bool) {
	if a.isFloat() {
		x := a.float(i)
		return int64(x), x == math.Trunc(x) && math.Abs(x) < 1<<63
	}
	switch x, unused := a.bits(a.from(i)), 64-8*a.size; a.kind {
	case boolean:
		return int64(min(x, 1)), true
	case signed:
		return int64(x<<unused) >> unused, true
	default:
		return int64(x), x <= math.MaxInt64
	}
}

func (a *array) float(i int) float64 {
	switch x := a.bits(a.from(i)); {
	case a.kind == unsigned:
		return float64(x)
	case !a.isFloat():
		n, _ := a.whole(i)
		return float64(n)
	case a.kind == bfloat:
		return float64(math.Float32frombits(uint32(x) << 16))
	case a.size == 2:
		return (&ir.Tensor{Type: ir.Type{DType: ir.F16}, Data: []byte{byte(x), byte(x >> 8)}}).Float(0)
	case a.size == 4:
		return float64(math.Float32frombits(uint32(x)))
	default:
		return math.Float64frombits(x)
	}
}

// allBelow is a quick proof that every element is a whole number in [0, limit). Token files have billions.
func (a *array) allBelow(limit uint64) bool {
	if a.isFloat() || a.swapped {
		return false
	}
	if a.kind == signed {
		limit = min(limit, 1<<(8*a.size-1))
	}
	if a.size < 8 && limit >= 1<<(8*a.size) {
		return true
	}
	for _, part := range a.parts {
		for ; len(part) > 0; part = part[a.size:] {
			if a.bits(part) >= limit {
				return false
			}
		}
	}
	return true
}
