package element

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// In a register, a float of 8 or 16 bits is the float32 with the same value.

const (
	signBit      = 0x80000000
	exponentBits = 0x7f800000
	mantissaBits = 23
)

func registerKind(dtype ir.DType) loop.Kind {
	switch dtype {
	case ir.Bool:
		return loop.I1
	case ir.I32:
		return loop.I32
	case ir.I64:
		return loop.I64
	case ir.E4M3, ir.E5M2, ir.BF16, ir.F16, ir.F32:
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

// widened is a register that was made from the bits of a narrow float.
type widened struct {
	value *loop.Value
	from  ir.DType
}

func (l *Lowerer) fromMemory(bits *loop.Value, dtype ir.DType) (v *loop.Value) {
	switch dtype {
	case ir.Bool:
		return l.Imm(loop.Ne, bits, 0)
	case ir.BF16:
		v = l.Bitcast(l.Imm(loop.ShiftLeft, l.ZeroExtend(bits, loop.I32), 16), loop.F32)
	case ir.F16:
		v = l.fromHalf(bits)
	case ir.E4M3, ir.E5M2:
		v = l.fromFP8(bits, dtype)
	default:
		return bits
	}
	l.bitsOf[widened{v, dtype}] = bits
	return v
}

// toMemory does not round: v is a value of the type already.
func (l *Lowerer) toMemory(v *loop.Value, dtype ir.DType) *loop.Value {
	if bits := l.bitsOf[widened{v, dtype}]; bits != nil {
		return bits
	}
	switch dtype {
	case ir.Bool:
		return l.ZeroExtend(v, loop.I8)
	case ir.BF16:
		return l.BF16Bits(v)
	case ir.F16:
		return l.toHalf(v)
	case ir.E4M3, ir.E5M2:
		return l.toFP8(v, dtype)
	}
	return v
}

// BF16Bits returns the 16 bits of a bfloat16 in a register. Every 8-bit float is one too.
func (l *Lowerer) BF16Bits(v *loop.Value) *loop.Value {
	return l.Convert(l.Imm(loop.ShiftRight, l.Bitcast(v, loop.I32), 16), loop.I16)
}

// round rounds a float32 to the nearest value of a type, ties to even.
func (l *Lowerer) round(x *loop.Value, dtype ir.DType) *loop.Value {
	m := maths{l.Builder}
	switch dtype {
	case ir.BF16:
		if l.Native.bf16 { // a pair whose low half is zero is the float32 with the value of its high half
			return m.float(l.Instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", loop.I32, x))
		}
		bits := m.bits(x)
		odd := l.Imm(loop.And, l.Imm(loop.ShiftRight, bits, 16), 1)
		rounded := l.Imm(loop.And, l.Op(loop.Add, l.Imm(loop.Add, bits, 0x7fff), odd), 0xffff0000)
		return l.Select(l.Op(loop.Ne, x, x), l.Float(math.NaN()), m.float(rounded))
	case ir.F16:
		return l.roundToHalf(x)
	case ir.E4M3, ir.E5M2:
		return l.roundToFP8(x, dtype)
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
