package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// A mask has an element for each query and key, but comes from a few vectors. This file lets passes keep it as that formula,
// so that neither compiling nor running takes memory for the square of the length.

// spreadOps counts, by position, the cheap steps by which each value comes from far smaller ones.
// It is 0 for the values that do not, or that take many.
func spreadOps(f *ir.Func) []int {
	const farSmaller, budget = 16, 48
	steps := make([]int, len(f.Values))
	for _, v := range f.Values {
		total := 1
		for _, arg := range v.Args {
			if own := steps[arg.Position()]; own > 0 {
				total += own
			} else if arg.Size()*farSmaller > v.Size() {
				total += budget
			}
		}
		moves := v.Op == ir.OpBroadcast || v.Op == ir.OpReshape || v.Op == ir.OpTranspose
		if total <= budget && (v.Op.IsCheap() || moves) {
			steps[v.Position()] = total
		}
	}
	return steps
}

// takeCausal reports whether a bias hides the keys after each query, and returns what else it does, or nil for nothing.
func takeCausal(b *ir.Builder, bias *ir.Value, queries, keys int) (rest *ir.Value, causal bool) {
	mask := bias
	for mask.Op == ir.OpBroadcast {
		mask = mask.Args[0]
	}
	if mask.Op == ir.OpSelect && is(mask.Args[1], 0) {
		low, constant := mask.Args[2].Splat()
		terms := conjuncts(mask.Args[0])
		others := slices.DeleteFunc(slices.Clone(terms), func(term *ir.Value) bool { return comparesPositions(term, queries, keys) })
		switch {
		case !constant || !(low <= ir.Hidden) || len(others) == len(terms):
		case len(others) == 0:
			return nil, true
		case math.IsInf(low, -1): // a finite one shows a query that sees no key all of them, the later ones too
			cond := others[0]
			for _, term := range others[1:] {
				cond = b.Op(ir.OpAnd, cond, term)
			}
			return b.Select(cond, b.Like(mask, 0), b.Like(mask, low)), true
		}
	}
	if isCausalTable(bias, queries, keys) {
		return nil, true
	}
	return bias, false
}

// peelFills is [peelScores] for masks that replace scores with one finite number, as masked_fill(mask == 0, -1e9) does.
// That hides a key as -inf would, but a query that sees none weighs all alike. So does a query of zeros with no mask,
// which it must become where sighted is false.
func peelFills(b *ir.Builder, scores *ir.Value, attrs *ir.Attrs) (product, bias, sighted *ir.Value) {
	const highestFill = -1e9 // which no score comes near
	var visible *ir.Value
	for fill := 0.0; scores.Op == ir.OpSelect; {
		cond, kept, other := scores.Args[0], scores.Args[1], scores.Args[2]
		if _, constant := kept.Splat(); constant {
			cond, kept, other = b.Op(ir.OpNot, cond), other, kept
		}
		own, constant := other.Splat()
		if fill = cmp.Or(fill, own); !constant || own != fill || !(fill <= highestFill) || math.IsInf(fill, -1) || !kept.Shape.Equal(scores.Shape) {
			return nil, nil, nil
		}
		if scores = kept; visible != nil {
			cond = b.Op(ir.OpAnd, visible, cond)
		}
		visible = cond
	}
	product, scale := scaled(scores)
	if visible == nil || visible.Rank() == 0 || !isProduct(product) {
		return nil, nil, nil
	}
	attrs.Scale, attrs.Causal = scale, false
	one, zero := b.Like(scores, 1), b.Like(scores, 0)
	sighted = b.Op(ir.OpLt, zero, b.Reduce(ir.OpReduceMax, b.Select(visible, one, zero), -1))
	return product, b.Select(b.Op(ir.OpOr, visible, b.Op(ir.OpNot, sighted)), zero, b.Like(scores, math.Inf(-1))), sighted
}

// conjuncts lists the conditions that must all hold for cond to.
func conjuncts(cond *ir.Value) []*ir.Value {
	const most = 8
	terms := []*ir.Value{cond}
	for i := 0; i < len(terms) && len(terms) < most; {
		if op := terms[i].Op; op == ir.OpAnd || op == ir.OpBroadcast {
			terms = slices.Replace(terms, i, i+1, terms[i].Args...)
		} else {
			i++
		}
	}
	return terms
}

// comparesPositions reports whether cond is a constant that holds exactly for the keys up to each query.
// If it compares a row with a column, only those are looked at.
func comparesPositions(cond *ir.Value, queries, keys int) bool {
	if !isSquare(cond, queries, keys) || !new(interp.Folder).IsConstant(cond) {
		return false
	}
	if cond.Op != ir.OpLe && cond.Op != ir.OpLt || cond.Args[0].Size() != keys || cond.Args[0].Dim(-1) != keys || cond.Args[1].Size() != queries {
		return cond.Op == ir.OpConst && holdsUpToQuery(cond.Data, keys, func(x float64, visible bool) bool { return (x != 0) == visible })
	}
	row, column := constantValue(cond.Args[0]), constantValue(cond.Args[1])
	if row == nil || column == nil || !row.DType.IsInt() || !slices.IsSorted(row.Floats()) {
		return false
	}
	holds := func(query, key int) bool {
		return row.Int(key) < column.Int(query) || cond.Op == ir.OpLe && row.Int(key) == column.Int(query)
	}
	for query := range queries {
		if !holds(query, min(query, keys-1)) || query+1 < keys && holds(query, query+1) {
			return false
		}
	}
	return true
}

func isSquare(v *ir.Value, queries, keys int) bool {
	return v.Rank() >= 2 && v.Dim(-2) == queries && v.Dim(-1) == keys && v.Size() == queries*keys
}

// isCausalTable reports whether bias is a constant that hides exactly the keys after each query.
func isCausalTable(bias *ir.Value, queries, keys int) bool {
	if !isSquare(bias, queries, keys) {
		return false
	}
	t := constantValue(bias)
	return t != nil && holdsUpToQuery(t, keys, func(x float64, visible bool) bool { return visible && x == 0 || !visible && x <= ir.Hidden })
}

// holdsUpToQuery reports whether each element of a mask suits its side of the diagonal.
func holdsUpToQuery(t *ir.Tensor, keys int, suits func(x float64, visible bool) bool) bool {
	for i := range t.Size() {
		if !suits(t.Float(i), i%keys <= i/keys) {
			return false
		}
	}
	return true
}
