package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// launchFor launches a thread for each of n items, and returns this thread's.
func (k *kernel) launchFor(n int) index.Index {
	k.launch(index.CeilDiv(n, k.threads))
	return k.block.Times(k.threads).Add(k.thread)
}

// mapNest gives each thread a vector. If they leave a few points over, one more thread takes those.
func (k *kernel) mapNest() {
	size, lanes := k.Func.Domain.Size(), k.schedule.Lanes
	if k.schedule.Team > 1 {
		k.columnsNest()
		return
	} else if transpose := k.transposition(); transpose != nil {
		k.transposingNest(transpose)
		return
	}
	vectors := index.CeilDiv(size, lanes)
	k.below(k.launchFor(vectors), vectors, func(i index.Index) {
		k.ifInUse(i.Times(lanes), size, func() {
			index.Chunk(k.Builder, i, size, lanes, func(start index.Index, n int) { k.Point(start.Add(index.Lanes(k.Builder, n))) })
		})
	})
}

// ifInUse builds body unless the kernel is ragged, and part i of n equal parts of its results is in a spare row.
func (k *kernel) ifInUse(i index.Index, n int, body func()) {
	if k.Func.Ragged {
		k.If(k.Op(loop.Lt, i.Value(k.Builder, loop.I64), k.InUse(n)), body, nil)
	} else {
		body()
	}
}
