package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// A persistent chain has one block for each processor, which takes tile after tile. Its producers copy the operands by TMA,
// into one ring for each X and another for the k-tiles, and so run ahead into the next tile while the consumers finish this one.

// tensorMaps describes each operand that is copied. It is nil unless TMA can copy them all.
func (c *chain) tensorMaps() map[*operand]*tensorMap {
	maps := map[*operand]*tensorMap{}
	for _, o := range append(c.resident(), c.streamed()...) {
		if maps[o] = o.tensorMap(); maps[o] == nil || !c.onTensorCores() {
			return nil
		}
	}
	return maps
}

// resident lists each X.
func (c *chain) resident() (operands []*operand) {
	for _, p := range c.shallow {
		operands = append(operands, p.a)
	}
	return operands
}

// ringFeed is the rings, as a tile sees them.
type ringFeed struct {
	*chain
	rowRing, keyRing ring
	turn, before     *loop.Value // how many tiles, and how many k-tiles, the block has had already
}

func (c *chain) persist() {
	c.tiles = c.tileCount()
	c.launchPersistent(c.tiles / c.tilesInRun())
	keyThreads := 0
	if len(c.perKey) > 0 {
		keyThreads = min(c.columns, 2*warpSize)
	}
	f := ringFeed{chain: c, rowRing: c.newRing(1, 1, c.schedule.Warps), keyRing: c.newRing(c.stages, 1+keyThreads, c.schedule.Warps)}
	const producerRegisters = 24 // which leaves the consumers 240
	c.specialise(producerRegisters, func() {
		f.onWarps(0, warpSize, f.loadTiles)
		if keyThreads > 0 {
			f.onWarps(2, keyThreads, func() { f.eachTile(ringFeed.stageKeys) })
		}
	}, func() {
		f.giveFirstTurn()
		f.eachTile(func(f ringFeed, r reach) {
			f.rowRing.slot(f.turn).await()
			c.sweep(r, f)
		})
	})
}

// onWarps gives a job to some of the producers' threads, from a first warp on.
func (f ringFeed) onWarps(first, threads int, job func()) {
	warp, lane := f.thread.DivMod(f.Builder, warpSize)
	f.below(warp.Plus(-first), threads/warpSize, func(warp index.Index) {
		f.among(warp.Times(warpSize).Add(lane), threads, index.Const(producersBarrier), job)
	})
}

// tilesInRun is how many tiles a block takes together. Under a causal mask, one from the bottom and one from the top are a fair share.
func (c *chain) tilesInRun() int {
	if c.hasBounds() && c.tileCount()%2 == 0 && c.tileCount() > c.target.Processors {
		return 2
	}
	return 1
}

// eachTile visits the block's tiles. Blocks that run together have the same few matrices, which the second-level cache keeps.
func (f ringFeed) eachTile(visit func(f ringFeed, r reach)) {
	n := f.tilesInRun()
	rounds, runIn := f.deal(f.tiles / n)
	f.Fold(f.Int(loop.I32, 0), f.Imm(loop.Mul, rounds, int64(n)), 1, []*loop.Value{f.Int(loop.I32, 0)}, func(turn *loop.Value, carried []*loop.Value) []*loop.Value {
		round, inRun := index.Of(f.Convert(turn, loop.I64), f.tiles).DivMod(f.Builder, n)
		position := runIn(f.int32(round)).Times(n).Add(inRun)
		item, place := f.split(index.Of(position.Value(f.Builder, loop.I64), f.tiles), f.batch, f.down())
		pair, odd := place.DivMod(f.Builder, 2)
		tile := f.Select(f.Imm(loop.Eq, f.int32(odd), 0), f.int32(pair.Times(-1).Plus(f.down()-1)), f.int32(pair))
		f.enterTile(item, index.Of(f.Convert(tile, loop.I64), f.down()))
		r := f.findReach()
		f.turn, f.before = turn, carried[0]
		visit(f, r)
		return []*loop.Value{f.Op(loop.Add, f.before, r.count)}
	})
}

// loadTiles starts the copies. A tile's first k-tile comes before its rows, whose stage is the last to be free.
func (f ringFeed) loadTiles() {
	maps := f.tensorMaps()
	fill := func(s slot, operands []*operand, kTile index.Index) {
		bytes := 0
		for _, o := range operands {
			bytes += o.stageRows() * rowBytes
		}
		s.acquire(bytes)
		for _, o := range operands {
			o.load(maps[o], f.moveTo(o, kTile), s.stage, s.full())
		}
	}
	f.eachTile(func(f ringFeed, r reach) {
		f.elect(func() {
			f.eachStep(r, func(step index.Index) {
				fill(f.slot(step), f.streamed(), f.kTileOf(r, step))
				f.If(f.Imm(loop.Eq, f.int32(step), 0), func() { fill(f.rowRing.slot(f.turn), f.resident(), index.Const(0)) }, nil)
			})
		})
	})
}

// stageKeys adds the values for each key to a tile's stages.
func (f ringFeed) stageKeys(r reach) {
	f.eachStep(r, func(step index.Index) {
		s := f.slot(step)
		store := f.fetchKeys(f.kTileOf(r, step), f.stage(step))
		s.awaitEmpty()
		store()
		s.arrive()
	})
}

func (c *chain) eachStep(r reach, visit func(step index.Index)) {
	c.For(c.Int(loop.I32, 0), r.count, 1, func(step *loop.Value) { visit(c.stepAt(step)) })
}

func (f ringFeed) slot(step index.Index) slot {
	return f.keyRing.slot(f.Op(loop.Add, f.before, f.int32(step)))
}

func (f ringFeed) stage(step index.Index) index.Index {
	return index.Of(f.slot(step).stage.Value(f.Builder, loop.I64), f.stages)
}

func (f ringFeed) await(step index.Index) (finish func()) {
	f.slot(step).await()
	return func() {}
}

func (f ringFeed) release(step index.Index) {
	if len(f.perKey) > 0 { // which every lane has read
		f.syncWarp()
	}
	f.slot(step).release()
}

func (f ringFeed) releaseRows() { f.rowRing.slot(f.turn).release() }

// In a ping-pong, two warpgroups start their multiplies in turn, so that one's run while the other computes its terms.
// Each waits at a barrier of its own, which the other reaches when it has started its multiplies.

func (f ringFeed) giveFirstTurn() {
	if f.schedule.PingPong {
		f.If(f.Imm(loop.Eq, f.int32(f.thread.Div(f.Builder, groupThreads)), 1), func() { f.arriveAt(index.Const(firstFreeBarrier), f.threads) }, nil)
	}
}

func (f ringFeed) inTurn(start func()) {
	if !f.schedule.PingPong {
		start()
		return
	}
	group := f.thread.Div(f.Builder, groupThreads)
	f.syncAt(group.Plus(firstFreeBarrier), f.threads)
	start()
	f.arriveAt(group.Times(-1).Plus(firstFreeBarrier+1), f.threads)
}
