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

var (
	bfloat16, binary16 = newMinifloat(8, 7, false), newMinifloat(5, 10, false)
	e4m3, e5m2         = newMinifloat(4, 3, true), newMinifloat(5, 2, false)

	minifloats = map[string]*minifloat{"bf16": bfloat16, "f16": binary16, "e4m3": e4m3, "e5m2": e5m2}
)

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
	steps := math.RoundToEven(math.Abs(float64(x)) * powerOfTwo(f.bias()+f.mantissa-exponent))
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

func powerOfTwo(n int) float64 { return math.Float64frombits(uint64(n+1023) << 52) }

// narrowConversions holds those from and to halves and pairs of minifloats, by their two types.
var narrowConversions = map[string]func(*statement){
	"f16.f32": func(s *statement) {
		s.require("rn")
		s.computes(func(a, _, _, _ uint64) uint64 { return binary16.nearest(toFloat(a), false) }, f32)
	},
	"f32.f16": func(s *statement) {
		s.computes(func(a, _, _, _ uint64) uint64 { return fromFloat(binary16.value(a)) }, dtype{'b', 16})
	},
	"bf16x2.f32": bfloat16.narrowPair, "f16x2.f32": binary16.narrowPair,
	"e4m3x2.f32": e4m3.narrowPair, "f16x2.e4m3x2": e4m3.widenPair,
	"e5m2x2.f32": e5m2.narrowPair, "f16x2.e5m2x2": e5m2.widenPair,
}

// narrowPair puts its first operand in the high half.
func (f *minifloat) narrowPair(s *statement) {
	s.require("rn")
	saturating := f.bytes() == 1 && s.require("satfinite") != ""
	s.computes(func(a, b, _, _ uint64) uint64 {
		return f.nearest(toFloat(a), saturating)<<f.bits() | f.nearest(toFloat(b), saturating)
	}, f32, f32)
}

func (f *minifloat) widenPair(s *statement) {
	s.require("rn")
	widen := func(a uint64) uint64 { return binary16.nearest(f.value(a), false) }
	s.computes(func(a, _, _, _ uint64) uint64 { return widen(a>>8)<<16 | widen(a) }, dtype{'b', 16})
}
