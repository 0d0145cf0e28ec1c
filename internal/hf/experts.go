package hf

import (
	"cmp"
	"fmt"

	"github.com/dscc-dev/dscc/ir"
)

// experts is a layer's mixture of experts. Each token has a row for each of its k experts. Those rows are sorted by
// expert, so that a projection of all the experts is one grouped matmul, and none is dropped or padded.
func (g *graph) experts(x *ir.Value) *ir.Value {
	n, c := &g.family.names, g.config
	return g.module(g.family.class+"SparseMoeBlock", n.sparse, func() *ir.Value {
		count, k := x.Size()/c.Width, c.ExpertsPerToken
		tokens := g.Reshape(g.jitter(x), count, c.Width)
		chosen, shares := g.route(tokens)
		return g.module(g.family.class+"Experts", "experts", func() *ir.Value {
			keys := g.Reshape(chosen, count*k)
			sorted := func(x *ir.Value) *ir.Value {
				return g.Permute(g.Reshape(x, count*k, x.Size()/(count*k)), keys, c.Experts)
			}
			rows, ends := sorted(g.Broadcast(g.Reshape(tokens, count, 1, c.Width), ir.Shape{count, k, c.Width})), g.GroupEnds(keys, c.Experts)
			ends.Distinct = k

			gate, up := g.eachExpert(n.expertGate, rows, ends, c.ExpertWidth), g.eachExpert(n.expertUp, rows, ends, c.ExpertWidth)
			// An expert is linear in up, so the shares can scale that and not its result. Their gradient then keeps no more activations.
			y := g.eachExpert(n.expertDown, g.Mul(g.activate(gate), g.Mul(up, sorted(shares))), ends, c.Width)
			return g.Reshape(g.Sum(g.Reshape(g.Unpermute(y, keys, c.Experts), count, k, c.Width), 1), x.Shape...)
		})
	})
}

// jitter multiplies each element by a random number near 1, in training only.
func (g *graph) jitter(x *ir.Value) *ir.Value {
	size := g.config.RouterJitterSize
	if size <= 0 {
		return x
	}
	noise := g.Add(g.Scale(g.Uniform(x.Shape), 2*size), g.Like(x, 1-size))
	return g.Op(ir.OpIfTraining, g.Mul(x, noise), x)
}

// route gives each token its k most probable experts, and the share that each has in its result.
func (g *graph) route(tokens *ir.Value) (chosen, shares *ir.Value) {
	c := g.config
	shares = g.module(g.family.class+"TopKRouter", "gate", func() *ir.Value {
		logits := g.MatMul(tokens, g.Transpose(g.Param("weight", g.normal(), c.Experts, c.Width), 1, 0))
		logits.Float32 = true // in 16 bits, many experts would tie
		probabilities := g.Softmax(logits)
		chosen = g.topK(g.Op(ir.OpDetach, probabilities), c.ExpertsPerToken)

		picks := g.OneHot(chosen, c.Experts)
		g.recordLoad(picks, probabilities)
		shares := g.Reshape(g.Sum(g.Where(picks, g.Reshape(probabilities, tokens.Dim(0), 1, c.Experts)), 2), chosen.Shape...)
		if c.NormalisesTopK {
			return g.Div(shares, g.Sum(shares, 1))
		}
		return shares
	})
	return chosen, shares
}

// topK is the columns of the k greatest probabilities in each row. Of equal ones the first wins. They are distinct even in a row of NaN.
func (g *graph) topK(left *ir.Value, k int) *ir.Value {
	left = g.Where(g.Op(ir.OpEq, left, left), left)
	last := g.Scalar(ir.I32, float64(left.Dim(1)-1))
	fromLast := g.Sub(last, g.Iota(ir.TypeOf(ir.I32, left.Dim(1)), 0))
	var columns []*ir.Value
	for range k {
		greatest := g.Op(ir.OpEq, left, g.Reduce(ir.OpReduceMax, left, 1))
		first := g.Reduce(ir.OpReduceMax, g.Where(greatest, fromLast), 1)
		columns, left = append(columns, g.Sub(last, first)), g.Select(g.Op(ir.OpEq, fromLast, first), g.Like(left, -1), left)
	}
	return g.Op(ir.OpCopy, g.Concat(1, columns...))
}

// eachExpert is the projection with one name of every expert, whose weights are the members of one stack.
func (g *graph) eachExpert(name string, rows, ends *ir.Value, out int) *ir.Value {
	members := make([]string, ends.Size())
	for i := range members {
		members[i] = fmt.Sprintf("%s.%d.%s.weight", g.Scope, i, name)
	}
	return g.module("", name, func() *ir.Value {
		w := g.Param("weight", g.normal(), len(members), out, rows.Dim(1))
		w.Global.Members = members
		return g.GroupedMatMul(ir.Rows, rows, g.SwapAxes(w, 1, 2), ends)
	})
}

// BalancesExperts reports whether the loss has a term that evens out the experts' loads. That term needs an
// attention_mask to leave padding out, even where attention needs none.
func (m *Model) BalancesExperts() bool {
	return m.task == CausalLM && m.config.Experts > 0 && m.config.BalancesExperts && m.config.BalanceWeight != 0
}

// load is, for each expert, the share of the tokens that choose it and its mean probability, summed over some layers.
type load struct {
	choices, probabilities *ir.Value
	layers                 int
}

// recordLoad adds a layer to the graph's load. Its picks are [tokens, k, experts].
func (g *graph) recordLoad(picks, probabilities *ir.Value) {
	if !g.model.BalancesExperts() {
		return
	}
	addMean := func(sum, x *ir.Value) *ir.Value {
		if g.mask == nil {
			x = g.Mean(x, 0)
		} else {
			real := g.Reshape(g.Cast(g.mask, ir.F32), g.mask.Size(), 1)
			x = g.Div(g.Sum(g.Mul(x, real), 0), g.Sum(real, 0))
		}
		return g.Add(cmp.Or(sum, g.Like(x, 0)), x)
	}
	choices := g.Reshape(g.Sum(g.Cast(picks, ir.F32), 1), probabilities.Shape...)
	g.load = load{addMean(g.load.choices, choices), addMean(g.load.probabilities, probabilities), g.load.layers + 1}
}

// balanceExperts adds the Switch Transformer's term to the loss. As in transformers, it takes the tokens of all layers together.
func (g *graph) balanceExperts() {
	if l, c := g.load, g.config; l.layers > 0 {
		penalty := g.Scale(g.Total(g.Mul(l.choices, l.probabilities)), c.BalanceWeight*float64(c.Experts)/float64(l.layers*l.layers))
		g.Store(g.Module.Declare(ir.Control, ir.Penalty, penalty.Type), penalty)
	}
}
