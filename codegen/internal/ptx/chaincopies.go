package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// copyFeed has all the block's threads fetch a few steps ahead, by cp.async or through registers.
// One barrier in each step says both that its stage is full, and that an earlier one is empty.
type copyFeed struct {
	*chain
	reach reach
	ahead int
}

func (c *chain) newCopyFeed(r reach) copyFeed {
	f := copyFeed{c, r, c.stages - 1}
	if c.lags() {
		f.ahead--
	}
	for _, p := range c.shallow {
		p.store(p.a.fetch(index.Const(0), index.Const(0), nil))
	}
	for step := range f.ahead {
		f.fetch(index.Const(step))()
	}
	return f
}

func (f copyFeed) stage(step index.Index) index.Index {
	_, stage := f.split(step, f.kTiles()+f.stages, f.stages)
	return stage
}

// fetch starts on a step's operands, if there is such a step. The function that it returns stores the values for each key.
func (f copyFeed) fetch(step index.Index) (store func()) {
	kTile, _ := f.reach.first.Add(step).Confine(f.Builder, f.kTiles())
	stage := f.stage(step)
	f.If(f.Op(loop.Lt, f.int32(step), f.reach.count), func() {
		for _, o := range f.streamed() {
			o.store(o.fetch(f.moveTo(o, kTile), stage, nil))
		}
	}, nil)
	f.commitCopies()
	return f.fetchKeys(kTile, stage)
}

func (f copyFeed) await(step index.Index) (finish func()) {
	if f.ahead == 0 {
		f.barrier()
		f.fetch(step)()
	}
	f.awaitCopies(max(f.ahead-1, 0))
	if f.usesWarpGroups() {
		f.showStores()
	}
	f.barrier()
	if f.ahead == 0 {
		return func() {}
	}
	return f.fetch(step.Plus(f.ahead))
}

func (copyFeed) inTurn(start func()) { start() }
func (copyFeed) release(index.Index) {}
func (copyFeed) releaseRows()        {}
