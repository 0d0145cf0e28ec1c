package interp

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

var unaryFloat = map[ir.Op]func(float64) float64{
	ir.OpNeg: func(x float64) float64 { return -x }, ir.OpAbs: math.Abs,
	ir.OpExp: math.Exp, ir.OpLog: math.Log, ir.OpSqrt: math.Sqrt,
	ir.OpTanh: math.Tanh, ir.OpErf: math.Erf, ir.OpSin: math.Sin, ir.OpCos: math.Cos,
	ir.OpFloor: math.Floor, ir.OpRound: math.RoundToEven,
	ir.OpLogistic: func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
}

func elementwise(v *ir.Value, args []*ir.Tensor) *ir.Tensor {
	if v.Op == ir.OpCast {
		return args[0].Convert(v.DType)
	}
	if v.Op == ir.OpCopy {
		return args[0]
	}
	out, x, y := ir.NewTensor(v.Type), stretch(args[0], v.Shape), stretch(args[len(args)-1], v.Shape)
	var each func(i int)
	switch unary := unaryFloat[v.Op]; {
	case v.Op == ir.OpSelect:
		choices := [2]*ir.Tensor{y, stretch(args[1], v.Shape)}
		each = func(i int) { copy(out.Element(i), choices[x.Int(i)].Element(i)) }
	case v.Op == ir.OpRandom:
		each = func(i int) { out.SetFloat(i, random(uint64(x.Int(i)), uint64(y.Int(i)))) }
	case v.DType == ir.Bool && x.DType.IsFloat():
		each = func(i int) { out.SetBool(i, predicate(v.Op, x.Float(i), y.Float(i))) }
	case v.DType == ir.Bool:
		each = func(i int) { out.SetBool(i, predicate(v.Op, x.Int(i), y.Int(i))) }
	case v.DType.IsInt():
		each = func(i int) { out.SetInt(i, integer(v.Op, x.Int(i), y.Int(i))) }
	case unary != nil:
		each = func(i int) { out.SetFloat(i, unary(x.Float(i))) }
	case v.Op == ir.OpPow:
		each = func(i int) { out.SetFloat(i, math.Pow(x.Float(i), y.Float(i))) }
	default:
		each = func(i int) { out.SetFloat(i, arithmetic(v.Op, x.Float(i), y.Float(i))) }
	}
	for i := range v.Size() {
		each(i)
	}
	return out
}

func arithmetic[N int64 | float64](op ir.Op, x, y N) N {
	switch op {
	case ir.OpAdd:
		return x + y
	case ir.OpSub:
		return x - y
	case ir.OpMul:
		return x * y
	case ir.OpDiv:
		return x / y
	case ir.OpMax:
		return max(x, y)
	}
	return min(x, y)
}

// integer defines what would trap: dividing by zero gives zero.
func integer(op ir.Op, x, y int64) int64 {
	switch {
	case op == ir.OpNeg:
		return -x
	case op == ir.OpAbs:
		return max(x, -x)
	case (op == ir.OpDiv || op == ir.OpRem) && y == 0:
		return 0
	case op == ir.OpRem:
		return x % y
	}
	return arithmetic(op, x, y)
}

func predicate[N int64 | float64](op ir.Op, x, y N) bool {
	switch op {
	case ir.OpNot:
		return x == 0
	case ir.OpAnd:
		return x != 0 && y != 0
	case ir.OpOr:
		return x != 0 || y != 0
	case ir.OpEq:
		return x == y
	case ir.OpNe:
		return x != y
	case ir.OpLt:
		return x < y
	}
	return x <= y
}

// random hashes a key and a position to [0, 1), in 32-bit steps that every vector unit has.
func random(key, position uint64) float64 {
	mix := func(h uint32) uint32 {
		h = (h ^ h>>16) * 0x7feb352d
		h = (h ^ h>>15) * 0x846ca68b
		return h ^ h>>16
	}
	h := mix(uint32(position) ^ uint32(key))
	h = mix((h + uint32(position>>32)) ^ uint32(key>>32))
	return float64(h>>8) * 0x1p-24
}
