package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// elideSync adds @backward.no_sync, for every micro-batch but the last. A sum over ranks whose
// result only goes back to an accumulator can wait: the last micro-batch reduces the whole local
// sum at once. The variant is @backward without those reductions, so both share every kernel.
//
//	store grad w, result(wait(all_reduce(g)))  →  store grad w, g
func elideSync(c *compilation) {
	variant := c.Func(backwardFunc).Clone(noSyncFunc)
	elided := detachGradientReductions(variant)
	if len(elided) > 0 {
		c.Funcs = slices.Insert(c.Funcs, slices.Index(c.Funcs, c.Func(backwardFunc))+1, variant)
	}
}

// detachGradientReductions removes each all-reduce whose sums are only stored to gradients. It
// makes those stores take the unreduced values, and returns them.
func detachGradientReductions(f *ir.Func) (stores []*ir.Value) {
	users, removed := f.Users(), map[*ir.Value]bool{}
	elsewhere := func(sum *ir.Value) bool {
		return slices.ContainsFunc(users[sum], func(u *ir.Value) bool { return u.Op != ir.OpStore || u.Global.Role != ir.Grad })
	}
	for _, wait := range f.Values {
		if wait.Op != ir.OpWait || wait.Args[0].Op != ir.OpAllReduce || slices.ContainsFunc(users[wait], elsewhere) {
			continue
		}
		start := wait.Args[0]
		removed[start], removed[wait] = true, true
		for _, sum := range users[wait] {
			removed[sum] = true
			for _, store := range users[sum] {
				store.Args[0] = start.Args[sum.Index]
				stores = append(stores, store)
			}
		}
	}
	f.Values = slices.DeleteFunc(f.Values, func(v *ir.Value) bool { return removed[v] })
	return stores
}
