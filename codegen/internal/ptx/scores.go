package ptx

import (
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/element"
	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// scores is a thread's part of one k-tile of a chain's shallow products. All the products have one layout.
type scores struct {
	*chain
	first, stage index.Index
	sums         [][]*loop.Value // of each shallow product
	run          int             // how many consecutive sums are neighbours in a row
	allKept      bool            // none is in the triangle that the sums ignore
}

func (c *chain) newScores(kTile, stage index.Index, allKept bool) *scores {
	s := &scores{chain: c, first: kTile.Times(c.kTile), stage: stage, run: 1, allKept: allKept}
	if c.onTensorCores() {
		s.run = 2
	}
	for _, p := range c.shallow {
		sums, origin := p.zeros(), p.b.origin
		p.b.origin = origin.Add(stage.Times(p.kTiles() * p.b.pitch)) // X has only one stage
		for kTile := range p.kTiles() {
			sums = p.multiply(sums, index.Const(kTile), min(p.k-kTile*p.kTile, p.kTile))
		}
		s.sums, p.b.origin = append(s.sums, p.finish(sums, 0)), origin
	}
	return s
}

// each computes a function of the shallow products for each run, and says where in the tile that lies.
// Past the end of k the function is filler; past the end of m it repeats the edge.
func (s *scores) each(filler *loop.Value, compute func(at index.Index) *loop.Value, visit func(run *loop.Value, down, across index.Index)) {
	for i := 0; i < len(s.sums[0]); i += s.run {
		for n, p := range s.shallow {
			s.Provide(p.product, func(index.Index) *loop.Value { return s.Join(s.sums[n][i:][:s.run]...) })
		}
		down, across := s.shallow[0].position(i)
		row, _ := s.top.Add(down).Confine(s.Builder, s.m)
		column, inside := s.first.Add(across).Add(index.Lanes(s.Builder, s.run)).Confine(s.Builder, s.k)
		run := s.Splat(compute(s.item.Times(s.m).Add(row).Times(s.k).Add(column)), s.run)
		if inside != nil {
			run = s.Select(inside, run, filler)
		}
		visit(run, down, across)
	}
}

func (s *scores) addTerms(totals []*loop.Value) []*loop.Value {
	totals, rows := slices.Clone(totals), s.ownRows()
	for i, v := range s.reductions {
		m, x := s.Monoid(v), v.Args[0]
		if s.allKept {
			x = x.Args[1] // beneath the select that [ir.Value.Ignores] saw
		}
		s.each(m.Identity, func(at index.Index) *loop.Value { return s.At(x, at) }, func(terms *loop.Value, down, _ index.Index) {
			total := &totals[i*len(rows)+indexOf(rows, down)]
			*total = m.Combine(*total, s.foldLanes(m, terms))
		})
	}
	return totals
}

func (s *scores) addProducts(sums []*loop.Value) (next []*loop.Value) {
	for _, p := range s.products {
		p.a.held = nil
		s.each(s.Float(0), s.left(p.product), func(run *loop.Value, down, across index.Index) {
			if s.onTensorCores() {
				p.a.held = append(p.a.held, s.roundPair(run, p.a.dtype))
			} else {
				_, inPiece := across.DivMod(s.Builder, pieceFloats)
				s.Store(p.a.word(s.stage, down, across).Add(inPiece).In(s.Builder, s.shared), run)
			}
		})
	}
	if !s.onTensorCores() && len(s.products) > 0 {
		s.barrier()
	}
	for _, p := range s.products {
		own := sums[len(next):][:len(p.zeros())]
		next = append(next, p.finish(p.multiply(own, s.stage, min(s.k, s.kTile)), 0)...)
	}
	return next
}

// left computes A, but for a last cast from float32, which [kernel.roundPair] does for two elements at once.
func (s *scores) left(product *ir.Value) func(at index.Index) *loop.Value {
	unrounded := element.Unrounded(product)
	if s.allKept {
		unrounded.Triangle = ir.Whole
	}
	return func(at index.Index) *loop.Value { return s.OperandOf(unrounded, 0, at) }
}

// roundPair rounds two float32s to a type of 16 bits, in one word.
func (k *kernel) roundPair(pair *loop.Value, dtype ir.DType) *loop.Value {
	return k.asm(fmt.Sprintf("cvt.rn.%vx2.f32 $0, $1, $2;", dtype), 1, k.Lane(pair, 1), k.Lane(pair, 0))[0]
}

// quickExp takes two instructions, where the portable exp would take longer than all the multiplies beside it.
// Its relative error grows with |x|, so it suits weights, whose largest is at 0.
func (k *kernel) quickExp(x *loop.Value) *loop.Value {
	return k.Instruction("ex2.approx.ftz.f32 $0, $1;", "=f,f", loop.F32, k.Op(loop.Mul, x, k.Float(math.Log2E)))
}
