package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This file keeps an attention's maximum, total and product in one chain: the online softmax. Apart they would
// round otherwise, and then a result would depend on what follows the attention, or on whether it is recomputed.

// runningMaxOf returns the running maximum of the attention whose result is v, or nil.
func runningMaxOf(v *ir.Value, transients ir.Transients) *ir.Value {
	if v.Op != ir.OpMul || slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return arg.Size() == 1 }) { // as in a gradient
		return nil
	}
	for pending := slices.DeleteFunc(slices.Clone(v.Args), func(arg *ir.Value) bool { return arg.Op != ir.OpMatMul }); len(pending) > 0; pending = pending[1:] {
		switch x := pending[0]; {
		case x.Op == ir.OpMax && x.Args[0].Running:
			return x.Args[0]
		case transients.Feed(x) || transients[x] != nil && !x.Transient:
			pending = append(pending, x.Args...)
		}
	}
	return nil
}

// gatherSoftmaxes moves up each of some attentions' results, to before anything else that needs its maximum.
func gatherSoftmaxes(f *ir.Func, among map[*ir.Value]bool) {
	transients, results := f.Transients(), map[*ir.Value]*ir.Value{}
	for _, v := range f.Values {
		if greatest := runningMaxOf(v, transients); greatest != nil && among[v] {
			results[greatest] = v
		}
	}
	var order []*ir.Value
	for _, v := range f.Values {
		if order = append(order, v); results[v] != nil {
			order = append(order, results[v])
		}
	}
	f.Values = order
	sink(f, nil)
}

// splitsSoftmax reports whether v is an attention's result, and the kernel that uses it cannot become its whole chain.
func (s *grouping) splitsSoftmax(v *ir.Value, u use) bool {
	const room = 12 // for the members of the softmax
	g := u.group
	fits := g.nest == ir.NestMap && g.anchor == nil && u.via == nil && u.columns == 0 && g.members+room <= maxMembers
	return !fits && runningMaxOf(v, s.transients) != nil
}

// takesRunningMax gives a chain one running maximum over its scores, if v is that or the finite shift that is made of it.
func (s *grouping) takesRunningMax(g *group, v *ir.Value) bool {
	if v.Op == ir.OpMax {
		v = v.Args[0]
	}
	if v.Running && g.running == nil && s.covers(g.anchor, v) {
		g.running = v
	}
	return v == g.running
}
