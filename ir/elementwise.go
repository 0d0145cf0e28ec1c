package ir

import "math"

// The elementwise ops. docs/ir.md gives their meaning.
const (
	OpNeg Op = firstElementwise + iota
	OpAbs
	OpExp
	OpLog
	OpSqrt
	OpTanh
	OpLogistic
	OpErf
	OpSin
	OpCos
	OpFloor
	OpRound
	OpNot
	OpAdd
	OpSub
	OpMul
	OpDiv
	OpRem
	OpPow
	OpMax
	OpMin
	OpAnd
	OpOr
	OpEq
	OpNe
	OpLt
	OpLe
	OpSelect
	OpCast
	OpRandom
	OpCopy
	OpKeep

	opCount
)

// elementwiseOp is all that the IR, its interpreter and the passes know of an elementwise op.
type elementwiseOp struct {
	name     string
	arity    int
	infer    func(v *Value) Type
	evaluate evaluator
	gradient Gradient // nil only for an op that never takes a float to a float
	hints    hint
}

type hint uint8

const (
	cheap        hint = 1 << iota // about one instruction, so fusion would sooner repeat it than store it
	needsFloat32                  // mixed precision's black list has it by default
	approximable                  // a GPU has a quicker and less exact form, which the op may be marked for
)

var elementwiseOps = map[Op]elementwiseOp{
	OpNeg:      {"neg", 1, uniform(numbers), ofNumber(negative[float64], negative[int64]), negGradient, cheap},
	OpAbs:      {"abs", 1, uniform(numbers), ofNumber(math.Abs, intAbs), slope(absSlope), cheap},
	OpExp:      {"exp", 1, uniform(floats), ofFloat(math.Exp), slope(expSlope), needsFloat32 | approximable},
	OpLog:      {"log", 1, uniform(floats), ofFloat(math.Log), logGradient, needsFloat32},
	OpSqrt:     {"sqrt", 1, uniform(floats), ofFloat(math.Sqrt), sqrtGradient, approximable},
	OpTanh:     {"tanh", 1, uniform(floats), ofFloat(math.Tanh), slope(tanhSlope), approximable},
	OpLogistic: {"logistic", 1, uniform(floats), ofFloat(logistic), slope(logisticSlope), approximable},
	OpErf:      {"erf", 1, uniform(floats), ofFloat(math.Erf), slope(erfSlope), needsFloat32 | approximable},
	OpSin:      {"sin", 1, uniform(floats), ofFloat(math.Sin), slope(sinSlope), needsFloat32},
	OpCos:      {"cos", 1, uniform(floats), ofFloat(math.Cos), slope(cosSlope), needsFloat32},
	OpFloor:    {"floor", 1, uniform(floats), ofFloat(math.Floor), zeroGradient, 0},
	OpRound:    {"round", 1, uniform(floats), ofFloat(math.RoundToEven), zeroGradient, 0},

	OpAdd: {"add", 2, uniform(numbers), ofNumbers(sum[float64], sum[int64]), identityGradient, cheap},
	OpSub: {"sub", 2, uniform(numbers), ofNumbers(difference[float64], difference[int64]), subGradient, cheap},
	OpMul: {"mul", 2, uniform(numbers), ofNumbers(product[float64], product[int64]), mulGradient, cheap},
	OpDiv: {"div", 2, uniform(numbers), ofNumbers(quotient, intQuotient), divGradient, approximable},
	OpRem: {"rem", 2, uniform(integers), ofNumbers(nil, intRemainder), nil, 0},
	OpPow: {"pow", 2, uniform(floats), ofNumbers(math.Pow, nil), powGradient, needsFloat32},
	OpMax: {"max", 2, uniform(numbers), ofNumbers(greater[float64], greater[int64]), extremeGradient, cheap},
	OpMin: {"min", 2, uniform(numbers), ofNumbers(lesser[float64], lesser[int64]), extremeGradient, cheap},

	OpNot: {"not", 1, uniform(bools), ofNumber(nil, func(x int64) int64 { return 1 - x }), nil, cheap},
	OpAnd: {"and", 2, uniform(bools), ofNumbers(nil, lesser[int64]), nil, cheap},
	OpOr:  {"or", 2, uniform(bools), ofNumbers(nil, greater[int64]), nil, cheap},
	OpEq:  {"eq", 2, comparison(anything), ofNumbers(equal[float64], equal[int64]), nil, cheap},
	OpNe:  {"ne", 2, comparison(anything), ofNumbers(unequal[float64], unequal[int64]), nil, cheap},
	OpLt:  {"lt", 2, comparison(numbers), ofNumbers(less[float64], less[int64]), nil, cheap},
	OpLe:  {"le", 2, comparison(numbers), ofNumbers(atMost[float64], atMost[int64]), nil, cheap},

	OpSelect: {"select", 3, inferSelect, evaluateSelect, selectGradient, cheap},
	OpCast:   {"cast", 1, inferCast, evaluateCast, castGradient, cheap},
	OpCopy:   {"copy", 1, uniform(anything), evaluateCast, identityGradient, 0},
	OpKeep:   {"keep", 1, uniform(anything), evaluateCast, identityGradient, 0},
	OpRandom: {"random", 2, inferRandom, evaluateRandom, nil, 0},
}

// IsCheap reports whether op is elementwise and takes about one instruction.
func (op Op) IsCheap() bool { return elementwiseOps[op].hints&cheap != 0 }

// NeedsFloat32 reports whether op is elementwise, and mixed precision should by default keep it in float32.
func (op Op) NeedsFloat32() bool { return elementwiseOps[op].hints&needsFloat32 != 0 }

// HasApproximation reports whether op may have the mark [Attrs.Approximate].
func (op Op) HasApproximation() bool { return elementwiseOps[op].hints&approximable != 0 }

// Evaluate is the reference semantics of an elementwise op. It computes in float64 or int64, and rounds once.
// The operands must have the result's shape, and the result may share memory with one.
func (op Op) Evaluate(result Type, operands ...*Tensor) *Tensor {
	return elementwiseOps[op].evaluate(result, operands)
}

type evaluator func(result Type, operands []*Tensor) *Tensor

func ofFloat(f func(x float64) float64) evaluator { return ofNumber(f, nil) }

func ofNumber(onFloat func(x float64) float64, onInt func(x int64) int64) evaluator {
	return ofNumbers(func(x, _ float64) float64 { return onFloat(x) }, func(x, _ int64) int64 { return onInt(x) })
}

// ofNumbers takes a bool for the integer 0 or 1. A function may be nil if the type rule refuses its kind of operand.
func ofNumbers(onFloats func(x, y float64) float64, onInts func(x, y int64) int64) evaluator {
	return func(result Type, operands []*Tensor) *Tensor {
		out, x, y := NewTensor(result), operands[0], operands[len(operands)-1]
		for i := range out.Size() {
			if x.DType.IsFloat() {
				out.SetFloat(i, onFloats(x.Float(i), y.Float(i)))
			} else {
				out.SetInt(i, onInts(x.Int(i), y.Int(i)))
			}
		}
		return out
	}
}

type number interface{ int64 | float64 }

func negative[N number](x N) N      { return -x }
func sum[N number](x, y N) N        { return x + y }
func difference[N number](x, y N) N { return x - y }
func product[N number](x, y N) N    { return x * y }
func greater[N number](x, y N) N    { return max(x, y) }
func lesser[N number](x, y N) N     { return min(x, y) }
func equal[N number](x, y N) N      { return indicator[N](x == y) }
func unequal[N number](x, y N) N    { return indicator[N](x != y) }
func less[N number](x, y N) N       { return indicator[N](x < y) }
func atMost[N number](x, y N) N     { return indicator[N](x <= y) }
func quotient(x, y float64) float64 { return x / y }
func logistic(x float64) float64    { return 1 / (1 + math.Exp(-x)) }
func intAbs(x int64) int64          { return max(x, -x) }

func indicator[N number](holds bool) N {
	if holds {
		return 1
	}
	return 0
}

// intQuotient and intRemainder define what would trap: dividing by zero gives zero.
func intQuotient(x, y int64) int64 {
	if y == 0 {
		return 0
	}
	return x / y
}

func intRemainder(x, y int64) int64 {
	if y == 0 {
		return 0
	}
	return x % y
}

func evaluateCast(result Type, operands []*Tensor) *Tensor { return operands[0].Convert(result.DType) }

// evaluateSelect copies bits, so that a NaN keeps its payload.
func evaluateSelect(result Type, operands []*Tensor) *Tensor {
	out := NewTensor(result)
	for i := range out.Size() {
		out.setCode(i, operands[2-operands[0].Int(i)].code(i))
	}
	return out
}

// evaluateRandom hashes a key and a position to [0, 1), in 32-bit steps that every vector unit has.
func evaluateRandom(result Type, operands []*Tensor) *Tensor {
	mix := func(h uint32) uint32 {
		h = (h ^ h>>16) * 0x7feb352d
		h = (h ^ h>>15) * 0x846ca68b
		return h ^ h>>16
	}
	out := NewTensor(result)
	for i := range out.Size() {
		key, position := operands[0].code(i), operands[1].code(i)
		h := mix(uint32(position) ^ uint32(key))
		h = mix((h + uint32(position>>32)) ^ uint32(key>>32))
		out.SetFloat(i, float64(h>>8)*0x1p-24)
	}
	return out
}

// A Gradient builds the cotangent of operand i of v from g, the cotangent of v. It returns nil for
// zero. The caller undoes broadcasting and converts the element type.
type Gradient func(b *Builder, v, g *Value, i int) *Value

// Gradient is the rule of an elementwise op, or nil. Package passes has those of the other ops.
func (op Op) Gradient() Gradient { return elementwiseOps[op].gradient }

// slope is the rule of y = f(x), given dy/dx.
func slope(derivative func(b *Builder, x, y *Value) *Value) Gradient {
	return func(b *Builder, v, g *Value, _ int) *Value { return b.Mul(g, derivative(b, v.Args[0], v)) }
}

func expSlope(_ *Builder, _, y *Value) *Value      { return y }
func sinSlope(b *Builder, x, _ *Value) *Value      { return b.Op(OpCos, x) }
func cosSlope(b *Builder, x, _ *Value) *Value      { return b.Op(OpNeg, b.Op(OpSin, x)) }
func tanhSlope(b *Builder, _, y *Value) *Value     { return b.Sub(b.Like(y, 1), b.Mul(y, y)) }
func logisticSlope(b *Builder, _, y *Value) *Value { return b.Mul(y, b.Sub(b.Like(y, 1), y)) }

func erfSlope(b *Builder, x, _ *Value) *Value {
	return b.Scale(b.Op(OpExp, b.Op(OpNeg, b.Mul(x, x))), 2/math.SqrtPi)
}

func absSlope(b *Builder, x, _ *Value) *Value {
	zero := b.Like(x, 0)
	return b.Select(b.Op(OpLt, x, zero), b.Like(x, -1), b.Where(b.Op(OpLt, zero, x), b.Like(x, 1)))
}

func zeroGradient(_ *Builder, _, _ *Value, _ int) *Value     { return nil }
func identityGradient(_ *Builder, _, g *Value, _ int) *Value { return g }
func negGradient(b *Builder, _, g *Value, _ int) *Value      { return b.Op(OpNeg, g) }
func logGradient(b *Builder, v, g *Value, _ int) *Value      { return b.Div(g, v.Args[0]) }
func sqrtGradient(b *Builder, v, g *Value, _ int) *Value     { return b.Div(g, b.Scale(v, 2)) }
func mulGradient(b *Builder, v, g *Value, i int) *Value      { return b.Mul(g, v.Args[1-i]) }
func castGradient(b *Builder, v, g *Value, _ int) *Value     { return b.Cast(g, v.Args[0].DType) }

func subGradient(b *Builder, _, g *Value, i int) *Value {
	if i == 1 {
		return b.Op(OpNeg, g)
	}
	return g
}

func divGradient(b *Builder, v, g *Value, i int) *Value {
	if g = b.Div(g, v.Args[1]); i == 1 {
		return b.Op(OpNeg, b.Mul(g, v))
	}
	return g
}

// powGradient is 0, as in PyTorch, where the formula would be 0·∞.
func powGradient(b *Builder, v, g *Value, i int) *Value {
	x, y := v.Args[0], v.Args[1]
	defined := b.Op(OpNe, v.Args[1-i], b.Like(v, 0))
	if i == 1 {
		return b.Where(defined, b.Mul(g, b.Mul(v, b.Op(OpLog, x))))
	}
	return b.Where(defined, b.Mul(g, b.Mul(y, b.Op(OpPow, x, b.Sub(y, b.Like(y, 1))))))
}

// extremeGradient shares a tie equally, as PyTorch's maximum does.
func extremeGradient(b *Builder, v, g *Value, i int) *Value {
	tie := b.Op(OpEq, v.Args[0], v.Args[1])
	return b.Where(b.Op(OpEq, v.Args[i], v), b.Select(tie, b.Scale(g, 0.5), g))
}

func selectGradient(b *Builder, v, g *Value, i int) *Value {
	if i == 1 {
		return b.Where(v.Args[0], g)
	}
	return b.Select(v.Args[0], b.Like(g, 0), g)
}
