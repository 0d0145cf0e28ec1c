package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// differentiate appends the backward pass to @model: each trained parameter's Grad gains the
// gradient of the objective. Cotangents are added in float32 or wider, in the reverse order of their
// uses, and each use of a tied parameter goes to the accumulator on its own.
//
//	store objective, f(load param w)  →  store grad w, add(load grad w, ∂f/∂w)
func differentiate(c *compilation) {
	var tapes []*tape
	for _, view := range c.entries() {
		tapes = append(tapes, backpropagate(view))
	}
	if !c.staged() { // otherwise the cut has seen to it
		c.freezeUnused(func(p *ir.Global) bool {
			return slices.ContainsFunc(tapes, func(t *tape) bool { return t.sums[p] != nil })
		})
	}
	for _, t := range tapes {
		t.storeGradients()
	}
}

func backpropagate(c *compilation) *tape {
	b := c.extend(ir.Model)
	b.Func.Expand(c.Module, func(v *ir.Value) bool { return gradientOf(v) == nil && v.Op != ir.OpDetach })
	goal := c.Global(ir.Control, objective)
	if goal == nil && !c.staged() {
		ir.Fail("there is no control @%s to differentiate", objective)
	}
	forward := slices.Clone(b.Func.Values)
	t := &tape{Builder: b, c: c, gradType: c.Strategy.GradType, active: map[*ir.Value]bool{}, owner: map[*ir.Value]*ir.Global{},
		cotangents: map[*ir.Value]*ir.Value{}, sums: map[*ir.Global]*ir.Value{}}
	t.findActive(forward)
	if goal != nil && writtenBy(b.Func)[goal] { // of a stage's chunks, only the last has it
		loss := c.takeStore(b.Func, goal)
		t.contribute(loss, b.Full(loss.Type, 1))
	}
	for _, v := range forward {
		if v.Op == ir.OpStore && t.handedBack(v) != nil {
			t.contribute(v.Args[0], b.Load(t.handedBack(v)))
		}
	}
	for _, v := range slices.Backward(forward) {
		t.propagate(v)
	}
	b.Scope = ""
	t.handBack(forward)
	return t
}

// storeGradients puts each store right after its sum, so that whatever later passes put before it runs as soon as the gradient is whole.
func (t *tape) storeGradients() {
	stores := map[*ir.Value]*ir.Value{}
	for _, p := range t.Module.WithRole(ir.Param) {
		if !p.Frozen && t.sums[p] == nil { // another stage or entry point has a gradient for it, which must be reduced
			t.sums[p] = t.accumulator(p)
		}
		if sum := t.sums[p]; sum != nil {
			stores[sum] = &ir.Value{Op: ir.OpStore, Args: []*ir.Value{sum}, Attrs: ir.Attrs{Global: t.Module.Global(ir.Grad, p.Name)}}
		}
	}
	values := make([]*ir.Value, 0, len(t.Func.Values)+len(stores))
	for _, v := range t.Func.Values {
		if values = append(values, v); stores[v] != nil {
			values = append(values, stores[v])
		}
	}
	t.Func.Values = values
	t.Func.Prune()
}

// freezeUnused freezes the parameters that have no gradient, and says so.
func (c *compilation) freezeUnused(hasGradient func(p *ir.Global) bool) {
	var unused []string
	params := c.WithRole(ir.Param)
	if !slices.ContainsFunc(params, hasGradient) && !c.Inference {
		refuse("no parameter that is trained reaches the loss; freeze fewer, or export the model with its parameters")
	}
	for _, p := range params {
		if !p.Frozen && !hasGradient(p) {
			p.Frozen, unused = true, append(unused, p.Name)
		}
	}
	if len(unused) > 0 {
		c.warn("no gradient reaches %s, so training leaves them as they are", show.Names(unused))
	}
}

type tape struct {
	*ir.Builder
	c          *compilation
	gradType   ir.DType
	active     map[*ir.Value]bool       // the floats that depend on a trained parameter
	owner      map[*ir.Value]*ir.Global // the trained parameter that a load reads
	cotangents map[*ir.Value]*ir.Value
	sums       map[*ir.Global]*ir.Value // each parameter's accumulator so far
}

func (t *tape) findActive(forward []*ir.Value) {
	for _, v := range forward {
		if v.Op == ir.OpLoad && (v.Global.Role == ir.Param || v.Global.Role == ir.Working) {
			if p := t.Module.Global(ir.Param, v.Global.Name); !p.Frozen {
				t.owner[v], t.active[v] = p, true
			}
		} else if t.handedBack(v) != nil {
			t.active[v] = true
		} else if start := v.Collective(); start != nil {
			t.active[v] = t.active[start.Args[v.Index]]
		} else if v.DType.IsFloat() && v.PassesGradient() {
			t.active[v] = slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return t.active[arg] })
		}
	}
}

// handedBack returns the gradient that goes with a load or store of a value that crosses between stages, or nil.
func (t *tape) handedBack(v *ir.Value) *ir.Global {
	if v.Global == nil || v.Global.Kind != ir.Inbound && v.Global.Kind != ir.Outbound {
		return nil
	}
	return t.Module.GlobalOf(t.Func.Entry, ir.Cotangent, v.Global.Name)
}

// handBack stores the gradients of the values that the stage before handed on.
func (t *tape) handBack(forward []*ir.Value) {
	for _, v := range forward {
		if g := t.handedBack(v); g != nil && v.Op == ir.OpLoad {
			t.Store(g, t.Cast(cmp.Or(t.cotangents[v], t.Full(g.Type, 0)), g.DType))
		}
	}
}

func (t *tape) accumulator(p *ir.Global) *ir.Value {
	grad := t.Module.Declare(ir.Grad, p.Name, ir.Type{DType: t.gradType, Shape: p.Shape})
	grad.Sharding = p.Sharding
	return t.Load(grad)
}

// propagate sends the finished cotangent of v to its operands.
func (t *tape) propagate(v *ir.Value) {
	if t.cotangents[v] == nil || v.Op == ir.OpLoad {
		return
	}
	t.Scope = v.Scope
	rule, g := gradientOf(v), t.Cast(t.cotangents[v], v.DType)
	if start := v.Collective(); start != nil {
		if g = t.Transposed(start, v.Index, g); g == nil {
			refuse("%v has no gradient; keep it off the path from the parameters to the loss", start.Op)
		}
		t.contribute(start.Args[v.Index], g)
		return
	}
	if rule == nil {
		refuse("%v has no gradient; keep it off the path from the parameters to the loss", v.Op)
	}
	// Weights come last among operands. Taking them first lets their reductions start sooner.
	for i, arg := range slices.Backward(v.Args) {
		if t.active[arg] {
			t.contribute(arg, rule(t.Builder, v, g, i))
		}
	}
}

// contribute adds a term, which may be nil for zero, to the cotangent of v.
func (t *tape) contribute(v, term *ir.Value) {
	if term == nil || !t.active[v] {
		return
	}
	term = unbroadcast(t.Builder, term, v.Shape)
	if p := t.owner[v]; p != nil {
		if t.sums[p] == nil {
			t.sums[p] = t.accumulator(p)
		}
		t.sums[p] = t.accumulate(t.sums[p], t.c.sparingFrozen(t.Builder, p, term))
	} else if sum := t.cotangents[v]; sum != nil {
		t.cotangents[v] = t.accumulate(t.Cast(sum, v.DType.Accumulator()), term)
	} else {
		t.cotangents[v] = term
	}
}

func (t *tape) accumulate(sum, term *ir.Value) *ir.Value {
	if term.Op == ir.OpScatterAdd && is(term.Args[0], 0) && term.DType == sum.DType {
		return t.Op(ir.OpScatterAdd, sum, term.Args[1], term.Args[2]) // touch a few rows, not the table
	}
	return t.Add(sum, t.Cast(term, sum.DType))
}

// unbroadcast sums g over the axes along which a value of the given shape was stretched.
func unbroadcast(b *ir.Builder, g *ir.Value, shape ir.Shape) *ir.Value {
	var axes []int
	for axis, n := range g.Shape {
		if own := axis - g.Rank() + len(shape); n != 1 && (own < 0 || shape[own] == 1) {
			axes = append(axes, axis)
		}
	}
	if len(axes) > 0 {
		g = b.Sum(b.Cast(g, g.DType.Accumulator()), axes...)
	}
	return b.Reshape(g, shape...)
}
