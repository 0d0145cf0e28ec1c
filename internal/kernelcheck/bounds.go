package kernelcheck

import (
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// bounds is all that a right kernel may give for one element. A float uses low and high, where a NaN admits
// anything. An integer or a bool uses least and most. The other pair is zero.
type bounds struct {
	low, high   float64
	least, most int64
}

func between(low, high float64) bounds { return bounds{low: low, high: high} }
func exactly(n int64) bounds           { return bounds{least: n, most: n} }

// anything is for an element of which nothing can be said.
func anything(dtype ir.DType) bounds {
	switch {
	case dtype.IsFloat():
		return between(math.NaN(), math.NaN())
	case dtype == ir.Bool:
		return bounds{most: 1}
	}
	least := int64(-1) << (dtype.Bits() - 1)
	return bounds{least: least, most: ^least}
}

// truth is a bool that is known to hold, or known to fail, or neither.
func truth(holds, fails bool) bounds {
	switch {
	case holds:
		return exactly(1)
	case fails:
		return exactly(0)
	}
	return anything(ir.Bool)
}

func elementOf(t *ir.Tensor, i int) bounds {
	if t.DType.IsFloat() {
		x := t.Float(i)
		return between(x, x)
	}
	return exactly(t.Int(i))
}

func (b bounds) isExact() bool   { return b.low == b.high && b.least == b.most }
func (b bounds) isUnknown() bool { return math.IsNaN(b.low) || math.IsNaN(b.high) }
func (b bounds) hasZero() bool   { return b.low <= 0 && 0 <= b.high }
func (b bounds) size() float64   { return max(-b.low, b.high) }

// centre describes a float as a middle and a radius.
func (b bounds) centre() (middle, radius float64) { return (b.low + b.high) / 2, (b.high - b.low) / 2 }

// isTelling reports whether b would refuse zero, the opposite sign, and twice the right value.
func (b bounds) isTelling() bool {
	middle, radius := b.centre()
	return radius < math.Abs(middle)/4 || b.isExact() && (b.least != 0 || b.low != 0)
}

// hull covers both b and c.
func (b bounds) hull(c bounds) bounds {
	return bounds{min(b.low, c.low), max(b.high, c.high), min(b.least, c.least), max(b.most, c.most)}
}

// widen allows a float a relative error and an absolute one. Neither makes it overflow, as masks use the least float32.
func (b bounds) widen(relative, absolute float64) bounds {
	if math.Abs(b.low) <= math.MaxFloat32 {
		b.low = max(b.low-relative*math.Abs(b.low)-absolute, -math.MaxFloat32)
	}
	if math.Abs(b.high) <= math.MaxFloat32 {
		b.high = min(b.high+relative*math.Abs(b.high)+absolute, math.MaxFloat32)
	}
	return b
}

// rounder returns the function that rounds bounds to a float type. Rounding is monotonic, so only near a tie do they grow.
func rounder(dtype ir.DType) func(bounds) bounds {
	if dtype == ir.F32 {
		return func(b bounds) bounds { return between(float64(float32(b.low)), float64(float32(b.high))) }
	}
	cell := ir.NewTensor(ir.TypeOf(dtype, 2))
	return func(b bounds) bounds {
		cell.SetFloat(0, b.low)
		cell.SetFloat(1, b.high)
		return between(cell.Float(0), cell.Float(1))
	}
}

// admits reports whether element i of a kernel's result is within b.
func (b bounds) admits(got *ir.Tensor, i int) bool {
	if got.DType == ir.Bool && got.Data[i] > 1 {
		return false
	}
	x := elementOf(got, i)
	return b.isUnknown() || b.low <= x.low && x.low <= b.high && b.least <= x.least && x.least <= b.most
}

func (b bounds) text(dtype ir.DType) string {
	low, high := fmt.Sprint(b.least), fmt.Sprint(b.most)
	if dtype.IsFloat() {
		low, high = fmt.Sprint(float32(b.low)), fmt.Sprint(float32(b.high))
	}
	if low == high {
		return low
	}
	return "from " + low + " to " + high
}
