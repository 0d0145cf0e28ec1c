package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// Each element of a scatter's table belongs to one thread, which adds its updates in their order. A block owns every
// so many rows, in a band of columns, and reads the indices a stretch at a time:
//
//	each thread looks at a few neighbouring indices, and lists those of the block's rows in shared memory, in order
//	each thread then goes down the list, and updates its own columns, a batch at a time
type scatter struct {
	*kernel
	indices, width int
	list           *loop.Buffer // positions among the indices
}

const (
	scannedIndices = 8  // by a thread, in each stretch
	scatterBatch   = 16 // updates whose loads are in flight together
)

func (k *kernel) scatterNest() {
	s := scatter{kernel: k, indices: k.Anchor().Args[1].Size(), width: k.ScatterWidth()}
	owners, vectors := k.schedule.Team, s.width/k.schedule.Lanes
	each := min(scannedIndices, index.CeilDiv(s.indices, k.threads))
	bands, stretch := index.CeilDiv(vectors, k.threads), each*k.threads
	k.launch(owners * bands)
	owner, band := k.split(k.block, owners, bands)
	s.list = k.Buffer(loop.Local, loop.I32, stretch)
	index.Each(k.Builder, index.CeilDiv(s.indices, stretch), func(i index.Index) {
		count := s.listOwn(owner, i.Times(stretch).Add(k.thread.Times(each)), each)
		k.below(band.Times(k.threads).Add(k.thread), vectors, func(column index.Index) {
			batch := min(scatterBatch, s.indices)
			k.For(k.Index(0), k.Convert(count, loop.I64), batch, func(first *loop.Value) {
				s.add(k.Convert(first, loop.I32), batch, count, k.vector(column, k.schedule.Lanes))
			})
		})
	})
}

// listOwn fills the list, and returns its length. This thread looks at n indices from the first on.
func (s scatter) listOwn(owner, first index.Index, n int) (count *loop.Value) {
	owned, own := make([]*loop.Value, n), s.Int(loop.I32, 0)
	for j := range owned {
		at, inside := first.Plus(j).Confine(s.Builder, s.indices)
		_, rowOwner := s.ScatterRow(at).DivMod(s.Builder, s.schedule.Team)
		if owned[j] = s.Op(loop.Eq, s.int32(rowOwner), s.int32(owner)); inside != nil {
			owned[j] = s.Op(loop.And, owned[j], inside)
		}
		own = s.Op(loop.Add, own, s.ZeroExtend(owned[j], loop.I32))
	}
	place, count := s.prefixSum(own) // whose barrier also says that no thread still reads the last list
	for j, isOwn := range owned {
		s.If(isOwn, func() { s.Store(s.entry(place), s.int32(first.Plus(j))) }, nil)
		place = s.Op(loop.Add, place, s.ZeroExtend(isOwn, loop.I32))
	}
	s.barrier()
	return count
}

func (s scatter) entry(place *loop.Value) loop.Address {
	return index.Of(s.Convert(place, loop.I64), s.list.Length).In(s.Builder, s.list)
}

// prefixSum adds up the numbers of the threads before this one, and of the whole block.
func (k *kernel) prefixSum(own *loop.Value) (before, total *loop.Value) {
	zero := k.Int(loop.I32, 0)
	addIf := func(cond, sum, term *loop.Value) *loop.Value { return k.Op(loop.Add, sum, k.Select(cond, term, zero)) }
	warp, lane := k.thread.DivMod(k.Builder, warpSize)
	before, ofWarp := k.scanLanes(k.counting(), own)
	ofWarps := k.Buffer(loop.Local, loop.I32, k.threads/warpSize)
	k.below(lane, 1, func(index.Index) { k.Store(warp.In(k.Builder, ofWarps), ofWarp) })
	k.barrier()
	total = zero
	for w := range ofWarps.Length {
		other := k.Load(index.Const(w).In(k.Builder, ofWarps), 1)
		before, total = addIf(k.Op(loop.Lt, k.Int(loop.I32, int64(w)), k.int32(warp)), before, other), k.Op(loop.Add, total, other)
	}
	return before, total
}

// add applies up to n updates of the list. It loads all before it stores any, so a row that repeats takes its sum so far from a register.
func (s scatter) add(first *loop.Value, n int, count *loop.Value, column index.Index) {
	rows, addresses, sums := make([]*loop.Value, n), make([]loop.Address, n), make([]*loop.Value, n)
	place := func(j int) *loop.Value { return s.Imm(loop.Add, first, int64(j)) }
	for j := range n {
		at := index.Of(s.Convert(s.Load(s.entry(s.Min(place(j), s.Imm(loop.Sub, count, 1))), 1), loop.I64), s.indices)
		row := s.ScatterRow(at)
		rows[j], addresses[j] = s.int32(row), s.Writes(row.Times(s.width).Add(column))[0]
		sum := s.Load(addresses[j], column.Lanes())
		for earlier := range j {
			sum = s.Select(s.Op(loop.Eq, rows[earlier], rows[j]), sums[earlier], sum)
		}
		sums[j] = s.Op(loop.Add, sum, s.At(s.Anchor().Args[2], at.Times(s.width).Add(column)))
	}
	for j := range n {
		s.If(s.Op(loop.Lt, place(j), count), func() { s.Store(addresses[j], sums[j]) }, nil)
	}
}
