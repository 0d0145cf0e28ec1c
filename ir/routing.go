package ir

// A mixture of experts sorts its rows by expert, multiplies each expert's run of them by that expert's matrix, and puts
// them back. Every shape is static, and no row is dropped or padded, however the rows are shared out.
//
//	unpermute(matmul(permute(x, keys), weights, group_ends(keys)) grouped="rows", keys)

// Penalty names the control global, an f32 scalar, in which a model may store a term to add to whatever its loss is, as
// one that balances its experts does. Like the loss, it is averaged over the micro-batches by their counts of labels.
const Penalty = "penalty"

// Permute sorts the rows of x by their keys, which are i32 and count from 0 to groups. Rows with equal keys keep their order.
func (b *Builder) Permute(x, keys *Value, groups int) *Value {
	return b.with(Attrs{Groups: groups}, OpPermute, x, keys)
}

// Unpermute is the inverse of [Builder.Permute].
func (b *Builder) Unpermute(x, keys *Value, groups int) *Value {
	return b.with(Attrs{Groups: groups}, OpUnpermute, x, keys)
}

// GroupEnds is the row before which each key's run ends, once [Builder.Permute] has sorted them.
func (b *Builder) GroupEnds(keys *Value, groups int) *Value {
	return b.with(Attrs{Groups: groups}, OpGroupEnds, keys)
}

// GroupedMatMul cuts one axis of a product into runs, at some ends. With [Rows], it multiplies each run of the rows of x
// by its own matrix of y. With [Depth], it gives a product for each run of the terms.
func (b *Builder) GroupedMatMul(axis MatMulAxis, x, y, ends *Value) *Value {
	return b.with(Attrs{Grouped: axis}, OpMatMul, x, y, ends)
}

// MultiplyAdds counts those of a matmul, with nothing taken off for a triangle or a limit.
func (v *Value) MultiplyAdds() int {
	if v.Grouped == Depth { // the groups share out the terms
		return v.Args[0].Size() * v.Dim(-1)
	}
	return v.Size() * v.Args[0].Dim(-1)
}

func inferGroupEnds(v *Value) Type {
	keys := v.Args[len(v.Args)-1]
	require(v, keys.DType == I32 && keys.Rank() == 1, "needs a vector of i32 keys")
	require(v, v.Groups > 0, "needs a group")
	require(v, v.Distinct == 0 || 0 < v.Distinct && v.Distinct <= v.Groups && keys.Size()%v.Distinct == 0, "cannot have its keys in runs of %d distinct ones", v.Distinct)
	return TypeOf(I32, v.Groups)
}

func inferPermute(v *Value) Type {
	inferGroupEnds(v)
	x := v.Args[0]
	require(v, x.Rank() > 0 && x.Shape[0] == v.Args[1].Size(), "needs a key for each row")
	return x.Type
}

// groupedShape is that of a grouped matmul's product.
func groupedShape(v *Value) Shape {
	x, y, ends := v.Args[0].Shape, v.Args[1].Shape, v.Args[2]
	require(v, ends.DType == I32 && ends.Rank() == 1 && ends.Size() > 0, "needs the end of each group, as a vector of i32")
	require(v, v.Triangle == Whole && v.Limited == Unlimited && !v.Transient, "cannot be grouped, and also be limited or transient or have a triangle")
	if v.Grouped == Rows {
		require(v, len(x) == 2 && len(y) == 3 && y[0] == ends.Size() && x[1] == y[1], "needs [m,k] and [groups,k,n]")
		return Shape{x[0], y[2]}
	}
	require(v, v.Grouped == Depth, "unknown axis %q", v.Grouped)
	require(v, len(x) == 2 && len(y) == 2 && x[1] == y[0], "needs [m,k] and [k,n]")
	return Shape{ends.Size(), x[0], y[1]}
}

// decomposeRouting defines the three ops by one sort, whose repeats the passes merge.
func (b *Builder) decomposeRouting(v *Value) *Value {
	x, keys := v.Args[0], v.Args[len(v.Args)-1]
	if keys.Size() == 0 {
		return b.Full(v.Type, 0)
	}
	places, ends := b.countingSort(keys, v.Groups)
	switch v.Op {
	case OpGroupEnds:
		return ends
	case OpUnpermute:
		return b.Gather(x, places)
	}
	order := b.Op(OpScatterAdd, b.Full(places.Type, 0), places, b.Iota(places.Type, 0))
	return b.Op(OpCopy, b.Gather(x, order)) // so that matmuls read whole rows, and do not look each one up again
}

// countingSort gives each key its place in a stable order, and each group its end. It counts the keys of each short run,
// so its work is linear in their number, and all of it is parallel. A key that is out of range counts as the nearest that is not.
func (b *Builder) countingSort(keys *Value, groups int) (places, ends *Value) {
	const longestRun = 64
	n := keys.Size()
	run := min(n, longestRun)
	runs, last := (n+run-1)/run, b.Like(keys, float64(groups-1))
	// The last run is filled with keys of the last group, which are sorted behind all the real ones.
	fromLast := b.Sub(b.Op(OpMax, b.Op(OpMin, keys, last), b.Like(keys, 0)), last)
	keys = b.Op(OpKeep, b.Reshape(b.Add(b.Frame(fromLast, 0, 0, runs*run), last), runs, run))

	counts := b.Reshape(b.Sum(b.Cast(b.Op(OpEq, keys, b.Iota(TypeOf(I32, groups, 1, 1), 0)), I32), 2), groups*runs)
	starts := b.prefixSums(counts) // of each group's keys from each run
	own := b.Gather(starts, b.Add(b.Scale(keys, float64(runs)), b.Iota(TypeOf(I32, runs, 1), 0)))
	equal := b.Op(OpEq, b.Reshape(keys, runs, run, 1), b.Reshape(keys, runs, 1, run))
	places = b.Reshape(b.Add(own, b.sumEarlier(b.Cast(equal, I32))), runs*run)

	ends = b.Slice(b.Add(starts, counts), []int{runs - 1}, []int{runs}, Shape{groups})
	return b.Narrow(places, 0, 0, n), b.Op(OpCopy, b.Op(OpMin, ends, b.Like(ends, float64(n))))
}

// prefixSums is the sum of what comes before each element of a vector: within its run, and in the runs before that.
func (b *Builder) prefixSums(x *Value) *Value {
	const longestRun = 32
	n := x.Size()
	run := min(n, longestRun)
	runs := (n + run - 1) / run
	rows := b.Reshape(b.Frame(x, 0, 0, runs*run), runs, 1, run)
	sums := b.sumEarlier(rows)
	if runs > 1 {
		sums = b.Add(sums, b.Reshape(b.prefixSums(b.Reshape(b.Sum(rows, 2), runs)), runs, 1))
	}
	return b.Narrow(b.Reshape(sums, runs*run), 0, 0, n)
}

// sumEarlier is, at (r, i), the sum of x[r, i, j] over j < i. The second axis of x may be stretched.
func (b *Builder) sumEarlier(x *Value) *Value {
	n := x.Dim(2)
	earlier := b.Op(OpLt, b.Iota(TypeOf(I32, n), 0), b.Iota(TypeOf(I32, n, 1), 0))
	return b.Reshape(b.Sum(b.Where(earlier, x), 2), x.Dim(0), n)
}
