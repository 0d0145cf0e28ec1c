package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A grouped matmul launches a block for each tile of its result, as any other does. With groups of rows, a tile on an edge
// between groups is computed for each of them in turn, and each finishes its own rows. With groups of terms, a block
// sums the k-tiles that hold its group, and fetches the other terms in them as zeros.

// eachGroup builds the block's work for each group that it has a part in, or just once if the matmul has no groups.
func (mm *matMul) eachGroup(build func()) {
	switch mm.product.Grouped {
	case ir.Rows:
		top := mm.a.first.Value(mm.Builder, loop.I64)
		bottom := mm.Imm(loop.Add, top, int64(mm.rows))
		if mm.Func.Ragged {
			bottom = mm.Max(top, mm.Min(bottom, mm.InUse(mm.m)))
		}
		mm.EachGroupOfRows(mm.product, top, bottom, func(g element.Group) {
			mm.group = g
			build()
			mm.barrier() // the next group's stages lie over these sums
		})
	case ir.Depth:
		mm.group = mm.TermsOf(mm.product, mm.item)
		build()
	default:
		build()
	}
}

// ownKTiles is [matMul.depth] for the current group.
func (mm *matMul) ownKTiles() (first index.Index, count *loop.Value) {
	all := mm.Index(mm.kTiles())
	if mm.product.Grouped == ir.Rows {
		return first, mm.Select(mm.group.Real, all, mm.Index(0))
	}
	from, to := mm.group.Chunks(mm.Builder, index.Const(0), mm.kTile, all)
	return index.Of(from, mm.kTiles()+1), mm.Op(loop.Sub, to, from)
}

// ifOwnRow builds body unless a row of the tile is another group's.
func (mm *matMul) ifOwnRow(row index.Index, body func()) {
	if mm.product.Grouped == ir.Rows {
		mm.If(mm.group.Has(mm.Builder, row), body, nil)
	} else {
		body()
	}
}

// matrices counts those of the operand.
func (o *operand) matrices() int { return o.value.Shape[:o.value.Rank()-2].Size() }
