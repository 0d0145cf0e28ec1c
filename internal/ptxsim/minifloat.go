package ptxsim

import (
	"math"
	"sync"
)

// minifloat is a float of 16 or 8 bits.
type minifloat struct {
	exponent, mantissa int  // bits
	finite             bool // it has no infinities, and only the largest magnitude is NaN
	values             func() []float32
}

var minifloats = map[string]*minifloat{
	"bf16": newMinifloat(8, 7, false), "f16": newMinifloat(5, 10, false),
	"e4m3": newMinifloat(4, 3, true), "e5m2": newMinifloat(5, 2, false),
}

func newMinifloat(exponent, mantissa int, finite bool) *minifloat {
	f := &minifloat{exponent: exponent, mantissa: mantissa, finite: finite}
	f.values = sync.OnceValue(func() []float32 {
		values := make([]float32, 1<<f.bits())
		for code := range f.sign() {
			values[code], values[f.sign()|code] = float32(f.magnitude(code)), float32(-f.magnitude(code))
		}
		return values
	})
	return f
}

func (f *minifloat) bits() int    { return 1 + f.exponent + f.mantissa }
func (f *minifloat) bytes() int   { return f.bits() / 8 }
func (f *minifloat) bias() int    { return 1<<(f.exponent-1) - 1 }
func (f *minifloat) sign() uint64 { return 1 << (f.bits() - 1) }
func (f *minifloat) nan() uint64  { return f.sign() - 1 }

// largest is the code of the largest finite value. The next is infinity, if there is one.
func (f *minifloat) largest() uint64 {
	if f.finite {
		return f.nan() - 1
	}
	return f.nan() - 1<<f.mantissa
}

func (f *minifloat) magnitude(code uint64) float64 {
	switch {
	case code == f.largest()+1 && !f.finite:
		return math.Inf(1)
	case code > f.largest():
		return math.NaN()
	}
	exponent := max(int(code>>f.mantissa), 1)
	return math.Ldexp(float64(int(code)-(exponent-1)<<f.mantissa), exponent-f.bias()-f.mantissa)
}

// value reads the low bits of a register.
func (f *minifloat) value(bits uint64) float32 { return f.values()[bits&(1<<f.bits()-1)] }

// nearest rounds x, ties to even. What is too large becomes infinity or, if saturating, the largest value.
func (f *minifloat) nearest(x float32, saturating bool) uint64 {
	if isNaN(x) {
		return f.nan()
	}
	exponent := max(int(math.Float32bits(x)&exponentBits>>23)-127+f.bias(), 1)
	steps := math.RoundToEven(math.Ldexp(math.Abs(float64(x)), f.bias()+f.mantissa-exponent))
	limit := f.largest()
	if !saturating {
		limit++
	}
	code := uint64(min(float64((exponent-1)<<f.mantissa)+steps, float64(limit)))
	if math.Signbit(float64(x)) {
		code |= f.sign()
	}
	return code
}

// convertMinifloat decodes a cvt to or from a minifloat, or a pair of them, and leaves any other to otherwise.
func convertMinifloat(otherwise func(*statement)) func(*statement) {
	return func(s *statement) {
		if len(s.modifiers) < 2 {
			failf("it needs two types")
		}
		to, from := s.modifiers[len(s.modifiers)-2], s.modifiers[len(s.modifiers)-1]
		switch to + "." + from {
		case "f32.f16":
			s.computes(func(a, _, _, _ uint64) uint64 { return fromFloat(minifloats[from].value(a)) }, u32)
		case "f16.f32":
			s.require("rn")
			s.computes(func(a, _, _, _ uint64) uint64 { return minifloats[to].nearest(toFloat(a), false) }, f32)
		case "bf16x2.f32", "f16x2.f32", "e4m3x2.f32", "e5m2x2.f32":
			s.require("rn")
			f := minifloats[to[:len(to)-2]]
			saturating := f.bytes() == 1 && s.require("satfinite") != ""
			s.computes(func(high, low, _, _ uint64) uint64 {
				return f.nearest(toFloat(high), saturating)<<f.bits() | f.nearest(toFloat(low), saturating)
			}, f32, f32)
		case "f16x2.e4m3x2", "f16x2.e5m2x2":
			s.require("rn")
			f, half := minifloats[from[:len(from)-2]], minifloats["f16"]
			s.computes(func(a, _, _, _ uint64) uint64 {
				return half.nearest(f.value(a>>8), false)<<16 | half.nearest(f.value(a), false)
			}, u32)
		default:
			otherwise(s)
			return
		}
		s.require(to)
		s.require(from)
	}
}
