package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// schedule overlaps communication with compute: each collective starts as soon as its operands
// exist, and is waited for only when a result is needed. Kernels keep their order, and so do
// collectives among themselves.
//
//	a = call; b = call; wait(all_reduce(a))  →  a = call; t = all_reduce(a); b = call; wait(t)
func schedule(c *compilation) {
	for _, f := range c.Funcs {
		old, users, placed := f.Values, f.Users(), map[*ir.Value]bool{}
		starts := slices.DeleteFunc(slices.Clone(old), func(v *ir.Value) bool { return v.Op.Class() != ir.Collective })
		f.Values = nil

		var place func(v *ir.Value)
		place = func(v *ir.Value) {
			for _, arg := range v.Args {
				if !placed[arg] {
					place(arg)
				}
			}
			if placed[v] {
				return
			}
			placed[v], f.Values = true, append(f.Values, v)
			for _, user := range users[v] {
				if user.Op == ir.OpResult {
					place(user)
				}
			}
		}
		missing := func(v *ir.Value) bool { return !placed[v] && v.Op != ir.OpLoad }
		startReady := func() {
			for ; len(starts) > 0 && !slices.ContainsFunc(starts[0].Args, missing); starts = starts[1:] {
				place(starts[0])
			}
		}
		for _, v := range old {
			if startReady(); v.Op == ir.OpCall || v.Op.Class() == ir.Collective {
				place(v)
			}
		}
		for _, v := range old {
			place(v)
		}
	}
}
