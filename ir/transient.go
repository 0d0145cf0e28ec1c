package ir

import (
	"cmp"
	"math"
	"slices"
)

// Transients maps each value that is never stored to the matmuls, marked transient, that it is computed from.
// Whatever is computed elementwise from a transient value is transient too. Only a chain can use one.
type Transients map[*Value][]*Value

// Transients finds those of f.
func (f *Func) Transients() Transients {
	t := Transients{}
	for _, v := range f.Values {
		if v.Op == OpMatMul && v.Transient {
			t[v] = []*Value{v}
		} else if v.Op.Class() == Elementwise {
			for _, arg := range v.Args {
				for _, source := range t[arg] {
					if !slices.Contains(t[v], source) {
						t[v] = append(t[v], source)
					}
				}
			}
		}
	}
	return t
}

// Feed reports whether v sums over a transient value, as a matmul or a reduction.
func (t Transients) Feed(v *Value) bool {
	return (v.Op == OpMatMul || v.Op.Class() == Reduction) && t[v.Args[0]] != nil
}

// verify checks that a transient value is used only in its own shape, or summed along its last axis.
func (t Transients) verify(f *Func) {
	for at, v := range f.Values {
		for i, arg := range v.Args {
			if t[arg] == nil || v.Op.Class() == Elementwise && v.Shape.Equal(arg.Shape) {
				continue
			}
			multiplies := v.Op == OpMatMul && i == 0 && !v.Transient && v.Triangle != LowerResult && len(v.Args) == 2
			if !multiplies && (v.Op.Class() != Reduction || !slices.Equal(v.Axes, []int{v.Rank() - 1})) {
				Fail("%s: %v cannot use a transient value in this way", describe(f, at), v.Op)
			}
		}
	}
}

func verifyChain(k *Func) {
	t, rows := k.Transients(), k.Domain[0]*k.Domain[1]
	sums := slices.DeleteFunc(slices.Clone(k.Values), func(v *Value) bool {
		return v.Transient || v.Op.Class() != Contraction && v.Op.Class() != Reduction
	})
	if len(sums) == 0 || slices.ContainsFunc(k.Results, func(r *Value) bool { return t[r] != nil }) {
		Fail("kernel %s: a chain sums over its transient values, and yields none of them", k.Name)
	}
	var running *Value
	for _, v := range sums {
		needs := k.Upstream(nil, v.Args...)
		for _, other := range sums {
			if !needs[other] {
				continue
			}
			if running = cmp.Or(running, other); other != running || !other.Running {
				Fail("kernel %s: one of its sums needs another, which is not its one running maximum", k.Name)
			}
		}
		columns := k.Domain[2]
		if v.Op.Class() == Reduction {
			columns = 1
		}
		if !t.Feed(v) || v.Dim(-2) != k.Domain[1] || v.Size() != rows*columns || !v.Args[0].Shape.Equal(sums[0].Args[0].Shape) {
			Fail("kernel %s: its %v of %v is no sum over the transient values of %v%v", k.Name, v.Op, v.Type, k.Nest, k.Domain)
		}
	}
}

// Shrinks reports whether a chain's sum needs a running maximum of the same chain, and so must shrink whenever that rises.
func (f *Func) Shrinks(sum, greatest *Value) bool {
	isSum := sum.Op == OpMatMul || sum.Op.Class() == Reduction
	return isSum && greatest.Running && f.Upstream(nil, sum.Args...)[greatest]
}

// keepLower is a batch of matrices with fill in place of what lies above their diagonals.
func (b *Builder) keepLower(x *Value, fill float64) *Value {
	lower := b.Op(OpLe, b.Iota(TypeOf(I32, x.Dim(-1)), 0), b.Iota(TypeOf(I32, x.Dim(-2), 1), 0))
	return b.Select(lower, x, b.Like(x, fill))
}

// Bound is a condition that keeps the keys of each row up to some key, or from one on.
type Bound struct {
	Select *Value // what it is the condition of
	Key    *Value // i32, with one element for each row
	IsLast bool
}

// Bounds lists the bounds outside which a matmul or a reduction plainly has its identity for a first operand.
func (v *Value) Bounds() (bounds []Bound) {
	terms, identity := v.Args[0], map[Op]float64{OpReduceMax: math.Inf(-1)}[v.Op]
	if v.Op == OpMatMul && terms.Op == OpCast {
		terms = terms.Args[0]
	}
	for ; terms.Op == OpSelect && terms.Args[0].Op == OpLe && terms.Shape.Equal(terms.Args[1].Shape); terms = terms.Args[1] {
		holds := terms.Args[0]
		isLast := counts(holds.Args[0], terms.Dim(-1))
		keys, key := holds.Args[1], holds.Args[0]
		if isLast {
			keys, key = key, keys
		}
		if fill, constant := terms.Args[2].Splat(); !constant || fill != identity || !counts(keys, terms.Dim(-1)) || key.Rank() > 0 && key.Dim(-1) > 1 {
			break
		}
		bounds = append(bounds, Bound{terms, key, isLast})
	}
	return bounds
}

// counts reports whether x is 0, 1, 2, … down the first axis of a shape.
func counts(x *Value, shape ...int) bool {
	return x.Op == OpIota && x.DType == I32 && x.Axis == 0 && x.Shape.Equal(shape)
}

// Ignores returns the triangle of its first operand that a matmul or a reduction is sure to get nothing from, named as a matmul would name it.
func (v *Value) Ignores() Triangle {
	if v.Op == OpMatMul {
		return v.Triangle
	}
	if bounds := v.Bounds(); len(bounds) > 0 && bounds[0].IsLast && v.Rank() > 1 && counts(bounds[0].Key, v.Dim(-2), 1) {
		return LowerLeft
	}
	return Whole
}
