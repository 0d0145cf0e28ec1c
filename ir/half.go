package ir

import "math"

// bf16Bits rounds to the nearest bfloat16, ties to even.
func bf16Bits(x float32) uint16 {
	if math.IsNaN(float64(x)) {
		return 0x7fc0
	}
	bits := math.Float32bits(x)
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

// f16Bits rounds to the nearest IEEE half, ties to even.
func f16Bits(x float32) uint16 {
	sign, size := uint16(math.Float32bits(x)>>16)&0x8000, math.Abs(float64(x))
	switch {
	case math.IsNaN(size):
		return 0x7e00
	case size >= 65520:
		return sign | 0x7c00
	case size < 0x1p-14:
		return sign | uint16(math.RoundToEven(size*0x1p24))
	}
	// A mantissa that rounds up to 2048 carries into the exponent, as it should.
	fraction, exponent := math.Frexp(size)
	return sign | (uint16(exponent+13)<<10 + uint16(math.RoundToEven(fraction*2048)))
}

func f16Value(bits uint16) float64 {
	exponent, mantissa := int(bits>>10&31), float64(bits&1023)
	var size float64
	switch {
	case exponent == 0:
		size = mantissa * 0x1p-24
	case exponent < 31:
		size = math.Ldexp(1024+mantissa, exponent-25)
	case mantissa == 0:
		size = math.Inf(1)
	default:
		return math.NaN()
	}
	if bits&0x8000 != 0 {
		return -size
	}
	return size
}
