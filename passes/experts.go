package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// splitExperts shares out the matrices of each stack that a grouped matmul reads, and moves the rows to them. Rows are
// dispatched before the first product and combined after the last, and what works on each row alone between the two goes
// along. Any other op sees the rows of its own rank in their old order, so the model computes what it did.
//
//	matmul(f(matmul(x, u, ends)), w, ends)  →  combine(matmul(f(matmul(dispatch(x), own u, own ends)), own w, own ends))
func splitExperts(c *compilation) {
	group := c.expertGroup()
	if group == "" {
		return
	}
	ranks, stacks := c.mesh.Size(group), map[string]bool{}
	for _, f := range c.Funcs {
		for _, v := range f.Values {
			if stack := stackOf(v); stack != nil {
				stacks[stack.Name] = true
			}
		}
	}
	if len(stacks) == 0 {
		refuse("expert_parallel.autoep_size is %d, but the model has no experts: no grouped matmul takes its matrices from "+
			"the first axis of a parameter; turn expert_parallel off", ranks)
	}
	for _, g := range c.Globals {
		if stacks[g.Name] && (g.Role == ir.Param || g.Role == ir.Working) {
			splitStack(g, group, ranks)
		}
	}
	for _, f := range c.Funcs {
		moveRowsToExperts(c, f, group)
		for _, v := range f.Values {
			if v.Op == ir.OpLoad && !v.Shape.Equal(v.Global.Shape) {
				refuse("expert_parallel cannot share out %s, since the model also uses it whole, outside its grouped matmuls; "+
					"remove that use, or turn expert_parallel off", v.Global.Name)
			}
		}
	}
}

// splitStack leaves each rank a run of the experts. Where they do not divide, the last runs end in matrices of zeros, which get no rows.
func splitStack(g *ir.Global, group string, ranks int) {
	block := g.Shape.With(0, ir.Deal{Units: g.Shape[0]}.Share(ranks))
	switch {
	case g.Shape[0] < ranks:
		refuse("expert_parallel.autoep_size is %d, but %s has only %d experts; use no more ranks than that", ranks, g.Name, g.Shape[0])
	case g.DType == ir.NF4 && block.Size()%ir.NF4Block != 0:
		refuse("a rank's experts of %s have %d elements, which would cut a block of %d in NF4 and change the weights; set dscc.frozen_dtype=bf16",
			g.Name, block.Size(), ir.NF4Block)
	}
	if g.Split == nil {
		g.Whole, g.Split = g.Shape, make([]string, g.Rank())
	}
	g.Shape, g.Split = block, slices.Concat([]string{group}, g.Split[1:])
}

// stackOf is the parameter whose first axis holds the matrices of a grouped matmul, or nil.
func stackOf(v *ir.Value) *ir.Global {
	if v.Grouped != ir.Rows {
		return nil
	}
	w := v.Args[1]
	for len(w.Args) == 1 && keepsFirstAxis(w) && holdsFirstAxis(w, 0) {
		w = w.Args[0]
	}
	if w.Op != ir.OpLoad {
		return nil
	}
	return weightBeneath(w)
}

// keepsFirstAxis reports whether each slice of v along its first axis is computed alone, and in the same way wherever it lies.
func keepsFirstAxis(v *ir.Value) bool {
	switch v.Op {
	case ir.OpSoftmax, ir.OpLogSoftmax, ir.OpLogSumExp, ir.OpLayerNorm, ir.OpRMSNorm:
		return v.Rank() > 1
	case ir.OpReduceSum, ir.OpReduceMax:
		return v.Rank() > 0 && !slices.Contains(v.Axes, 0)
	case ir.OpTranspose:
		return v.Rank() > 0 && v.Axes[0] == 0
	case ir.OpConcat:
		return v.Axis > 0
	case ir.OpBroadcast, ir.OpDetach:
		return true
	}
	return v.Grouped == "" && worksOnRows(v)
}

// holdsFirstAxis reports whether operand i of such an op, or of a grouped matmul, has a slice for each of the result's.
func holdsFirstAxis(v *ir.Value, i int) bool {
	if v.Op == ir.OpMatMul || v.Op == ir.OpReshape {
		return i == 0
	}
	x := v.Args[i]
	return x.Rank() == v.Rank() && x.Rank() > 0 && x.Dim(0) == v.Dim(0)
}

// routing stands for the ends of a grouped matmul. Those that are found from the same keys are one routing.
type routing struct {
	keysOrEnds    *ir.Value
	experts, rows int
	takesAll      bool // every row has an expert
}

func routingOf(product *ir.Value) routing {
	ends := product.Args[2]
	if ends.Op == ir.OpGroupEnds && ends.Args[0].Size() == product.Dim(0) {
		return routing{ends.Args[0], ends.Size(), product.Dim(0), true}
	}
	return routing{ends, ends.Size(), product.Dim(0), false}
}

// findExpertOps gives the routing of each op that is to run where the experts are: their products, the ops
// between those, and the rounding of the last, which halves what travels back.
func findExpertOps(f *ir.Func) map[*ir.Value]routing {
	reached := map[*ir.Value]routing{}
	for _, v := range f.Values {
		if stackOf(v) != nil {
			reached[v] = routingOf(v)
			continue
		}
		for i, arg := range v.Args {
			if r := reached[arg]; r.takesAll && keepsFirstAxis(v) && holdsFirstAxis(v, i) {
				reached[v] = r
			}
		}
	}
	found := map[*ir.Value]routing{}
	for _, v := range slices.Backward(f.Values) {
		if stackOf(v) != nil || narrows(v) && stackOf(v.Args[0]) != nil {
			found[v] = reached[v]
		}
		if found[v] == (routing{}) {
			delete(found, v)
			continue
		}
		for i, arg := range v.Args {
			if reached[arg] == found[v] && holdsFirstAxis(v, i) {
				found[arg] = found[v]
			}
		}
	}
	return found
}

func moveRowsToExperts(c *compilation, f *ir.Func, group string) {
	routings, exchanges := findExpertOps(f), map[routing]*exchange{}
	learned := f.Downstream((*ir.Value).LoadsParam, nil)
	f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		r, moves := routings[v]
		if !moves {
			return nil
		} else if exchanges[r] == nil {
			exchanges[r] = newExchange(b, v.Args[2], r.rows, group, c.mesh.Size(group))
		}
		e, args := exchanges[r], slices.Clone(v.Args)
		// Spare rows start as zeros but may become anything, which must reach no sum over all rows: an FP8 scale, or a shared weight's gradient.
		sumsRows := v.FP8
		for i, arg := range v.Args {
			sumsRows = sumsRows || v.Grouped == "" && !holdsFirstAxis(v, i) && learned[arg]
		}
		for i, arg := range v.Args {
			if holdsFirstAxis(v, i) {
				args[i] = e.clearSpare(e.dispatch(arg), sumsRows)
			}
		}
		if v.Grouped != "" {
			args[1], args[2] = ownExperts(b, v.Args[1]), e.ends
		}
		home := e.combine(e.clearSpare(withRows(b, v, e.room, args...), sumsRows))
		home.Sharding, learned[home] = v.Sharding, learned[v]
		return home
	})
	f.Prune()
}

// ownExperts repeats the casts and views of a stack on this rank's block of it.
func ownExperts(b *ir.Builder, w *ir.Value) *ir.Value {
	if w.Op == ir.OpLoad {
		return b.Load(w.Global)
	}
	x := ownExperts(b, w.Args[0])
	return withRows(b, w, x.Dim(0), x)
}

// withRows repeats an op on operands whose first axis has another extent.
func withRows(b *ir.Builder, v *ir.Value, rows int, args ...*ir.Value) *ir.Value {
	dup := *v
	dup.Args, dup.Shape = args, v.Shape.With(0, rows)
	return b.Emit(dup)
}
