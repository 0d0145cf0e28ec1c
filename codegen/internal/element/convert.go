package element

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// In a register, a 16-bit float is the float32 with the same value.

const (
	signBit      = 0x80000000
	exponentBits = 0x7f800000
)

func registerKind(dtype ir.DType) loop.Kind {
	switch dtype {
	case ir.Bool:
		return loop.I1
	case ir.I32:
		return loop.I32
	case ir.I64:
		return loop.I64
	case ir.BF16, ir.F16, ir.F32:
		return loop.F32
	}
	ir.Fail("no target computes in %v; use f32", dtype)
	return loop.None
}

func memoryKind(dtype ir.DType) loop.Kind {
	switch dtype.Size() {
	case 1:
		return loop.I8
	case 2:
		return loop.I16
	}
	return registerKind(dtype)
}

func (l *Lowerer) fromMemory(v *loop.Value, dtype ir.DType) *loop.Value {
	m := maths{l.Builder}
	switch dtype {
	case ir.Bool:
		return l.Imm(loop.Ne, v, 0)
	case ir.BF16:
		return m.float(l.Imm(loop.ShiftLeft, l.ZeroExtend(v, loop.I32), 16))
	case ir.F16:
		// With its fields in place, a half is its value times 2⁻¹¹², subnormals included.
		h := l.ZeroExtend(v, loop.I32)
		size := m.scale(m.float(l.Imm(loop.ShiftLeft, l.Imm(loop.And, h, 0x7fff), 13)), 0x1p112)
		size = l.Select(m.below(size, 65536), size, m.float(l.Imm(loop.Or, m.bits(size), exponentBits)))
		return m.withSignOf(size, m.float(l.Imm(loop.ShiftLeft, h, 16)))
	}
	return v
}

func (l *Lowerer) toMemory(v *loop.Value, dtype ir.DType) *loop.Value {
	m := maths{l.Builder}
	switch dtype {
	case ir.Bool:
		return l.ZeroExtend(v, loop.I8)
	case ir.BF16:
		return l.BF16Bits(v)
	case ir.F16:
		size := l.Imm(loop.And, l.Imm(loop.ShiftRight, m.bits(m.scale(v, 0x1p-112)), 13), 0x7fff)
		sign := l.Imm(loop.ShiftRight, l.Imm(loop.And, m.bits(v), signBit), 16)
		return l.Convert(l.Op(loop.Or, size, sign), loop.I16)
	}
	return v
}

// BF16Bits returns the 16 bits of a bfloat16 in a register.
func (l *Lowerer) BF16Bits(v *loop.Value) *loop.Value {
	return l.Convert(l.Imm(loop.ShiftRight, l.Bitcast(v, loop.I32), 16), loop.I16)
}

// round rounds a float32 to the nearest value of a 16-bit type, ties to even.
func (l *Lowerer) round(x *loop.Value, dtype ir.DType) *loop.Value {
	m := maths{l.Builder}
	switch dtype {
	case ir.BF16:
		bits := m.bits(x)
		odd := l.Imm(loop.And, l.Imm(loop.ShiftRight, bits, 16), 1)
		rounded := l.Imm(loop.And, l.Op(loop.Add, l.Imm(loop.Add, bits, 0x7fff), odd), 0xffff0000)
		return l.Select(l.Op(loop.Ne, x, x), l.Float(math.NaN()), m.float(rounded))
	case ir.F16:
		// Adding 2¹³ times its power of two pushes the 13 unwanted bits off the end.
		size := m.abs(x)
		big := m.scale(m.float(l.Imm(loop.And, m.bits(l.Max(size, l.Float(0x1p-14))), exponentBits)), 0x1p13)
		rounded := l.Op(loop.Sub, l.Op(loop.Add, size, big), big)
		return m.withSignOf(l.Select(l.Op(loop.Le, l.Float(65520), size), l.Float(math.Inf(1)), rounded), x)
	}
	return x
}

func (l *Lowerer) cast(x *loop.Value, to ir.DType) *loop.Value {
	kind := registerKind(to)
	switch {
	case to == ir.Bool:
		return l.Imm(loop.Ne, x, 0)
	case x.Kind == loop.I1 && to.IsFloat():
		return l.Select(x, l.Float(1), l.Float(0))
	case x.Kind == loop.I1:
		return l.ZeroExtend(x, kind)
	case x.Kind == loop.F32 && to.IsInt():
		least, limit := int64(-1)<<(kind.Bits()-1), l.Float(math.Ldexp(1, kind.Bits()-1))
		fits := l.Op(loop.Lt, maths{l.Builder}.abs(x), limit)
		cut := l.Convert(l.Select(fits, x, l.Float(0)), kind)
		cut = l.Select(l.Op(loop.Le, x, l.Float(float64(least))), l.Int(kind, least), cut)
		return l.Select(l.Op(loop.Le, limit, x), l.Int(kind, ^least), cut)
	}
	return l.round(l.Convert(x, kind), to)
}
