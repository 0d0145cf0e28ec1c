package element

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// maths builds float32 functions from arithmetic alone, with no branches and no library. They
// vectorise, and they give the same bits on every target that has a fused multiply-add.
type maths struct{ *loop.Builder }

// A function computes an op on float32s. The caller rounds the result to the op's type.
type function func(m maths, args []*loop.Value) *loop.Value

// functions has the elementwise ops that take dozens of instructions.
var functions = map[ir.Op]function{
	ir.OpExp:      unary(maths.exp),
	ir.OpLog:      unary(maths.log),
	ir.OpTanh:     unary(maths.tanh),
	ir.OpLogistic: unary(maths.logistic),
	ir.OpErf:      unary(maths.erf),
	ir.OpSin:      unary(maths.sin),
	ir.OpCos:      unary(maths.cos),
	ir.OpPow:      func(m maths, args []*loop.Value) *loop.Value { return m.pow(args[0], args[1]) },
}

func unary(f func(m maths, x *loop.Value) *loop.Value) function {
	return func(m maths, args []*loop.Value) *loop.Value { return f(m, args[0]) }
}

func (m maths) bits(x *loop.Value) *loop.Value  { return m.Bitcast(x, loop.I32) }
func (m maths) float(x *loop.Value) *loop.Value { return m.Bitcast(x, loop.F32) }
func (m maths) abs(x *loop.Value) *loop.Value   { return m.Call("llvm.fabs.", x) }
func (m maths) neg(x *loop.Value) *loop.Value   { return m.float(m.Imm(loop.Xor, m.bits(x), signBit)) }

func (m maths) mul(x, y *loop.Value) *loop.Value           { return m.Op(loop.Mul, x, y) }
func (m maths) scale(x *loop.Value, c float64) *loop.Value { return m.mul(x, m.Float(c)) }
func (m maths) plus(x *loop.Value, c float64) *loop.Value  { return m.Op(loop.Add, x, m.Float(c)) }
func (m maths) below(x *loop.Value, c float64) *loop.Value { return m.Op(loop.Lt, x, m.Float(c)) }
func (m maths) is(x *loop.Value, c float64) *loop.Value    { return m.Op(loop.Eq, x, m.Float(c)) }

// withSignOf gives size, which is not negative, the sign of x.
func (m maths) withSignOf(size, x *loop.Value) *loop.Value {
	return m.float(m.Op(loop.Or, m.bits(size), m.Imm(loop.And, m.bits(x), signBit)))
}

// polynomial is Σ coefficient(i)·xⁱ for i below n.
func (m maths) polynomial(x *loop.Value, n int, coefficient func(i int) float64) *loop.Value {
	sum := m.Float(coefficient(n - 1))
	for i := n - 2; i >= 0; i-- {
		sum = m.MulAdd(sum, x, m.Float(coefficient(i)))
	}
	return sum
}

func factorial(n int) float64   { return math.Gamma(float64(n + 1)) }
func alternating(i int) float64 { return float64(1 - 2*(i%2)) }

// remainder finds the integer n nearest x/period, and x - n·period. The period is taken off in
// parts of 8 bits, whose products with n are exact. n is in the low bits of the integer returned.
func (m maths) remainder(x *loop.Value, period float64, parts int) (n, rest *loop.Value) {
	const pushesOffFraction = 0x1.8p23
	shifted := m.MulAdd(x, m.Float(1/period), m.Float(pushesOffFraction))
	whole := m.plus(shifted, -pushesOffFraction)
	for i := range parts {
		part := period
		if i < parts-1 {
			fraction, exponent := math.Frexp(period)
			part = math.Ldexp(math.Round(fraction*256), exponent-8)
		}
		x, period = m.MulAdd(whole, m.Float(-part), x), period-part
	}
	return m.bits(shifted), x
}

// expParts writes eˣ as 2ⁿ·(1 + q), and returns n in a float32's exponent field.
func (m maths) expParts(x *loop.Value) (exponent, q *loop.Value) {
	n, r := m.remainder(x, math.Ln2, 2)
	return m.Imm(loop.ShiftLeft, n, 23), m.mul(r, m.polynomial(r, 7, func(i int) float64 { return 1 / factorial(i+1) }))
}

// exp gives 0 in place of a subnormal result, which would be slow to compute with.
func (m maths) exp(x *loop.Value) *loop.Value {
	const least, overflows = -87.33654, 88.72284
	exponent, q := m.expParts(x)
	y := m.Select(m.below(x, least), m.Float(0), m.float(m.Op(loop.Add, m.bits(m.plus(q, 1)), exponent)))
	return m.Select(m.below(x, overflows), y, m.plus(x, math.Inf(1))) // the sum keeps a NaN
}

// QuickExp takes two thirds of the instructions of the usual exp. Its relative error grows with |x|,
// so it suits weights, whose largest is at 0.
func QuickExp(b *loop.Builder, x *loop.Value) *loop.Value {
	// At these ends the power of two has the bits of 0 and of infinity. Its exponent's bias comes with the constant that rounds.
	const least, most, rounds = -127 * math.Ln2, 128 * math.Ln2, 0x1.8p23 + 127
	m := maths{b}
	x = m.Max(m.Min(x, m.Float(most)), m.Float(least))
	shifted := m.MulAdd(x, m.Float(math.Log2E), m.Float(rounds))
	fraction := m.MulAdd(x, m.Float(math.Log2E), m.Op(loop.Sub, m.Float(rounds), shifted))
	fit := []float64{1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273} // minimax for 2ˣ on [-½, ½]
	return m.mul(m.polynomial(fraction, len(fit), func(i int) float64 { return fit[i] }), m.float(m.Imm(loop.ShiftLeft, m.bits(shifted), 23)))
}

// tanh is t/(t + 2) with t = e²ˣ - 1, which is accurate near 0 too.
func (m maths) tanh(x *loop.Value) *loop.Value {
	const saturated = 20
	exponent, q := m.expParts(m.Max(m.Min(m.scale(x, 2), m.Float(saturated)), m.Float(-saturated)))
	power := m.float(m.Op(loop.Add, exponent, m.bits(m.Float(1))))
	t := m.MulAdd(power, q, m.plus(power, -1))
	return m.Op(loop.Div, t, m.plus(t, 2))
}

func (m maths) logistic(x *loop.Value) *loop.Value {
	return m.Op(loop.Div, m.Float(1), m.plus(m.exp(m.neg(x)), 1))
}

// log writes x as 2ⁿ·f with f in [√½, √2), and sums the series of 2·atanh((f-1)/(f+1)).
func (m maths) log(x *loop.Value) *loop.Value {
	subnormal := m.below(x, 0x1p-126)
	normal := m.bits(m.Select(subnormal, m.scale(x, 0x1p23), x))
	one, rootHalf := int64(math.Float32bits(1)), int64(math.Float32bits(math.Sqrt2/2))
	shifted := m.Imm(loop.Add, normal, one-rootHalf)
	f := m.float(m.Imm(loop.Add, m.Imm(loop.And, shifted, 1<<23-1), rootHalf))
	bias := m.Select(subnormal, m.Float(127+23), m.Float(127))
	n := m.Op(loop.Sub, m.Convert(m.Imm(loop.ShiftRight, shifted, 23), loop.F32), bias)

	s := m.Op(loop.Div, m.plus(f, -1), m.plus(f, 1))
	y := m.MulAdd(n, m.Float(math.Ln2), m.mul(s, m.polynomial(m.mul(s, s), 5, func(i int) float64 { return 2 / float64(2*i+1) })))
	y = m.Select(m.below(x, math.Inf(1)), y, x)
	y = m.Select(m.is(x, 0), m.Float(math.Inf(-1)), y)
	return m.Select(m.below(x, 0), m.Float(math.NaN()), y)
}

// erf is its Taylor series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
func (m maths) erf(x *loop.Value) *loop.Value {
	return m.erfFrom(x, m.exp, func(x *loop.Value) *loop.Value { return m.Op(loop.Div, m.Float(1), x) })
}

func (m maths) erfFrom(x *loop.Value, exp, reciprocal func(x *loop.Value) *loop.Value) *loop.Value {
	size, square := m.abs(x), m.mul(x, x)
	near := m.mul(x, m.polynomial(square, 8, func(i int) float64 {
		return 2 / math.SqrtPi * alternating(i) / factorial(i) / float64(2*i+1)
	}))
	fit := []float64{0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429}
	t := reciprocal(m.MulAdd(size, m.Float(0.3275911), m.Float(1)))
	far := m.MulAdd(m.polynomial(t, len(fit), func(i int) float64 { return -fit[i] }), exp(m.neg(square)), m.Float(1))
	return m.Select(m.below(size, 0.75), near, m.withSignOf(far, x))
}

func (m maths) sin(x *loop.Value) *loop.Value { return m.sine(x, 0) }
func (m maths) cos(x *loop.Value) *loop.Value { return m.sine(x, 1) }

// sine is sin(x + turns·π/2). It is accurate for |x| up to 10⁵, and stays in [-1, 1] past that.
func (m maths) sine(x *loop.Value, turns int64) *loop.Value {
	n, r := m.remainder(x, math.Pi/2, 4)
	r = m.Max(m.Min(r, m.Float(1.5)), m.Float(-1.5))
	n = m.Imm(loop.Add, n, turns)
	series := func(first int) *loop.Value {
		return m.polynomial(m.mul(r, r), 6-first, func(i int) float64 { return alternating(i) / factorial(2*i+first) })
	}
	y := m.Select(m.Imm(loop.Eq, m.Imm(loop.And, n, 1), 0), m.mul(r, series(1)), series(0))
	y = m.float(m.Op(loop.Xor, m.bits(y), m.Imm(loop.ShiftLeft, m.Imm(loop.And, n, 2), 30)))
	return m.Select(m.below(m.abs(x), math.Inf(1)), y, m.Float(math.NaN()))
}

// pow is exp(y·log|x|), with C's rules for signs and special values.
func (m maths) pow(x, y *loop.Value) *loop.Value {
	whole := func(v *loop.Value) *loop.Value { return m.Op(loop.Eq, m.Call("llvm.floor.", v), v) }
	size := m.abs(x)
	power := m.Select(m.is(size, 1), size, m.exp(m.mul(y, m.log(size))))
	signed := m.Select(whole(m.scale(y, 0.5)), power, m.withSignOf(power, x))
	negative := m.Op(loop.And, m.below(x, 0), m.below(size, math.Inf(1)))
	power = m.Select(whole(y), signed, m.Select(negative, m.Float(math.NaN()), power))
	return m.Select(m.is(y, 0), m.Float(1), power)
}
