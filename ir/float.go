package ir

import "math"

// FloatFormat is the layout of a binary float: a sign bit, a biased exponent and a mantissa, with subnormals.
type FloatFormat struct {
	ExponentBits, MantissaBits int
	Specials                   Specials
	Saturates                  bool // a cast gives the largest finite value in place of an infinity
}

// Specials says which codes of a format are not finite numbers. A format without infinities must saturate.
type Specials uint8

// The conventions.
const (
	InfinityAndNaN Specials = iota // as in IEEE 754, the top exponent is for them
	OnlyNaN                        // the code of all ones, with either sign
	OnlyFinite                     // a cast of NaN gives the largest value
)

// Bias is the exponent field of 1.
func (f FloatFormat) Bias() int { return 1<<(f.ExponentBits-1) - 1 }

func (f FloatFormat) bits() int       { return 1 + f.ExponentBits + f.MantissaBits }
func (f FloatFormat) signBit() uint64 { return 1 << (f.bits() - 1) }

// largestCode is that of the largest finite value. The infinity, if there is one, comes next.
func (f FloatFormat) largestCode() uint64 {
	switch f.Specials {
	case OnlyFinite:
		return f.signBit() - 1
	case OnlyNaN:
		return f.signBit() - 2
	}
	return f.signBit() - 1<<f.MantissaBits - 1
}

// nanCode is the NaN that a cast gives: all ones, as from a GPU's saturating casts, or else IEEE's quiet NaN.
func (f FloatFormat) nanCode() uint64 {
	if f.Saturates {
		return f.signBit() - 1
	}
	return f.largestCode() + 1 + 1<<(f.MantissaBits-1)
}

// The fields of a float32.
const (
	f32ExponentBits = 8
	f32MantissaBits = 23
	f32Bias         = 127
)

func powerOfTwo(exponent int) float64 { return math.Float64frombits(uint64(exponent+1023) << 52) }

// decoder returns the function from a code to its value. It runs on every element of a weight, so it is specialized here.
func (f FloatFormat) decoder() func(code uint64) float64 {
	switch unused := uint(32 - f.bits()); {
	case f.bits() == 64:
		return math.Float64frombits
	case f.ExponentBits == f32ExponentBits && f.Specials == InfinityAndNaN: // the high bits of a float32
		return func(code uint64) float64 { return float64(math.Float32frombits(uint32(code) << unused)) }
	}
	signBit, largest, mantissaBits, scale := f.signBit(), f.largestCode(), uint(f.MantissaBits), -f.Bias()-f.MantissaBits
	hasInfinity := f.Specials == InfinityAndNaN
	return func(code uint64) float64 {
		var magnitude float64
		switch unsigned := code &^ signBit; {
		case unsigned <= largest:
			exponent := max(unsigned>>mantissaBits, 1) // subnormals have the scale of the first binade
			significand := int64(unsigned - (exponent-1)<<mantissaBits)
			magnitude = float64(significand) * powerOfTwo(int(exponent)+scale)
		case hasInfinity && unsigned == largest+1:
			magnitude = math.Inf(1)
		default:
			return math.NaN()
		}
		if code&signBit != 0 {
			return -magnitude
		}
		return magnitude
	}
}

// encoder returns the function that rounds to nearest, ties to even.
// A format narrower than float32 is reached by way of one, as in a kernel.
func (f FloatFormat) encoder() func(x float64) uint64 {
	switch f.bits() {
	case 64:
		return math.Float64bits
	case 32:
		return func(x float64) uint64 { return uint64(math.Float32bits(float32(x))) }
	}
	signBit, nan, overflow := f.signBit(), f.nanCode(), f.largestCode()
	if !f.Saturates {
		overflow++
	}
	minNormal, surplus := uint64(f32Bias+1-f.Bias()), uint64(f32MantissaBits-f.MantissaBits)
	return func(x float64) uint64 {
		if math.IsNaN(x) {
			return nan
		}
		wide := uint64(math.Float32bits(float32(x)))
		unsigned := wide & math.MaxInt32
		// Rebias the exponent. Below the least normal number, drop one more bit for each binade.
		exponent := min(max(unsigned>>f32MantissaBits, 1), minNormal)
		unsigned -= (exponent - 1) << f32MantissaBits
		dropped := min(surplus+minNormal-exponent, 32)
		// A mantissa that rounds up to the next binade carries into the exponent, as it should.
		code := (unsigned + 1<<dropped/2 - 1 + unsigned>>dropped&1) >> dropped
		return wide>>31*signBit | min(code, overflow)
	}
}
