package ir

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
)

// verifyGradients proves that each gradient reaches the update summed exactly once over every mesh axis that holds
// copies of its parameter, and over no other. It applies to IR that is fused and has its update.
//
// Each store to an accumulator is expanded into terms. The axes over which some function sums what an accumulator
// held are deferred: between passes, it is not yet summed over those, and is summed over the rest. A function then does one
// of three things, and does it to every gradient:
//
//	accumulates  adds terms that are summed over the rest, as @backward.no_sync does
//	finishes     sums all that over the deferred axes too, as @backward and @reduce do
//	reopens      leaves each rank a share of a finished sum, as @reopen does
//
// So any number of passes that accumulate, and then a function that finishes, count each rank's part once.
func verifyGradients(m *Module) {
	if m.Mesh == nil {
		return
	}
	for i, part := range m.Parts() {
		if !slices.ContainsFunc(part.Funcs, isFusedUpdate) {
			continue
		}
		p := gradientProof{Module: part, mesh: m.Mesh, axes: m.Mesh.wideAxes(), byName: map[string]*gradient{}}
		if err := Try(func() { p.prove(m.Stages) }); err != nil && part != m {
			Fail("stage %d: %v", i, err)
		} else if err != nil {
			Fail("%v", err)
		}
	}
}

func isFusedUpdate(f *Func) bool {
	return f.Phase == Update && slices.ContainsFunc(f.Values, func(v *Value) bool { return v.Op == OpCall }) &&
		slices.ContainsFunc(f.Values, func(v *Value) bool { return v.Op == OpLoad && v.Global.Role == Grad })
}

type gradientProof struct {
	*Module
	mesh      *Mesh
	axes      []MeshAxis
	gradients []*gradient
	byName    map[string]*gradient
}

// gradient is what the proof knows of one trained parameter.
type gradient struct {
	*Global             // that the update reads
	accumulator *Global // that passes add to: the same, or a [Pending] one
	holders     []int   // the stages that have the parameter
	copies      axisSet // along which ranks hold the same part of it, and step together
	deferred    axisSet
	factor      float64 // that the deferred sum multiplies it by
}

// effect is what a function stores to accumulators.
type effect struct {
	*Func
	stores   map[*Global][]term
	reached  map[*Value]int // how many of a reduction's results are among those terms
	finishes bool
}

func (p *gradientProof) prove(stages []*Module) {
	p.findGradients(stages)
	var all, effects []effect
	for _, f := range p.Funcs {
		e := p.effectOf(f)
		if all = append(all, e); len(e.stores) > 0 && f.Phase != Update { // the optimizer only clears them
			effects = append(effects, e)
		}
	}
	for _, g := range p.gradients {
		for _, e := range effects {
			p.checkEffect(e, g)
		}
		if g.deferred != 0 || g.accumulator != g.Global {
			p.checkPaths(effects, g)
		}
	}
	for _, e := range all { // a sum behind any other op would escape the proof
		for i, v := range e.Values {
			if v.sumsGradients() && e.reached[v] < len(v.Args) {
				Fail("%s: not every result of this %v is added to the gradient of its parameter, among %s", describe(e.Func, i), v.Op, quoteAll(v.Params))
			}
		}
	}
}

func (p *gradientProof) findGradients(stages []*Module) {
	for _, grad := range p.WithRole(Grad) {
		param := p.Global(Param, grad.Name)
		if param == nil {
			Fail("%v has no parameter", grad)
		}
		g := &gradient{Global: grad, accumulator: cmp.Or(p.Global(Pending, grad.Name), grad)}
		for i, stage := range stages {
			if stage.Global(Param, grad.Name) != nil {
				g.holders = append(g.holders, i)
			}
		}
		for i, axis := range p.axes {
			if axis.Name != PipelineAxis || len(g.holders) > 1 {
				g.copies |= 1 << i
			}
		}
		for _, group := range param.Split {
			g.copies &^= p.axesOf(group)
		}
		if p.byName[grad.Name] = g; grad.Size() > 0 {
			p.gradients = append(p.gradients, g)
		}
	}
	for _, f := range p.Funcs { // ranks that mix their weights now and then, as SlowMo's nodes do, step apart in between
		for _, v := range f.Values {
			if v.Purpose == ForWeights && (v.Op == OpAllReduce || v.Op == OpShift) {
				for _, name := range v.Params {
					if g := p.byName[name]; g != nil {
						g.copies &^= p.axesOf(v.Group)
					}
				}
			}
		}
	}
}

func (p *gradientProof) axesOf(group string) (set axisSet) {
	g, _ := p.mesh.Group(group)
	for i, axis := range p.axes {
		if slices.Contains(g.Axes, axis.Name) {
			set |= 1 << i
		}
	}
	return set
}

// first names one axis of a set.
func (p *gradientProof) first(set axisSet) string {
	return p.axes[bits.TrailingZeros32(uint32(set))].Name
}

func (g *gradient) fail(f *Func, format string, args ...any) {
	Fail("%s: the gradient of %q "+format, append([]any{symbol(f.Name), g.Name}, args...)...)
}

// effectOf expands f's stores, and notes what they defer.
func (p *gradientProof) effectOf(f *Func) effect {
	e := effect{Func: f, stores: map[*Global][]term{}, reached: map[*Value]int{}}
	sums := expansion{map[site][]term{}, func(start *Value, i int, terms []term) []term {
		e.reached[start]++
		return p.reduce(f, start, i, terms)
	}}
	for _, v := range f.Values {
		if v.Op != OpStore || !v.Global.accumulatesGradient() || p.byName[v.Global.Name] == nil {
			continue
		}
		g, terms := p.byName[v.Global.Name], sums.terms(site{nil, v.Args[0]}.resolve())
		for _, t := range terms {
			if t.param != "" && t.param != g.Name {
				g.fail(f, "is given that of %q", t.param)
			}
			if t.held != nil && (t.summed != 0 || t.held != v.Global) {
				g.deferred, g.factor, e.finishes = g.deferred|t.summed, t.factor, true
			}
		}
		e.stores[v.Global] = terms
	}
	return e
}

// reduce sums some terms over the group of a collective, whose operand i they are.
func (p *gradientProof) reduce(f *Func, start *Value, i int, terms []term) []term {
	if start.Params == nil || p.byName[start.Params[i]] == nil {
		Fail("%s: %v of gradients must name a trained parameter for each operand", symbol(f.Name), start.Op)
	}
	g, over := p.byName[start.Params[i]], p.axesOf(start.Group)
	if stray := over &^ g.copies; stray != 0 {
		g.fail(f, "is summed over axis %q, along which the ranks hold different weights", p.first(stray))
	}
	if stages := p.mesh.StagesOf(start.Group); len(stages) > 1 && !slices.Equal(stages, g.holders) {
		g.fail(f, "is summed over stages %v of axis %q, and stages %v hold the parameter", stages, PipelineAxis, g.holders)
	}
	if terms = slices.Clone(terms); len(terms) == 0 { // another stage's part, or another entry point's, need not be zero
		terms = slices.Clone(computed)
	}
	for j := range terms {
		t := &terms[j]
		if t.param != "" && t.param != g.Name {
			g.fail(f, "is given that of %q", t.param)
		}
		if twice := t.summed & over; twice != 0 {
			g.fail(f, "is summed twice over axis %q", p.first(twice))
		}
		if t.param, t.summed = g.Name, t.summed|over; start.Op == OpReduceScatter {
			t.scattered |= over
		}
	}
	return terms
}

func (e effect) reopens() bool { return !e.finishes && e.Phase != Backward }

// checkEffect holds a function to what it does to the other gradients.
func (p *gradientProof) checkEffect(e effect, g *gradient) {
	if e.reopens() {
		return
	}
	if g.accumulator != g.Global || !e.finishes {
		p.checkStore(e, g, g.accumulator, g.copies&^g.deferred)
	}
	if e.finishes {
		p.checkStore(e, g, g.Global, g.copies)
	}
}

// checkStore wants a function to leave, in a global, what the accumulator held and any new terms, all summed over the same axes.
func (p *gradientProof) checkStore(e effect, g *gradient, to *Global, want axisSet) {
	terms, stored := e.stores[to]
	if !stored {
		terms = []term{{held: to}}
	}
	carried := 0
	for _, t := range terms {
		summed, scattered := t.summed, t.scattered
		if t.held != nil {
			summed, scattered = summed|g.copies&^g.deferred, scattered|p.axesOf(t.held.Group)
			if carried++; t.held != g.accumulator && stored {
				g.fail(e.Func, "is added to %v, which already counts what %v holds", t.held, g.accumulator)
			}
		}
		switch shards := p.axesOf(to.Group); {
		case want&^summed != 0:
			g.fail(e.Func, "is never summed over axis %q", p.first(want&^summed))
		case summed != want:
			g.fail(e.Func, "is summed twice over axis %q: here, and again when the step ends", p.first(summed&^want))
		case scattered != shards:
			g.fail(e.Func, "is not scattered along axis %q as %v is", p.first(scattered^shards), to)
		}
	}
	if carried != 1 {
		g.fail(e.Func, "counts its earlier passes %d times", carried)
	}
}

// checkPaths wants a way to finish a deferred gradient after any pass, and a way to go on from there.
func (p *gradientProof) checkPaths(effects []effect, g *gradient) {
	axis := p.first(cmp.Or(g.deferred, 1))
	alone := func(e effect) bool { return e.finishes && e.Phase != Backward }
	for _, e := range effects {
		last := func(other effect) bool { return other.finishes && other.Phase == Backward && other.Entry == e.Entry }
		switch inPlace := g.accumulator == g.Global; {
		case e.Phase == Backward && !e.finishes:
			if !slices.ContainsFunc(effects, alone) || p.Schedules == nil && !slices.ContainsFunc(effects, last) {
				g.fail(e.Func, "is never summed over axis %q", axis)
			}
		case e.Phase == Backward && inPlace && p.Schedules != nil:
			g.fail(e.Func, "is summed twice over axis %q, if a schedule runs this pass twice", axis)
		case e.finishes && inPlace && !slices.ContainsFunc(effects, effect.reopens):
			g.fail(e.Func, "is summed twice over axis %q if another pass follows, since nothing reopens it", axis)
		case e.reopens() && inPlace && !p.sharesOut(e, g):
			g.fail(e.Func, "is summed twice over axis %q if another pass follows, since the ranks' shares do not add up to it", axis)
		}
	}
}

// sharesOut reports whether a function undoes a gradient's deferred sum, as far as constants tell.
func (p *gradientProof) sharesOut(e effect, g *gradient) bool {
	terms, stored := e.stores[g.Global]
	if len(terms) != 1 {
		return stored && len(terms) == 0 && len(g.holders) > 1 // another stage may keep it all
	}
	total := terms[0].factor * g.factor
	for i, axis := range p.axes {
		if axis.Name == PipelineAxis {
			axis.Size = len(g.holders)
		}
		if g.deferred&(1<<i) != 0 {
			total *= float64(axis.Size)
		}
	}
	return terms[0].held == g.Global && (math.IsNaN(total) || math.Abs(total-1) < 1e-5)
}
