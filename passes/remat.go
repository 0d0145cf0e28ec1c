package passes

import (
	"cmp"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// This is the part of split that rematerializes: backward derives a large value where it needs it, and does not hold it until then.

// origin is how backward comes by a value.
type origin uint8

const (
	ofBackward   origin = iota
	atHand              // it is a leaf or a transient
	loaded              // forward keeps it
	checkpoint          // likewise, and modules are recomputed from such values
	recomputed          // it is worth holding, but lies in such a module
	derived             // by a few repeatable ops, from the others
	adapterInput        // likewise, for thin products alone; see [dropAdapterInputs]
)

func (o origin) isKept() bool { return o == loaded || o == checkpoint }

// chooseOrigins gives that of each value of the forward pass.
func (c *compilation) chooseOrigins(joint, forward *ir.Func) map[*ir.Value]origin {
	interleaved := c.slots() > 1
	held := keptValues(forward, func(*ir.Value) string { return "" }, interleaved)
	kept, asKept, adapterInputs := held, loaded, dropAdapterInputs(joint, held)
	if modules := setOf(c.root.Facts.Recomputed); len(modules) > 0 {
		moduleOf := func(v *ir.Value) string { return modules.innermost(v.Scope) }
		kept, asKept = keptValues(forward, moduleOf, interleaved), checkpoint
		if partner := c.pairModules(forward, moduleOf, readOf(joint, kept), readOf(joint, held)); len(partner) > 0 {
			kept = keptValues(forward, func(v *ir.Value) string { return cmp.Or(partner[moduleOf(v)], moduleOf(v)) }, interleaved)
		}
		dropAdapterInputs(joint, kept)
	}
	origins, transients := make(map[*ir.Value]origin, len(forward.Values)), forward.Transients()
	dispatched := dispatchedValues(forward)
	for _, v := range forward.Values {
		switch {
		case kept[v] && !dispatched[v]:
			origins[v] = asKept
		case v.Op.Class() == ir.Leaf || transients[v] != nil:
			origins[v] = atHand
		case held[v] || !isRepeatable(v):
			origins[v] = recomputed
		case adapterInputs[v]:
			origins[v] = adapterInput
		default:
			origins[v] = derived
		}
	}
	return origins
}

// readOf picks the kept values that backward reads.
func readOf(joint *ir.Func, kept map[*ir.Value]bool) map[*ir.Value]bool {
	stores := slices.DeleteFunc(slices.Clone(joint.Values), func(v *ir.Value) bool { return v.Op != ir.OpStore || !storedByBackward(v.Global) })
	read := joint.Upstream(func(v *ir.Value) bool { return !kept[v] }, stores...)
	maps.DeleteFunc(read, func(v *ir.Value, _ bool) bool { return !kept[v] })
	return read
}

// pairModules gives some early modules the next as a partner, to be recomputed with, so that what passes between the two is not kept.
// The peak is in the last module's backward pass. By the time of an early one, enough checkpoints have been freed to hold a second
// module's values, and the weights that it gathers.
func (c *compilation) pairModules(forward *ir.Func, moduleOf func(*ir.Value) string, checkpoints, held map[*ir.Value]bool) (partner map[string]string) {
	type sizes struct{ keeps, holds int }
	var order []string
	of := map[string]*sizes{}
	for _, v := range forward.Values {
		module := moduleOf(v)
		if module == "" || v.Op.Class() == ir.Leaf {
			continue
		} else if of[module] == nil {
			of[module], order = new(sizes), append(order, module)
		}
		if checkpoints[v] {
			of[module].keeps += v.Bytes()
		} else if held[v] {
			of[module].holds += v.Bytes()
		}
		for _, arg := range v.Args {
			if arg.Op == ir.OpLoad && weightBeneath(arg) != nil && c.placementOf(c.Global(ir.Param, arg.Global.Name)).gather == strategy.AtEachUse {
				of[module].holds += arg.Bytes()
			}
		}
	}
	partner = map[string]string{}
	for i, freed := len(order)-1, 0; i > 0; i-- {
		later, earlier := order[i], order[i-1]
		freed += of[later].keeps
		if holds := of[earlier].holds; holds > 0 && freed >= holds+holds/2 { // with room for the gaps between buffers
			partner[earlier] = later
			i--
		}
	}
	return partner
}

// gradientsWhere finds in backward, a copy of joint, the products of the backward pass that pass a test, with their casts, views and sums.
func gradientsWhere(joint, backward *ir.Func, origins map[*ir.Value]origin, test func(*ir.Value) bool) map[*ir.Value]bool {
	found := map[*ir.Value]bool{}
	for i, v := range backward.Values {
		passesOn := v.Op == ir.OpAdd || isRepeatable(v) && len(v.Args) == 1 && v.Op != ir.OpPad // a chunk's must not wait for the others
		follows := passesOn && slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return found[arg] })
		if old := joint.Values[i]; origins[old] == ofBackward && (follows || test(old)) {
			found[v] = true
		}
	}
	return found
}

// hasLowRank reports whether v is a product with a weight that is far larger than its operands, as an adapter's is.
func hasLowRank(v *ir.Value) bool {
	return v.Op == ir.OpMatMul && weightBeneath(v.Args[1]) != nil && 4*(v.Args[0].Size()+v.Args[1].Size()) < v.Size()
}

// multipliesFrozen reports whether v is the product of a frozen layer, or the gradient of its input.
func multipliesFrozen(v *ir.Value) bool {
	if v.Op != ir.OpMatMul {
		return false
	}
	w := weightBeneath(v.Args[1])
	return w != nil && w.Frozen
}

// isRepeatable reports whether v costs at most a pass over its elements to compute again.
func isRepeatable(v *ir.Value) bool {
	return v.Op.Class() == ir.Elementwise && v.Op != ir.OpKeep || v.Op.Class() == ir.View && len(v.Args) == 1
}

// dropAdapterInputs takes out of kept the inputs of frozen layers that a few elementwise ops derive from what backward
// reads anyway, and returns them. A frozen weight has no gradient, so only an adapter's thin product can want one.
func dropAdapterInputs(joint *ir.Func, kept map[*ir.Value]bool) (dropped map[*ir.Value]bool) {
	const budget = 32 // which has room for a dropout
	feedsFrozen := map[*ir.Value]bool{}
	for _, v := range joint.Values {
		if multipliesFrozen(v) {
			x := beneathViews(v.Args[0])
			if feedsFrozen[x] = true; narrows(x) {
				feedsFrozen[x.Args[0]] = true
			}
		}
	}
	if len(feedsFrozen) == 0 {
		return nil
	}
	read, dropped := readOf(joint, kept), map[*ir.Value]bool{}
	for _, product := range joint.Values {
		if product.Op != ir.OpMatMul {
			continue
		}
		input := beneathViews(product.Args[0])
		var steps []*ir.Value
		var isAtHand func(v *ir.Value) bool
		isAtHand = func(v *ir.Value) bool {
			if v != input && kept[v] && read[v] || !kept[v] && v.Op.Class() == ir.Leaf || slices.Contains(steps, v) {
				return true
			}
			steps = append(steps, v)
			return len(steps) <= budget && isRepeatable(v) && !slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return !isAtHand(arg) })
		}
		if kept[input] && read[input] && isAtHand(input) && slices.ContainsFunc(steps, func(v *ir.Value) bool { return feedsFrozen[v] }) {
			dropped[input] = true
			for _, v := range steps {
				delete(kept, v)
			}
		}
	}
	return dropped
}

// rederive gives backward's own ops copies of the derived values that they use. If they shared those with the forward ops
// that are recomputed, or with an adapter's input, each would have to be stored from the one use to the other. The copies start
// from a detach, which keeps simplify from merging them again, and which fuse drops. It adds them to early.
//
//	y = tanh(h); matmul(y, w); … mul(g, y)  →  y = tanh(h); matmul(y, w); … mul(g, tanh(detach(h)))
func rederive(m *ir.Module, backward *ir.Func, origins map[*ir.Value]origin, early map[*ir.Value]bool) {
	type copyKey struct{ value, input *ir.Value }
	copies := map[copyKey]*ir.Value{}
	var copyOf func(b *ir.Builder, v, input *ir.Value, size int) *ir.Value
	copyOf = func(b *ir.Builder, v, input *ir.Value, size int) *ir.Value {
		key := copyKey{v, input}
		switch origin := origins[v]; {
		case v.Size() < size || origin == atHand || origin == loaded && input == nil:
			return v
		case copies[key] != nil:
		case origin.isKept() || origin == recomputed:
			copies[key] = b.Emit(ir.Value{Op: ir.OpDetach, Args: []*ir.Value{v}, Scope: v.Scope})
		default:
			dup := *v
			dup.Args = nil
			for _, arg := range v.Args {
				dup.Args = append(dup.Args, copyOf(b, arg, input, size))
			}
			if copies[key] = v; !slices.Equal(dup.Args, v.Args) {
				copies[key] = b.Emit(dup)
			}
			if v == input { // stored once, for all the adapters that share it
				early[copies[key]] = true
				copies[key] = b.Op(ir.OpCopy, copies[key])
			}
		}
		early[copies[key]] = true
		return copies[key]
	}
	backward.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		for i, arg := range v.Args {
			switch source := beneathViews(arg); {
			case origins[v] != ofBackward:
			case origins[source] == derived:
				v.Args[i] = copyOf(b, arg, nil, source.Size())
			case origins[source] == adapterInput:
				v.Args[i] = copyOf(b, arg, source, source.Size())
			}
		}
		return nil
	})
}
