package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// persistent is a matmul with one block on each processor, which takes tile after tile. It follows CUTLASS's
// warp-specialised kernels for Hopper. The producer runs ahead, so a tile's first k-tiles arrive during the last one's epilogue.
//
//	producer: for each tile               consumers: for each tile
//	            for each k-tile                        for each k-tile
//	              wait for an empty stage                wait until its stage is full, and start multiplying it
//	              start TMA's copies to it               wait for the k-tile before, and release that stage
//	                                                   run the epilogue, each warp on its own
//
// The two warpgroups of consumers either share each tile, or play ping-pong: each takes every other tile, and multiplies
// while the other runs its epilogue.
type persistent struct {
	*matMul
	ring    ring
	maps    [2]*tensorMap
	staging *loop.Buffer
}

const (
	consumerGroups    = 2
	producerRegisters = 40

	// In a ping-pong each warpgroup has two barriers: one at which it is given its turn, and one for itself.
	turnBarriers  = firstFreeBarrier
	groupBarriers = turnBarriers + consumerGroups
)

// tensorMaps describes both operands for their tiles, and reports whether a persistent block can take them.
func (mm *matMul) tensorMaps() (maps [2]*tensorMap, ok bool) {
	if !mm.usesWarpGroups() {
		return maps, false
	}
	maps = [2]*tensorMap{mm.a.tensorMap(), mm.b.tensorMap()}
	if _, fetched := mm.unpacked(); fetched != nil {
		return maps, maps[fetched.side] != nil
	}
	return maps, maps[0] != nil && maps[1] != nil
}

func (mm *matMul) persistentNest() {
	p := persistent{matMul: mm}
	p.maps, _ = mm.tensorMaps()
	p.cores = groupCores{mm}
	p.shared = p.Buffer(loop.Local, loop.F32, p.stages*p.stageBytes()/4)
	p.staging = p.Buffer(loop.Local, loop.F32, p.schedule.Warps*patchSums)
	p.tiles = p.grid().Size()
	p.launchPersistent(p.tiles)
	readers := p.schedule.Warps
	if p.schedule.PingPong {
		readers = groupWarps
	}
	if o, _ := p.unpacked(); o != nil {
		p.ring = p.newRing(p.stages, 1+groupThreads, readers)
		p.specialise(o.unpackingRegisters(), p.produceUnpacked, p.consume)
		return
	}
	p.ring = p.newRing(p.stages, 1, readers)
	p.specialise(producerRegisters, p.produce, p.consume)
}

// visit is one tile of a block's.
type visit struct {
	turn    *loop.Value // how many tiles the block has had before
	hasNext *loop.Value
	first   index.Index // k-tile
	count   *loop.Value // of k-tiles
	used    *loop.Value // how many k-tiles have passed through the ring before
}

// slot is where the tile's ith k-tile is staged.
func (p persistent) slot(v visit, i *loop.Value) slot { return p.ring.slot(p.Op(loop.Add, v.used, i)) }

// eachTile builds the loop over the block's tiles. Every role runs the same one, and so they agree on the ring.
func (p persistent) eachTile(body func(visit)) {
	turns, tileIn := p.deal(p.tiles)
	p.Fold(p.Int(loop.I32, 0), turns, 1, []*loop.Value{p.Index(0)}, func(turn *loop.Value, carried []*loop.Value) []*loop.Value {
		p.findTile(tileIn(turn))
		v := visit{turn: turn, used: carried[0], hasNext: p.Op(loop.Lt, p.Imm(loop.Add, turn, 1), turns)}
		v.first, v.count = p.depth()
		body(v)
		return []*loop.Value{p.Op(loop.Add, v.used, v.count)}
	})
}

func (p persistent) produce() {
	fillTile := func(v visit) {
		p.For(p.Index(0), v.count, 1, func(i *loop.Value) { p.fill(p.slot(v, i), v.first.Add(index.Of(i, p.kTiles()))) })
	}
	p.elect(func() {
		p.prefetchMap(p.maps[0])
		p.prefetchMap(p.maps[1])
		if p.product.Grouped != ir.Rows {
			p.eachTile(fillTile)
		}
	})
	if p.product.Grouped == ir.Rows { // it takes a whole warp to find a tile's group
		p.eachTile(func(v visit) { p.elect(func() { fillTile(v) }) })
	}
}

// fill starts fetching a k-tile, as soon as its stage is empty.
func (p persistent) fill(s slot, kTile index.Index) {
	s.acquire(p.stageBytes())
	p.a.load(p.maps[0], kTile, s.stage, s.full())
	p.b.load(p.maps[1], kTile, s.stage, s.full())
}

func (p persistent) consume() {
	epilogue := p.newWarpEpilogue(groupCores{p.matMul}, p.staging)
	if !p.schedule.PingPong {
		p.eachTile(func(v visit) {
			epilogue.prefetch()
			sums := p.sum(v, func() {})
			p.unlessSpare(func() { epilogue.run(sums) })
		})
		return
	}

	// Taking turns also keeps a warpgroup from waiting for a stage so early that it would mistake an older phase for its own.
	group, member := p.thread.DivMod(p.Builder, groupThreads)
	other, both := group.Times(-1).Plus(1), p.threads
	p.among(member, groupThreads, group.Plus(groupBarriers), func() {
		p.eachTile(func(v visit) {
			p.If(p.Op(loop.Eq, p.Imm(loop.And, v.turn, 1), p.int32(group)), func() {
				epilogue.prefetch()
				p.If(p.Imm(loop.Ne, v.turn, 0), func() { p.syncAt(group.Plus(turnBarriers), both) }, nil)
				sums := p.sum(v, func() {
					p.If(v.hasNext, func() { p.arriveAt(other.Plus(turnBarriers), both) }, nil)
				})
				p.unlessSpare(func() { epilogue.run(sums) })
			}, nil)
		})
	})
}

// sum multiplies a tile's k-tiles as they arrive. It calls issued once the last multiply has been started.
func (p persistent) sum(v visit, issued func()) []*loop.Value {
	releaseBefore := func(i *loop.Value) {
		p.If(p.Imm(loop.Ne, i, 0), func() { p.slot(v, p.Imm(loop.Add, i, -1)).release() }, nil)
	}
	sums := p.Fold(p.Index(0), v.count, 1, p.zeros(), func(i *loop.Value, sums []*loop.Value) []*loop.Value {
		s := p.slot(v, i)
		s.await()
		p.clearOtherTerms(v.first.Add(index.Of(i, p.kTiles())), s.stage)
		if p.isFP8() {
			return p.addKTile(sums, s.stage, func() {}, s.release)
		}
		return p.addKTile(sums, s.stage, func() { p.sumOperand(v.first.Add(index.Of(i, p.kTiles())), s.stage) }, func() { releaseBefore(i) })
	})
	issued()
	if p.lag() > 0 {
		sums = p.finish(sums, 0)
		releaseBefore(v.count)
	}
	return sums
}
