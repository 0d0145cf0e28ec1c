package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// sumOperand adds up the columns of a staged k-tile while tensor cores multiply it, if the kernel yields such sums. So the
// gradient of a layer's weight gives that of its bias too. The tiles that stage the same columns take the k-tiles in turn.
func (mm *matMul) sumOperand(kTile, stage index.Index) {
	sum, side := mm.Func.OperandSum()
	if sum == nil {
		return
	}
	o, other := [2]*operand{mm.a, mm.b}[side], [2]*operand{mm.b, mm.a}[side]
	_, whose := kTile.DivMod(mm.Builder, index.CeilDiv(other.extent, other.tile))
	mm.If(mm.Op(loop.Eq, mm.int32(whose.Times(other.tile)), mm.int32(other.first)), func() {
		mm.below(mm.item.Times(mm.kTiles()).Add(kTile), sum.Dim(0), func(run index.Index) {
			mm.eachShared(o.tile, func(x index.Index) {
				mm.below(o.first.Add(x), o.extent, func(column index.Index) {
					total := o.reduceStaged(sum, stage, x)
					mm.Provide(sum, func(index.Index) *loop.Value { return total })
					mm.Results(sum.Size(), run.Times(o.extent).Add(column))()
				})
			})
		})
		if mm.schedule.Persistent { // TMA must not refill the stage before these loads, and one lane releases it for its warp
			mm.showStores()
		}
		if mm.usesWarpGroups() {
			mm.syncWarp()
		}
	}, nil)
}

// reduceStaged combines one x of a k-tile in the order of k, as a map would.
func (o *operand) reduceStaged(sum *ir.Value, stage, x index.Index) *loop.Value {
	const inFlight, perWord = 16, 2
	m := o.Monoid(sum)
	return index.Fold(o.Builder, ir.OperandRun/inFlight, []*loop.Value{m.Identity}, func(i index.Index, totals []*loop.Value) []*loop.Value {
		total := totals[0]
		for j := range inFlight {
			k := i.Times(inFlight).Plus(j)
			along := x
			if o.alongK {
				along = k
			}
			_, inPiece := along.DivMod(o.Builder, o.perPiece())
			word, half := inPiece.DivMod(o.Builder, perWord)
			pair := o.Bitcast(o.Load(o.word(stage, x, k).Add(word).In(o.Builder, o.shared), 1), loop.I32)
			bits := o.Convert(o.Op(loop.ShiftRight, pair, o.int32(half.Times(o.dtype.Bits()))), loop.I16)
			total = m.Combine(total, o.FromBits(bits, o.dtype))
		}
		return []*loop.Value{total}
	})[0]
}
