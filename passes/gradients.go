package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// gradients has a rule for each differentiable op that is not elementwise; package ir has those.
// A composite without a rule is decomposed first.
var gradients = map[ir.Op]ir.Gradient{
	ir.OpBroadcast: func(_ *ir.Builder, _, g *ir.Value, _ int) *ir.Value { return g },
	ir.OpReshape:   func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Reshape(g, v.Args[0].Shape...) },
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

	ir.OpWindow:        windowGradient,
	ir.OpConv:          convGradient,
	ir.OpConvTranspose: convGradient,

	ir.OpPermute:   func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Unpermute(g, v.Args[1], v.Groups) },
	ir.OpUnpermute: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Permute(g, v.Args[1], v.Groups) },

	ir.OpSoftmax: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
		return b.Mul(v, b.Sub(g, b.Sum(b.Mul(g, v), -1)))
	},
	ir.OpLogSoftmax: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
		return b.Sub(g, b.Mul(b.Op(ir.OpExp, v), b.Sum(g, -1)))
	},
	ir.OpLogSumExp:    func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { return b.Mul(g, b.Softmax(v.Args[0])) },
	ir.OpLayerNorm:    normGradient,
	ir.OpRMSNorm:      normGradient,
	ir.OpCrossEntropy: crossEntropyGradient,
	ir.OpDropout: func(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value { // the same stream draws the same mask
		return b.Emit(ir.Value{Op: ir.OpDropout, Args: []*ir.Value{g}, Attrs: v.Attrs})
	},
}

// gradientOf returns nil if v has no rule.
func gradientOf(v *ir.Value) ir.Gradient {
	switch {
	case v.Op.Class() == ir.Elementwise:
		return v.Op.Gradient()
	case v.Op == ir.OpAttention && v.Transient:
		return fusedAttentionGradient
	}
	return gradients[v.Op]
}

func fusedAttentionGradient(b *ir.Builder, v, g *ir.Value, i int) *ir.Value {
	return b.AttentionGradient(v, narrow(b, g, v.Args[2].DType), i)
}

func reduceMaxGradient(b *ir.Builder, v, g *ir.Value, _ int) *ir.Value {
	wins := b.Op(ir.OpEq, v.Args[0], v)
	return b.Where(wins, b.Div(g, b.Sum(b.Cast(wins, v.DType), v.Axes...)))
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
// as the axis. Reading those rows a dilation shorter shifts each to its tap's position, and only zeros wrap round.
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
	} else if (v.Limited == ir.Rows || v.Grouped == ir.Rows) && i == 0 {
		form.flipped = false // its rows must stay rows
	} else if v.Limited == ir.Depth || v.Grouped == ir.Depth {
		refuse("a matmul that is limited or grouped in depth has no gradient; keep it off the path from the parameters to the loss")
	}
	multiply := func(x, y *ir.Value) (product *ir.Value) {
		switch axis := []ir.MatMulAxis{ir.Rows, ir.Depth}[i]; { // the rows of v are the terms of y's gradient
		case v.Limited == ir.Rows:
			product = b.LimitedMatMul(axis, x, y, v.Args[2])
		case v.Grouped == ir.Rows:
			product = b.GroupedMatMul(axis, x, y, v.Args[2])
		default:
			product = b.Triangular(form.triangle, x, y)
		}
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
	counted, weights, _, total := b.ClassWeights(logits, labels)
	softmax := b.Mul(weights, b.Div(b.Like(total, 1), total))
	miss := b.Sub(softmax, b.Where(b.OneHot(labels, logits.Dim(-1)), b.Like(g, 1)))
	return b.Where(counted, b.Mul(miss, b.Reshape(g, counted.Shape...)))
}
