package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This is what split and fuse do about the spare rows of an [exchange], which are most of its room unless routing is skewed.

// dispatchOf returns the ragged all-to-all that gave v, if that has room for more rows than it sends.
func dispatchOf(v *ir.Value) *ir.Value {
	if start := v.Collective(); start != nil && start.Op == ir.OpRaggedAllToAll && v.Dim(0) > start.Args[0].Dim(0) {
		return start
	}
	return nil
}

// dispatchedValues finds what backward should not keep, since it has spare rows. Those would take memory in every layer, so
// backward dispatches the rows again, one layer at a time. It does keep what arrives as one number for each row.
func dispatchedValues(forward *ir.Func) map[*ir.Value]bool {
	room, found := map[*ir.Value]int{}, map[*ir.Value]bool{}
	for _, v := range forward.Values {
		if dispatchOf(v) != nil {
			room[v], found[v] = v.Dim(0), v.Size() > v.Dim(0)
		}
		for _, arg := range v.Args {
			if rows := room[arg]; rows > 0 && v.Size() >= rows {
				room[v], found[v] = rows, true
			}
		}
	}
	return found
}

// skipSpareRows makes ragged each kernel whose spare rows nothing needs, and gives it the counts of the rows that arrived.
// No two calls may share a kernel yet. Between a dispatch and a combine no real row depends on a spare one, so only a
// kernel that sums over all rows, or a store, can need them.
func skipSpareRows(f *ir.Func) {
	dispatches := map[*ir.Value]*ir.Value{} // whose rows each call and result has
	for _, v := range f.Values {
		if start := dispatchOf(v); start != nil {
			dispatches[v] = start
		}
		for _, arg := range v.Args {
			if start := dispatches[arg]; start != nil && (v.Op == ir.OpResult || v.Op == ir.OpCall && hasRows(v.Kernel, start.Shapes[0][0])) {
				dispatches[v] = start
			}
		}
	}
	if len(dispatches) == 0 {
		return
	}
	needed := map[*ir.Value]bool{} // with its spare rows
	for _, v := range slices.Backward(f.Values) {
		switch {
		case v.Op == ir.OpCall && dispatches[v] != nil && !needed[v]:
			counts, at := dispatches[v].Args[2], len(v.Args)
			v.Args, v.Kernel.Ragged = append(v.Args, counts), true
			v.Kernel.Values = slices.Insert(v.Kernel.Values, at, &ir.Value{Op: ir.OpArg, Type: counts.Type})
		case v.Op == ir.OpResult && !needed[v], v.Op == ir.OpRaggedAllToAll, v.Op == ir.OpCall && slices.ContainsFunc(v.Kernel.Values, sumsGroups):
			// These read only the rows in use.
		default:
			for _, arg := range v.Args {
				needed[arg] = true
			}
		}
	}
}

func sumsGroups(v *ir.Value) bool { return v.Grouped == ir.Depth }

// hasRows reports whether a kernel's loops run over so many rows, which are the first axis of all its results.
func hasRows(k *ir.Func, rows int) bool {
	mixes := func(v *ir.Value) bool {
		return v.Op.Class() == ir.Contraction && v.Grouped != ir.Rows || v.Op == ir.OpTranspose && v.Axes[0] != 0
	}
	return !slices.ContainsFunc(k.Values, mixes) && (k.Nest != ir.NestRows || k.Domain[0]%rows == 0) &&
		!slices.ContainsFunc(k.Results, func(r *ir.Value) bool { return r.Rank() == 0 || r.Dim(0) != rows })
}
