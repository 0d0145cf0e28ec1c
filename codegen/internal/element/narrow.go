package element

import (
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Halves and 8-bit floats have fewer exponents than a float32, and so subnormals of their own.
// No step here turns one into a subnormal float32, on which a CPU may spend a hundred cycles.

// Conversions says which narrow floats a target has instructions for.
type Conversions struct{ half, bf16, fp8 bool }

// ConversionsOf describes a target.
func ConversionsOf(t target.Target) Conversions {
	return Conversions{half: t.Arch != target.X86 || t.Has("f16c"), bf16: t.IsGPU(), fp8: t.IsGPU() && t.SM != "sm_80"}
}

// grid is the spacing of a type's values.
type grid struct {
	mantissaBits int
	minNormal    float64
}

var grids = map[ir.DType]grid{ir.E4M3: {3, 0x1p-6}, ir.E5M2: {2, 0x1p-14}, ir.F16: {10, 0x1p-14}}

// snap rounds a size to a grid, ties to even. Adding a large power of two pushes the unwanted bits off the end.
func (m maths) snap(size *loop.Value, to grid) *loop.Value {
	binade := m.Imm(loop.And, m.bits(m.Max(size, m.Float(to.minNormal))), exponentBits)
	big := m.scale(m.float(binade), math.Ldexp(1, mantissaBits-to.mantissaBits))
	return m.Op(loop.Sub, m.Op(loop.Add, size, big), big)
}

// The fields of a half.
const (
	halfSign      = 0x8000
	halfInfinity  = 0x7c00
	halfNaN       = 0x7e00
	halfMinNormal = 0x0400
	halfShift     = mantissaBits - 10
	halfRebias    = (127 - 15) << 10
)

func (l *Lowerer) fromHalf(bits *loop.Value) *loop.Value {
	if l.Native.half {
		return l.Convert(l.Bitcast(bits, loop.F16), loop.F32)
	}
	m, h := maths{l.Builder}, l.ZeroExtend(bits, loop.I32)
	code := l.Imm(loop.And, h, halfSign-1)
	size := l.Imm(loop.ShiftLeft, l.Imm(loop.Add, code, halfRebias), halfShift)
	size = l.Select(l.Imm(loop.Lt, code, halfInfinity), size, l.Imm(loop.Or, size, exponentBits))
	subnormal := m.scale(l.Convert(code, loop.F32), 0x1p-24)
	return m.withSignOf(l.Select(l.Imm(loop.Lt, code, halfMinNormal), subnormal, m.float(size)), m.float(l.Imm(loop.ShiftLeft, h, 16)))
}

// toHalf gives a NaN its quiet bit, so that its high byte is a NaN too.
func (l *Lowerer) toHalf(v *loop.Value) *loop.Value {
	if l.Native.half {
		return l.Bitcast(l.Convert(v, loop.F16), loop.I16)
	}
	m := maths{l.Builder}
	size := m.abs(v)
	code := l.Min(l.Imm(loop.Sub, l.Imm(loop.ShiftRight, m.bits(size), halfShift), halfRebias), l.Int(loop.I32, halfInfinity))
	// The last bit of 0.5 is worth as much as a subnormal half's.
	subnormal := l.Op(loop.Sub, m.bits(m.plus(size, 0.5)), m.bits(l.Float(0.5)))
	code = l.Select(m.below(size, grids[ir.F16].minNormal), subnormal, code)
	code = l.Select(l.Op(loop.Ne, v, v), l.Int(loop.I32, halfNaN), code)
	return l.Convert(l.Op(loop.Or, code, l.Imm(loop.ShiftRight, l.Imm(loop.And, m.bits(v), signBit), 16)), loop.I16)
}

func (l *Lowerer) roundToHalf(x *loop.Value) *loop.Value {
	if l.Native.half {
		return l.fromMemory(l.toHalf(x), ir.F16)
	}
	m := maths{l.Builder}
	size := m.abs(x)
	return m.withSignOf(l.Select(l.Op(loop.Le, l.Float(65520), size), l.Float(math.Inf(1)), m.snap(size, grids[ir.F16])), x)
}

// An 8-bit float travels by way of a half. An E5M2 is a half's high byte. An E4M3 lacks the half's
// top exponent bit and has a bias that is 8 less, so with its fields in place it reads 2⁸ too small.
const (
	fp8Sign = 0x80
	fp8NaN  = 0x7f
)

// PTX's instructions for 8-bit floats work on pairs, of which one half is used.

func (l *Lowerer) fromFP8(bits *loop.Value, dtype ir.DType) *loop.Value {
	code := l.ZeroExtend(bits, loop.I16)
	switch {
	case l.Native.fp8:
		pair := l.Instruction(fmt.Sprintf("cvt.rn.f16x2.%vx2 $0, $1;", dtype), "=r,h", loop.I32, code)
		return l.fromHalf(l.Convert(pair, loop.I16))
	case dtype == ir.E5M2:
		return l.fromHalf(l.Imm(loop.ShiftLeft, code, 8))
	}
	// Adding the sign to itself moves it up one place.
	h := l.Imm(loop.ShiftLeft, l.Op(loop.Add, code, l.Imm(loop.And, code, fp8Sign)), 7)
	h = l.Select(l.Imm(loop.Eq, l.Imm(loop.And, code, fp8Sign-1), fp8NaN), l.Int(loop.I16, halfNaN), h)
	return maths{l.Builder}.scale(l.fromHalf(h), 0x1p8)
}

func (l *Lowerer) toFP8(v *loop.Value, dtype ir.DType) *loop.Value {
	if dtype == ir.E5M2 {
		return l.Convert(l.Imm(loop.ShiftRight, l.toHalf(v), 8), loop.I8)
	}
	h := l.toHalf(maths{l.Builder}.scale(v, 0x1p-8))
	code := l.Min(l.Imm(loop.ShiftRight, l.Imm(loop.And, h, halfSign-1), 7), l.Int(loop.I16, fp8NaN))
	return l.Convert(l.Op(loop.Or, code, l.Imm(loop.And, l.Imm(loop.ShiftRight, h, 8), fp8Sign)), loop.I8)
}

// roundToFP8 saturates.
func (l *Lowerer) roundToFP8(x *loop.Value, dtype ir.DType) *loop.Value {
	if l.Native.fp8 {
		pair := l.Instruction(fmt.Sprintf("cvt.rn.satfinite.%vx2.f32 $0, $1, $1;", dtype), "=h,f", loop.I16, x)
		return l.fromMemory(l.Convert(pair, loop.I8), dtype)
	}
	m := maths{l.Builder}
	return m.withSignOf(m.snap(l.Min(m.abs(x), l.Float(dtype.Max())), grids[dtype]), x)
}
