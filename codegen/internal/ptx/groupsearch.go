package ptx

import (
	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// groupSearch finds which rows of which group a tile has, by walking past the groups whose tiles all come before it.
// Where there are many, each lane of the warp first counts the tiles of a few, and only the right few are walked.
type groupSearch struct {
	*matMul
	groups int
	bottom *loop.Value // of the rows in use
}

// bookmark is a place between two groups.
type bookmark struct{ groups, rows, tiles *loop.Value } // that come before it

// walkedGroups is the most that cost less to walk than the warp's shuffles do.
const walkedGroups = 16

func (mm *matMul) newGroupSearch() groupSearch {
	bottom := mm.Index(mm.m)
	if mm.Func.Ragged {
		bottom = mm.InUse(mm.m)
	}
	return groupSearch{mm, mm.product.Args[2].Size(), mm.Convert(bottom, loop.I32)}
}

// find gives the group of a row of the grid, and its top. Past the last tile, the group is empty and not real. Whole warps must call it.
func (s groupSearch) find(number index.Index) (g element.Group, top index.Index) {
	tile, zero := s.int32(number), s.Int(loop.I32, 0)
	start, count := bookmark{zero, zero, zero}, s.groups
	if count > walkedGroups {
		count = index.CeilDiv(count, warpSize)
		start = s.nearest(tile, count)
	}
	_, found := s.walk(start, count, tile)
	to, _, isReal := s.next(found)
	g.Index, _ = s.asGroup(found.groups).Confine(s.Builder, s.groups)
	to = s.Select(isReal, to, s.bottom)
	row := s.Op(loop.Add, s.aligned(found.rows), s.Imm(loop.Mul, s.Op(loop.Sub, tile, found.tiles), int64(s.rows)))
	g.Real, g.From, g.To = isReal, s.Convert(s.Min(s.Max(found.rows, row), to), loop.I64), s.Convert(to, loop.I64)

	units := index.CeilDiv(s.m, s.groupAlign())
	unit := s.Min(s.Imm(loop.DivUnsigned, row, int64(s.groupAlign())), s.Int(loop.I32, int64(units-1)))
	return g, index.Of(s.Convert(unit, loop.I64), units).Times(s.groupAlign())
}

func (s groupSearch) aligned(row *loop.Value) *loop.Value {
	return s.Imm(loop.And, row, int64(-s.groupAlign()))
}

// asGroup is a count of groups, which the last lanes' walks may take past the real ones.
func (s groupSearch) asGroup(n *loop.Value) index.Index {
	return index.Of(s.Convert(n, loop.I64), s.groups+warpSize+1)
}

// next says where the group after a bookmark ends, how many tiles it has, and whether there is one.
func (s groupSearch) next(b bookmark) (to, tiles, exists *loop.Value) {
	group, exists := s.asGroup(b.groups).Confine(s.Builder, s.groups)
	to = s.Min(s.Max(s.At(s.product.Args[2], group), b.rows), s.bottom)
	tiles = s.Imm(loop.DivUnsigned, s.Imm(loop.Add, s.Op(loop.Sub, to, s.aligned(b.rows)), int64(s.rows-1)), int64(s.rows))
	return to, s.Select(exists, tiles, s.Int(loop.I32, 0)), exists
}

// walk passes some groups. It returns where it ends, and the last bookmark on its way that is not beyond a tile.
func (s groupSearch) walk(start bookmark, count int, tile *loop.Value) (end, found bookmark) {
	first := []*loop.Value{start.rows, start.tiles, start.groups, start.rows, start.tiles}
	last := index.Fold(s.Builder, count, first, func(i index.Index, carried []*loop.Value) []*loop.Value {
		passed := s.Op(loop.Add, start.groups, s.int32(i))
		to, tiles, _ := s.next(bookmark{passed, carried[0], carried[1]})
		tiles = s.Op(loop.Add, carried[1], tiles)
		next := []*loop.Value{to, tiles}
		for n, v := range []*loop.Value{s.Imm(loop.Add, passed, 1), to, tiles} {
			next = append(next, s.Select(s.Op(loop.Le, tiles, tile), v, carried[2+n]))
		}
		return next
	})
	return bookmark{s.Imm(loop.Add, start.groups, int64(count)), last[0], last[1]}, bookmark{last[2], last[3], last[4]}
}

// nearest gives each lane some groups, and finds the last lane's first bookmark that is not beyond a tile.
func (s groupSearch) nearest(tile *loop.Value, each int) bookmark {
	zero := s.Int(loop.I32, 0)
	most := element.Monoid{Identity: zero, Combine: s.Max}
	own := bookmark{s.int32(s.member(warpSize).Times(each)), zero, zero}
	end, _ := s.walk(own, each, tile)
	own.rows, _ = s.scanLanes(most, end.rows) // an end that falls counts as the greatest before it
	end, _ = s.walk(own, each, tile)
	own.tiles, _ = s.scanLanes(s.counting(), end.tiles)
	last := func(v *loop.Value) *loop.Value { // all three rise from lane to lane
		return s.butterfly(most, s.Select(s.Op(loop.Le, own.tiles, tile), v, zero), warpSize)
	}
	return bookmark{last(own.groups), last(own.rows), last(own.tiles)}
}
