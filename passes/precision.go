package passes

import "github.com/dscc-dev/dscc/ir"

// lowerPrecision makes the model compute with 16-bit weights and matmuls. Each parameter stays as
// a float32 master and gains a working copy, which @load derives and the optimizer keeps fresh.
// A matmul's operands are rounded, and so is its result, after its bias. All else stays float32:
// in a fused kernel that costs nothing.
//
//	add(matmul(x, load param w), b)  →  widen(round(add(matmul(round(x), load working w), b)))
func lowerPrecision(c *compilation) {
	half := c.Config.Precision
	if half == ir.F32 {
		return
	}
	load := c.NewFunc(loadFunc)
	for _, p := range c.WithRole(ir.Param) {
		load.Store(c.Declare(ir.Working, p.Name, ir.Type{DType: half, Shape: p.Shape}), load.Cast(load.Load(p), half))
	}

	f := c.Func(ir.Model)
	rounds, next := roundedResults(f), 0
	f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		rounded := rounds[next]
		next++
		switch {
		case v.Op == ir.OpLoad && v.Global.Role == ir.Param:
			return b.Cast(b.Load(c.Global(ir.Working, v.Global.Name)), v.DType)
		case v.Op == ir.OpGather && isWidening(v.Args[0]): // widen a few rows, not the table
			return b.Cast(b.Gather(v.Args[0].Args[0], v.Args[1]), v.DType)
		case multiplies(v):
			for i := range min(len(v.Args), 3) {
				v.Args[i] = narrow(b, v.Args[i], half)
			}
		}
		if rounded {
			return b.Cast(b.Cast(b.Emit(*v), half), ir.F32)
		}
		return nil
	})
	f.Prune()
}

func multiplies(v *ir.Value) bool {
	return (v.Op == ir.OpMatMul || v.Op == ir.OpAttention) && v.Args[0].DType == ir.F32
}

// roundedResults marks, by position, each product, or the bias add that alone uses it.
func roundedResults(f *ir.Func) map[int]bool {
	users, at, rounds := f.Users(), positions(f), map[int]bool{}
	for _, v := range f.Values {
		if !multiplies(v) {
			continue
		}
		last := v
		for len(users[last]) == 1 && users[last][0].Op == ir.OpReshape {
			last = users[last][0]
		}
		if u := users[last]; len(u) == 1 && u[0].Op == ir.OpAdd && min(u[0].Args[0].Size(), u[0].Args[1].Size()) < v.Size() {
			v = u[0]
		}
		rounds[at[v]] = true
	}
	return rounds
}

// narrow rounds v beneath its views, where the rounding can cancel a widening or be shared.
func narrow(b *ir.Builder, v *ir.Value, half ir.DType) *ir.Value {
	switch {
	case v.Op.Class() == ir.View && len(v.Args) == 1:
		view := *v
		view.Args = []*ir.Value{narrow(b, v.Args[0], half)}
		return b.Emit(view)
	case isWidening(v):
		v = v.Args[0]
	}
	return b.Cast(v, half)
}
