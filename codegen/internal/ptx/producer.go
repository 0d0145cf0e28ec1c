package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// Where an operand of a persistent matmul is NF4, all the producer's threads unpack it, and TMA fetches the other:
//
//	for each k-tile
//	  start loading the next one's blocks
//	  wait for an empty stage, and start TMA's copy to it
//	  unpack this one's blocks into it, and arrive at its mbarrier

// unpacked is the operand that the producer unpacks, and fetched the other. The first is nil if there is none.
func (mm *matMul) unpacked() (unpacked, fetched *operand) {
	switch {
	case mm.a.packed:
		return mm.a, mm.b
	case mm.b.packed:
		return mm.b, mm.a
	}
	return nil, nil
}

// unpackingRegisters is how many a producer needs. It holds two windows for each of its rows: one to unpack, and one on its way.
func (o *operand) unpackingRegisters() int {
	return producerRegisters + registerUnit + 2*windowWords*index.CeilDiv(o.tile, groupThreads)
}

// lentRegisters is how many fewer each consumer has for that.
func (mm *matMul) lentRegisters() int {
	if o, _ := mm.unpacked(); o != nil {
		return index.CeilDiv(o.unpackingRegisters()-producerRegisters, consumerGroups*registerUnit) * registerUnit
	}
	return 0
}

func (p persistent) produceUnpacked() {
	_, fetched := p.unpacked()
	tensorMap := p.maps[fetched.side]
	p.elect(func() { p.prefetchMap(tensorMap) })
	p.eachTile(func(v visit) {
		p.Fold(p.Index(0), v.count, 1, p.readBlocks(v.first), func(i *loop.Value, blocks []*loop.Value) []*loop.Value {
			kTile, s := v.first.Add(index.Of(i, p.kTiles())), p.slot(v, i)
			next := p.readBlocks(kTile.Plus(1))
			s.awaitEmpty()
			p.elect(func() {
				s.expect(fetched.tile * rowBytes)
				fetched.load(tensorMap, kTile, s.stage, s.full())
			})
			p.unpackBlocks(kTile, s.stage, blocks)
			p.showStores()
			s.arrive()
			return next
		})
	})
}
