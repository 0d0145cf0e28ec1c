// Package index is symbolic integer arithmetic for positions in tensors.
//
// An index is a constant plus multiples of loop values, each with known bounds. Division is pushed
// through the sum wherever bounds allow, and x mod n is x - n·(x/n), so that the arithmetic of a chain
// of views mostly cancels. What is left shows whether a vector's lanes are neighbours in memory,
// and which loop a value depends on.
package index

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// Index is an integer expression. The zero value is the constant 0.
type Index struct {
	terms  []term // in order of their values' IDs
	offset int
	lo, hi int // its least and greatest value; tighter than the terms alone may show
}

type term struct {
	value  *loop.Value
	factor int
	lo, hi int // of value

	// If divisor is not 0, value is dividend / divisor.
	dividend *Index
	divisor  int
}

// Const is n.
func Const(n int) Index { return Index{offset: n, lo: n, hi: n} }

// Of is a 64-bit value that lies in [0, n).
func Of(v *loop.Value, n int) Index { return atom(term{value: v, hi: n - 1}) }

// Lanes is 0, 1, …, n-1 across a vector.
func Lanes(b *loop.Builder, n int) Index { return Of(b.Ramp(loop.I64, n), n) }

func atom(t term) Index {
	if t.factor = 1; t.lo == t.hi {
		return Const(t.lo)
	}
	return Index{terms: []term{t}, lo: t.lo, hi: t.hi}
}

func sum(terms []term, offset int) Index {
	x := Index{terms: terms, offset: offset, lo: offset, hi: offset}
	for _, t := range terms {
		x.lo += min(t.factor*t.lo, t.factor*t.hi)
		x.hi += max(t.factor*t.lo, t.factor*t.hi)
	}
	return x
}

func (x Index) within(lo, hi int) Index {
	if x.lo, x.hi = max(x.lo, lo), min(x.hi, hi); x.lo == x.hi {
		return Const(x.lo)
	}
	return x
}

// Add is x + y.
func (x Index) Add(y Index) Index {
	terms := slices.Clone(x.terms)
	for _, t := range y.terms {
		i, found := slices.BinarySearchFunc(terms, t, func(a, b term) int { return cmp.Compare(a.value.ID, b.value.ID) })
		if found {
			terms[i].factor += t.factor
		} else {
			terms = slices.Insert(terms, i, t)
		}
	}
	terms = slices.DeleteFunc(terms, func(t term) bool { return t.factor == 0 })
	return sum(terms, x.offset+y.offset).within(x.lo+y.lo, x.hi+y.hi)
}

// Plus is x + n.
func (x Index) Plus(n int) Index { return x.Add(Const(n)) }

// Times is n·x.
func (x Index) Times(n int) Index {
	if n == 0 {
		return Index{}
	}
	terms := slices.Clone(x.terms)
	for i := range terms {
		terms[i].factor *= n
	}
	return Index{terms, x.offset * n, min(x.lo*n, x.hi*n), max(x.lo*n, x.hi*n)}
}

// split finds q and r with x = n·q + r, where no factor of r is a multiple of n.
func (x Index) split(n int) (q, r Index) {
	var whole, rest []term
	for _, t := range x.terms {
		if t.factor%n == 0 {
			t.factor /= n
			whole = append(whole, t)
		} else {
			rest = append(rest, t)
		}
	}
	carry := floorDiv(x.offset, n)
	q, r = sum(whole, carry), sum(rest, x.offset-n*carry)
	return q, r.within(x.lo-n*q.hi, x.hi-n*q.lo)
}

// Div is x / n rounded down, for a positive n.
func (x Index) Div(b *loop.Builder, n int) Index {
	lo, hi := floorDiv(x.lo, n), floorDiv(x.hi, n)
	if lo == hi {
		return Const(lo)
	}
	q, r := x.split(n)
	return q.Add(r.divideRest(b, n)).within(lo, hi)
}

func (x Index) divideRest(b *loop.Builder, n int) Index {
	lo, hi := floorDiv(x.lo, n), floorDiv(x.hi, n)
	if lo == hi {
		return Const(lo)
	}
	// (g·q + r) / n is q / (n/g) if g divides n and r stays in [0, g).
	for _, t := range x.terms {
		if g := gcd(t.factor, n); g > 1 {
			if q, r := x.split(g); floorDiv(r.lo, g) == floorDiv(r.hi, g) {
				return q.Plus(floorDiv(r.lo, g)).Div(b, n/g)
			}
		}
	}
	if t := x.terms[0]; len(x.terms) == 1 && t.factor == 1 && t.divisor != 0 {
		return t.dividend.Plus(x.offset*t.divisor).Div(b, n*t.divisor)
	}
	lift := max(-lo, 0) // makes the dividend non-negative, for an unsigned division
	dividend := x.Plus(lift * n)
	quotient := b.Convert(b.Imm(loop.DivUnsigned, dividend.Value(b, dividend.kind(b)), int64(n)), loop.I64)
	return atom(term{value: quotient, lo: lo + lift, hi: hi + lift, dividend: &dividend, divisor: n}).Plus(-lift)
}

// DivMod is x / n rounded down, and what remains.
func (x Index) DivMod(b *loop.Builder, n int) (q, r Index) {
	q = x.Div(b, n)
	return q, x.Add(q.Times(-n)).within(0, n-1)
}

// Unflatten turns a flat index into a position on each axis of a shape.
func (x Index) Unflatten(b *loop.Builder, shape []int) []Index {
	at := make([]Index, len(shape))
	for axis := len(shape) - 1; axis > 0; axis-- {
		x, at[axis] = x.DivMod(b, shape[axis])
	}
	if len(shape) > 0 {
		at[0] = x.within(0, shape[0]-1)
	}
	return at
}

// Flatten is the inverse of Unflatten. Like broadcasting, it ignores the position on an axis of
// extent 1, and any leading positions that the shape has no axes for.
func Flatten(at []Index, shape []int) Index {
	var flat Index
	for axis, n := range shape {
		if n > 1 {
			flat = flat.Times(n).Add(at[len(at)-len(shape)+axis])
		}
	}
	return flat
}

// Misses reports whether x is never in [0, n).
func (x Index) Misses(n int) bool { return x.hi < 0 || x.lo >= n }

// Confine returns an index that is always in [0, n) and equals x wherever x is, and the condition
// that x is. The condition is nil if it always holds.
func (x Index) Confine(b *loop.Builder, n int) (Index, *loop.Value) {
	if 0 <= x.lo && x.hi < n {
		return x, nil
	}
	// If the edges fall between vectors, move a whole vector and keep its lanes neighbours.
	if lanes := x.Lanes(); lanes > 1 && n%lanes == 0 {
		if q, r := x.DivMod(b, lanes); q.Lanes() == 1 && !q.Misses(n/lanes) {
			q, inside := q.Confine(b, n/lanes)
			return q.Times(lanes).Add(r), inside
		}
	}
	v := x.Value(b, x.kind(b))
	clamped := v
	if x.lo < 0 {
		clamped = b.Max(clamped, b.Int(v.Kind, 0))
	}
	if x.hi >= n {
		clamped = b.Min(clamped, b.Int(v.Kind, int64(n-1)))
	}
	return Of(b.Convert(clamped, loop.I64), n), b.Op(loop.Eq, v, clamped)
}

// Lanes is the width of the vector that x is, or 1.
func (x Index) Lanes() int {
	lanes := 1
	for _, t := range x.terms {
		lanes = max(lanes, t.value.Lanes)
	}
	return lanes
}

// Values lists the loop values that x depends on.
func (x Index) Values() []*loop.Value {
	values := make([]*loop.Value, len(x.terms))
	for i, t := range x.terms {
		values[i] = t.value
	}
	return values
}

// Varies reports whether x differs among a vector's lanes or a warp's threads.
func (x Index) Varies() bool { return slices.ContainsFunc(x.Values(), (*loop.Value).Varies) }

// kind is the cheapest that holds x.
func (x Index) kind(b *loop.Builder) loop.Kind {
	if b.IsGPU && len(x.terms) > 0 && math.MinInt32 <= x.lo && x.hi <= math.MaxInt32 {
		return loop.I32
	}
	return loop.I64
}

// Value computes x as an integer of some kind.
func (x Index) Value(b *loop.Builder, kind loop.Kind) *loop.Value {
	if kind == loop.I64 && x.kind(b) == loop.I32 {
		return b.Convert(x.Value(b, loop.I32), kind)
	}
	var total *loop.Value
	add := func(v *loop.Value) {
		if total != nil {
			v = b.Op(loop.Add, total, v)
		}
		total = v
	}
	// Scalars first, and among them the oldest, which belong to the outer loops.
	for _, vectors := range []bool{false, true} {
		for _, t := range x.terms {
			if v := t.value; v.Op == loop.Ramp && vectors {
				add(b.Imm(loop.Mul, b.Ramp(kind, v.Lanes), int64(t.factor)))
			} else if v.Lanes > 1 == vectors {
				add(b.Imm(loop.Mul, b.Convert(v, kind), int64(t.factor)))
			}
		}
	}
	add(b.Int(kind, int64(x.offset)))
	return total
}

// In returns the address of element x of a buffer. Its base is a scalar exactly when the lanes of x
// are neighbours.
func (x Index) In(b *loop.Builder, buffer *loop.Buffer) loop.Address {
	terms := slices.DeleteFunc(slices.Clone(x.terms), func(t term) bool { return t.value.Op == loop.Ramp && t.factor == 1 })
	if sum(terms, 0).Lanes() > 1 {
		terms = x.terms
	}
	unit := gcd(x.offset, 0)
	for _, t := range terms {
		unit = gcd(unit, t.factor)
	}
	return loop.Address{Buffer: buffer, Base: sum(terms, 0).Value(b, loop.I64), Offset: x.offset, Unit: unit}
}

// String is equal for equal expressions with equal bounds.
func (x Index) String() string {
	text := fmt.Sprint(x.offset)
	for _, t := range x.terms {
		text += fmt.Sprintf(" + %d·v%d[%d,%d]", t.factor, t.value.ID, t.lo, t.hi)
	}
	return text
}

func floorDiv(a, n int) int { return (a - (a%n+n)%n) / n }

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return max(a, -a)
}
