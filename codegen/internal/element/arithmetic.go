package element

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

var direct = map[ir.Op]loop.Op{
	ir.OpAdd: loop.Add, ir.OpSub: loop.Sub, ir.OpMul: loop.Mul, ir.OpDiv: loop.Div, ir.OpRem: loop.Rem,
	ir.OpAnd: loop.And, ir.OpOr: loop.Or, ir.OpEq: loop.Eq, ir.OpNe: loop.Ne, ir.OpLt: loop.Lt, ir.OpLe: loop.Le,
}

var intrinsics = map[ir.Op]string{
	ir.OpAbs: "llvm.fabs.", ir.OpSqrt: "llvm.sqrt.", ir.OpFloor: "llvm.floor.", ir.OpRound: "llvm.rint.",
}

var functions = map[ir.Op]func(maths, *loop.Value) *loop.Value{
	ir.OpExp: maths.exp, ir.OpLog: maths.log, ir.OpTanh: maths.tanh, ir.OpLogistic: maths.logistic,
	ir.OpErf: maths.erf, ir.OpSin: maths.sin, ir.OpCos: maths.cos, ir.OpNeg: maths.neg,
}

func (l *Lowerer) elementwise(v *ir.Value, args []*loop.Value) *loop.Value {
	x, y := args[0], args[len(args)-1]
	switch {
	case v.Op == ir.OpSelect && x.Op == loop.Const && x.Imm == 0:
		return y
	case v.Op == ir.OpSelect:
		return l.Select(x, args[1], y)
	case v.Op == ir.OpCopy, v.Op == ir.OpCast && v.DType == v.Args[0].DType:
		return x
	case v.Op == ir.OpCast:
		return l.cast(x, v.DType)
	case v.Op == ir.OpRandom:
		return l.random(x, y)
	case v.Op == ir.OpNot:
		return l.Imm(loop.Xor, x, 1)
	case v.Op == ir.OpMax:
		return l.extreme(l.Max(x, y), y, v.DType)
	case v.Op == ir.OpMin:
		return l.extreme(l.Min(x, y), y, v.DType)
	case v.DType.IsInt():
		return l.integer(v.Op, x, y)
	case v.Op == ir.OpPow:
		return l.round(maths{l.Builder}.pow(x, y), v.DType)
	case functions[v.Op] != nil:
		return l.round(functions[v.Op](maths{l.Builder}, x), v.DType)
	case intrinsics[v.Op] != "":
		return l.round(l.Call(intrinsics[v.Op], x), v.DType)
	}
	return l.round(l.Op(direct[v.Op], x, y), v.DType)
}

// extreme finishes a max or a min. Rounding a value to its own type changes only an infinity that the type saturates.
func (l *Lowerer) extreme(chosen, y *loop.Value, dtype ir.DType) *loop.Value {
	if f := dtype.Format(); f.Saturates && f.Specials == ir.InfinityAndNaN {
		chosen = l.round(chosen, dtype)
	}
	return l.keepNaN(chosen, y)
}

// keepNaN is result, unless y is NaN.
func (l *Lowerer) keepNaN(result, y *loop.Value) *loop.Value {
	if y.Kind != loop.F32 {
		return result
	}
	return l.Select(l.Op(loop.Ne, y, y), y, result)
}

func (l *Lowerer) integer(op ir.Op, x, y *loop.Value) *loop.Value {
	zero := l.Int(x.Kind, 0)
	negated := l.Op(loop.Sub, zero, x)
	switch op {
	case ir.OpNeg:
		return negated
	case ir.OpAbs:
		return l.Max(x, negated)
	case ir.OpDiv, ir.OpRem:
		// Processors trap on a divisor of 0, and on -1 with the least integer. There x/y is x·y, and x%y is 0.
		traps := l.Op(loop.Or, l.Imm(loop.Eq, y, 0), l.Imm(loop.Eq, y, -1))
		result := l.Op(direct[op], x, l.Select(traps, l.Int(x.Kind, 1), y))
		if op == ir.OpDiv {
			return l.Select(traps, l.Op(loop.Mul, x, y), result)
		}
		return result
	}
	return l.Op(direct[op], x, y)
}

// Monoid is that of a reduction.
func (l *Lowerer) Monoid(v *ir.Value) Monoid {
	kind := registerKind(v.DType)
	if v.Op == ir.OpReduceSum {
		return Monoid{l.Int(kind, 0), func(x, y *loop.Value) *loop.Value { return l.Op(loop.Add, x, y) }}
	}
	lowest := l.Float(math.Inf(-1))
	if kind != loop.F32 {
		lowest = l.Int(kind, -1<<(kind.Bits()-1))
	} else if l.IsGPU { // which has one instruction for it
		return Monoid{lowest, func(x, y *loop.Value) *loop.Value { return l.Call("llvm.maximum.", x, y) }}
	}
	return Monoid{lowest, func(x, y *loop.Value) *loop.Value { return l.keepNaN(l.Max(x, y), y) }}
}

// random is the hash that the interpreter defines.
func (l *Lowerer) random(key, position *loop.Value) *loop.Value {
	low := func(v *loop.Value) *loop.Value { return l.Convert(v, loop.I32) }
	high := func(v *loop.Value) *loop.Value { return low(l.Imm(loop.ShiftRight, v, 32)) }
	spread := func(h *loop.Value, by int64) *loop.Value { return l.Op(loop.Xor, h, l.Imm(loop.ShiftRight, h, by)) }
	mix := func(h *loop.Value) *loop.Value {
		h = l.Imm(loop.Mul, spread(h, 16), 0x7feb352d)
		return spread(l.Imm(loop.Mul, spread(h, 15), 0x846ca68b), 16)
	}
	h := mix(l.Op(loop.Xor, low(position), low(key)))
	h = mix(l.Op(loop.Xor, l.Op(loop.Add, h, high(position)), high(key)))
	return l.Op(loop.Mul, l.Convert(l.Imm(loop.ShiftRight, h, 8), loop.F32), l.Float(0x1p-24))
}
