package element

import (
	"math"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A lowering computes the elementwise op v from its operands, which are scalars or vectors. It serves every target.
type lowering func(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value

// lowerings has the ops that take a few instructions. The rest are the [functions] of maths.go.
var lowerings = map[ir.Op]lowering{
	ir.OpAdd: instruction(loop.Add),
	ir.OpSub: instruction(loop.Sub),
	ir.OpMul: instruction(loop.Mul),
	ir.OpAnd: instruction(loop.And),
	ir.OpOr:  instruction(loop.Or),
	ir.OpEq:  instruction(loop.Eq),
	ir.OpNe:  instruction(loop.Ne),
	ir.OpLt:  instruction(loop.Lt),
	ir.OpLe:  lowerLe,

	ir.OpSqrt:  intrinsic("llvm.sqrt."),
	ir.OpFloor: intrinsic("llvm.floor."),
	ir.OpRound: intrinsic("llvm.rint."),

	ir.OpNeg:    lowerNeg,
	ir.OpAbs:    lowerAbs,
	ir.OpNot:    lowerNot,
	ir.OpDiv:    division(loop.Div),
	ir.OpRem:    division(loop.Rem),
	ir.OpMax:    extreme((*loop.Builder).Max),
	ir.OpMin:    extreme((*loop.Builder).Min),
	ir.OpSelect: lowerSelect,
	ir.OpCast:   lowerCast,
	ir.OpCopy:   lowerCast,
	ir.OpKeep:   lowerCast,
	ir.OpRandom: lowerRandom,
}

func (l *Lowerer) elementwise(v *ir.Value, args []*loop.Value) *loop.Value {
	if v.Approximate && l.IsGPU && v.DType.IsFloat() {
		return l.round(approximations[v.Op](maths{l.Builder}, args), v.DType)
	}
	if f := functions[v.Op]; f != nil {
		return l.round(f(maths{l.Builder}, args), v.DType)
	}
	lower := lowerings[v.Op]
	if lower == nil {
		ir.Fail("%v has no lowering to loops", v.Op)
	}
	return lower(l, v, args)
}

func instruction(op loop.Op) lowering {
	return func(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
		return l.round(l.Op(op, args[0], args[1]), v.DType)
	}
}

func intrinsic(name string) lowering {
	return func(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
		return l.round(l.Call(name, args...), v.DType)
	}
}

func lowerNeg(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
	if v.DType.IsInt() {
		return l.Op(loop.Sub, l.Int(args[0].Kind, 0), args[0])
	}
	return l.round(maths{l.Builder}.neg(args[0]), v.DType)
}

func lowerAbs(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
	if v.DType.IsInt() {
		return l.Max(args[0], lowerNeg(l, v, args))
	}
	return l.round(maths{l.Builder}.abs(args[0]), v.DType)
}

func lowerNot(l *Lowerer, _ *ir.Value, args []*loop.Value) *loop.Value {
	return l.Imm(loop.Xor, args[0], 1)
}

func lowerSelect(l *Lowerer, _ *ir.Value, args []*loop.Value) *loop.Value {
	if args[0].Op == loop.Const && args[0].Imm == 0 {
		return args[2]
	}
	return l.Select(args[0], args[1], args[2])
}

func lowerCast(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
	if v.DType == v.Args[0].DType {
		return args[0]
	}
	return l.cast(args[0], v.DType)
}

func division(op loop.Op) lowering {
	return func(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
		x, y := args[0], args[1]
		if v.DType.IsFloat() {
			return l.round(l.Op(op, x, y), v.DType)
		}
		// Processors trap on a divisor of 0, and on -1 with the least integer. There x/y is x·y, and x%y is 0.
		traps := l.Op(loop.Or, l.Imm(loop.Eq, y, 0), l.Imm(loop.Eq, y, -1))
		result := l.Op(op, x, l.Select(traps, l.Int(x.Kind, 1), y))
		if op == loop.Div {
			return l.Select(traps, l.Op(loop.Mul, x, y), result)
		}
		return result
	}
}

func extreme(choose func(b *loop.Builder, x, y *loop.Value) *loop.Value) lowering {
	return func(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
		chosen := choose(l.Builder, args[0], args[1])
		// Rounding a value to its own type changes only an infinity that the type saturates.
		if f := v.DType.Format(); f.Saturates && f.Specials == ir.InfinityAndNaN {
			chosen = l.round(chosen, v.DType)
		}
		return l.keepNaN(chosen, args[1])
	}
}

// keepNaN is result, unless y is NaN.
func (l *Lowerer) keepNaN(result, y *loop.Value) *loop.Value {
	if y.Kind != loop.F32 {
		return result
	}
	return l.Select(l.Op(loop.Ne, y, y), y, result)
}

// Monoid is the identity and the combining step of the reduction v.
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

// lowerRandom is the hash that package ir defines.
func lowerRandom(l *Lowerer, _ *ir.Value, args []*loop.Value) *loop.Value {
	key, position := args[0], args[1]
	low := func(v *loop.Value) *loop.Value { return l.Convert(v, loop.I32) }
	high := func(v *loop.Value) *loop.Value { return low(l.Imm(loop.ShiftRight, v, 32)) }
	spread := func(h *loop.Value, by int64) *loop.Value { return l.Op(loop.Xor, h, l.Imm(loop.ShiftRight, h, by)) }
	mix := func(h, key *loop.Value) *loop.Value { // but for its last step. The key is spread apart, and so outside any loop.
		h = l.Imm(loop.Mul, l.Op(loop.Xor, spread(h, 16), spread(key, 16)), 0x7feb352d)
		return l.Imm(loop.Mul, spread(h, 15), 0x846ca68b)
	}
	h := mix(l.Op(loop.Add, spread(mix(low(position), low(key)), 16), high(position)), high(key))
	draw := l.Op(loop.Mul, l.Convert(l.Imm(loop.ShiftRight, spread(h, 16), 8), loop.F32), l.Float(0x1p-24))
	l.hashOf[draw] = h
	return draw
}

// lowerLe compares a dropout's rate with the hash behind a random number. The hash's last step changes only its
// low half, which matters only where its high half equals the threshold's, so that half can stand in for it.
func lowerLe(l *Lowerer, v *ir.Value, args []*loop.Value) *loop.Value {
	h := l.hashOf[args[1]]
	rate, constant := v.Args[0].Splat()
	if h == nil || !constant || !(0 <= rate && rate <= 1-0x1p-24) {
		return l.Op(loop.Le, args[0], args[1])
	}
	const sign = 1 << 31 // makes the signed comparison an unsigned one
	threshold := int64(math.Ceil(rate*0x1p24)) << 8
	return l.Op(loop.Le, l.Int(loop.I32, threshold^sign), l.Imm(loop.Xor, h, threshold>>16^sign))
}
