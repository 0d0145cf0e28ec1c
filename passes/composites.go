package passes

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// findComposites recognises norms, softmax and attention where an exporter spelt them out. A
// composite has a cheaper and steadier gradient than its parts have, and keeps its precision.
// It assumes simplified IR. What it does not recognise stays as it is, and is still right.
//
//	mul(x, div(1, sqrt(add(mean(mul(x, x)), ε))))  →  rms_norm(x)
func findComposites(c *compilation) {
	f := c.Func(ir.Model)
	f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		for _, find := range []rule{findNorm, findSoftmax, findSafeSoftmax, findMaskedSoftmax, findAttention} {
			if found := find(b, v); found != nil && found.Type.Equal(v.Type) {
				return found
			}
		}
		return nil
	})
	simplifyFunc(c.Module, f)
}

// scaled splits v into a value and the constant factor on it.
func scaled(v *ir.Value) (*ir.Value, float64) {
	for i, arg := range v.Args {
		factor, ok := arg.Splat()
		if ok && (v.Op == ir.OpMul || v.Op == ir.OpDiv && i == 1) && v.Args[1-i].Shape.Equal(v.Shape) {
			if v.Op == ir.OpDiv {
				factor = 1 / factor
			}
			x, more := scaled(v.Args[1-i])
			return x, factor * more
		}
	}
	return v, 1
}

// overRows returns x if v reduces the last axis of x with op.
func overRows(op ir.Op, v *ir.Value) *ir.Value {
	if v.Op == op && slices.Equal(v.Axes, []int{v.Rank() - 1}) && v.DType.IsFloat() {
		return v.Args[0]
	}
	return nil
}

// meanOf returns x if v is the mean of each row of x.
func meanOf(v *ir.Value) *ir.Value {
	sum, factor := scaled(v)
	x := overRows(ir.OpReduceSum, sum)
	return when(x != nil && math.Abs(factor*float64(x.Dim(-1))-1) < 1e-7, x)
}

// quotient reads x/y and x·(1/y), and calls match on x and y.
func quotient(v *ir.Value, match func(x, y *ir.Value) *ir.Value) *ir.Value {
	switch v.Op {
	case ir.OpDiv:
		return match(v.Args[0], v.Args[1])
	case ir.OpMul:
		return either(v, func(x, y *ir.Value) *ir.Value {
			if y.Op == ir.OpDiv && is(y.Args[0], 1) {
				return match(x, y.Args[1])
			}
			return nil
		})
	}
	return nil
}

func findNorm(b *ir.Builder, v *ir.Value) *ir.Value {
	return quotient(v, func(x, root *ir.Value) *ir.Value {
		if root.Op != ir.OpSqrt || root.Args[0].Op != ir.OpAdd {
			return nil
		}
		return either(root.Args[0], func(variance, small *ir.Value) *ir.Value {
			epsilon, ok := small.Splat()
			square := meanOf(variance)
			switch {
			case !ok || square == nil || square.Op != ir.OpMul || square.Args[0] != x || square.Args[1] != x:
				return nil
			case x.Op == ir.OpSub && meanOf(x.Args[1]) == x.Args[0]:
				return b.LayerNorm(x.Args[0], epsilon)
			}
			return b.RMSNorm(x, epsilon)
		})
	})
}

func findSoftmax(b *ir.Builder, v *ir.Value) *ir.Value {
	return quotient(v, func(weights, total *ir.Value) *ir.Value {
		if weights.Op != ir.OpExp || overRows(ir.OpReduceSum, total) != weights {
			return nil
		}
		x := weights.Args[0]
		if x.Op == ir.OpSub && overRows(ir.OpReduceMax, x.Args[1]) == x.Args[0] {
			x = x.Args[0]
		}
		return b.Softmax(x)
	})
}

// findSafeSoftmax finds the guard that exporters put after a softmax, for rows that are wholly masked.
func findSafeSoftmax(b *ir.Builder, v *ir.Value) *ir.Value {
	if v.Op != ir.OpSelect {
		return nil
	}
	isNaN, p := v.Args[0], v.Args[2]
	if p.Op != ir.OpSoftmax || !is(v.Args[1], 0) || isNaN.Op != ir.OpNe || isNaN.Args[0] != p || isNaN.Args[1] != p {
		return nil
	}
	safe := *p
	safe.Safe = true
	return b.Emit(safe)
}

// findMaskedSoftmax guards a softmax whose mask the data decides. With left padding, the first queries see no key, and
// their NaN would reach every gradient, although no label counts them.
func findMaskedSoftmax(b *ir.Builder, v *ir.Value) *ir.Value {
	const depth = 8 // of sums and views between a mask and its softmax
	if v.Op != ir.OpSoftmax || v.Safe || !isMasked(v.Args[0], depth) {
		return nil
	}
	safe := *v
	safe.Safe = true
	return b.Emit(safe)
}

func isMasked(v *ir.Value, depth int) bool {
	hides := func(x *ir.Value) bool { return is(x, math.Inf(-1)) }
	if v.Op == ir.OpSelect && slices.ContainsFunc(v.Args[1:], hides) && !new(interp.Folder).IsConstant(v.Args[0]) {
		return true
	}
	passes := v.Op == ir.OpAdd || v.Op == ir.OpSelect || v.Op == ir.OpCast || v.Op.Class() == ir.View
	return passes && depth > 0 && slices.ContainsFunc(v.Args, func(x *ir.Value) bool { return x.DType.IsFloat() && isMasked(x, depth-1) })
}

func isProduct(v *ir.Value) bool {
	return v.Op == ir.OpMatMul && v.Triangle == ir.Whole && v.Limited == ir.Unlimited && v.Grouped == ""
}

func findAttention(b *ir.Builder, v *ir.Value) *ir.Value {
	if v.Op == ir.OpAttention && len(v.Args) == 4 && v.Bias() != nil {
		attrs := v.Attrs
		if rest, causal := takeCausal(b, v.Args[3], v.Args[0].Dim(-2), v.Args[1].Dim(-2)); causal {
			attrs.Causal = true
			return b.Attention(v.Args[0], v.Args[1], v.Args[2], rest, attrs)
		}
	}
	if !isProduct(v) {
		return nil
	}
	var attrs ir.Attrs
	weights := v.Args[0]
	if weights.Op == ir.OpDropout {
		attrs.Rate, attrs.Stream, weights = weights.Rate, weights.Stream, weights.Args[0]
	}
	if weights.Op != ir.OpSoftmax {
		return nil
	}
	attrs.Safe, attrs.Float32 = weights.Safe, v.Float32
	product, bias := peelScores(b, weights.Args[0], &attrs)
	var sighted *ir.Value
	if product == nil {
		product, bias, sighted = peelFills(b, weights.Args[0], &attrs)
	}
	if product == nil || product.Args[0].DType != v.Args[1].DType || product.Float32 != v.Float32 {
		return nil
	}
	q, qScale := scaled(product.Args[0])
	keysT, kScale := scaled(product.Args[1])
	if attrs.Scale *= qScale * kScale; sighted != nil {
		q = b.Where(sighted, q)
	}
	return b.Attention(q, b.SwapAxes(keysT, -1, -2), v.Args[1], bias, attrs)
}

// peelScores takes the masks and scale off attention scores, and returns the matmul beneath and
// the sum of the masks that are not causal.
func peelScores(b *ir.Builder, scores *ir.Value, attrs *ir.Attrs) (product, bias *ir.Value) {
	if x, scale := scaled(scores); isProduct(x) {
		attrs.Scale = scale
		return x, nil
	}
	for i, inner := range scores.Args {
		if scores.Op != ir.OpAdd && scores.Op != ir.OpSelect || inner.DType == ir.Bool || !inner.Shape.Equal(scores.Shape) {
			continue
		}
		if product, bias = peelScores(b, inner, attrs); product == nil {
			continue
		}
		mask := maskBeside(b, scores, i)
		if mask == nil {
			return nil, nil
		}
		mask, causal := takeCausal(b, mask, scores.Dim(-2), scores.Dim(-1))
		switch attrs.Causal = attrs.Causal || causal; {
		case mask == nil:
		case scores.Op == ir.OpSelect && !is(scores.Args[3-i], math.Inf(-1)):
			return nil, nil // a finite fill replaces scores, which no bias does
		case bias != nil:
			bias = b.Add(bias, mask)
		default:
			bias = mask
		}
		return product, bias
	}
	return nil, nil
}

// maskBeside returns, as a bias, what an add or a select does to its operand i.
func maskBeside(b *ir.Builder, v *ir.Value, i int) *ir.Value {
	if v.Op == ir.OpAdd {
		return v.Args[1-i]
	}
	if _, constant := v.Args[3-i].Splat(); !constant {
		return nil
	}
	args := slices.Clone(v.Args)
	args[i] = b.Like(v, 0)
	return b.Op(ir.OpSelect, args...)
}
