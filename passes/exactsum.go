package passes

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// An exact sum of floats is a vector of integers. Each term is cut into signed digits at fixed places,
// from 2⁻⁹² up, and each place is summed alone, with no carry. The last element counts the terms that
// are too large for the places, or not finite. Two such sums add element by element, in any order.
const (
	digitPlaces = 6
	digitBits   = 26 // a digit is within ±2²⁵, so an i64 holds the sum of 2³⁸
	lowestPlace = -92
)

var digitsType = ir.TypeOf(ir.I64, digitPlaces+1)

func placeValue(place int) float64 { return math.Ldexp(1, lowestPlace+place*digitBits) }

// digitSums is the exact sum of a float32 tensor.
func digitSums(b *ir.Builder, x *ir.Value) *ir.Value {
	scales := make([]float64, digitPlaces)
	for place := range scales {
		scales[place] = 1 / placeValue(place)
	}
	x = b.Reshape(x, 1, x.Size())
	shifted := b.Mul(x, b.Const(ir.TensorOf(ir.TypeOf(ir.F32, digitPlaces, 1), scales...)))
	higher := b.Scale(b.Op(ir.OpRound, b.Scale(shifted, 1.0/(1<<digitBits))), 1<<digitBits)
	// The difference is exact. Far below a term's own bits it is ∞ - ∞, which the cast makes the right digit: 0.
	digits := b.Cast(b.Sub(b.Op(ir.OpRound, shifted), higher), ir.I32)
	stray := b.Op(ir.OpNot, b.Op(ir.OpLt, b.Op(ir.OpAbs, x), b.Like(x, placeValue(digitPlaces)/2)))
	return b.Reshape(b.Concat(0, b.Sum(b.Cast(digits, ir.I64), 1), b.Sum(b.Cast(stray, ir.I64), 1)), digitPlaces+1)
}

// settle is the float32 value of a sum, exact or not.
func settle(b *ir.Builder, sum *ir.Value) *ir.Value {
	if sum.DType != ir.I64 {
		return sum
	}
	at := func(place int) *ir.Value { return b.Reshape(b.Narrow(sum, 0, place, 1)) }
	total := b.Scalar(ir.F32, 0)
	for place := range digitPlaces {
		total = b.Add(total, b.Scale(b.Cast(at(place), ir.F32), placeValue(place)))
	}
	return b.Select(b.Cast(at(digitPlaces), ir.Bool), b.Like(total, math.NaN()), total)
}

// sumType is the type of the sums whose terms the plan shares out.
func (c *compilation) sumType() ir.Type {
	if c.Strategy.Reproducible.On {
		return digitsType
	}
	return ir.TypeOf(ir.F32)
}

// total is the sum of x, in the [compilation.sumType].
func (u *updater) total(x *ir.Value) *ir.Value {
	if u.c.Strategy.Reproducible.On {
		return digitSums(u.Builder, x)
	}
	return u.Total(x)
}

func (u *updater) tally(name string) *ir.Global { return u.c.tally(name, u.c.sumType()) }
