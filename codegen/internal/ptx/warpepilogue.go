package ptx

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// warpEpilogue finishes a tile that tensor cores have summed. Each warp passes its own sums through a little shared memory,
// one patch at a time, and so waits for no other. One loop holds the only copy of the ops, and its accesses are wide
// and cover whole cache lines.
type warpEpilogue struct {
	*matMul
	from    tensorCores
	staging *loop.Buffer
	origin  index.Index // of this warp's patch in it
}

// newWarpEpilogue takes room for a patch of each warp's.
func (mm *matMul) newWarpEpilogue(from tensorCores, staging *loop.Buffer) warpEpilogue {
	return warpEpilogue{mm, from, staging, mm.thread.Div(mm.Builder, warpSize).Times(patchSums)}
}

const (
	patchColumns = 64
	patchSums    = fragmentRows * patchColumns
	patchShare   = patchSums / warpSize // a thread's

	cacheLine = 128

	// loadRegisters is how many a thread can spare, beside its sums, for what it has loaded and not yet stored.
	loadRegisters = 64
)

// sumAt is where some neighbouring sums of the patch are staged, within one piece. The pieces of a row are swizzled, so that
// neither the four rows of fragments that half a warp stores, nor every other piece of a row, share a bank.
func (e warpEpilogue) sumAt(row, column index.Index) loop.Address {
	piece, within := column.DivMod(e.Builder, pieceFloats)
	_, phase := row.DivMod(e.Builder, swizzleRows/2)
	swizzled := e.Op(loop.Xor, e.int32(piece), e.int32(phase.Times(2).Add(piece.Div(e.Builder, swizzleRows))))
	piece = index.Of(e.Convert(swizzled, loop.I64), patchColumns/pieceFloats)
	return e.origin.Add(row.Times(patchColumns)).Add(piece.Times(pieceFloats)).Add(within).In(e.Builder, e.staging)
}

func (e warpEpilogue) run(sums []*loop.Value) {
	patches := slices.Collect(slices.Chunk(sums, patchShare))
	index.Each(e.Builder, len(patches), func(patch index.Index) {
		if len(patches) > 1 || e.schedule.Persistent { // the patch before must have been read
			e.syncWarp()
		}
		e.stage(patches, patch)
		e.syncWarp()
		top, left := e.from.patchCorner(patch)
		e.finishPatch(e.a.first.Add(top), e.b.first.Add(left))
	})
}

// stage stores one of some patches. Registers have no index, so it branches to the stores of each.
func (e warpEpilogue) stage(patches [][]*loop.Value, chosen index.Index) {
	if half := len(patches) / 2; half > 0 {
		e.If(e.Imm(loop.Lt, e.int32(chosen), int64(half)),
			func() { e.stage(patches[:half], chosen) },
			func() { e.stage(patches[half:], chosen.Plus(-half)) })
		return
	}
	for i := 0; i < patchShare; i += 2 {
		e.Store(e.sumAt(e.positionInStrip(i)), e.Join(patches[0][i:i+2]...))
	}
}

// finishPatch runs the ops on the staged patch. Only one that crosses the product's edge checks each vector.
func (e warpEpilogue) finishPatch(top, left index.Index) {
	lanes := e.schedule.Lanes
	atEdge := func() {
		if e.m%fragmentRows == 0 && e.n%patchColumns == 0 && e.product.Grouped != ir.Rows {
			return // the patch is wholly outside
		}
		index.Each(e.Builder, patchShare/lanes, func(i index.Index) {
			down, across := e.vectorInPatch(i)
			e.below(top.Add(down), e.m, func(row index.Index) {
				e.below(left.Div(e.Builder, lanes).Add(across), e.n/lanes, func(column index.Index) {
					e.ifOwnRow(row, func() { e.compute(i, row, column)() })
				})
			})
		})
	}
	if e.m < fragmentRows || e.n < patchColumns {
		atEdge()
		return
	}
	strip, rowsFit := e.ownStrip(top)
	square, columnsFit := left.Div(e.Builder, patchColumns).Confine(e.Builder, e.n/patchColumns)
	whole := func() {
		// No load may follow a store that could alias it, so a batch of vectors is computed before any is stored. Their loads then overlap.
		batch := e.batchOfVectors()
		index.Each(e.Builder, patchShare/lanes/batch, func(turn index.Index) {
			var stores []func()
			for j := range batch {
				i := turn.Times(batch).Plus(j)
				down, across := e.vectorInPatch(i)
				stores = append(stores, e.compute(i, strip.Add(down), square.Times(patchColumns/lanes).Add(across)))
			}
			for _, store := range stores {
				store()
			}
		})
	}
	if rowsFit == nil && columnsFit == nil {
		whole()
	} else {
		e.If(e.Op(loop.And, cmp.Or(rowsFit, columnsFit), cmp.Or(columnsFit, rowsFit)), whole, atEdge)
	}
}

// vectorInPatch says where a thread's ith vector lies. Columns are counted in vectors.
func (e warpEpilogue) vectorInPatch(i index.Index) (row, column index.Index) {
	return i.Times(warpSize).Add(e.member(warpSize)).DivMod(e.Builder, patchColumns/e.schedule.Lanes)
}

// compute finds the results for a thread's ith vector, which lies at a row and a vector of the product, and returns what stores them.
func (e warpEpilogue) compute(i, row, column index.Index) (store func()) {
	lanes := e.schedule.Lanes
	down, across := e.vectorInPatch(i)
	var pieces []*loop.Value
	for first := 0; first < lanes; first += pieceFloats {
		pieces = append(pieces, e.Load(e.sumAt(down, across.Times(lanes).Plus(first)), min(lanes, pieceFloats)))
	}
	e.Provide(e.product, func(index.Index) *loop.Value { return e.Join(pieces...) })
	return e.Results(e.Func.Domain.Size(), e.item.Times(e.m).Add(row).Times(e.n).Add(e.vector(column, lanes)))
}

// batchOfVectors is how many of a thread's vectors can be in flight at once.
func (e warpEpilogue) batchOfVectors() int {
	const addressRegisters, shortEpilogue = 2, 16
	lanes := e.schedule.Lanes
	instructions, bytes := e.epilogueCost()
	registers := max(lanes*bytes/4, 2*addressRegisters)
	if instructions > shortEpilogue { // each element has temporaries too
		registers += 2 * lanes
	}
	batch := patchShare / lanes
	for batch > 1 && batch*registers > loadRegisters-e.lentRegisters() {
		batch /= 2
	}
	return batch
}

// prefetch asks the second-level cache for what the tile's epilogue will read of any tensor as large as the product, such as a residual.
func (e warpEpilogue) prefetch() {
	const step = cacheLine / 4
	for first := 0; first < e.rows*e.columns/step; first += e.threads {
		down, across := e.distribute(first, e.columns/step)
		row, _ := e.a.first.Add(down).Confine(e.Builder, e.m)
		column, _ := e.b.first.Add(across.Times(step)).Confine(e.Builder, e.n)
		for _, a := range e.Touches(e.item.Times(e.m).Add(row).Times(e.n).Add(column)) {
			if a.Buffer.Space == loop.Argument && a.Buffer.Length >= e.m*e.n && a.Base.InScope() {
				offset := e.Imm(loop.Mul, e.Imm(loop.Add, a.Base, int64(a.Offset)), int64(a.Buffer.Kind.Bits()/8))
				e.asm("prefetch.global.L2 [$0];", 0, e.Op(loop.Add, e.Start(a.Buffer), offset))
			}
		}
	}
}

// epilogueCost estimates the instructions, and counts the bytes of global memory, that finishing one element takes.
func (mm *matMul) epilogueCost() (instructions, bytes int) {
	const longInstructions = 12
	inStep := element.InStep(mm.Func)
	for _, v := range mm.Func.Values {
		switch {
		case !inStep[v]:
		case element.IsLong(v.Op):
			instructions += longInstructions
		case v.Op.Class() == ir.Elementwise:
			instructions++
		case v.Op == ir.OpArg:
			bytes += v.DType.Size()
		}
	}
	for _, r := range mm.Func.Results {
		if r.Size() == mm.product.Size() {
			bytes += r.DType.Size()
		}
	}
	return instructions, bytes
}
