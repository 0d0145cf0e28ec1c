package ptx

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// A causal mask, padding, a sliding window, packed samples and a ragged last k-tile all come to the same thing:
// each row has a first key and a last. A tile sweeps only the k-tiles that some of its rows need, and masks only
// those that some of its rows do not need whole.

// keySpan is the keys from first to last.
type keySpan struct{ first, last *loop.Value }

func (c *chain) allKeys() keySpan { return keySpan{c.Int(loop.I32, 0), c.Int(loop.I32, int64(c.k-1))} }

// loadedBounds lists a sum's bounds, but for its triangle.
func loadedBounds(sum *ir.Value) []ir.Bound {
	if sum.Op != ir.OpMatMul && sum.Ignores() != ir.Whole {
		return sum.Bounds()[1:]
	}
	return sum.Bounds()
}

// spanOf is the keys that a sum takes in a row.
func (c *chain) spanOf(sum *ir.Value, row index.Index) keySpan {
	keys := c.allKeys()
	narrow := func(key *loop.Value, isLast bool) {
		if isLast { // not so far below zero that a difference could overflow
			keys.last = c.Min(keys.last, c.Max(key, c.Int(loop.I32, -1)))
		} else {
			keys.first = c.Max(keys.first, key)
		}
	}
	if triangle := sum.Ignores(); triangle != ir.Whole {
		narrow(c.int32(row), triangle == ir.LowerLeft)
	}
	position := c.item.Times(c.m).Add(row).Times(c.k).Unflatten(c.Builder, sum.Args[0].Shape)
	for _, bound := range loadedBounds(sum) {
		narrow(c.At(bound.Key, index.Flatten(position, bound.Key.Shape)), bound.IsLast)
	}
	return keys
}

func (c *chain) sumsShareBounds() bool {
	sums := c.sums()
	return !slices.ContainsFunc(sums, func(sum *ir.Value) bool {
		return sum.Ignores() != sums[0].Ignores() ||
			!slices.EqualFunc(loadedBounds(sum), loadedBounds(sums[0]), func(a, b ir.Bound) bool { return a.Key == b.Key && a.IsLast == b.IsLast })
	})
}

func (c *chain) loadsBounds() bool {
	return slices.ContainsFunc(c.sums(), func(sum *ir.Value) bool { return len(loadedBounds(sum)) > 0 })
}

func (c *chain) hasBounds() bool {
	return c.loadsBounds() || slices.ContainsFunc(c.sums(), func(sum *ir.Value) bool { return sum.Ignores() != ir.Whole })
}

// reach is the k-tiles that a tile of rows sweeps. There is at least one.
type reach struct {
	first index.Index
	count *loop.Value
	whole keySpan // the keys that every sum takes in every row
}

// findReach has each warp look at all the tile's rows, so that they agree with no barrier. A triangle's extremes are at its ends.
func (c *chain) findReach() reach {
	if !c.hasBounds() {
		return reach{count: c.int32(index.Const(c.kTiles())), whole: c.allKeys()}
	}
	rows, team := []index.Index{index.Const(0), index.Const(c.rows - 1)}, 1
	if c.loadsBounds() {
		rows, team = nil, min(c.rows, warpSize)
		for first := 0; first < c.rows; first += team {
			rows = append(rows, c.member(team).Plus(first))
		}
	}
	var firsts, lasts []*loop.Value
	for _, down := range rows {
		for _, sum := range c.sums() {
			keys := c.spanOf(sum, c.row(down))
			firsts, lasts = append(firsts, keys.first), append(lasts, keys.last)
		}
	}
	across := func(keys []*loop.Value, choose func(x, y *loop.Value) *loop.Value) *loop.Value {
		key := foldPairs(slices.Compact(keys), choose)
		if team > 1 {
			key = c.uniform(c.butterfly(element.Monoid{Combine: choose}, key, team))
		}
		return key
	}
	kTileOf := func(key *loop.Value) index.Index {
		return index.Of(c.Convert(key, loop.I64), c.k).Div(c.Builder, c.columns)
	}
	first := c.Min(across(slices.Clone(firsts), c.Min), c.allKeys().last)
	from, to := kTileOf(first), kTileOf(c.Max(across(slices.Clone(lasts), c.Max), first))
	return reach{from, c.int32(to.Add(from.Times(-1)).Plus(1)), keySpan{across(firsts, c.Max), across(lasts, c.Min)}}
}

func (c *chain) stepAt(counter *loop.Value) index.Index {
	return index.Of(c.Convert(counter, loop.I64), c.kTiles())
}

func (c *chain) kTileOf(r reach, step index.Index) index.Index {
	return index.Of(r.first.Add(step).Value(c.Builder, loop.I64), c.kTiles())
}

// foldPairs combines values in a balanced tree, whose steps do not wait for each other.
func foldPairs(values []*loop.Value, combine func(x, y *loop.Value) *loop.Value) *loop.Value {
	if len(values) == 1 {
		return values[0]
	}
	return combine(foldPairs(values[:len(values)/2], combine), foldPairs(values[len(values)/2:], combine))
}

// mask puts filler in place of those of a thread's terms that lie outside a sum's bounds. Most k-tiles branch past it.
func (s *scores) mask(terms []*loop.Value, sum *ir.Value, filler *loop.Value) []*loop.Value {
	if !s.hasBounds() && s.k%s.columns == 0 {
		return terms
	}
	var spans []keySpan
	for _, down := range s.ownRows {
		spans = append(spans, s.spanOf(sum, s.row(down)))
	}
	whole, all := s.reach.whole, s.allKeys()
	onEdge := s.Op(loop.Or, s.Op(loop.Lt, s.int32(s.first), whole.first), s.Op(loop.Lt, whole.last, s.int32(s.first.Plus(s.columns-1))))
	return s.Update(onEdge, terms, func() (masked []*loop.Value) {
		_, leftmost := s.shallow[0].position(0)
		from := func(key *loop.Value) *loop.Value { return s.Op(loop.Sub, key, s.int32(s.first.Add(leftmost))) }
		for i, term := range terms {
			_, across := s.shallow[0].position(i)
			keys, distance := spans[s.rowOf[i]], s.int32(across.Add(leftmost.Times(-1))) // which is a constant
			var inside []*loop.Value
			if keys.first != all.first {
				inside = append(inside, s.Op(loop.Le, from(keys.first), distance))
			}
			if keys.first == all.first || keys.last != all.last || s.k%s.columns != 0 {
				inside = append(inside, s.Op(loop.Le, distance, from(keys.last)))
			}
			masked = append(masked, s.Select(foldPairs(inside, func(x, y *loop.Value) *loop.Value { return s.Op(loop.And, x, y) }), term, filler))
		}
		return masked
	})
}
