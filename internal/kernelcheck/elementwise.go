package kernelcheck

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
)

// The errors that a right kernel may make in one op, before it rounds to the op's type.
const (
	arithmeticError = 0x1p-21  // relative: a fused multiply-add, or a few last places
	functionError   = 0x1p-18  // relative or absolute: a polynomial, ex2.approx or lg2.approx
	markedError     = 0x1p-14  // relative: of an op that is marked approximate
	flushError      = 0x1p-126 // absolute: a subnormal may become zero
)

// strictValues finds those that a step function depends on, so that a kernel has to round them as the IR does. On exact operands
// they are exact. Beside comparisons and the like, there is p - p·c, with which the passes round down to a power of two.
func strictValues(kernel *ir.Func) map[*ir.Value]bool {
	var steps []*ir.Value
	for _, v := range kernel.Values {
		findsPower := v.Op == ir.OpSub && v.Args[1].Op == ir.OpMul && v.Args[1].Args[0] == v.Args[0] && v.Args[1].Args[1].Op == ir.OpConst
		if findsPower || v.Op == ir.OpFloor || v.Op == ir.OpRound || !v.DType.IsFloat() {
			steps = append(steps, v)
		}
	}
	return kernel.Upstream(nil, steps...)
}

func (e *evaluator) elementwise(v *ir.Value) elements {
	args := make([]elements, len(v.Args))
	for i, arg := range v.Args {
		args[i] = e.stretched(arg, v.Shape)
	}
	if v.Op == ir.OpSelect {
		return func(i int) bounds {
			if holds := args[0](i); holds.isExact() {
				return args[2-holds.least](i)
			}
			return args[1](i).hull(args[2](i))
		}
	}
	if x, y := v.Args[0], v.Args[len(args)-1]; v.Op == ir.OpEq && y.Op == ir.OpReduceMax && y.Args[0] == x && x.DType.IsFloat() {
		return e.isGreatest(y)
	}
	op := e.rule(v)
	if len(args) == 1 {
		return func(i int) bounds { x := args[0](i); return op(x, x) }
	}
	return func(i int) bounds { return op(args[0](i), args[1](i)) }
}

// A rule bounds an op's result. An op with one operand is given it twice.
type rule func(x, y bounds) bounds

func (e *evaluator) rule(v *ir.Value) rule {
	from := v.Args[0].DType
	switch {
	case v.Op == ir.OpCopy || v.Op == ir.OpKeep || v.Op == ir.OpCast && (from == v.DType || v.DType.Holds(from)):
		return func(x, _ bounds) bounds { return x }
	case (v.Op == ir.OpEq || v.Op == ir.OpNe) && v.Args[0] == v.Args[1]: // a test for NaN
		return func(x, _ bounds) bounds { return truth(!x.isUnknown() && v.Op == ir.OpEq, !x.isUnknown()) }
	case comparisons[v.Op] != nil:
		return comparisons[v.Op]
	case !from.IsFloat() || !v.DType.IsFloat():
		return integerRule(v)
	}
	round := rounder(v.DType)
	switch {
	case e.roundsWeights(v):
		return func(x, _ bounds) bounds {
			return round(x.widen(v.DType.Epsilon(), v.DType.MinNormal()*v.DType.Epsilon()))
		}
	case v.Op == ir.OpCast:
		return func(x, _ bounds) bounds { return round(x) }
	case exactRules[v.Op] != nil:
		return exactRules[v.Op]
	}
	op := arithmetic[v.Op]
	if op == nil {
		op = function(v.Op)
	}
	strict := e.strict[v]
	return func(x, y bounds) bounds {
		switch result := op(x, y); {
		case v.Approximate:
			return round(result.widen(markedError, flushError))
		case strict && x.isExact() && y.isExact():
			return round(result)
		default:
			return round(result.widen(arithmeticError, 0))
		}
	}
}

// roundsWeights reports whether v rounds transient values. An online softmax rounds them before it knows their scale,
// so its errors are as large as the IR's, and are unrelated to them.
func (e *evaluator) roundsWeights(v *ir.Value) bool {
	return v.Op == ir.OpCast && v.DType.IsFloat() && v.DType.Bits() <= 16 && v.Args[0].DType == ir.F32 && e.transient[v] != nil
}

// comparisons serve floats and integers alike, as the unused pair of bounds is zero.
var comparisons = map[ir.Op]rule{
	ir.OpLt: func(x, y bounds) bounds { return truth(isBelow(x, y), isAtMost(y, x)) },
	ir.OpLe: func(x, y bounds) bounds { return truth(isAtMost(x, y), isBelow(y, x)) },
	ir.OpEq: func(x, y bounds) bounds { return truth(x.isExact() && x == y, isBelow(x, y) || isBelow(y, x)) },
	ir.OpNe: func(x, y bounds) bounds { return truth(isBelow(x, y) || isBelow(y, x), x.isExact() && x == y) },
}

func isBelow(x, y bounds) bool  { return x.high < y.low || x.most < y.least }
func isAtMost(x, y bounds) bool { return x.high <= y.low && x.most <= y.least }

// exactRules are for the ops that never round.
var exactRules = map[ir.Op]rule{
	ir.OpNeg:   func(x, _ bounds) bounds { return between(-x.high, -x.low) },
	ir.OpAbs:   func(x, _ bounds) bounds { return between(max(x.low, -x.high, 0), x.size()) },
	ir.OpFloor: func(x, _ bounds) bounds { return rising(math.Floor, x) },
	ir.OpRound: func(x, _ bounds) bounds { return rising(math.RoundToEven, x) },
	ir.OpMax:   greater,
	ir.OpMin:   lesser,
}

func greater(x, y bounds) bounds {
	return bounds{max(x.low, y.low), max(x.high, y.high), max(x.least, y.least), max(x.most, y.most)}
}

func lesser(x, y bounds) bounds {
	return bounds{min(x.low, y.low), min(x.high, y.high), min(x.least, y.least), min(x.most, y.most)}
}

func rising(f func(float64) float64, x bounds) bounds {
	if x.isUnknown() {
		return anything(ir.F32)
	}
	return spanning(f(x.low), f(x.high), f(x.low), f(x.high))
}

// spanning covers a function's values at the corners of its operands' bounds. Any NaN makes it unknown.
func spanning(a, b, c, d float64) bounds { return between(min(a, b, c, d), max(a, b, c, d)) }

var arithmetic = map[ir.Op]rule{
	ir.OpAdd:  func(x, y bounds) bounds { return spanning(x.low+y.low, x.low+y.high, x.high+y.low, x.high+y.high) },
	ir.OpSub:  func(x, y bounds) bounds { return spanning(x.low-y.low, x.low-y.high, x.high-y.low, x.high-y.high) },
	ir.OpSqrt: func(x, _ bounds) bounds { return rising(math.Sqrt, x) },
	ir.OpMul: func(x, y bounds) bounds {
		if x.hasZero() && math.IsInf(y.size(), 0) || y.hasZero() && math.IsInf(x.size(), 0) {
			return anything(ir.F32)
		}
		return spanning(x.low*y.low, x.low*y.high, x.high*y.low, x.high*y.high)
	},
	ir.OpDiv: func(x, y bounds) bounds {
		if y.hasZero() {
			return anything(ir.F32)
		}
		return spanning(x.low/y.low, x.low/y.high, x.high/y.low, x.high/y.high)
	},
}

// function is the rule of an op that every target approximates.
func function(op ir.Op) rule {
	sigmoid := func(f func(float64) float64) rule {
		return func(x, _ bounds) bounds { return rising(f, x).widen(0, functionError) }
	}
	wave := func(f func(float64) float64) rule {
		return func(x, _ bounds) bounds {
			middle, radius := x.centre()
			return between(f(middle), f(middle)).widen(0, radius+functionError*(1+x.size()))
		}
	}
	switch op {
	case ir.OpExp:
		return func(x, _ bounds) bounds { return exponential(x) }
	case ir.OpLog:
		return func(x, _ bounds) bounds { return logarithm(x) }
	case ir.OpPow:
		return power
	case ir.OpTanh:
		return sigmoid(math.Tanh)
	case ir.OpErf:
		return sigmoid(math.Erf)
	case ir.OpLogistic:
		return sigmoid(func(x float64) float64 { return 1 / (1 + math.Exp(-x)) })
	case ir.OpSin:
		return wave(math.Sin)
	case ir.OpCos:
		return wave(math.Cos)
	}
	ir.Fail("there is no bound on the error of %v", op)
	return nil
}

// exponential allows for 2^(x·log₂e), whose error grows with x.
func exponential(x bounds) bounds {
	y := rising(math.Exp, x.widen(arithmeticError, functionError))
	if y.high > 0 {
		y = y.widen(0, flushError)
	}
	return between(max(y.low, 0), y.high)
}

func logarithm(x bounds) bounds { return rising(math.Log, x).widen(functionError, functionError) }

// power is e^(y·ln|x|), with a sign if y is odd.
func power(x, y bounds) bounds {
	size := exponential(arithmetic[ir.OpMul](y, logarithm(exactRules[ir.OpAbs](x, x))))
	switch {
	case x.low >= 0:
		return size
	case !y.isExact() || y.low != math.Floor(y.low):
		return anything(ir.F32)
	case math.Mod(y.low, 2) == 0:
		return size
	case x.high < 0:
		return between(-size.high, -size.low)
	}
	return between(-size.high, size.high)
}

// integerRule is for an op that takes or gives integers or bools.
func integerRule(v *ir.Value) rule {
	switch v.Op {
	case ir.OpAnd, ir.OpMin:
		return lesser
	case ir.OpOr, ir.OpMax:
		return greater
	case ir.OpNot:
		return func(x, _ bounds) bounds { return bounds{least: 1 - x.most, most: 1 - x.least} }
	}
	exact, from := referenceRule(v), v.Args[0].DType
	rises := v.Op == ir.OpCast && v.DType != ir.Bool && (from != ir.I64 || v.DType != ir.I32)
	return func(x, y bounds) bounds {
		switch {
		case x.isExact() && y.isExact():
			return exact(x, y)
		case rises && !x.isUnknown():
			top := bounds{low: x.high, least: x.most}
			return exact(x, x).hull(exact(top, top))
		}
		return anything(v.DType)
	}
}

// referenceRule applies the IR's own definition of an op to the lower bounds of its operands.
func referenceRule(v *ir.Value) rule {
	cells := make([]*ir.Tensor, len(v.Args))
	for i, arg := range v.Args {
		cells[i] = ir.NewTensor(ir.TypeOf(arg.DType))
	}
	return func(x, y bounds) bounds {
		for i, operand := range []bounds{x, y}[:len(cells)] {
			if cells[i].DType.IsFloat() {
				cells[i].SetFloat(0, operand.low)
			} else {
				cells[i].SetInt(0, operand.least)
			}
		}
		return elementOf(v.Op.Evaluate(ir.TypeOf(v.DType), cells...), 0)
	}
}
