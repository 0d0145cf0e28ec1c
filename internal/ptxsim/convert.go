package ptxsim

import (
	"math"
	"math/bits"
	"strings"
)

// toIntegral holds the roundings of a float to a whole number.
var toIntegral = map[string]func(float64) float64{
	"rni": math.RoundToEven, "rzi": math.Trunc, "rmi": math.Floor, "rpi": math.Ceil,
}

func convert(s *statement) {
	if n := len(s.modifiers) - 2; n >= 0 {
		if decode := narrowConversions[strings.Join(s.modifiers[n:], ".")]; decode != nil {
			s.modifiers = s.modifiers[:n]
			decode(s)
			return
		}
	}
	to, from := s.dtype(), s.dtype()
	var f func(uint64) uint64
	switch {
	case to.isInteger() && from.isInteger():
		f = integerToInteger(to, from, s.flag("sat"))
	case to.isInteger() && from == f32:
		s.flag("sat") // it always saturates
		f = floatToInteger(to, toIntegral[s.require("rni", "rzi", "rmi", "rpi")], s.flag("ftz"))
	case to == f32 && from.isInteger():
		s.flag("ftz") // no integer is subnormal
		f = integerToFloat(from, s.require("rn", "rz", "rm", "rp"), s.flag("sat"))
	case to == f32 && from == f32:
		round := toIntegral[s.option("rni", "rzi", "rmi", "rpi")]
		s.computesFloat(1, func(a, _, _ float32) float32 {
			if round == nil {
				return a
			}
			return float32(round(float64(a)))
		})
		return
	case to == bf16 && from == f32:
		f = floatToBF16(s.require("rn", "rz"))
	case to == f32 && from == bf16:
		f = func(a uint64) uint64 { return a << 16 }
	default:
		failf("the conversion is not supported")
	}
	s.computes(func(a, _, _, _ uint64) uint64 { return f(a) }, from)
}

// limits returns the least and the greatest integer of type t.
func (t dtype) limits() (least int64, greatest uint64) {
	if t.signed() {
		return -1 << (t.bits - 1), 1<<(t.bits-1) - 1
	}
	return 0, 1<<t.bits - 1
}

// integerToInteger extends its result, as the register may be wider than the type.
func integerToInteger(to, from dtype, saturating bool) func(uint64) uint64 {
	least, greatest := to.limits()
	return func(a uint64) uint64 {
		switch a = from.extend(a); {
		case !saturating:
			return to.extend(a)
		case from.signed() && int64(a) < 0:
			return uint64(max(int64(a), least))
		}
		return min(a, greatest)
	}
}

func floatToInteger(to dtype, round func(float64) float64, ftz bool) func(uint64) uint64 {
	least, greatest := to.limits()
	return func(a uint64) uint64 {
		if ftz {
			a = flush(a)
		}
		switch x := round(float64(toFloat(a))); {
		case math.IsNaN(x) && to.bits == 64:
			return 1 << 63
		case math.IsNaN(x):
			return 0
		case x >= float64(greatest):
			return greatest
		case x < 0:
			return uint64(int64(max(x, float64(least))))
		default:
			return uint64(x)
		}
	}
}

func integerToFloat(from dtype, mode string, saturating bool) func(uint64) uint64 {
	const precision = 24
	return func(a uint64) uint64 {
		magnitude, sign := from.extend(a), uint64(0)
		if from.signed() && int64(magnitude) < 0 {
			magnitude, sign = -magnitude, signBit
		}
		dropped := max(bits.Len64(magnitude)-precision, 0)
		kept := roundOff(magnitude, dropped, mode, sign != 0)
		result := sign | fromFloat(float32(math.Ldexp(float64(kept), dropped)))
		if saturating {
			return saturate(result)
		}
		return result
	}
}

func floatToBF16(mode string) func(uint64) uint64 {
	return func(a uint64) uint64 {
		if isNaN(toFloat(a)) {
			return canonicalNaN >> 16
		}
		return roundOff(u32.extend(a), 16, mode, a&signBit != 0)
	}
}

// roundOff drops the low n bits of a number's magnitude, under one of the roundings rn, rz, rm and rp.
func roundOff(magnitude uint64, n int, mode string, negative bool) uint64 {
	kept, rest, half := magnitude>>n, magnitude&(1<<n-1), uint64(1)<<n/2
	var up bool
	switch mode {
	case "rn":
		up = rest > half || rest == half && kept&1 == 1
	case "rm":
		up = negative
	case "rp":
		up = !negative
	}
	if up && rest != 0 {
		kept++
	}
	return kept
}

// narrowConversions holds those from and to halves and 8-bit floats, by their two types.
var narrowConversions = map[string]func(*statement){
	"f16.f32": func(s *statement) {
		s.require("rn")
		s.computes(func(a, _, _, _ uint64) uint64 { return binary16.encode(toFloat(a), binary16.infinity) }, f32)
	},
	"f32.f16": func(s *statement) {
		s.computes(func(a, _, _, _ uint64) uint64 { return fromFloat(binary16.decode(a)) }, dtype{'b', 16})
	},
	"e4m3x2.f32": e4m3.narrowPair, "f16x2.e4m3x2": e4m3.widenPair,
	"e5m2x2.f32": e5m2.narrowPair, "f16x2.e5m2x2": e5m2.widenPair,
}

// minifloat is a float with fewer exponents than a float32. Any code above largest but infinity is a NaN.
type minifloat struct {
	bits, mantissaBits, minExponent int
	largest, infinity               uint64 // codes; infinity is 0 if there is none
}

var (
	binary16 = minifloat{16, 10, -14, 0x7BFF, 0x7C00}
	e5m2     = minifloat{8, 2, -14, 0x7B, 0x7C}
	e4m3     = minifloat{8, 3, -6, 0x7E, 0}
)

func (m minifloat) sign() uint64 { return 1 << (m.bits - 1) }

func (m minifloat) decode(a uint64) float32 {
	code, size := a&(m.sign()-1), math.NaN()
	if code <= m.largest {
		binade := max(code>>m.mantissaBits, 1) - 1
		size = math.Ldexp(float64(code-binade<<m.mantissaBits), int(binade)+m.minExponent-m.mantissaBits)
	} else if code == m.infinity {
		size = math.Inf(1)
	}
	if a&m.sign() != 0 {
		size = -size
	}
	return float32(size)
}

// encode rounds to nearest, ties to even, and gives no code above limit but that of a NaN.
func (m minifloat) encode(x float32, limit uint64) uint64 {
	if isNaN(x) {
		return m.sign() - 1
	}
	size := min(math.Abs(float64(x)), math.MaxFloat32)
	exponent := max(math.Ilogb(size), m.minExponent)
	steps := math.RoundToEven(math.Ldexp(size, m.mantissaBits-exponent))
	return fromFloat(x)>>31*m.sign() | min(uint64(exponent-m.minExponent)<<m.mantissaBits+uint64(steps), limit)
}

// narrowPair puts its first operand in the high byte.
func (m minifloat) narrowPair(s *statement) {
	s.require("rn")
	s.require("satfinite")
	s.computes(func(a, b, _, _ uint64) uint64 {
		return m.encode(toFloat(a), m.largest)<<8 | m.encode(toFloat(b), m.largest)
	}, f32, f32)
}

func (m minifloat) widenPair(s *statement) {
	s.require("rn")
	widen := func(a uint64) uint64 { return binary16.encode(m.decode(a), binary16.infinity) }
	s.computes(func(a, _, _, _ uint64) uint64 { return widen(a>>8)<<16 | widen(a) }, dtype{'b', 16})
}
