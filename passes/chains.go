package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This is the part of fuse that makes chains: kernels that sum over transient values, and compute them on the way.

// chainedOps finds what every chain computes for itself: the transient values, and the equally large ones that
// only they need, such as a dropout's random numbers.
func chainedOps(f *ir.Func, users map[*ir.Value][]*ir.Value, transients ir.Transients) []bool {
	chained := make([]bool, len(f.Values))
	for _, v := range slices.Backward(f.Values) {
		strays := func(user *ir.Value) bool {
			return !chained[user.Position()] || user.Op == ir.OpMatMul || user.Size() != v.Size()
		}
		inlines := v.Op.Class() == ir.Elementwise || v.Op == ir.OpTranspose
		chained[v.Position()] = transients[v] != nil || inlines && !slices.ContainsFunc(users[v], strays)
	}
	return chained
}

// admit extends [group.admit] to chains. A sum over transient values turns a map into a chain. A chain also
// takes values that have one element for each of its rows, and reductions over the transient matmuls that it computes.
func (s *grouping) admit(v *ir.Value, u use, shared bool) bool {
	g, sums := u.group, s.transients.Feed(v)
	switch {
	case g.nest == ir.NestChain && s.takesRunningMax(g, v):
	case !sums && (g.nest != ir.NestChain || u.columns == 0):
		return g.admit(v, u, shared)
	case u.often || u.via != nil || g.members >= maxMembers:
		return false
	case g.nest == ir.NestMap && g.anchor == nil && u.columns == 0:
		g.nest, g.anchor = ir.NestChain, v
	case g.nest != ir.NestChain || !g.hasRowsOf(v, u.columns):
		return false
	case v.Op.Class() != ir.Elementwise && (!sums || v.Op == ir.OpMatMul || !s.covers(g.anchor, v)):
		return false
	}
	g.members++
	return true
}

// hasRowsOf reports whether v has an element for each row of a chain, and is read for no other row.
func (g *group) hasRowsOf(v *ir.Value, columns int) bool {
	n := g.anchor.Dim(-1)
	return v.Size()*n == g.rows && (columns == 0 || columns == n)
}

// covers reports whether one sum needs every transient matmul that another does.
func (s *grouping) covers(sum, other *ir.Value) bool {
	return !slices.ContainsFunc(s.transients[other.Args[0]], func(source *ir.Value) bool {
		return !slices.Contains(s.transients[sum.Args[0]], source)
	})
}

// joinChains moves a chain into the next one, if that computes its transient values again, has room for its sums,
// and runs before anything needs them. The gradients of attention's values and keys are such a pair.
func (s *grouping) joinChains(f *ir.Func) {
	members := map[*group][]*ir.Value{}
	var last *group
	for _, v := range f.Values {
		g := s.home[v.Position()]
		if g == nil || g.nest != ir.NestChain || g.anchor.Op != ir.OpMatMul || g.running != nil {
			continue
		}
		if members[g] = append(members[g], v); v != g.root {
			continue
		}
		neededSooner := func(v *ir.Value) bool {
			return slices.ContainsFunc(s.uses[v.Position()], func(u use) bool { return u.group != last && u.group.at <= g.at })
		}
		if last == nil || !last.anchor.Shape.Equal(g.anchor.Shape) || 2*g.anchor.Dim(-1) > s.limits.MaxSums ||
			!s.covers(g.anchor, last.anchor) || slices.ContainsFunc(members[last], neededSooner) {
			last = g
			continue
		}
		for _, member := range members[last] {
			s.home[member.Position()] = g
		}
		last = nil
	}
}
