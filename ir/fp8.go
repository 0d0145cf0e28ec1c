package ir

import "math"

// An E5M2 is the high byte of an IEEE half. An E4M3 has a bias of 7, and gives its top exponent to
// ordinary numbers: it has no infinity, and one NaN of each sign.
const (
	fp8Sign      = 0x80
	fp8NaN       = 0x7f
	e5m2Infinity = 0x7c
)

// fp8Fields gives the width of an 8-bit float's mantissa, and the exponent of its least normal number.
func fp8Fields(d DType) (mantissaBits, minExponent int) {
	if d == E4M3 {
		return 3, -6
	}
	return 2, -14
}

// fp8Bits rounds to the nearest finite value of an 8-bit type, ties to even.
func fp8Bits(d DType, x float32) byte {
	sign, size := byte(math.Float32bits(x)>>24)&fp8Sign, min(math.Abs(float64(x)), d.Max())
	if math.IsNaN(size) {
		return fp8NaN
	}
	mantissaBits, minExponent := fp8Fields(d)
	exponent := max(math.Ilogb(size), minExponent)
	// The steps include the implicit bit, which carries into the exponent, as it should.
	steps := math.RoundToEven(math.Ldexp(size, mantissaBits-exponent))
	return sign | (byte(exponent-minExponent)<<mantissaBits + byte(steps))
}

func fp8Value(d DType, bits byte) float64 {
	switch {
	case d == E5M2:
		return f16Value(uint16(bits) << 8)
	case bits&^fp8Sign == fp8NaN:
		return math.NaN()
	}
	// Read as the fields of a half, whose bias is 8 more.
	return 0x1p8 * f16Value(uint16(bits&fp8Sign)<<8|uint16(bits&^fp8Sign)<<7)
}
