// Package spmd turns a model into one rank's part of it, along one axis of the mesh.
//
// A planner gives each op a [form]: how its operands and its result are shared out. It starts from a few annotations, which it
// finds in the graph, and spreads them by each op's [ir.Factors]. Lowering then gives each op its local shapes, and inserts a
// collective wherever a value's layout is not what its user needs.
//
// Every rank runs the same code, and is given all the data. The result is one function of all the ranks' parameters, whose objective
// is the sum of theirs. So autodiff needs no rule but that a collective's gradient is its transpose, and that the gradients of a
// parameter's copies are summed.
package spmd

import "github.com/dscc-dev/dscc/ir"

// Axis is the axis of the mesh to partition along.
type Axis struct {
	Mesh  *ir.Mesh
	Name  string
	Group string
}

func (a Axis) ranks() int { return a.Mesh.Extent(a.Name) }

// Request says what to split.
type Request struct {
	Axis
	Weights bool // pairs of layers, and vocabularies
	Tokens  Tokens
	// Periods is the number of runs into which an earlier axis has cut each sequence. This one then cuts each of them.
	Periods   int
	Objective *ir.Global // is left as a partial sum
}

// Tokens says how to split the ops that no split of weights reaches.
type Tokens uint8

// The ways.
const (
	NoTokens   Tokens = iota // they run whole on every rank
	BySample                 // along the first axis of the inputs
	ByPosition               // along each sample's sequence
)

// Partition rewrites some functions of m, which must hold no random op but [ir.OpRandom] and those of [ir.Builder.ExplicitDraws].
// A parameter that it splits gets its sharding and its local shape.
func Partition(m *ir.Module, funcs []*ir.Func, r Request) {
	weights, plans := map[string]layout{}, make([]*plan, len(funcs))
	for i, f := range funcs {
		plans[i] = makePlan(f, r, weights)
	}
	for _, g := range m.Globals {
		if l, split := weights[g.Name]; split && (g.Role == ir.Param || g.Role == ir.Working) {
			g.Sharding, g.Shape = l.sharding(g.Shape, r.Group, r.ranks()), l.local(g.Shape, r.ranks())
		}
	}
	for _, p := range plans {
		lower(m, p)
	}
}
