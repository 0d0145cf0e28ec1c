package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// bounds finds the keys that each strip of a chain needs. A causal mask, padding, a sliding window and
// packed segments all come to the same thing: each row has a first key and a last.
type bounds struct {
	*chain
	sums  []*ir.Value
	spans *loop.Buffer // two for each strip of a block
}

// span is the keys in [from, to).
type span struct{ from, to *loop.Value }

func (c *chain) newBounds() bounds {
	b := bounds{chain: c, sums: slices.Clone(c.reductions), spans: c.Buffer(loop.Local, loop.I64, 4*c.blockStrips)}
	for _, p := range c.products {
		b.sums = append(b.sums, p.value)
	}
	return b
}

// masks reports whether a k-tile can have keys that a row must leave out.
func (b bounds) masks() bool {
	return b.k%b.tileRows != 0 || slices.ContainsFunc(b.sums, func(v *ir.Value) bool { return len(v.Bounds()) > 0 || v.Triangle != ir.Whole })
}

// assumeTrue makes every bound hold in the code that is built until the function that it returns is called.
func (b bounds) assumeTrue() (undo func()) {
	var all []ir.Bound
	for _, sum := range b.sums {
		all = append(all, sum.Bounds()...)
	}
	for _, bound := range all {
		b.Provide(bound.Select, func(at index.Index) *loop.Value { return b.At(bound.Select.Args[1], at) })
	}
	return func() {
		for _, bound := range all {
			b.Provide(bound.Select, nil)
		}
	}
}

// find records the keys that some row of a strip needs, which it returns, and those that all its rows do.
func (b bounds) find(s strip) span {
	nothing, everything := span{b.Int(loop.I32, int64(b.k)), b.Int(loop.I32, 0)}, span{b.Int(loop.I32, 0), b.Int(loop.I32, int64(b.k))}
	some, all := nothing, everything
	b.eachLanes(func(lane int) {
		for _, sum := range b.sums {
			own := b.ofRows(sum, s.item, b.rowsOf(s, lane), everything)
			some = span{b.Min(some.from, own.from), b.Max(some.to, own.to)}
			all = span{b.Max(all.from, own.from), b.Min(all.to, own.to)}
		}
	})
	some = span{b.across(some.from, b.Min), b.across(some.to, b.Max)}
	for i, v := range []*loop.Value{some.from, some.to, b.across(all.from, b.Max), b.across(all.to, b.Min)} {
		b.Store(b.spanAt(s, i), v)
	}
	return some
}

// of loads what find recorded.
func (b bounds) of(s strip) (some, all span) {
	load := func(i int) *loop.Value { return b.Load(b.spanAt(s, i), 1) }
	return span{load(0), load(1)}, span{load(2), load(3)}
}

func (b bounds) spanAt(s strip, i int) loop.Address {
	return s.inBlock.Times(4).Plus(i).In(b.Builder, b.spans)
}

// ofRows narrows a span to what one sum takes, for each of a vector of rows.
func (b bounds) ofRows(sum *ir.Value, item, rows index.Index, keys span) span {
	narrow := func(key *loop.Value, isLast bool) {
		if isLast {
			keys.to = b.Imm(loop.Add, b.Min(b.Imm(loop.Sub, keys.to, 1), key), 1)
		} else {
			keys.from = b.Max(keys.from, key)
		}
	}
	if sum.Triangle != ir.Whole {
		narrow(rows.Value(b.Builder, loop.I32), sum.Triangle == ir.LowerLeft)
	}
	position := item.Times(b.m).Add(rows).Times(b.k).Unflatten(b.Builder, sum.Args[0].Shape)
	for _, bound := range sum.Bounds() {
		narrow(b.At(bound.Key, index.Flatten(position, bound.Key.Shape)), bound.IsLast)
	}
	return keys
}

// across combines the lanes of v into an index.
func (k *kernel) across(v *loop.Value, combine func(x, y *loop.Value) *loop.Value) *loop.Value {
	for half := v.Lanes / 2; half > 0; half /= 2 {
		v = combine(k.Window(v, v, 0, half), k.Window(v, v, half, half))
	}
	return k.Convert(v, loop.I64)
}
