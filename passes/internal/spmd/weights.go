package spmd

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This file finds tensor parallelism. Its annotation is on the operand that a layer sums over, or on the classes of a loss.
// Spread backwards, that reaches the layers whose outputs are to be split, through whatever lies between.
//
//	matmul(gelu(matmul(x, w1)), w2)  →  w1 by column, w2 by row, and a partial sum

// region is the ops that one annotation reaches.
type region struct {
	*plan
	added   map[*ir.Value]form
	claimed map[string]layout
	pieces  map[*ir.Value]layout // of slices that wait for the others of their operand
	saved   float64              // elements of weights that a rank no longer holds
	paired  bool                 // it reaches a layer whose outputs it splits
	depth   int                  // the most weights for each output of such a layer
}

// grow spreads one op's form backwards, as far as the rules allow.
func (p *plan) grow(seed *ir.Value, f form) *region {
	r := &region{plan: p, added: map[*ir.Value]form{}, claimed: map[string]layout{}, pieces: map[*ir.Value]layout{}}
	r.add(seed, f)
	return r
}

func (r *region) add(v *ir.Value, f form) {
	r.added[v] = f
	for i, x := range v.Operands() {
		if l := f.operands[i]; l.isSplit() && !r.isFree(x) {
			if multiplies(v) && f.result.isSplit() && !r.isActivation(x) {
				r.paired, r.depth = true, max(r.depth, x.Size()/x.Dim(l.axis))
			}
			r.spread(x, l)
		}
	}
}

func (r *region) spread(v *ir.Value, l layout) {
	if _, reached := r.added[v]; reached {
		return
	} else if earlier, planned := r.forms[v]; planned {
		r.paired = r.paired || r.isActivation(v) && earlier.result.is(l)
		return
	}
	switch f, ok := follow(v, theResult, l); {
	case loadsWeight(v):
		r.claim(v.Global, l)
	case ok && !routes(v):
		r.add(v, f)
	case v.Op == ir.OpSlice:
		x, siblings := v.Args[0], r.users[v.Args[0]]
		r.pieces[v] = l
		if joined, ok := joinSlices(x, siblings, r.pieces, r.ranks()); ok {
			for _, piece := range siblings {
				r.add(piece, form{[]layout{joined}, r.pieces[piece]})
			}
		}
	}
}

// claim splits a parameter, unless it is split another way already, or its storage cannot be cut there.
func (r *region) claim(g *ir.Global, l layout) {
	cutsBlock := func(width int) bool { return width*g.Shape[l.axis+1:].Size()%g.DType.Block() != 0 }
	earlier, split := r.weights[g.Name]
	if split && !earlier.is(l) || r.claimed[g.Name].isSplit() || slices.ContainsFunc(l.Widths, cutsBlock) || g.Members != nil && l.axis == 0 {
		return
	}
	r.claimed[g.Name] = l
	r.saved += float64(g.Size()) * (1 - l.share(r.ranks()))
}

// leaks reports whether the seed needs some value of the region by way of an op outside it. So it is when the region has run
// along a residual stream, which every block would then have to gather.
func (r *region) leaks(seed *ir.Value) bool {
	first := seed.Position()
	for v := range r.added {
		if r.isActivation(v) {
			first = min(first, v.Position())
		}
	}
	needed := map[*ir.Value]bool{seed: true}
	for _, v := range slices.Backward(r.f.Values[first : seed.Position()+1]) {
		for _, x := range v.Operands() {
			_, inside := r.added[v]
			if _, from := r.added[x]; needed[v] && !inside && from && r.isActivation(x) {
				return true
			}
			needed[x] = needed[x] || needed[v]
		}
	}
	return false
}

func (r *region) adopt() {
	maps.Copy(r.forms, r.added)
	maps.Copy(r.weights, r.claimed)
}

func multiplies(v *ir.Value) bool { return v.Op == ir.OpMatMul || v.Op == ir.OpConv }

// splitVocabularies splits the classes of each loss, and the rows of each table that the data looks up, if they outnumber a row's elements.
func (p *plan) splitVocabularies() {
	for _, v := range p.f.Values {
		if v.Op != ir.OpCrossEntropy || v.Args[0].Dim(-1) < p.ranks() {
			continue
		}
		logits := v.Args[0]
		classes := logits.Dim(-1)
		r := p.grow(v, form{operands: []layout{along(logits.Rank()-1, classes, classes, p.ranks()), whole}})
		if r.paired && r.depth < classes && !r.leaks(v) {
			r.adopt()
		}
	}
	for _, v := range p.f.Values {
		if _, planned := p.forms[v]; planned || v.Op != ir.OpGather || p.origins[v.Args[0]] != fromWeights || p.origins[v.Args[1]]&fromData == 0 {
			continue
		}
		rows := v.Args[0].Dim(0)
		if rows < p.ranks() || rows <= v.Args[0].Shape[1:].Size() {
			continue
		}
		if f, ok := follow(v, 0, along(0, rows, rows, p.ranks())); ok {
			p.grow(v, f).adopt()
		}
	}
}

// splitLayerPairs takes each layer in turn as the second of a pair, the deepest sums first. It tries every size of unit, so heads
// and groups of heads need no finding: a unit that cuts through one is stopped by the reshape that makes them.
func (p *plan) splitLayerPairs() {
	const lowRank = 8 // an adapter's rank is no axis to split
	type candidate struct {
		layer          *ir.Value
		at, axis, size int
	}
	var candidates []candidate
	for _, v := range p.f.Values {
		for at := 0; multiplies(v) && at < 2; at++ {
			axis := slices.Index(v.Factors().Operands[at], ir.Factor(v.Rank()))
			if x, w := v.Args[at], v.Args[1-at]; axis >= 0 && p.isActivation(x) && p.origins[w] == fromWeights && x.Size()*lowRank > v.Size() {
				candidates = append(candidates, candidate{v, at, axis, x.Dim(axis)})
			}
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return b.size - a.size })
	for _, c := range candidates {
		if _, planned := p.forms[c.layer]; planned {
			continue
		}
		var best *region
		for _, l := range layoutsAlong(c.axis, c.size, p.ranks()) {
			f, _ := follow(c.layer, c.at, l)
			if r := p.grow(c.layer, f); r.paired && (best == nil || r.saved > best.saved) && !r.leaks(c.layer) {
				best = r
			}
		}
		if best != nil {
			best.adopt()
		}
	}
}

// layoutsAlong lists the different ways to deal out an axis in equal units, from the coarsest.
func layoutsAlong(axis, n, ranks int) (layouts []layout) {
	for units := 2; units <= n; units++ {
		if n%units == 0 && (units == ranks || units%ranks != 0) {
			layouts = append(layouts, along(axis, n, units, ranks))
		}
	}
	return layouts
}
