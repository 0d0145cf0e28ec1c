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

// registerKind refuses a type that has no conversion.
func registerKind(dtype ir.DType) loop.Kind {
	_, isNarrow := narrowFloats[dtype]
	switch {
	case dtype == ir.Bool:
		return loop.I1
	case dtype.IsInt() && dtype.Bits() == 32:
		return loop.I32
	case dtype.IsInt() && dtype.Bits() == 64:
		return loop.I64
	case dtype == ir.F32 || isNarrow:
		return loop.F32
	}
	ir.Fail("no target computes in %v; use f32", dtype)
	return loop.None
}

func memoryKind(dtype ir.DType) loop.Kind {
	if dtype.IsQuantized() {
		return loop.I8
	}
	kind := registerKind(dtype)
	switch dtype.Bits() {
	case 8:
		return loop.I8
	case 16:
		return loop.I16
	}
	return kind
}

// widened is a register that was made from the bits of a narrow float.
type widened struct {
	value *loop.Value
	from  ir.DType
}

func (l *Lowerer) fromMemory(bits *loop.Value, dtype ir.DType) *loop.Value {
	if c, isNarrow := narrowFloats[dtype]; isNarrow {
		v := c.decode(l, bits, dtype)
		l.bitsOf[widened{v, dtype}] = bits
		return v
	}
	if dtype == ir.Bool {
		return l.Imm(loop.Ne, bits, 0)
	}
	return bits
}

// FromBits is the inverse of [Lowerer.Bits].
func (l *Lowerer) FromBits(bits *loop.Value, dtype ir.DType) *loop.Value {
	return l.fromMemory(bits, dtype)
}

// toMemory does not round: v is a value of the type already.
func (l *Lowerer) toMemory(v *loop.Value, dtype ir.DType) *loop.Value {
	if bits := l.bitsOf[widened{v, dtype}]; bits != nil {
		return bits
	}
	if c, isNarrow := narrowFloats[dtype]; isNarrow {
		return c.encode(l, v, dtype)
	}
	if dtype == ir.Bool {
		return l.ZeroExtend(v, loop.I8)
	}
	return v
}

// round rounds a float32 to the nearest value of a type, ties to even. It leaves any other register as it is.
func (l *Lowerer) round(x *loop.Value, dtype ir.DType) *loop.Value {
	if c, isNarrow := narrowFloats[dtype]; isNarrow {
		return c.round(l, x, dtype)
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
