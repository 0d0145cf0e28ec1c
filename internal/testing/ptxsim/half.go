package ptxsim

import (
	"math"
	"slices"
)

// halves are the types of arithmetic on 16-bit floats, alone or in pairs.
var halves = []string{"f16", "f16x2", "bf16", "bf16x2"}

// orHalves adds to an instruction its forms for those types. f must be exact, or else rounded to odd.
func orHalves(other func(*statement), sources int, f func(a, b, c float64) float64, modifiers ...string) func(*statement) {
	return func(s *statement) {
		name := s.option(halves...)
		if name == "" {
			other(s)
			return
		}
		for _, m := range modifiers {
			s.flag(m)
		}
		format, pair := minifloats[name], minifloats[name] == nil
		if pair {
			format = minifloats[name[:len(name)-len("x2")]]
		}
		flushes := s.flag("ftz")
		flush := func(bits uint64) uint64 {
			if flushes && bits&format.nan()>>format.mantissa == 0 {
				return bits & format.sign()
			}
			return bits
		}
		value := func(bits uint64) float64 { return float64(format.value(flush(bits))) }
		one := func(a, b, c, _ uint64) uint64 {
			return flush(format.nearest(narrowToOdd(f(value(a), value(b), value(c))), false))
		}
		s.computes(one, slices.Repeat([]dtype{u32}, sources)...)
		if pair {
			s.compute = func(a, b, c, _ uint64) uint64 { return one(a>>16, b>>16, c>>16, 0)<<16 | one(a, b, c, 0) }
		}
	}
}

// narrowToOdd rounds so that rounding again, to fewer bits, gives what rounding once would.
func narrowToOdd(x float64) float32 {
	y := float32(x)
	if lost := x - float64(y); math.Abs(lost) > 0 && math.Float32bits(y)&1 == 0 {
		return math.Nextafter32(y, float32(math.Copysign(math.Inf(1), lost)))
	}
	return y
}

func halfSum(a, b, _ float64) float64        { return addToOdd(a, b) }
func halfDifference(a, b, _ float64) float64 { return addToOdd(a, -b) }
func halfProduct(a, b, _ float64) float64    { return a * b }
func halfFMA(a, b, c float64) float64        { return addToOdd(a*b, c) }

func unary(f func(float64) float64) func(a, _, _ float64) float64 {
	return func(a, _, _ float64) float64 { return f(a) }
}

// halfExtreme is min or max, which pass over a NaN.
func halfExtreme(pick func(a, b float64) float64) func(a, b, _ float64) float64 {
	return func(a, b, _ float64) float64 {
		switch {
		case math.IsNaN(a):
			return b
		case math.IsNaN(b):
			return a
		}
		return pick(a, b)
	}
}
