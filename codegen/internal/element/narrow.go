package element

import (
	"fmt"
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// conversion moves a float of fewer than 32 bits between memory and a register.
type conversion struct {
	decode convert // from its bits to a float32
	encode convert // from a float32 that the type holds exactly to its bits
	round  convert // from any float32 to the nearest that the type holds, ties to even
}

type convert func(l *Lowerer, x *loop.Value, dtype ir.DType) *loop.Value

// narrowFloats has a row for each such type. Kernels refuse one that it lacks.
var narrowFloats map[ir.DType]conversion

// The conversions use each other through the table, so it cannot be a variable's initializer.
func init() {
	fp8 := conversion{(*Lowerer).fromFP8, (*Lowerer).toFP8, (*Lowerer).roundToFP8}
	narrowFloats = map[ir.DType]conversion{
		ir.BF16: {(*Lowerer).fromBF16, (*Lowerer).toBF16, (*Lowerer).roundToBF16},
		ir.F16:  {(*Lowerer).fromHalf, (*Lowerer).toHalf, (*Lowerer).roundToHalf},
		ir.E4M3: fp8,
		ir.E5M2: fp8,
	}
}

// A bfloat16 is the high half of a float32.

func (l *Lowerer) fromBF16(bits *loop.Value, _ ir.DType) *loop.Value {
	return l.Bitcast(l.Imm(loop.ShiftLeft, l.ZeroExtend(bits, loop.I32), 16), loop.F32)
}

func (l *Lowerer) toBF16(v *loop.Value, _ ir.DType) *loop.Value { return l.BF16Bits(v) }

// BF16Bits returns the 16 bits of a register that a bfloat16 holds exactly.
func (l *Lowerer) BF16Bits(v *loop.Value) *loop.Value {
	return l.Convert(l.Imm(loop.ShiftRight, l.Bitcast(v, loop.I32), 16), loop.I16)
}

func (l *Lowerer) roundToBF16(x *loop.Value, _ ir.DType) *loop.Value {
	m := maths{l.Builder}
	if l.target.Converts(ir.BF16) { // a pair whose low half is zero is the float32 with the value of its high half
		return m.float(l.Instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", loop.I32, x))
	}
	bits := m.bits(x)
	odd := l.Imm(loop.And, l.Imm(loop.ShiftRight, bits, 16), 1)
	rounded := l.Imm(loop.And, l.Op(loop.Add, l.Imm(loop.Add, bits, 0x7fff), odd), 0xffff0000)
	return l.Select(l.Op(loop.Ne, x, x), l.Float(math.NaN()), m.float(rounded))
}

// Halves and 8-bit floats have fewer exponents than a float32, and so subnormals of their own.
// No step below turns one into a subnormal float32, on which a CPU may spend a hundred cycles.

// snap rounds a magnitude to a type's precision, ties to even. Adding a large power of two pushes the unwanted bits off the end.
func (m maths) snap(size *loop.Value, to ir.DType) *loop.Value {
	binade := m.Imm(loop.And, m.bits(m.Max(size, m.Float(to.MinNormal()))), exponentBits)
	big := m.scale(m.float(binade), math.Ldexp(to.Epsilon(), mantissaBits))
	return m.Op(loop.Sub, m.Op(loop.Add, size, big), big)
}

// The fields of a half.
const (
	halfMantissaBits = 10
	halfSign         = 0x8000
	halfInfinity     = 0x7c00
	halfNaN          = 0x7e00
	halfMinNormal    = 0x0400
	halfShift        = mantissaBits - halfMantissaBits
	halfRebias       = (127 - 15) << halfMantissaBits
)

func (l *Lowerer) fromHalf(bits *loop.Value, _ ir.DType) *loop.Value {
	if l.target.Converts(ir.F16) {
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
func (l *Lowerer) toHalf(v *loop.Value, _ ir.DType) *loop.Value {
	if l.target.Converts(ir.F16) {
		return l.Bitcast(l.Convert(v, loop.F16), loop.I16)
	}
	m := maths{l.Builder}
	size := m.abs(v)
	code := l.Min(l.Imm(loop.Sub, l.Imm(loop.ShiftRight, m.bits(size), halfShift), halfRebias), l.Int(loop.I32, halfInfinity))
	// The last bit of 0.5 is worth as much as a subnormal half's.
	subnormal := l.Op(loop.Sub, m.bits(m.plus(size, 0.5)), m.bits(l.Float(0.5)))
	code = l.Select(m.below(size, ir.F16.MinNormal()), subnormal, code)
	code = l.Select(l.Op(loop.Ne, v, v), l.Int(loop.I32, halfNaN), code)
	return l.Convert(l.Op(loop.Or, code, l.Imm(loop.ShiftRight, l.Imm(loop.And, m.bits(v), signBit), 16)), loop.I16)
}

func (l *Lowerer) roundToHalf(x *loop.Value, _ ir.DType) *loop.Value {
	if l.target.Converts(ir.F16) {
		return l.fromMemory(l.toHalf(x, ir.F16), ir.F16)
	}
	m := maths{l.Builder}
	size := m.abs(x)
	return m.withSignOf(l.Select(l.Op(loop.Le, l.Float(65520), size), l.Float(math.Inf(1)), m.snap(size, ir.F16)), x)
}

// An 8-bit float is converted by way of a half. One with a half's exponents, as E5M2 has, is a half's high byte.
// One with fewer, as E4M3 has, must be [ir.OnlyNaN]. Its bias is smaller, so with its fields aligned to a half's
// it reads too small by a power of two.
const (
	fp8Sign = 0x80
	fp8NaN  = 0x7f
)

// alignToHalf says how far left an 8-bit float's fields move to lie on a half's, and by how much that shrinks its value.
func alignToHalf(dtype ir.DType) (shift int64, factor float64) {
	f := dtype.Format()
	return int64(halfMantissaBits - f.MantissaBits), math.Ldexp(1, ir.F16.Format().Bias()-f.Bias())
}

// PTX's instructions for 8-bit floats work on pairs, of which one half is used.

func (l *Lowerer) fromFP8(bits *loop.Value, dtype ir.DType) *loop.Value {
	code := l.ZeroExtend(bits, loop.I16)
	shift, factor := alignToHalf(dtype)
	switch {
	case l.target.Converts(dtype):
		pair := l.Instruction(fmt.Sprintf("cvt.rn.f16x2.%vx2 $0, $1;", dtype), "=r,h", loop.I32, code)
		return l.fromHalf(l.Convert(pair, loop.I16), ir.F16)
	case factor == 1:
		return l.fromHalf(l.Imm(loop.ShiftLeft, code, shift), ir.F16)
	}
	// The sign must move further than the fields. Adding a multiple of it does so.
	signed := l.Op(loop.Add, code, l.Imm(loop.Mul, l.Imm(loop.And, code, fp8Sign), 1<<(8-shift)-1))
	h := l.Imm(loop.ShiftLeft, signed, shift)
	h = l.Select(l.Imm(loop.Eq, l.Imm(loop.And, code, fp8Sign-1), fp8NaN), l.Int(loop.I16, halfNaN), h)
	return maths{l.Builder}.scale(l.fromHalf(h, ir.F16), factor)
}

func (l *Lowerer) toFP8(v *loop.Value, dtype ir.DType) *loop.Value {
	shift, factor := alignToHalf(dtype)
	if factor == 1 {
		return l.Convert(l.Imm(loop.ShiftRight, l.toHalf(v, ir.F16), shift), loop.I8)
	}
	h := l.toHalf(maths{l.Builder}.scale(v, 1/factor), ir.F16)
	code := l.Min(l.Imm(loop.ShiftRight, l.Imm(loop.And, h, halfSign-1), shift), l.Int(loop.I16, fp8NaN))
	return l.Convert(l.Op(loop.Or, code, l.Imm(loop.And, l.Imm(loop.ShiftRight, h, 8), fp8Sign)), loop.I8)
}

// roundToFP8 saturates.
func (l *Lowerer) roundToFP8(x *loop.Value, dtype ir.DType) *loop.Value {
	if l.target.Converts(dtype) {
		pair := l.Instruction(fmt.Sprintf("cvt.rn.satfinite.%vx2.f32 $0, $1, $1;", dtype), "=h,f", loop.I16, x)
		return l.fromMemory(l.Convert(pair, loop.I8), dtype)
	}
	m := maths{l.Builder}
	return m.withSignOf(m.snap(l.Min(m.abs(x), l.Float(dtype.Max())), dtype), x)
}
