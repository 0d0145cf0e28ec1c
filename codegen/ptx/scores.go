package ptx

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
)

// scores is a thread's part of one slab of a chain's shallow products. They all lie alike.
type scores struct {
	*chain
	first, stage index.Index
	sums         [][]*loop.Value // of each shallow product
	run          int             // how many that follow each other are neighbours in a row
}

func (c *chain) newScores(slab, stage index.Index) *scores {
	s := &scores{chain: c, first: slab.Times(c.slab), stage: stage, run: 1}
	if c.onTensorCores() {
		s.run = 2
	}
	for _, p := range c.shallow {
		sums, origin := p.zeros(), p.b.origin
		p.b.origin = origin.Add(stage.Times(p.slabs() * p.b.pitch)) // X has only one stage
		for slab := range p.slabs() {
			sums = p.multiply(sums, index.Const(slab), min(p.k-slab*p.slab, p.slab))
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
		down, across := s.shallow[0].place(i)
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
		m, term := s.Monoid(v), func(at index.Index) *loop.Value { return s.At(v.Args[0], at) }
		s.each(m.Identity, term, func(terms *loop.Value, down, _ index.Index) {
			total := &totals[i*len(rows)+indexOf(rows, down)]
			*total = m.Combine(*total, s.foldLanes(m, terms))
		})
	}
	return totals
}

func (s *scores) addProducts(sums []*loop.Value) (next []*loop.Value) {
	for _, p := range s.products {
		left := func(at index.Index) *loop.Value { return s.Bits(s.OperandOf(p.product, 0, at), p.a.dtype) }
		if s.onTensorCores() {
			s.each(s.Int(loop.I16, 0), left, func(pair *loop.Value, _, _ index.Index) { p.a.held = append(p.a.held, s.Pack(pair)) })
			continue
		}
		s.each(s.Float(0), left, func(element *loop.Value, down, across index.Index) {
			_, inPiece := across.DivMod(s.Builder, pieceFloats)
			s.Store(p.a.word(s.stage, down, across).Add(inPiece).In(s.Builder, s.shared), element)
		})
	}
	if !s.onTensorCores() && len(s.products) > 0 {
		s.barrier()
	}
	for _, p := range s.products {
		own := sums[len(next):][:len(p.zeros())]
		next = append(next, p.finish(p.multiply(own, s.stage, min(s.k, s.slab)), 0)...)
	}
	return next
}

// quickExp takes two instructions, where the portable exp would take longer than all the multiplies beside it.
// Its relative error grows with |x|, so it suits weights, whose largest is at 0.
func (k *kernel) quickExp(x *loop.Value) *loop.Value {
	return k.Instruction("ex2.approx.ftz.f32 $0, $1;", "=f,f", loop.F32, k.Op(loop.Mul, x, k.Float(math.Log2E)))
}
