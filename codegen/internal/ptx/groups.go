package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// With groups of rows, each group has tiles of its own, from its first row on, and so have the rows that are in none. The grid
// has as many as any ends could need, and the spare ones do nothing. With groups of terms, a tile sums the k-tiles that
// hold its group. It fetches them whole, and clears the other groups' terms in shared memory.

// groupAlign is the multiple of rows at which a group's tiles may begin. Staged rows that run along m must stay aligned in memory.
func (mm *matMul) groupAlign() int {
	if mm.a.alongK {
		return 1
	}
	return minTile
}

// tilesDown counts the grid's rows of tiles.
func (mm *matMul) tilesDown(rows int) int {
	if mm.product.Grouped != ir.Rows {
		return index.CeilDiv(mm.m, rows)
	}
	const band = 8
	groups := mm.product.Args[2].Size()
	tiles := index.CeilDiv(mm.m+(groups+1)*(mm.groupAlign()-1)+groups*(rows-1), rows)
	return index.CeilDiv(tiles, min(band, tiles)) * min(band, tiles) // so that bands divide them
}

// hasEvenRows reports whether one stride leads from each row of the left operand to the next, so that a box may begin at any.
func (o *operand) hasEvenRows() bool {
	l := layoutOf(o.value)
	return l != nil && isEven(l.axes[0])
}

func isEven(modes []mode) bool {
	return len(modes) == 1 && (modes[0].of == nil || isEven(modes[0].of.modes))
}

// inEvenGroups is a product as the cost model should see it, if the groups are about equal. Those of rows seldom end with a tile.
func (mm *matMul) inEvenGroups(p target.Product) target.Product {
	switch mm.product.Grouped {
	case ir.Rows:
		p.Batch = mm.product.Args[2].Size()
		p.M = index.CeilDiv(p.M, p.Batch) + 1
	case ir.Depth:
		p.K = index.CeilDiv(p.K, p.Batch)
	}
	return p
}

// findGroup finds the tile's group, if the matmul has groups, and moves a tile of rows to where that group's are.
func (mm *matMul) findGroup() {
	switch mm.product.Grouped {
	case ir.Rows:
		mm.group, mm.a.first = mm.newGroupSearch().find(mm.a.first.Div(mm.Builder, mm.rows))
	case ir.Depth:
		mm.group = mm.TermsOf(mm.product, mm.item)
	}
}

// ownKTiles is [matMul.depth] for the tile's group.
func (mm *matMul) ownKTiles() (first index.Index, count *loop.Value) {
	all := mm.Index(mm.kTiles())
	if mm.product.Grouped == ir.Rows {
		return first, mm.Select(mm.group.Real, all, mm.Index(0))
	}
	from, to := mm.group.Chunks(mm.Builder, index.Const(0), mm.kTile, all)
	return index.Of(from, mm.kTiles()+1), mm.Op(loop.Sub, to, from)
}

// unlessSpare builds body for a tile that has any rows.
func (mm *matMul) unlessSpare(body func()) {
	if mm.product.Grouped == ir.Rows {
		mm.If(mm.Op(loop.Lt, mm.group.From, mm.group.To), body, nil)
	} else {
		body()
	}
}

// ifOwnRow builds body unless a row of the tile is another group's.
func (mm *matMul) ifOwnRow(row index.Index, body func()) {
	if mm.product.Grouped == ir.Rows {
		mm.If(mm.group.Has(mm.Builder, row), body, nil)
	} else {
		body()
	}
}

// ownStrip confines the top of a strip of fragments to the product. It also gives the condition, if any, that all its rows are the tile's to finish.
func (mm *matMul) ownStrip(top index.Index) (index.Index, *loop.Value) {
	if mm.product.Grouped != ir.Rows {
		strip, fits := top.Div(mm.Builder, fragmentRows).Confine(mm.Builder, mm.m/fragmentRows)
		return strip.Times(fragmentRows), fits
	}
	confined, _ := top.Confine(mm.Builder, mm.m-fragmentRows+1)
	return confined, mm.Op(loop.And, mm.group.Has(mm.Builder, top), mm.group.Has(mm.Builder, top.Plus(fragmentRows-1)))
}

// matrices counts those of the operand.
func (o *operand) matrices() int { return o.value.Shape[:o.value.Rank()-2].Size() }
