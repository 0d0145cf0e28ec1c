package passes

import (
	"cmp"

	"github.com/dscc-dev/dscc/ir"
)

// elideSync finds the reductions that can wait: those of a local sum over the whole step, which the
// last micro-batch can reduce at once. It cuts @backward at those sums, into two more functions.
//
//	@backward          store grad w, all_reduce(s)
//	@backward.no_sync  store grad w, s
//	@reduce            store grad w, all_reduce(load grad w)
//
// A sum that is reduced in place would count once for each rank if another pass added to it and
// reduced it again. So @reopen first turns it back into a local sum.
func elideSync(c *compilation) {
	backward := c.Func(backwardFunc)
	noSync, reduce := backward.Clone(noSyncFunc), backward.Clone(reduceFunc)
	reduce.Phase, reduce.BetweenPasses = "", true
	reopen := &ir.Builder{Module: c.Module, Func: &ir.Func{Name: reopenFunc, BetweenPasses: true}}
	deferred := map[*ir.Global]bool{}
	for i, store := range backward.Values {
		if store.Op != ir.OpStore || store.Global.Role != ir.Grad || store.Args[0].Collective() == nil {
			continue
		}
		grad := store.Global
		local := cmp.Or(c.Global(ir.Pending, grad.Name), grad)
		deferred[grad] = true
		*beforeReduction(reduce.Values[i].Args[0]) = ir.Value{Op: ir.OpLoad, Type: local.Type, Attrs: ir.Attrs{Global: local}}
		if local == grad {
			noSync.Values[i].Args[0] = beforeReduction(noSync.Values[i].Args[0])
			reopen.Store(grad, c.localShare(reopen, grad))
		}
	}
	if len(deferred) == 0 {
		return
	}
	dropStores(noSync, func(g *ir.Global) bool { return deferred[g] && isFlatShard(g) })
	dropStores(reduce, func(g *ir.Global) bool { return !deferred[g] })
	if c.insertAfter(backward, noSync); !c.isMain() { // the other two touch only state, so all entry points share them
		return
	}
	if c.insertAfter(noSync, reduce); len(reopen.Func.Values) > 0 {
		c.insertAfter(reduce, reopen.Func)
	}
}

// localShare is a value whose sum over the ranks is the reduced gradient.
func (c *compilation) localShare(b *ir.Builder, grad *ir.Global) *ir.Value {
	if c.Strategy.Reproducible.On {
		return c.firstShare(b, grad)
	}
	terms := c.mesh.Size(c.over(c.holderAxes(grad)...)) * max(len(c.tiedStages(grad.Name)), 1)
	return scaleInFloat32(b, b.Load(grad), c.predivisor()/float64(terms), grad.DType)
}

// beforeReduction returns the local value that collectives turned into v.
func beforeReduction(v *ir.Value) *ir.Value {
	for v.Collective() != nil {
		v = v.Operands()[0]
	}
	return v
}
