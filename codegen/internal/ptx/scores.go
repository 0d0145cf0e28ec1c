package ptx

import (
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/codegen/internal/index"
	"github.com/dscc-dev/dscc/codegen/internal/loop"
	"github.com/dscc-dev/dscc/ir"
)

// scores is a thread's part of one k-tile of a chain's shallow products. All the products have one layout.
type scores struct {
	*sweep
	first, stage index.Index
	weights      []*loop.Value // of the softmax
}

// each computes a function for all the thread's scores, a few neighbours at a time.
// Past the end of m or k, what it loads repeats the edge.
func (s *scores) each(compute func(i, lanes int, at index.Index) *loop.Value) (elements []*loop.Value) {
	lanes := 1
	if s.onTensorCores() {
		lanes = 2
	}
	for i := 0; i < len(s.rowOf); i += lanes {
		down, across := s.shallow[0].position(i)
		column, _ := s.first.Add(across).Add(index.Lanes(s.Builder, lanes)).Confine(s.Builder, s.k)
		build := func() {
			s.provide(i, lanes, across)
			run := s.Splat(compute(i, lanes, s.item.Times(s.m).Add(s.row(down)).Times(s.k).Add(column)), lanes)
			for lane := range lanes {
				elements = append(elements, s.Lane(run, lane))
			}
		}
		if s.greatest != nil { // what follows from it holds only for this k-tile
			s.Assuming(s.greatest, s.totals[s.greatest][s.rowOf[i]], build)
		} else {
			build()
		}
	}
	return elements
}

// provide gives the formulas what is in registers and in shared memory, for some scores from the ith on.
func (s *scores) provide(i, lanes int, across index.Index) {
	for _, p := range s.shallow {
		s.Provide(p.product, func(index.Index) *loop.Value { return s.Join(s.result(p)[i:][:lanes]...) })
	}
	for _, v := range s.perKey {
		s.Provide(v.staged, func(index.Index) *loop.Value { return s.readKeys(v, s.stage, across, lanes) })
	}
	for _, v := range s.exps {
		s.Provide(v, func(at index.Index) *loop.Value { return s.quickExp(s.At(v.Args[0], at)) })
	}
	if s.softmax != nil {
		s.Provide(s.softmax.weights, func(index.Index) *loop.Value { return s.Join(s.weights[i:][:lanes]...) })
	}
}

func (s *scores) elementsOf(v *ir.Value) []*loop.Value {
	return s.each(func(_, _ int, at index.Index) *loop.Value { return s.At(v, at) })
}

// termsOf is what the k-tile adds to a sum, or for a product, its A.
func (s *scores) termsOf(sum *ir.Value) []*loop.Value {
	terms, identity := s.elementsOf(s.terms[sum]), s.Float(0)
	if s.softmax != nil {
		return terms
	} else if sum.Op != ir.OpMatMul {
		identity = s.Monoid(sum).Identity
	}
	return s.mask(terms, sum, identity)
}

// foldRows combines the terms of each of the thread's rows.
func (s *scores) foldRows(reduction *ir.Value, terms []*loop.Value) (folded []*loop.Value) {
	rows := make([][]*loop.Value, len(s.ownRows))
	for i, term := range terms {
		rows[s.rowOf[i]] = append(rows[s.rowOf[i]], term)
	}
	for _, row := range rows {
		folded = append(folded, foldPairs(row, s.Monoid(reduction).Combine))
	}
	return folded
}

// weigh computes the softmax, and adds the k-tile to the totals.
func (s *scores) weigh() {
	if s.softmax != nil {
		s.exponentiate(s.softmax)
	} else if s.greatest != nil {
		s.raiseMax(s.termsOf(s.greatest), 1)
	}
	for _, v := range s.reductions {
		if v == s.greatest {
			continue
		}
		for row, part := range s.foldRows(v, s.termsOf(v)) {
			s.totals[v][row] = s.Monoid(v).Combine(s.shrunk(v, s.totals[v][row], row), part)
		}
	}
}

func (s *scores) exponentiate(m *softmax) {
	logits := s.mask(s.elementsOf(m.logits), s.sums()[0], s.Float(math.Inf(-1)))
	if s.greatest != nil {
		s.raiseMax(logits, m.scale)
	}
	shape := s.shallow[0].product.Shape
	s.weights = s.each(func(i, lanes int, at index.Index) *loop.Value {
		x := s.Join(logits[i:][:lanes]...)
		if m.offset == nil {
			return s.quickExp(s.Op(loop.Sub, x, s.Stretched(m.shift, shape, at)))
		}
		return s.Exp2(s.MulAdd(x, s.Float(m.scale*math.Log2E), s.Stretched(m.offset, shape, at)))
	})
}

// raiseMax takes some multiple of the terms into the running maximum. This is the online softmax: all the threads
// of a row agree on its greatest term so far, and whenever that rises, they shrink what they have summed.
func (s *scores) raiseMax(terms []*loop.Value, scale float64) {
	m, greatest := s.Monoid(s.greatest), s.totals[s.greatest]
	finite := func(x *loop.Value) *loop.Value { return m.Combine(x, s.Float(-math.MaxFloat32)) }
	for row, own := range s.foldRows(s.greatest, terms) {
		before := greatest[row]
		greatest[row] = m.Combine(before, s.Op(loop.Mul, s.butterfly(m, own, s.rowTeam()), s.Float(scale)))
		s.factors[row] = s.quickExp(s.Op(loop.Sub, finite(before), finite(greatest[row])))
	}
}

// shrunk is an element of a sum, in one of the thread's rows, as it would be had the maximum always been what it now is.
func (w *sweep) shrunk(sum *ir.Value, element *loop.Value, row int) *loop.Value {
	if !w.shrinks[sum] {
		return element
	}
	return w.Op(loop.Mul, element, w.factors[row])
}

// hand makes some terms a product's A, and shrinks its sums to match.
func (w *sweep) hand(p *matMul, terms []*loop.Value) {
	sums := w.result(p)
	_, rowOf := p.ownRows()
	for i, sum := range sums {
		sums[i] = w.shrunk(p.product, sum, rowOf[i])
	}
	if w.onTensorCores() {
		p.a.held, w.isFenced = nil, false
		for pair := range slices.Chunk(terms, 2) {
			p.a.held = append(p.a.held, w.roundPair(pair[0], pair[1], p.a.dtype))
		}
		return
	}
	for i, term := range terms {
		down, across := w.shallow[0].position(i)
		_, inPiece := across.DivMod(w.Builder, pieceFloats)
		w.Store(p.a.word(index.Const(0), down, across).Add(inPiece).In(w.Builder, w.shared), term)
	}
	w.barrier()
}

// roundPair rounds two float32s to a type of 16 bits, in one word.
func (k *kernel) roundPair(low, high *loop.Value, dtype ir.DType) *loop.Value {
	return k.asm(fmt.Sprintf("cvt.rn.%vx2.f32 $0, $1, $2;", dtype), 1, high, low)[0]
}

// quickExp takes two instructions, where the portable exp would take longer than all the multiplies beside it.
// Its relative error grows with |x|, so it suits weights, whose largest is at 0.
func (k *kernel) quickExp(x *loop.Value) *loop.Value {
	return k.Exp2(k.Op(loop.Mul, x, k.Float(math.Log2E)))
}
