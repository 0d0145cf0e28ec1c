package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// A block computes one tile of C[m,n] = A[m,k]·B[k,n], through a ring of stages in shared memory:
//
//	start fetching the first few k-tiles
//	for each k-tile
//	  wait until it has arrived
//	  start fetching a later k-tile, to the stage that has just become free
//	  add its product to the sums, in registers
//	pass the sums through shared memory, and run the epilogue along the rows
//
// Fetching computes the operands, and the epilogue the results, whichever cores multiply in between.
// Where TMA can do the fetching, the block may be [persistent] instead.
type matMul struct {
	*kernel
	tiling
	cores
	product        *ir.Value
	batch, m, n, k int

	item   index.Index   // of the batch
	group  element.Group // that code is being built for
	a, b   *operand
	kTile  int // elements of k
	shared *loop.Buffer

	isFenced bool // its next wgmma comes straight after another's, whose fence serves for both
}

// tiling is the part of the schedule that one product follows.
type tiling struct{ rows, columns, stages int }

// cores is a way to multiply staged k-tiles.
type cores interface {
	// multiply adds the product of the k-tiles in a stage to a thread's sums. Past some depth the k-tiles are zero.
	multiply(sums []*loop.Value, stage index.Index, depth int) []*loop.Value
	// finish waits for all but the latest few multiplies.
	finish(sums []*loop.Value, latest int) []*loop.Value
	// position says where in the tile a thread's ith sum belongs.
	position(i int) (row, column index.Index)
}

// tensorCores give each warp its sums in patches of 16 × 64.
type tensorCores interface {
	cores
	// patchCorner says where in the tile one of this warp's patches begins.
	patchCorner(patch index.Index) (row, column index.Index)
}

// immediate is embedded by the cores whose multiplies are synchronous.
type immediate struct{}

func (immediate) finish(sums []*loop.Value, _ int) []*loop.Value { return sums }

// sumPadding keeps the rows of finished sums out of each other's banks.
const sumPadding = 8

func (k *kernel) matMulNest() {
	if t := k.thinMatMul(); t != nil {
		t.nest()
		return
	}
	mm, s := k.loneMatMul(), k.schedule
	mm.setTile(s)
	if s.Persistent {
		mm.persistentNest()
		return
	}
	mm.launch(mm.grid().Size())
	mm.findTile(mm.block)
	stages := mm.stages * mm.stageBytes() / 4
	if mm.a.dtype == ir.F32 {
		mm.shared = k.Buffer(loop.Local, loop.F32, max(stages, mm.rows*(mm.columns+sumPadding)))
		mm.cores = scalarCores{matMul: mm, across: 16}
		mm.unlessSpare(func() { mm.blockEpilogue(mm.sum()) })
		return
	}
	mm.shared = k.Buffer(loop.Local, loop.F32, max(stages, s.Warps*patchSums))
	var multiplier tensorCores = groupCores{mm}
	if !mm.usesWarpGroups() {
		multiplier = warpCores{matMul: mm, height: warpHeight(s), width: patchColumns}
	}
	mm.cores = multiplier
	mm.unlessSpare(func() {
		epilogue := mm.newWarpEpilogue(multiplier, mm.shared)
		epilogue.prefetch()
		epilogue.run(mm.sum())
	})
}

// setTile gives a lone product its tile, and lays both operands in each stage.
func (mm *matMul) setTile(s program.KernelSchedule) {
	mm.tiling = tiling{s.TileRows, s.TileColumns, s.Stages}
	mm.a.tile, mm.b.tile = mm.rows, mm.columns
	mm.a.pitch, mm.b.pitch, mm.b.origin = mm.rows+mm.columns, mm.rows+mm.columns, index.Const(mm.rows)
}

// loneMatMul is the product of a matmul kernel, whose operands are staged the way that they lie in memory.
func (k *kernel) loneMatMul() *matMul {
	mm := k.newMatMul(k.Anchor())
	mm.a.followMemory()
	mm.b.followMemory()
	return mm
}

func (k *kernel) newMatMul(product *ir.Value) *matMul {
	mm := &matMul{kernel: k, product: product, m: product.Dim(-2), n: product.Dim(-1), k: product.Args[0].Dim(-1)}
	mm.batch = product.Size() / (mm.m * mm.n)
	mm.a, mm.b = mm.newOperand(0, mm.m), mm.newOperand(1, mm.n)
	mm.kTile = rowBytes / mm.a.dtype.Size()
	return mm
}

func (mm *matMul) kTiles() int          { return index.CeilDiv(mm.k, mm.kTile) }
func (mm *matMul) isFP8() bool          { return mm.a.dtype.IsFP8() }
func (mm *matMul) stageBytes() int      { return (mm.rows + mm.columns) * rowBytes }
func (mm *matMul) onlyCopies() bool     { return mm.a.copied && mm.b.copied }
func (mm *matMul) usesWarpGroups() bool { return mm.HasWarpGroups && mm.a.dtype != ir.F32 }

// zeros is a thread's sums before any multiply.
func (mm *matMul) zeros() []*loop.Value {
	return slices.Repeat([]*loop.Value{mm.Float(0)}, mm.rows*mm.columns/mm.threads)
}

// grid numbers the tiles down a band of a few rows of them before it goes across,
// so that the blocks that run together share their operands in the second-level cache.
func (mm *matMul) grid() ir.Shape {
	down, band := mm.tilesDown(mm.rows), mm.schedule.BlockRows/mm.rows
	return ir.Shape{mm.batch, down / band, index.CeilDiv(mm.n, mm.columns), band}
}

// findTile makes a tile of the grid the one that code is built for.
func (mm *matMul) findTile(number index.Index) {
	grid := mm.grid()
	at := mm.unflatten(number, grid)
	mm.item, mm.a.first, mm.b.first = at[0], at[1].Times(grid[3]).Add(at[3]).Times(mm.rows), at[2].Times(mm.columns)
	mm.findGroup()
}

// depth is the k-tiles that the tile must sum: all of them, unless a triangle is zero or there are groups or a limit. The count may be negative.
func (mm *matMul) depth() (first index.Index, count *loop.Value) {
	if mm.product.Grouped != "" {
		return mm.ownKTiles()
	} else if mm.product.Limited != ir.Unlimited {
		return first, mm.kTilesWithinLimit()
	}
	all, bottom := mm.Index(mm.kTiles()), mm.a.first.Plus(mm.rows-1)
	switch mm.product.Triangle {
	case ir.LowerResult:
		return first, mm.Select(mm.Op(loop.Le, mm.int32(mm.b.first), mm.int32(bottom)), all, mm.Index(0))
	case ir.LowerLeft:
		return first, mm.Min(all, bottom.Div(mm.Builder, mm.kTile).Plus(1).Value(mm.Builder, loop.I64))
	case ir.UpperLeft:
		first = mm.a.first.Div(mm.Builder, mm.kTile)
		return first, mm.Op(loop.Sub, all, first.Value(mm.Builder, loop.I64))
	}
	return first, all
}

// lag is how many multiplies are still running when the next begins. Each holds a stage.
func (mm *matMul) lag() int {
	if mm.usesWarpGroups() && !mm.isFP8() {
		return 1
	}
	return 0
}

// sum runs the pipeline.
func (mm *matMul) sum() []*loop.Value {
	lag := mm.lag()
	ahead, refills := mm.stages, mm.kTiles() > mm.stages
	if refills {
		ahead = mm.stages - 1 - lag
	}
	first, count := mm.depth()
	stageOf := func(i index.Index) index.Index { _, stage := i.DivMod(mm.Builder, mm.stages); return stage }
	fetch := func(i index.Index, blocks []*loop.Value) (finish func()) {
		kTile := mm.kTileAt(first.Add(i))
		wanted := mm.Op(loop.Lt, mm.int32(i), mm.Convert(count, loop.I32))
		pieces := slices.Concat(mm.a.fetch(kTile, stageOf(i), wanted), mm.b.fetch(kTile, stageOf(i), wanted))
		mm.unpackBlocks(kTile, stageOf(i), blocks)
		return func() { mm.store(pieces) }
	}

	index.Each(mm.Builder, ahead, func(i index.Index) { fetch(i, mm.readBlocks(first.Add(i)))(); mm.commitCopies() })
	n, carried := len(mm.zeros()), append(mm.zeros(), mm.readBlocks(first.Plus(ahead))...) // NF4 is read a turn before it is unpacked
	sums := mm.Fold(mm.Index(0), count, 1, carried, func(counter *loop.Value, carried []*loop.Value) []*loop.Value {
		i, store, sums, blocks := index.Of(counter, mm.kTiles()), func() {}, carried[:n], carried[n:]
		mm.awaitCopies(ahead - 1)
		if mm.usesWarpGroups() {
			mm.showStores()
		}
		mm.barrier()
		mm.clearOtherTerms(first.Add(i), stageOf(i))
		if refills {
			store = fetch(i.Plus(ahead), blocks)
			blocks = mm.readBlocks(first.Add(i).Plus(ahead + 1))
		}
		mm.commitCopies()
		meanwhile := func() { store(); mm.sumOperand(first.Add(i), stageOf(i)) }
		return slices.Concat(mm.addKTile(sums, stageOf(i), meanwhile, func() {}), blocks)
	})[:n]
	if lag > 0 {
		sums = mm.finish(sums, 0)
	}
	mm.awaitCopies(0)
	mm.barrier()
	return sums
}

// addKTile adds the product of a stage to the sums. It builds meanwhile once the multiply has begun, and then
// finished once all but the latest [matMul.lag] multiplies have ended.
func (mm *matMul) addKTile(sums []*loop.Value, stage index.Index, meanwhile, finished func()) []*loop.Value {
	depth := min(mm.k, mm.kTile)
	if !mm.isFP8() {
		sums = mm.multiply(sums, stage, depth)
		meanwhile()
		sums = mm.finish(sums, mm.lag())
		finished()
		return sums
	}
	// Tensor cores keep fewer bits of a sum of 8-bit products than a float32 has, so each k-tile starts from zero.
	partial := mm.multiply(mm.zeros(), stage, depth)
	meanwhile()
	partial = mm.finish(partial, 0)
	finished()
	for i, sum := range sums {
		partial[i] = mm.Op(loop.Add, sum, partial[i])
	}
	return partial
}

// blockEpilogue is for float32, whose threads have sums from all over the tile. It lays them over the stages.
// One loop then holds the only copy of the ops, and its accesses are wide.
func (mm *matMul) blockEpilogue(sums []*loop.Value) {
	sumAt := func(row, column index.Index) loop.Address {
		return row.Times(mm.columns+sumPadding).Add(column).In(mm.Builder, mm.shared)
	}
	for i, sum := range sums {
		mm.Store(sumAt(mm.position(i)), sum)
	}
	mm.barrier()
	lanes := mm.schedule.Lanes
	index.Each(mm.Builder, len(sums)/lanes, func(turn index.Index) {
		down, across := turn.Times(mm.threads).Add(mm.thread).DivMod(mm.Builder, mm.columns/lanes)
		mm.below(mm.a.first.Add(down), mm.m, func(row index.Index) {
			mm.below(mm.b.first.Div(mm.Builder, lanes).Add(across), mm.n/lanes, func(column index.Index) {
				sum := mm.Load(sumAt(down, across.Times(lanes)), lanes)
				mm.Provide(mm.product, func(index.Index) *loop.Value { return sum })
				mm.ifOwnRow(row, func() { mm.Point(mm.item.Times(mm.m).Add(row).Times(mm.n).Add(mm.vector(column, lanes))) })
			})
		})
	})
}
