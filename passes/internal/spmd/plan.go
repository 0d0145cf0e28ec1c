package spmd

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// origin says what a value is computed from, and so how freely a rank can come by any part of it.
type origin uint8

const (
	fromData    origin = 1 << iota // any rank can compute any part of it, with no collective
	fromWeights                    // it is the same for all the tokens
	activation  = fromData | fromWeights
)

// plan has a form for the ops of one function. Those that it leaves out run whole.
type plan struct {
	Request
	f       *ir.Func
	users   map[*ir.Value][]*ir.Value
	origins map[*ir.Value]origin
	forms   map[*ir.Value]form
	weights map[string]layout // of the parameters that are split, which all functions share
}

// makePlan decides the most valuable splits first: those of weights, then of tokens wherever no split of weights reaches.
func makePlan(f *ir.Func, r Request, weights map[string]layout) *plan {
	p := &plan{Request: r, f: f, users: map[*ir.Value][]*ir.Value{}, origins: map[*ir.Value]origin{}, forms: map[*ir.Value]form{}, weights: weights}
	for _, v := range p.ops() {
		for _, x := range v.Operands() {
			p.users[x], p.origins[v] = append(p.users[x], v), p.origins[v]|p.origins[x]
		}
		switch {
		case loadsWeight(v):
			p.origins[v] = fromWeights
		case v.Op == ir.OpLoad && v.Global.Role != ir.Constant && v.Global.Role != ir.Buffer && v.Global.Name != ir.Rank:
			p.origins[v] = fromData
		case v.Op == ir.OpResult || routes(v):
			p.origins[v] = activation
		}
	}
	if r.Weights {
		p.splitVocabularies()
		p.splitLayerPairs()
	}
	p.splitTokens()
	for _, v := range f.Values {
		if v.Op == ir.OpStore && v.Global.Role == ir.Boundary { // a later pass cuts the function here, so no user may go round it
			delete(p.forms, v.Args[0])
			p.origins[v.Args[0]] = activation
		}
	}
	p.deferReductions()
	return p
}

// ops lists those that have a form. A collective's start and wait go with its results.
func (p *plan) ops() []*ir.Value {
	return slices.DeleteFunc(slices.Clone(p.f.Values), func(v *ir.Value) bool { return v.Op.Class() == ir.Collective || v.Op == ir.OpWait })
}

func loadsWeight(v *ir.Value) bool {
	return v.Op == ir.OpLoad && (v.Global.Role == ir.Param || v.Global.Role == ir.Working)
}

func (p *plan) isActivation(v *ir.Value) bool { return p.origins[v] == activation }

// isFree reports whether no weight feeds v, so that each rank computes whichever parts of it its users ask for.
func (p *plan) isFree(v *ir.Value) bool { return p.origins[v]&fromWeights == 0 }

func (p *plan) formOf(v *ir.Value) form {
	switch f, planned := p.forms[v]; {
	case loadsWeight(v):
		return form{result: p.weights[v.Global.Name]}
	case v.Op == ir.OpCast && v.Args[0].DType.IsQuantized(): // its blocks can only be read as they lie
		stored := p.formOf(v.Args[0]).result
		return form{[]layout{stored}, stored}
	case planned:
		return f
	}
	return wholeForm(v)
}

// deferReductions leaves a sum partial through linear ops, where that saves a collective or shrinks one: until it is added to
// another, as an adapter's is to its layer's, or summed further, or becomes the objective.
func (p *plan) deferReductions() {
	ops, couldBe, wanted := p.ops(), map[*ir.Value]bool{}, map[*ir.Value]bool{}
	passes := func(x *ir.Value) bool { return couldBe[x] && (len(p.users[x]) == 1 || x.Size() == 1) }
	partials := func(v *ir.Value) []*ir.Value {
		return slices.DeleteFunc(slices.Clone(v.Operands()), func(x *ir.Value) bool { return !passes(x) })
	}
	for _, v := range ops {
		needsGather := slices.ContainsFunc(v.Operands(), func(x *ir.Value) bool { return !passes(x) && p.formOf(x).result.isSplit() })
		if v.KeepsPartial(passes) && v.Op != ir.OpResult && !needsGather {
			couldBe[v], wanted[v] = true, len(partials(v)) > 1 || v.Op == ir.OpReduceSum
		} else {
			couldBe[v] = p.formOf(v).result.partial && v.Op != ir.OpGroupEnds
		}
	}
	for _, v := range slices.Backward(ops) {
		if v.Op == ir.OpStore && v.Global == p.Objective {
			p.forms[v], wanted[v.Args[0]] = form{operands: []layout{partial}}, true
		}
		if !wanted[v] || !couldBe[v] || len(partials(v)) == 0 || !v.KeepsPartial(passes) {
			continue
		}
		f := wholeForm(v)
		for i, x := range v.Operands() {
			if passes(x) {
				f.operands[i], wanted[x] = partial, true
			}
		}
		p.forms[v] = form{f.operands, partial}
	}
}
