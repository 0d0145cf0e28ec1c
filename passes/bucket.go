package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// bucket merges the all-reduces of gradients, since each collective has a fixed cost. Gradients
// fill buckets in the order backward finishes them, and a bucket closes on reaching the cap, as in
// PyTorch. Nothing is copied: a collective takes a list of tensors.
//
//	all_reduce(a), all_reduce(b), all_reduce(c)  →  all_reduce(a, b), all_reduce(c)
func bucket(c *compilation) {
	b := c.extend(backwardFunc)
	stores, ready := detachGradientReductions(b.Func), positions(b.Func)
	slices.SortStableFunc(stores, func(x, y *ir.Value) int { return cmp.Compare(ready[x.Args[0]], ready[y.Args[0]]) })
	bucketed := map[*ir.Value]bool{}
	for _, store := range stores {
		bucketed[store] = true
	}
	b.Func.Values = slices.DeleteFunc(b.Func.Values, func(v *ir.Value) bool { return bucketed[v] })

	for len(stores) > 0 {
		var gradients []*ir.Value
		for size := 0; len(gradients) < len(stores) && size < max(c.Config.BucketBytes, 1); {
			g := stores[len(gradients)].Args[0]
			gradients, size = append(gradients, g), size+g.Bytes()
		}
		for i, sum := range b.AllReduce(ir.World, gradients...) {
			b.Store(stores[i].Global, sum)
		}
		stores = stores[len(gradients):]
	}
}
