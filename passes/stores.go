package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// storeTo finds the position of f's store to g.
func storeTo(f *ir.Func, g *ir.Global) int {
	i := slices.IndexFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global == g })
	if i < 0 {
		refuse("nothing is stored to %v; store a value to it", g)
	}
	return i
}

// storedTo is the value that f stores to g.
func storedTo(f *ir.Func, g *ir.Global) *ir.Value { return f.Values[storeTo(f, g)].Args[0] }

// takeStore removes f's store to g, and returns the value that was stored. The last such store takes g with it.
func (c *compilation) takeStore(f *ir.Func, g *ir.Global) *ir.Value {
	i := storeTo(f, g)
	stored := f.Values[i].Args[0]
	if f.Values = slices.Delete(f.Values, i, i+1); !writtenBy(c.Funcs...)[g] {
		c.Remove(func(other *ir.Global) bool { return other == g })
	}
	return stored
}

// dropStores removes some stores from f, and whatever only they needed.
func dropStores(f *ir.Func, unwanted func(*ir.Global) bool) {
	f.Values = slices.DeleteFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && unwanted(v.Global) })
	f.Prune()
}

// writtenBy is the globals that some functions store to.
func writtenBy(funcs ...*ir.Func) map[*ir.Global]bool {
	written := map[*ir.Global]bool{}
	for _, f := range funcs {
		for _, v := range f.Values {
			if v.Op == ir.OpStore {
				written[v.Global] = true
			}
		}
	}
	return written
}

// positions maps each of some ops or globals to its position.
func positions[T comparable](list []T) map[T]int {
	at := make(map[T]int, len(list))
	for i, item := range list {
		at[item] = i
	}
	return at
}
