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
