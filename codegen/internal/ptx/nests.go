package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// maxLanes is the most elements that a thread works on at once: one access to 16-bit floats.
const maxLanes = 8

// dividing is the largest power of two that divides all of some numbers.
func dividing(numbers ...int) int {
	bits := 0
	for _, n := range numbers {
		bits |= n
	}
	return bits & -bits
}

// lanes is how many neighbouring points a thread should take, for the widest access to the narrowest of the large tensors.
func (k *kernel) lanes() int {
	size := 4
	for _, v := range slices.Concat(k.Func.Args(), k.Func.Results) {
		if v.Size() >= k.Func.Domain.Size() {
			size = min(size, v.DType.Size())
		}
	}
	return min(loop.MaxAccess/size, maxLanes)
}

// launchFor launches a thread for each of n items, and returns this thread's.
func (k *kernel) launchFor(n int) index.Index {
	threads := min(index.CeilDiv(n, warpSize)*warpSize, blockThreads)
	k.launch(index.CeilDiv(n, threads), threads)
	return k.block.Times(threads).Add(k.thread)
}

// mapNest gives each thread a vector. If they leave a few points over, one more thread takes those.
func (k *kernel) mapNest() {
	size, lanes := k.Func.Domain.Size(), k.lanes()
	if sum := k.Anchor(); sum != nil && sum.Size() == size && sum.Args[0].Size()/size >= shortColumn {
		k.columnsNest(dividing(lanes, size, element.Run(k.Func)))
		return
	}
	if run := element.Run(k.Func); run < size {
		lanes = dividing(lanes, run)
	}
	vectors := index.CeilDiv(size, lanes)
	k.below(k.launchFor(vectors), vectors, func(i index.Index) {
		index.Chunk(k.Builder, i, size, lanes, func(start index.Index, n int) { k.Point(start.Add(index.Lanes(k.Builder, n))) })
	})
}

// scatterNest gives each element of the table to one thread, which adds its updates in their order.
// Every thread reads all the indices, so that many are worth sharing among threads by their row too.
func (k *kernel) scatterNest() {
	const indicesPerOwner, maxOwners = 16, 256
	scatter, width, owners := k.Anchor(), k.ScatterWidth(), 1
	for owners < min(scatter.Args[1].Size()/indicesPerOwner, scatter.Dim(0), maxOwners) {
		owners *= 2
	}
	lanes := dividing(loop.MaxAccess/4, width)
	k.below(k.launchFor(owners*width/lanes), owners*width/lanes, func(i index.Index) {
		owner, column := i.DivMod(k.Builder, width/lanes)
		k.Scatter(func(row index.Index, visit func(index.Index)) {
			_, rowOwner := row.DivMod(k.Builder, owners)
			k.If(k.Op(loop.Eq, k.int32(rowOwner), k.int32(owner)), func() { visit(k.vector(column, lanes)) }, nil)
		})
	})
}
