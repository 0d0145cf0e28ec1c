package ptxsim

import (
	"maps"
	"math"
	"slices"
)

const (
	signBit      = 1 << 31
	exponentBits = 0xFF << 23
	canonicalNaN = 0x7FFFFFFF // every NaN that a GPU computes; rounding it by integer addition overflows into the sign
)

func toFloat(bits uint64) float32 { return math.Float32frombits(uint32(bits)) }

func fromFloat(x float32) uint64 {
	if isNaN(x) {
		return canonicalNaN
	}
	return uint64(math.Float32bits(x))
}

func isNaN(x float32) bool { return math.Float32bits(x)&^signBit > exponentBits }

// flush turns a subnormal into a zero of the same sign.
func flush(bits uint64) uint64 {
	if bits&exponentBits == 0 {
		return bits & signBit
	}
	return bits
}

// saturate clamps to [+0, 1], and turns a NaN into +0.
func saturate(bits uint64) uint64 {
	if x := toFloat(bits); x > 0 {
		return fromFloat(min(x, 1))
	}
	return 0
}

// computesFloat is computes for a function of float32s, under the modifiers .ftz and .sat.
func (s *statement) computesFloat(sources int, f func(a, b, c float32) float32) {
	plain := func(a, b, c, _ uint64) uint64 { return fromFloat(f(toFloat(a), toFloat(b), toFloat(c))) }
	s.computes(plain, slices.Repeat([]dtype{f32}, sources)...)
	if s.flag("ftz") {
		s.compute = func(a, b, c, _ uint64) uint64 { return flush(plain(flush(a), flush(b), flush(c), 0)) }
	}
	if unsaturated := s.compute; s.flag("sat") {
		s.compute = func(a, b, c, _ uint64) uint64 { return saturate(unsaturated(a, b, c, 0)) }
	}
}

// rounded decodes an operation that rounds to nearest, or that one of the other modifiers lets be less exact.
func rounded(sources int, f func(a, b, c float32) float32, inexact ...string) typedDecoder {
	modes := append(inexact, "rn")
	return func(s *statement, _ dtype) {
		s.option(modes...)
		s.computesFloat(sources, f)
	}
}

func approximate(f func(float64) float64) typedDecoder {
	return func(s *statement, _ dtype) {
		s.require("approx")
		s.computesFloat(1, func(a, _, _ float32) float32 { return float32(f(float64(a))) })
	}
}

func rsqrt(x float64) float64 { return 1 / math.Sqrt(x) }

func sqrt32(a, _, _ float32) float32 { return float32(math.Sqrt(float64(a))) }

// fma32 is a·b + c, rounded once. Rounding a float64 sum again can be wrong in the last place,
// unless that sum was rounded to odd.
func fma32(a, b, c float32) float32 { return float32(addToOdd(float64(a)*float64(b), float64(c))) }

func addToOdd(a, b float64) float64 {
	sum := a + b
	part := sum - a
	lost := (a - (sum - part)) + (b - part) // exact, by Knuth's two-sum; NaN if sum is not finite
	if math.Abs(lost) > 0 && math.Float64bits(sum)&1 == 0 {
		sum = math.Nextafter(sum, math.Copysign(math.Inf(1), lost))
	}
	return sum
}

// floatExtreme decodes min or max, which pass over a NaN unless told .NaN. Like Go's, they put -0 below +0.
func floatExtreme(pick func(a, b float32) float32) typedDecoder {
	return func(s *statement, _ dtype) {
		keepNaN := s.flag("NaN")
		s.computesFloat(2, func(a, b, _ float32) float32 {
			switch {
			case !keepNaN && isNaN(a):
				return b
			case !keepNaN && isNaN(b):
				return a
			}
			return pick(a, b)
		})
	}
}

func floatNeg(s *statement, _ dtype) {
	s.computesFloat(1, func(a, _, _ float32) float32 { return -a })
}

func floatAbs(s *statement, _ dtype) {
	s.computesFloat(1, func(a, _, _ float32) float32 { return float32(math.Abs(float64(a))) })
}

// copySign takes the sign from its first source, unlike C's function.
func copySign(s *statement, t dtype) {
	s.computes(func(sign, magnitude, _, _ uint64) uint64 { return sign&signBit | magnitude&^signBit }, t, t)
}

var floatRelations = func() map[string]relation {
	all := map[string]relation{"num": less | equal | greater, "nan": unordered}
	for name, r := range relations {
		all[name], all[name+"u"] = r, r|unordered
	}
	return all
}()

var floatRelationNames = slices.Sorted(maps.Keys(floatRelations))

func floatCompare(s *statement, t dtype) {
	r, ftz := floatRelations[s.require(floatRelationNames...)], s.flag("ftz")
	s.computes(func(a, b, _, _ uint64) uint64 {
		if ftz {
			a, b = flush(a), flush(b)
		}
		switch x, y := toFloat(a), toFloat(b); {
		case x < y:
			return r.holds(less)
		case x == y:
			return r.holds(equal)
		case x > y:
			return r.holds(greater)
		}
		return r.holds(unordered)
	}, t, t)
}
