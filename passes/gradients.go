package passes

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// A gradient builds the cotangent of operand i of v from g, the cotangent of v. It returns nil for
// zero. The caller undoes broadcasting and converts the element type.
type gradient func(b *ir.Builder, v, g *ir.Value, i int) *ir.Value

// gradients has a rule for each differentiable op. A composite without one is decomposed first.
var gradients = map[ir.Op]gradient{
	ir.OpNeg:  func(b *ir.Builder, _, g *ir.Value, _ int) *ir.Value { return b.Op(ir.OpNeg, g) },
	ir.OpLog:  func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Div(g, v.Args[0]) },
	ir.OpSqrt: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Div(g, b.Scale(v, 2)) },
	ir.OpExp:  slope(func(_ *ir.Builder, _, y *ir.Value) *ir.Value { return y }),
	ir.OpSin:  slope(func(b *ir.Builder, x, _ *ir.Value) *ir.Value { return b.Op(ir.OpCos, x) }),
	ir.OpCos:  slope(func(b *ir.Builder, x, _ *ir.Value) *ir.Value { return b.Op(ir.OpNeg, b.Op(ir.OpSin, x)) }),
	ir.OpTanh: slope(func(b *ir.Builder, _, y *ir.Value) *ir.Value { return b.Sub(b.Like(y, 1), b.Mul(y, y)) }),
	ir.OpLogistic: slope(func(b *ir.Builder, _, y *ir.Value) *ir.Value {
		return b.Mul(y, b.Sub(b.Like(y, 1), y))
	}),
	ir.OpErf: slope(func(b *ir.Builder, x, _ *ir.Value) *ir.Value {
		return b.Scale(b.Op(ir.OpExp, b.Op(ir.OpNeg, b.Mul(x, x))), 2/math.SqrtPi)
	}),
	ir.OpAbs: slope(func(b *ir.Builder, x, _ *ir.Value) *ir.Value {
		zero := b.Like(x, 0)
		return b.Select(b.Op(ir.OpLt, x, zero), b.Like(x, -1), b.Where(b.Op(ir.OpLt, zero, x), b.Like(x, 1)))
	}),

	ir.OpAdd:       unchanged,
	ir.OpCast:      castGradient,
	ir.OpSub:       subGradient,
	ir.OpMul:       func(b *ir.Builder, v, g *ir.Value, i int) *ir.Value { return b.Mul(g, v.Args[1-i]) },
	ir.OpDiv:       divGradient,
	ir.OpPow:       powGradient,
	ir.OpMax:       extremeGradient,
	ir.OpMin:       extremeGradient,
	ir.OpSelect:    selectGradient,
	ir.OpBroadcast: unchanged,

	ir.OpReshape: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Reshape(g, v.Args[0].Shape...) },
	ir.OpSlice: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
		return b.Pad(g, v.Start, v.Step, v.Args[0].Shape)
	},
	ir.OpPad: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
		return b.Slice(g, v.Start, v.Step, v.Args[0].Shape)
	},
	ir.OpReduceSum: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Broadcast(g, v.Args[0].Shape) },

	ir.OpTranspose:  transposeGradient,
	ir.OpConcat:     concatGradient,
	ir.OpGather:     gatherGradient,
	ir.OpScatterAdd: scatterGradient,
	ir.OpReduceMax:  reduceMaxGradient,
	ir.OpMatMul:     matMulGradient,

	ir.OpCopy:          unchanged,
	ir.OpWindow:        windowGradient,
	ir.OpConv:          convGradient,
	ir.OpConvTranspose: convGradient,

	ir.OpSoftmax: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
		return b.Mul(v, b.Sub(g, b.Sum(b.Mul(g, v), -1)))
	},
	ir.OpLogSoftmax: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
		return b.Sub(g, b.Mul(b.Op(ir.OpExp, v), b.Sum(g, -1)))
	},
	ir.OpLogSumExp:    slope(func(b *ir.Builder, x, _ *ir.Value) *ir.Value { return b.Softmax(x) }),
	ir.OpLayerNorm:    normGradient,
	ir.OpRMSNorm:      normGradient,
	ir.OpCrossEntropy: crossEntropyGradient,
	ir.OpDropout: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { // the same stream draws the same mask
		return b.Emit(ir.Value{Op: ir.OpDropout, Args: []*ir.Value{g}, Attrs: v.Attrs})
	},
}

// slope is the rule of y = f(x), given dy/dx.
func slope(derivative func(b *ir.Builder, x, y *ir.Value) *ir.Value) gradient {
	return func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Mul(g, derivative(b, v.Args[0], v)) }
}

func unchanged(_ *ir.Builder, _, g *ir.Value, _ int) *ir.Value { return g }

func castGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Cast(g, v.Args[0].DType) }

func subGradient(b *ir.Builder, _, g *ir.Value, i int) *ir.Value {
	if i == 1 {
		return b.Op(ir.OpNeg, g)
	}
	return g
}

func divGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	if g = b.Div(g, v.Args[1]); i == 1 {
		return b.Op(ir.OpNeg, b.Mul(g, v))
	}
	return g
}

// powGradient is 0, as in PyTorch, where the formula would be 0·∞.
func powGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	x, y := v.Args[0], v.Args[1]
	defined := b.Op(ir.OpNe, v.Args[1-i], b.Like(v, 0))
	if i == 1 {
		return b.Where(defined, b.Mul(g, b.Mul(v, b.Op(ir.OpLog, x))))
	}
	return b.Where(defined, b.Mul(g, b.Mul(y, b.Op(ir.OpPow, x, b.Sub(y, b.Like(y, 1))))))
}

// extremeGradient shares a tie equally, as PyTorch's maximum does.
func extremeGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	tie := b.Op(ir.OpEq, v.Args[0], v.Args[1])
	return b.Where(b.Op(ir.OpEq, v.Args[i], v), b.Select(tie, b.Scale(g, 0.5), g))
}

func reduceMaxGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	wins := b.Op(ir.OpEq, v.Args[0], v)
	return b.Where(wins, b.Div(g, b.Sum(b.Cast(wins, v.DType), v.Axes...)))
}

func selectGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	if i == 1 {
		return b.Where(v.Args[0], g)
	}
	return b.Select(v.Args[0], b.Like(g, 0), g)
}

func transposeGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	inverse := make([]int, v.Rank())
	for i, axis := range v.Axes {
		inverse[axis] = i
	}
	return b.Transpose(g, inverse...)
}

func concatGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	first := 0
	for _, before := range v.Args[:i] {
		first += before.Dim(v.Axis)
	}
	return b.Narrow(g, v.Axis, first, v.Args[i].Dim(v.Axis))
}

// windowGradient gathers what each element gave to its windows. Each tap's cotangents are spread along a row as long
// as the axis. Reading those rows a dilation shorter shifts each to its tap's place, and only zeros wrap round.
func windowGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	x, axis := v.Args[0], v.Axis
	n, taps := x.Shape[axis], v.Shape[axis+1]
	rows := b.Spread(b.SwapAxes(b.Cast(g, g.DType.Accumulator()), axis, axis+1), axis+1, 0, v.Step[0], n)
	if taps == 1 {
		return b.Reshape(rows, x.Shape...)
	}
	shifted := b.Windows(b.Reshape(rows, x.Shape.With(axis, taps*n)...), axis, ir.Sweep{Step: n - v.Step[1], Dilation: 1, Positions: taps, Taps: n})
	return b.Reshape(b.Sum(shifted, axis), x.Shape...)
}

func convGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	x, w := v.Args[0], v.Args[1]
	switch g = narrow(b, g, x.DType); {
	case i == 1:
		return b.ConvWeightGradient(v, g)
	case v.Op == ir.OpConv:
		return b.Cast(b.ConvTranspose(g, w, v.Sweeps(), x.Shape), x.DType)
	}
	return b.Cast(b.Conv(g, w, v.Sweeps()), x.DType)
}

func gatherGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	table := ir.Type{DType: v.DType.Accumulator(), Shape: v.Args[0].Shape}
	return b.Op(ir.OpScatterAdd, b.Full(table, 0), v.Args[1], b.Cast(g, table.DType))
}

func scatterGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	if i == 2 {
		return b.Gather(g, v.Args[1])
	}
	return g
}

// matMulGradient is g·yᵀ for x and xᵀ·g for y.
func matMulGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	operand, flip := v.Args[i], func(x *ir.Value) *ir.Value { return b.SwapAxes(x, -1, -2) }
	g = narrow(b, g, operand.DType)
	left, right := g, flip(v.Args[1])
	if i == 1 {
		left, right = flip(v.Args[0]), g
	}
	// For an operand that is itself transposed, such as a Linear's weight, form the product in the
	// layout beneath. The two transposes cancel, and its accumulation becomes the matmul's epilogue.
	last := operand.Rank() - 1
	form := productForm{flipped: operand.Op == ir.OpTranspose && slices.Index(operand.Axes, last) == last-1}
	if v.Triangle != ir.Whole {
		form = triangleGradients[v.Triangle][i]
	}
	multiply := func(x, y *ir.Value) *ir.Value {
		product := b.Triangular(form.triangle, x, y)
		product.FP8 = v.FP8
		return b.Cast(product, operand.DType)
	}
	if form.flipped {
		return flip(multiply(flip(right), flip(left)))
	}
	return multiply(left, right)
}

// productForm is a way to compute l·r: as it stands, or flipped, as (rᵀ·lᵀ)ᵀ.
type productForm struct {
	triangle ir.Triangle
	flipped  bool
}

// triangleGradients has, for each operand, the form in which its gradient skips the same triangle.
var triangleGradients = map[ir.Triangle][2]productForm{
	ir.LowerResult: {{ir.LowerLeft, false}, {ir.UpperLeft, true}},
	ir.LowerLeft:   {{ir.LowerResult, false}, {ir.UpperLeft, false}},
	ir.UpperLeft:   {{ir.LowerResult, true}, {ir.LowerLeft, false}},
}

// normGradient is (g - mean(g) - y·mean(g·y)) / σ; an RMS norm has no mean(g).
func normGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	_, factor := b.NormParts(v)
	along := b.Mul(v, b.Mean(b.Mul(g, v), -1))
	if v.Op == ir.OpLayerNorm {
		g = b.Sub(g, b.Mean(g, -1))
	}
	return b.Mul(b.Sub(g, along), factor)
}

// crossEntropyGradient is g·(softmax(x) - onehot(label)) on the rows that count.
func crossEntropyGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	logits, labels := v.Args[0], v.Args[1]
	column := logits.Shape.With(logits.Rank()-1, 1)
	miss := b.Sub(b.Softmax(logits), b.Where(b.OneHot(labels, logits.Dim(-1)), b.Like(g, 1)))
	return b.Where(b.Reshape(b.Counted(labels), column...), b.Mul(miss, b.Reshape(g, column...)))
}
