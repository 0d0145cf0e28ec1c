package cpu

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// This file is the online softmax. A chain whose terms need a running maximum takes the greatest so far,
// and whenever that rises, shrinks what it has summed. It then multiplies queries by keys only once.

// findRunningMax returns the position among the reductions of one that other sums need, or -1.
func (c *chain) findRunningMax() int {
	return slices.IndexFunc(c.reductions, func(v *ir.Value) bool {
		return slices.ContainsFunc(c.Func.Values, func(sum *ir.Value) bool { return c.Func.Shrinks(sum, v) })
	})
}

// raiseMax takes a k-tile's terms into the running maximum, and returns its vectors.
func (s scores) raiseMax(masked bool) []*loop.Value {
	v := s.reductions[s.running]
	m := s.Monoid(v)
	var before []*loop.Value
	s.eachLanes(func(lane int) {
		before = append(before, s.Load(s.totalAt(s.running, s.strip, index.Const(lane)), s.lanes))
	})
	after := s.eachStep(masked, before, func(sites []site, greatest []*loop.Value) {
		for pair := range slices.Chunk(sites, 2) {
			var terms []*loop.Value
			for _, at := range pair {
				s.enter(at)
				terms = append(terms, s.orElse(at, s.At(v.Args[0], at.at), m.Identity))
			}
			own := &greatest[pair[0].lane/s.lanes]
			*own = m.Combine(*own, m.Combine(terms[0], terms[1]))
		}
	})
	old, now := s.Join(before...), s.Join(after...)
	s.Store(s.totalAt(s.running, s.strip, index.Const(0)), now)
	finite := func(x *loop.Value) *loop.Value { return s.Max(x, s.Float(-math.MaxFloat32)) }
	factor := element.QuickExp(s.Builder, s.Op(loop.Sub, finite(old), finite(now)))
	// Until a row has met a key, there is nothing to shrink.
	rose := s.Select(s.Op(loop.And, s.Op(loop.Lt, old, now), s.Op(loop.Lt, m.Identity, old)), s.Int(loop.I32, 1), s.Int(loop.I32, 0))
	s.If(s.Imm(loop.Ne, s.across(rose, s.Max), 0), func() { s.shrink(factor) }, nil)
	return after
}

// shrink multiplies the strip's sums that need the maximum by a factor for each row.
func (s scores) shrink(factor *loop.Value) {
	scale := func(address loop.Address) { s.Store(address, s.Op(loop.Mul, s.Load(address, s.stripRows), factor)) }
	greatest := s.reductions[s.running]
	for i, v := range s.reductions {
		if s.Func.Shrinks(v, greatest) {
			scale(s.totalAt(i, s.strip, index.Const(0)))
		}
	}
	for _, p := range s.products {
		if s.Func.Shrinks(p.value, greatest) {
			index.Each(s.Builder, s.n, func(column index.Index) { scale(s.sumAt(p, s.strip, column, index.Const(0))) })
		}
	}
}
