package cpu

import (
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// scores is the work of a chain on one strip and one k-tile.
type scores struct {
	*chain
	strip
	first    index.Index // the k-tile's first key
	from, to *loop.Value // the tiles of keys that the strip needs, counted from there
}

// sweep adds a k-tile to a strip's sums and totals.
func (c *chain) sweep(in strip, kTile index.Index) {
	s := scores{chain: c, strip: in, first: kTile.Times(c.kTile)}
	some, all := c.bounds.of(in)
	first, tile := s.first.Value(c.Builder, loop.I64), int64(c.tileRows)
	inside := func(key *loop.Value) *loop.Value {
		return c.Min(c.Max(c.Op(loop.Sub, key, first), c.Index(0)), c.Index(c.kTile))
	}
	s.from = c.Imm(loop.DivUnsigned, inside(some.from), tile)
	s.to = c.Imm(loop.DivUnsigned, c.Imm(loop.Add, inside(some.to), tile-1), tile)
	c.If(c.Op(loop.Lt, s.from, s.to), func() {
		for _, p := range c.shallow {
			s.multiplyShallow(p)
		}
		s.packBiases(kTile)
		unmasked := c.Op(loop.And, c.Op(loop.Le, all.from, first), c.Op(loop.Le, c.Imm(loop.Add, first, int64(c.kTile)), all.to))
		if c.bounds.masks() {
			c.If(unmasked, func() { s.weigh(false) }, func() { s.weigh(true) })
		} else {
			s.weigh(false)
		}
		for _, p := range c.products {
			s.multiplyWeights(p)
		}
	}, nil)
}

// scoreAt locates a key's scores, or a word of weights, from some lane on.
func (s scores) scoreAt(buffer *loop.Buffer, key index.Index, lane int) loop.Address {
	return key.Times(s.stripRows).Plus(lane).In(s.Builder, buffer)
}

func (s scores) multiplyShallow(p *link) {
	s.For(s.from, s.to, 1, func(counter *loop.Value) {
		i, words := index.Of(counter, s.kTile/s.tileRows), p.keys.words()
		t := tile{rows: s.tileRows, columns: s.stripRows, left: p.keys.inPanel(i), right: p.rows.inPanel(s.inBlock),
			sums: func(key, lane int) loop.Address { return s.scoreAt(p.sums, i.Times(s.tileRows).Plus(key), lane) }}
		s.prefetchItem(p, i)
		step := max(p.keys.unit, 4)
		sums := index.Fold(s.Builder, words/step, s.cores.open(t), func(i index.Index, sums []*loop.Value) []*loop.Value {
			return s.cores.multiply(t, sums, i.Times(step), step)
		})
		s.cores.close(t, s.cores.multiply(t, sums, index.Const(words-words%step), words%step))
	})
}

func (s scores) multiplyWeights(p *link) {
	step := p.keys.unit
	from, to := s.Imm(loop.Mul, s.from, int64(step)), s.Imm(loop.Mul, s.to, int64(step))
	index.Each(s.Builder, index.CeilDiv(s.n, s.tileRows), func(j index.Index) {
		t := tile{rows: s.tileRows, columns: s.stripRows, left: p.keys.inPanel(j), adds: s.Int(loop.I1, 1),
			right: func(lane int, word index.Index) loop.Address { return s.scoreAt(p.weights, word, lane) },
			sums: func(column, lane int) loop.Address {
				return s.sumAt(p, s.strip, j.Times(s.tileRows).Plus(column), index.Const(lane))
			}}
		s.cores.close(t, sweep(s.Builder, s.cores, t, s.cores.open(t), from, to, step, p.keys.depth))
	})
}

// weigh computes the terms of the reductions and each A from the scores. Unless masked, every row's bounds hold every key.
func (s scores) weigh(masked bool) {
	if !masked {
		defer s.bounds.assumeTrue()()
	}
	var greatest []*loop.Value
	if s.running >= 0 {
		greatest = s.raiseMax(masked)
	}
	var totals []*loop.Value
	for _, v := range s.reductions {
		totals = append(totals, slices.Repeat([]*loop.Value{s.Splat(s.Monoid(v).Identity, s.lanes)}, s.stripRows/s.lanes)...)
	}
	totals = s.eachStep(masked, totals, func(sites []site, totals []*loop.Value) {
		for i := 0; s.running >= 0 && i < len(sites); i++ {
			sites[i].known[s.reductions[s.running]] = greatest[sites[i].lane/s.lanes]
		}
		s.exponentiate(sites)
		for pair := range slices.Chunk(sites, 2) {
			s.weighPair(pair, masked, totals)
		}
	})
	for i, v := range s.reductions {
		s.eachLanes(func(lane int) {
			address := s.totalAt(i, s.strip, index.Const(lane))
			s.Store(address, s.Monoid(v).Combine(s.Load(address, s.lanes), totals[(i*s.stripRows+lane)/s.lanes]))
		})
	}
}

// eachStep loops over the keys that the strip needs, a few at a time. The body updates the values that the loop carries.
func (s scores) eachStep(masked bool, first []*loop.Value, body func(sites []site, carried []*loop.Value)) []*loop.Value {
	step := 2 // keys, which is a word of bfloat16s
	if s.tileRows%4 == 0 && s.cpu.Registers*s.lanes >= 16*s.stripRows {
		step = 4
	}
	steps := int64(s.tileRows / step)
	return s.Fold(s.Imm(loop.Mul, s.from, steps), s.Imm(loop.Mul, s.to, steps), 1, first, func(i *loop.Value, carried []*loop.Value) []*loop.Value {
		carried = slices.Clone(carried)
		body(s.sites(index.Of(i, s.kTile/step).Times(step), step, masked), carried)
		return carried
	})
}

// site is one key, for one vector of a strip's rows.
type site struct {
	inTile, at index.Index // the key in its k-tile, and the flat index of the scores
	lane       int
	exists     *loop.Value // the condition that the key is within k, or nil if it must be
	known      map[*ir.Value]*loop.Value
}

// sites covers n keys from one on. Each two in the list are neighbouring keys for the same rows.
func (s scores) sites(first index.Index, n int, masked bool) (sites []site) {
	s.eachLanes(func(lane int) {
		for i := range n {
			at := site{inTile: first.Plus(i), lane: lane, known: map[*ir.Value]*loop.Value{}}
			key := s.first.Add(at.inTile)
			if masked && s.k%s.tileRows != 0 {
				key, at.exists = key.Confine(s.Builder, s.k)
			} else {
				key = index.Of(key.Value(s.Builder, loop.I64), s.k)
			}
			at.at = s.item.Times(s.m).Add(s.rowsOf(s.strip, lane)).Times(s.k).Add(key)
			sites = append(sites, at)
		}
	})
	return sites
}

// enter provides what is known at a site, for the code that is built next.
func (s scores) enter(at site) {
	for _, p := range s.shallow {
		s.Provide(p.value, func(index.Index) *loop.Value { return s.Load(s.scoreAt(p.sums, at.inTile, at.lane), s.lanes) })
	}
	for _, o := range s.biases {
		s.Provide(o.value, func(index.Index) *loop.Value {
			return s.Load(o.packedAt(index.Const(0), index.Const(at.lane), at.inTile), s.lanes)
		})
	}
	for v, known := range at.known {
		s.Provide(v, func(index.Index) *loop.Value { return known })
	}
}

// orElse is v at a site whose key exists, and filler at any other.
func (s scores) orElse(at site, v, filler *loop.Value) *loop.Value {
	if at.exists != nil {
		v = s.Select(at.exists, v, filler)
	}
	return s.Splat(v, s.lanes)
}

// exponentiate computes each exp for all the sites as one wide vector. Its steps then alternate among them, and hide each other's latency.
func (s scores) exponentiate(sites []site) {
	transients := s.Func.Transients()
	for _, v := range s.Func.Values {
		if v.Op != ir.OpExp || v.DType != ir.F32 || transients[v] == nil {
			continue
		}
		var args []*loop.Value
		for _, at := range sites {
			s.enter(at)
			args = append(args, s.Splat(s.At(v.Args[0], at.at), s.lanes))
		}
		all := element.QuickExp(s.Builder, s.Join(args...))
		for i, at := range sites {
			at.known[v] = s.Window(all, all, i*s.lanes, s.lanes)
		}
	}
}

// weighPair does two neighbouring keys, for one vector of rows.
func (s scores) weighPair(pair []site, masked bool, totals []*loop.Value) {
	weights := map[*link][]*loop.Value{}
	for _, at := range pair {
		s.enter(at)
		for i, v := range s.reductions {
			if m, total := s.Monoid(v), &totals[(i*s.stripRows+at.lane)/s.lanes]; i != s.running {
				*total = m.Combine(*total, s.orElse(at, s.At(v.Args[0], at.at), m.Identity))
			}
		}
		for _, p := range s.products {
			weights[p] = append(weights[p], s.orElse(at, s.OperandOf(s.asWeighed(p.value, masked), 0, at.at), s.Float(0)))
		}
	}
	word, lane := pair[0].inTile.Div(s.Builder, s.perWord), pair[0].lane
	for _, p := range s.products {
		switch even, odd := weights[p][0], weights[p][1]; {
		case s.perWord == 1:
			s.Store(s.scoreAt(p.weights, word, lane), even)
			s.Store(s.scoreAt(p.weights, word.Plus(1), lane), odd)
		case s.roundsPairs():
			s.Store(s.scoreAt(p.weights, word, lane), s.roundPair(even, odd))
		default:
			s.Store(s.scoreAt(p.weights, word, lane), s.pair(even, odd))
		}
	}
}

// asWeighed is a product without what [scores.weighPair] need not compute of its left operand.
func (s scores) asWeighed(product *ir.Value, masked bool) *ir.Value {
	weighed := *product
	if s.roundsPairs() {
		weighed = *element.Unrounded(product)
	}
	if !masked {
		weighed.Triangle = ir.Whole
	}
	return &weighed
}

func (s scores) roundsPairs() bool { return s.cpu.DotsBF16 && s.dtype == ir.BF16 }

// roundPair makes words of two vectors of float32s. It flushes subnormals, as the multiply that takes the words would.
func (k *kernel) roundPair(even, odd *loop.Value) *loop.Value {
	halves := k.CallFor(loop.Type{Kind: loop.I16, Lanes: 2 * k.lanes}, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", odd, even)
	interleaved := make([]int, 2*k.lanes)
	for i := range interleaved {
		interleaved[i] = i%2*k.lanes + i/2
	}
	return k.Bitcast(k.Shuffle(halves, halves, interleaved), loop.I32)
}
