package passes

import (
	"maps"
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/ir"
)

// split cuts @model into @forward and @backward, which takes the stores that accumulate over a
// step. A forward value that backward needs is either kept as an activation or computed again.
// Cheap ops are repeated whenever that keeps less. Matmuls and reductions are only inside a module
// that the strategy says to recompute, of which nothing is kept but what enters and leaves it.
//
//	h = matmul(x, w); y = tanh(h); … mul(g, y)  →  forward keeps h, and backward repeats tanh
func split(c *compilation) {
	joint := c.Func(ir.Model)
	forward := &ir.Func{Name: forwardFunc, Entry: c.entry, Length: joint.Length, Phase: ir.Forward, Values: slices.Clone(joint.Values)}
	forward.Results = slices.DeleteFunc(slices.Clone(joint.Values), func(v *ir.Value) bool { return v.Op != ir.OpKeep })
	dropStores(forward, storedByBackward)
	forward.Results = nil
	origins := c.chooseOrigins(joint, forward)

	backward := joint.Clone(backwardFunc)
	backward.Phase = ir.Backward
	originalOf, early, end := map[*ir.Value]*ir.Value{}, map[*ir.Value]bool{}, 0
	for _, v := range forward.Values {
		end += slices.Index(joint.Values[end:], v) + 1
	}
	byCopy := map[*ir.Value]origin{}
	for i, v := range backward.Values {
		old := joint.Values[i]
		early[v] = i < end && v.Op != ir.OpStore // by position, since simplify leaves ops there that only backward uses
		if byCopy[v] = origins[old]; origins[old].isKept() {
			*v = ir.Value{Op: ir.OpLoad, Type: v.Type, Scope: v.Scope}
			originalOf[v] = old
		}
	}
	thin, frozen := gradientsWhere(joint, backward, origins, hasLowRank), gradientsWhere(joint, backward, origins, multipliesFrozen)
	maps.DeleteFunc(frozen, func(v *ir.Value, _ bool) bool { return thin[v] })
	backward.Values = slices.DeleteFunc(backward.Values, func(v *ir.Value) bool { return v.Op == ir.OpUnshard })
	dropStores(backward, func(g *ir.Global) bool { return !storedByBackward(g) })
	rederive(c.Module, backward, byCopy, early)
	backward.Prune()
	// The gradient of an adapted layer's input waits for those of the adapter, and its larger term comes last, to take the sum as its epilogue.
	sink(backward, thin)
	sink(backward, frozen)
	sink(backward, early)
	gatherSoftmaxes(backward, early)

	b, number := &ir.Builder{Module: c.Module, Func: forward}, 0
	for _, v := range backward.Values {
		if old := originalOf[v]; old != nil {
			v.Global, b.Scope = c.Declare(ir.Activation, strconv.Itoa(number), v.Type), v.Scope
			b.Store(v.Global, old)
			number++
		}
	}
	i := slices.Index(c.Funcs, joint)
	c.Funcs = slices.Replace(c.Funcs, i, i+1, forward, backward)
}

func accumulates(g *ir.Global) bool {
	return g.Role == ir.Grad || g.Role == ir.Pending || g.Kind == ir.Tally
}

func storedByBackward(g *ir.Global) bool {
	return accumulates(g) || g.Role == ir.Cotangent || g.Kind == ir.GradientHistory
}

// sink moves some ops down to their first users, so that their results live no longer than they must. The operands of one op keep their order.
func sink(f *ir.Func, sinks map[*ir.Value]bool) {
	old, placed, at := f.Values, map[*ir.Value]bool{}, positions(f.Values)
	f.Values = nil
	var place func(v *ir.Value)
	place = func(v *ir.Value) {
		if !placed[v] {
			placed[v] = true
			for _, arg := range slices.SortedFunc(slices.Values(v.Args), func(x, y *ir.Value) int { return at[x] - at[y] }) {
				place(arg)
			}
			f.Values = append(f.Values, v)
		}
	}
	for _, v := range old {
		if !sinks[v] {
			place(v)
		}
	}
}

// keptValues chooses the values of forward that backward will load and not compute again.
// regionOf names the recomputed module that an op is in, if any. If other forward passes come between the two, the data is among them.
func keptValues(forward *ir.Func, regionOf func(*ir.Value) string, interleaved bool) map[*ir.Value]bool {
	overwritten, stored := map[*ir.Global]bool{}, map[*ir.Value]bool{}
	region, crosses := map[*ir.Value]string{}, map[*ir.Value]bool{}
	for _, v := range forward.Values {
		if v.Op == ir.OpStore || interleaved && v.Op == ir.OpLoad && (v.Global.Role == ir.Input || v.Global.Role == ir.Control) {
			overwritten[v.Global] = true
		}
		region[v] = regionOf(v)
		for _, arg := range v.Args {
			if source := beneathViews(arg); region[source] != region[v] {
				crosses[source] = true
			}
			// Forward must store these anyway, or they are small beside what they stretch to.
			if v.Op == ir.OpMatMul || v.Op.Class() == ir.Elementwise && arg.Size() < v.Size() {
				stored[beneathViews(arg)] = true
			}
		}
	}

	// sources holds the large kept values that a value would be computed again from.
	kept, sources := map[*ir.Value]bool{}, map[*ir.Value][]*ir.Value{}
	transients, regathered := forward.Transients(), regatheredOps(forward)
	for _, v := range forward.Values {
		var from []*ir.Value
		computed := false
		for _, arg := range v.Args {
			computed = computed || sources[arg] != nil
			for _, source := range sources[arg] {
				if (v.Op.Class() == ir.View || arg.Size() == v.Size()) && !slices.Contains(from, source) {
					from = append(from, source)
				}
			}
		}
		switch v.Op.Class() {
		case ir.Leaf:
			kept[v] = overwritten[v.Global]
		case ir.Reduction, ir.Contraction, ir.Plumbing:
			kept[v] = v.DType != ir.Void
		case ir.View:
			kept[v] = v.Op == ir.OpGather
		case ir.Elementwise:
			endsChain := slices.ContainsFunc(v.Args, transients.Feed) // and so joins its sums in one kernel
			kept[v] = computed && (stored[v] || narrows(v) || endsChain || len(from) > 1)
		}
		if sources[v] = from; kept[v] {
			sources[v] = []*ir.Value{v}
		}
		switch class := v.Op.Class(); {
		case class == ir.Leaf || v.DType == ir.Void:
		case v.Op == ir.OpKeep:
			kept[v], sources[v] = true, []*ir.Value{v}
		case regathered[v]:
			kept[v], sources[v] = false, nil
		case crosses[v]:
			kept[v] = kept[v] || computed
		case region[v] != "" && (class != ir.Plumbing || movesActivation(v)):
			kept[v] = false
		}
	}
	for at, steps := range spreadOps(forward) {
		if v := forward.Values[at]; transients[v] != nil || steps > 0 && v.Op != ir.OpKeep {
			delete(kept, v)
		}
	}
	return kept
}

// regatheredOps finds the activations that a rank has gathered from the others, and their views and casts. Backward gathers those again.
func regatheredOps(forward *ir.Func) map[*ir.Value]bool {
	found := map[*ir.Value]bool{}
	for _, v := range forward.Values {
		large := slices.DeleteFunc(slices.Clone(v.Args), func(arg *ir.Value) bool { return arg.Size() == 1 })
		follows := len(large) == 1 && found[large[0]] && isRepeatable(v)
		if follows || movesActivation(v) && v.Collective().Op == ir.OpAllGather {
			found[v] = true
		}
	}
	return found
}

func movesActivation(v *ir.Value) bool {
	return v.Collective() != nil && v.Collective().Purpose == ir.ForActivations
}

func narrows(v *ir.Value) bool { return v.Op == ir.OpCast && v.DType.Size() < v.Args[0].DType.Size() }

func beneathViews(v *ir.Value) *ir.Value {
	for v.Op.Class() == ir.View && len(v.Args) == 1 {
		v = v.Args[0]
	}
	return v
}
