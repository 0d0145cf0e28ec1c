package ir

import "math"

// Hidden is a bias so low that, beside a visible key, the weight of its own is exactly 0 in float32.
const Hidden = -1e30

// Bias returns an attention's, or nil.
func (v *Value) Bias() *Value {
	if len(v.Args) > 3 && v.Args[3].DType != I64 {
		return v.Args[3]
	}
	return nil
}

// rowPositions returns an attention's last operand, if that says where in the global batch each query's first score lies.
func (v *Value) rowPositions() *Value {
	if last := v.Args[len(v.Args)-1]; len(v.Args) > 3 && last.DType == I64 {
		return last
	}
	return nil
}

func (v *Value) scoresShape() Shape {
	return v.Args[0].Shape.With(v.Args[0].Rank()-1, v.Args[1].Dim(-2))
}

// scores builds the matrices of a transient attention, which have an element for each query and key.
// They are [Transients], so each sum that needs them computes them again.
type scores struct {
	*Builder
	of      *Value
	flipped bool // a row is a key, and not a query
	stored  bool // they are ordinary values after all, for the gradient of a bias
}

// decomposeTransientAttention normalises after the product, so that one sweep over the keys gives both it and the totals.
//
//	e = exp(scale·q·kᵀ + bias - shift);  share = 1 / Σe;  share·(dropout(e)·v)
func (b *Builder) decomposeTransientAttention(v *Value) *Value {
	s := scores{Builder: b, of: v}
	shift, share := s.normalisers()
	return b.Mul(share, s.times(s.dropout(s.exp(shift)), v.Args[2]))
}

// AttentionGradient is the cotangent of operand i of a transient attention, given its own, g, in the type of the values.
// Each is one sum over keys or over queries, in which the weights p are computed again.
//
//	ds = p·(dropout(g·vᵀ) - Σ g·result);  dq = scale·ds·k;  dk = scale·dsᵀ·q;  dv = dropout(p)ᵀ·g
func (b *Builder) AttentionGradient(v, g *Value, i int) *Value {
	const queries, keys, values, bias = 0, 1, 2, 3
	shift, share := scores{Builder: b, of: v}.normalisers()
	s := scores{Builder: b, of: v, flipped: i == keys || i == values, stored: i == bias}
	weights := b.Mul(s.exp(shift), s.turn(share))
	if i == values {
		return b.Cast(s.times(s.dropout(weights), g), g.DType)
	}
	rounded := b.Cast(v, g.DType) // which the next layer keeps anyway
	mean := b.Sum(b.Mul(b.Cast(g, v.DType), b.Cast(rounded, v.DType)), -1)
	slopes := b.Mul(weights, b.Sub(s.dropout(s.product(g, v.Args[values])), s.turn(mean)))
	if i == bias {
		return s.hideFuture(slopes, 0)
	}
	return b.Cast(b.Scale(s.times(slopes, v.Args[queries+keys-i]), v.Scale), g.DType)
}

// normalisers are the two numbers for each query from which its softmax follows. Their logarithms must
// not be added into one: beside a mask of -1e9, the share would be rounded away.
func (s scores) normalisers() (shift, share *Value) {
	shift = s.finiteMax(s.hideFuture(s.bound(s.logits(), math.Inf(-1)), math.Inf(-1)))
	shift.Args[0].Running = true
	return shift, s.shareOf(s.hideFuture(s.bound(s.exp(shift), 0), 0), s.of.Safe)
}

// turn lays out like the scores something that broadcasts to [..., queries, keys].
func (s scores) turn(x *Value) *Value {
	switch {
	case !s.flipped:
		return x
	case x.Rank() < 2:
		return s.Reshape(x, x.Size(), 1)
	}
	return s.SwapAxes(x, -1, -2)
}

// product multiplies each query's row of x by each key's row of y.
func (s scores) product(x, y *Value) *Value {
	if s.flipped {
		x, y = y, x
	}
	return s.with(Attrs{Transient: !s.stored}, OpMatMul, x, s.SwapAxes(y, -1, -2))
}

func (s scores) logits() *Value {
	x := s.Scale(s.product(s.of.Args[0], s.of.Args[1]), s.of.Scale)
	if bias := s.of.Bias(); bias != nil {
		return s.Add(x, s.turn(bias))
	}
	return x
}

// exp may be anything in the future of a causal attention, which each of its users leaves out.
func (s scores) exp(shift *Value) *Value { return s.Op(OpExp, s.Sub(s.logits(), s.turn(shift))) }

func (s scores) hideFuture(x *Value, fill float64) *Value {
	if !s.of.Causal {
		return x
	}
	return s.keepLower(x, fill)
}

// bound puts fill in each row of x before the first place that the bias leaves visible, and after the last. Those weights are zero
// anyway, but a chain can now see that, and skip them. All the attentions that share a mask share these reductions.
func (s scores) bound(x *Value, fill float64) *Value {
	if !s.of.Bounded {
		return x
	}
	visible, n := s.visible(), x.Dim(-1)
	along, positions := -1, s.Iota(TypeOf(I32, n), 0)
	if s.flipped {
		along, positions = -2, s.Iota(TypeOf(I32, n, 1), 0)
	}
	greatest := func(x *Value) *Value {
		return s.turn(s.Reduce(OpReduceMax, s.Select(visible, x, s.Like(x, float64(-n))), along))
	}
	first, last := s.Op(OpNeg, greatest(s.Op(OpNeg, positions))), greatest(positions)
	columns := s.Iota(TypeOf(I32, n), 0)
	return s.Select(s.Op(OpLe, first, columns), s.Select(s.Op(OpLe, columns, last), x, s.Like(x, fill)), s.Like(x, fill))
}

// visible is false for the keys whose bias is so far below a query's greatest that they get no weight.
// A query to which a finite mask shows no key therefore sees them all, as it does without bounds.
func (s scores) visible() *Value {
	bias, plane := s.of.Bias(), Shape{s.of.Dim(-2), s.of.Args[1].Dim(-2)}
	shape, _ := BroadcastShapes(bias.Shape, plane)
	bias = s.hideFuture(s.Broadcast(bias, shape), math.Inf(-1))
	outweighed := s.Op(OpLe, s.Sub(bias, s.Reduce(OpReduceMax, bias, -1)), s.Like(bias, Hidden))
	return s.Op(OpNot, s.Op(OpOr, outweighed, s.Op(OpEq, bias, s.Like(bias, math.Inf(-1)))))
}

// dropout draws the numbers that any other attention would.
func (s scores) dropout(x *Value) *Value {
	if s.of.Rate == 0 {
		return x
	}
	return s.drop(x, s.turn(s.attentionDraws(s.of)), s.of.Rate)
}

// times is x·y, without the future.
func (s scores) times(x, y *Value) *Value {
	triangle := Whole
	if s.of.Causal {
		triangle = map[bool]Triangle{false: LowerLeft, true: UpperLeft}[s.flipped]
	}
	return s.Triangular(triangle, s.Cast(s.bound(x, 0), y.DType), y)
}
