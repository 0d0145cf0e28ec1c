package element

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// approximations has a GPU's quick forms of the ops that are marked approximate. PTX's ex2, rcp and sqrt err by at most two
// units in the last place. Its tanh is not used: that errs by 2⁻¹¹, which is all that is left of 1 + tanh(x) from x = -4 on.
var approximations = map[ir.Op]function{
	ir.OpExp:  unary(maths.approximateExp),
	ir.OpTanh: unary(maths.approximateTanh),
	ir.OpLogistic: unary(func(m maths, x *loop.Value) *loop.Value {
		return m.reciprocal(m.plus(m.exp2(m.scale(x, -math.Log2E)), 1))
	}),
	ir.OpErf:  unary(func(m maths, x *loop.Value) *loop.Value { return m.erfFrom(x, m.approximateExp, m.reciprocal) }),
	ir.OpSqrt: unary(func(m maths, x *loop.Value) *loop.Value { return m.special("sqrt.approx.f32", x) }),
	ir.OpDiv:  func(m maths, args []*loop.Value) *loop.Value { return m.approximateQuotient(args[0], args[1]) },
}

func (m maths) special(instruction string, x *loop.Value) *loop.Value {
	return m.Instruction(instruction+" $0, $1;", "=f,f", loop.F32, x)
}

func (m maths) exp2(x *loop.Value) *loop.Value       { return m.special("ex2.approx.ftz.f32", x) }
func (m maths) reciprocal(x *loop.Value) *loop.Value { return m.special("rcp.approx.ftz.f32", x) }

func (m maths) approximateExp(x *loop.Value) *loop.Value { return m.exp2(m.scale(x, math.Log2E)) }

// approximateTanh is 1 - 2/(e²ˣ + 1) of |x|, whose error shrinks as it nears 1. Near 0 that would cancel, and x itself is closer.
func (m maths) approximateTanh(x *loop.Value) *loop.Value {
	size := m.abs(x)
	far := m.MulAdd(m.reciprocal(m.plus(m.exp2(m.scale(size, 2*math.Log2E)), 1)), m.Float(-2), m.Float(1))
	return m.Select(m.below(size, 0x1p-7), x, m.withSignOf(far, x))
}

// approximateQuotient scales a divisor that is, or whose reciprocal is, too small for the instruction. So does PTX's div.full.
func (m maths) approximateQuotient(x, y *loop.Value) *loop.Value {
	size := m.abs(y)
	factor := m.Select(m.below(size, 0x1p-126), m.Float(0x1p24), m.Select(m.below(size, 0x1p126), m.Float(1), m.Float(0.25)))
	return m.mul(m.mul(x, factor), m.reciprocal(m.mul(y, factor)))
}

// Exp2 is a GPU's approximation of 2ˣ.
func (l *Lowerer) Exp2(x *loop.Value) *loop.Value { return maths{l.Builder}.exp2(x) }
