package ir

import (
	"math"
	"slices"
)

// axisSet has bit i set for axis i of a mesh. Axes of one rank are left out, so [MaxRanks] bounds their number.
type axisSet uint32

// wideAxes lists the axes that an [axisSet] counts.
func (m *Mesh) wideAxes() []MeshAxis {
	return slices.DeleteFunc(slices.Clone(m.Axes), func(a MeshAxis) bool { return a.Size == 1 })
}

// term is one addend of a gradient: what an accumulator held on entry, or what this rank has computed since.
type term struct {
	held      *Global // nil if it is computed
	param     string  // whose gradient it is; "" until a load or a reduction says so
	summed    axisSet
	scattered axisSet // of those, the ones that left each rank a shard
	factor    float64 // that a held term has been multiplied by; NaN if that is known only as the program runs
}

// computed is any value that owes nothing to an accumulator or a reduction of gradients.
var computed = []term{{}}

func isGradient(terms []term) bool {
	return slices.ContainsFunc(terms, func(t term) bool { return t.param != "" })
}

// site is a value of a function, or of a kernel in one call of it.
type site struct{ call, value *Value }

// resolve looks through the plumbing of calls and of copies to the host, to the op that makes a value.
func (s site) resolve() site {
	for {
		switch v := s.value; {
		case v.Op == OpArg:
			s = site{nil, s.call.Args[slices.Index(s.call.Kernel.Args(), v)]}
		case v.Op == OpResult && v.Args[0].Op == OpCall:
			s = site{v.Args[0], v.Args[0].Kernel.Results[v.Index]}
		case v.Op == OpResult && v.Collective().Op.IsTransfer():
			s.value = v.Operands()[0]
		default:
			return s
		}
	}
}

func (s site) operand(i int) site { return site{s.call, s.value.Args[i]}.resolve() }

// constant is the value of every element, or NaN if it is not known.
func (s site) constant() float64 {
	for s.value.Op == OpBroadcast || s.value.Op == OpReshape {
		s = s.operand(0)
	}
	if c, ok := s.value.Splat(); ok {
		return c
	}
	return math.NaN()
}

// expansion writes the values of one function as sums of terms. It walks back from a store through linear ops
// alone, so it never gets further into the model than the matmul or the reduction that ends a gradient.
type expansion struct {
	known map[site][]term

	// reduce gives the terms of result i of a reduction of gradients, from those of its operand.
	reduce func(start *Value, i int, terms []term) []term
}

// terms is empty for zeros.
func (e expansion) terms(s site) []term {
	terms, ok := e.known[s]
	if !ok {
		terms = e.expand(s)
		e.known[s] = terms
	}
	return terms
}

func (e expansion) expand(s site) []term {
	of := func(i int) []term { return e.terms(s.operand(i)) }
	switch v := s.value; v.Op {
	case OpConst:
		if s.constant() == 0 {
			return nil
		}
	case OpLoad:
		if v.Global.accumulatesGradient() {
			return []term{{held: v.Global, param: v.Global.Name, factor: 1}}
		}
	case OpCast, OpCopy, OpKeep, OpReshape, OpTranspose, OpBroadcast, OpSlice, OpPad:
		return of(0)
	case OpAdd:
		return union(of(0), of(1))
	case OpScatterAdd:
		return union(of(0), of(2))
	case OpSelect:
		return scaled(union(of(1), of(2)), math.NaN())
	case OpDiv:
		return scaled(of(0), 1/s.operand(1).constant())
	case OpMul:
		if isGradient(of(1)) {
			return scaled(of(1), s.operand(0).constant())
		}
		return scaled(of(0), s.operand(1).constant())
	case OpResult:
		if start := v.Collective(); start.sumsGradients() {
			return e.reduce(start, v.Index, e.terms(site{nil, start.Args[v.Index]}.resolve()))
		}
	}
	return computed
}

func (g *Global) accumulatesGradient() bool { return g.Role == Grad || g.Role == Pending }

func (v *Value) sumsGradients() bool {
	return v.Purpose == ForGradients && (v.Op == OpAllReduce || v.Op == OpReduceScatter)
}

// union adds two sums. Computed terms that were summed alike are one.
func union(x, y []term) []term {
	x = slices.Clip(x)
	for _, t := range y {
		if t.held != nil || !slices.Contains(x, t) {
			x = append(x, t)
		}
	}
	return x
}

func scaled(terms []term, factor float64) []term {
	terms = slices.Clone(terms)
	for i := range terms {
		if terms[i].held != nil {
			terms[i].factor *= factor
		}
	}
	return terms
}
