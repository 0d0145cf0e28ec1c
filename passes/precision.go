package passes

import (
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// lowerPrecision makes the model compute in 16 bits. A matmul takes 16-bit operands. Any other op
// stays float32, which in a fused kernel costs nothing, and "runs in 16 bits" by rounding what goes
// in and what comes out. Unless the level is O1, each parameter becomes a float32 master and gains a
// 16-bit working copy, which the optimizer keeps fresh.
//
//	add(matmul(x, load param w), b)  →  widen(round(add(matmul(round(x), load working w), b)))
func lowerPrecision(c *compilation) {
	f, half := c.Func(ir.Model), c.Strategy.Precision
	c.markFP8(f)
	var plan precisionPlan
	switch {
	case half == ir.F32:
	case c.Strategy.AMP.Level == strategy.NoLevel:
		plan = planMatMuls(f)
	default:
		plan = planFromLists(f, c.Strategy.AMP)
	}
	keepFloat32(f, plan)
	if c.isMain() {
		c.Facts.Ops = countOps(f, plan, half)
	}
	if half == ir.F32 {
		return
	}
	copies := func(p *ir.Global) bool { return c.Strategy.AMP.Level != strategy.O1 && !p.DType.IsQuantized() }
	for _, p := range c.WithRole(ir.Param) {
		if copies(p) {
			c.Declare(ir.Working, p.Name, ir.Type{DType: half, Shape: p.Shape})
		}
	}

	originals, widened := slices.Clone(f.Values), map[*ir.Value]bool{}
	f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		choice := plan[originals[0]]
		originals = originals[1:]
		switch {
		case v.Op == ir.OpLoad && v.Global.Role == ir.Param && copies(v.Global):
			weight := b.Cast(b.Load(c.Global(ir.Working, v.Global.Name)), v.DType)
			widened[weight] = true
			return weight
		case v.Op == ir.OpGather && isWidening(v.Args[0]): // widen a few rows, not the table
			return b.Cast(b.Gather(v.Args[0].Args[0], v.Args[1]), v.DType)
		case choice.roundsOperands:
			roundOperands(b, v, half)
		}
		if choice.roundsResult {
			return b.Cast(b.Cast(b.Emit(*v), half), ir.F32)
		}
		return nil
	})
	sink(f, widened) // left at the top, these casts would be differentiated last, and their cotangents would live until then
	f.Prune()
}

// keepFloat32 takes out of a plan the products that the model marks, and all that no parameter feeds. Models compute
// such things in float32 on purpose: in bf16, the rotary angles of positions past 256 would be wrong by radians.
func keepFloat32(f *ir.Func, plan precisionPlan) {
	learned := f.Downstream((*ir.Value).LoadsParam, nil)
	maps.DeleteFunc(plan, func(v *ir.Value, _ precision) bool { return v.Float32 || !learned[v] })
}

// precision is how one op runs.
type precision struct {
	half           bool // in 16 bits; its result may be left for a later op to round
	roundsOperands bool
	roundsResult   bool
}

// precisionPlan leaves out the ops that are plain float32.
type precisionPlan map[*ir.Value]precision

// planMatMuls rounds the operands of each product, and its result, after the adds that alone use it: of an earlier product, such as an adapter's, and of a bias.
func planMatMuls(f *ir.Func) precisionPlan {
	users, plan := f.Users(), precisionPlan{}
	for _, v := range f.Values {
		if !multiplies(v) || v.Float32 {
			continue
		}
		plan[v] = precision{half: true, roundsOperands: true}
		last := v
		if sum, other := soleSum(last, users); sum != nil && other.Size() == v.Size() && plan[beneathViews(other)].roundsOperands {
			last, plan[sum] = sum, precision{half: true}
		}
		if sum, other := soleSum(last, users); sum != nil && other.Size() < v.Size() {
			last = sum
		}
		plan[last] = precision{half: true, roundsOperands: last == v, roundsResult: true}
	}
	return plan
}

// soleSum returns the add that is the only use of v, through any reshapes, and its other operand. It returns nil if there is none.
func soleSum(v *ir.Value, users map[*ir.Value][]*ir.Value) (sum, other *ir.Value) {
	for len(users[v]) == 1 && users[v][0].Op == ir.OpReshape {
		v = users[v][0]
	}
	if len(users[v]) != 1 || users[v][0].Op != ir.OpAdd {
		return nil, nil
	}
	sum = users[v][0]
	return sum, sum.Args[1-slices.Index(sum.Args, v)]
}

func multiplies(v *ir.Value) bool {
	return (v.Op == ir.OpMatMul || v.Op == ir.OpAttention || isConv(v)) && v.Args[0].DType == ir.F32
}

func roundOperands(b *ir.Builder, v *ir.Value, half ir.DType) {
	for i, arg := range v.Args {
		switch {
		case v.Op == ir.OpMatMul || v.Op == ir.OpAttention || isConv(v):
			if i < 3 && arg.DType == ir.F32 { // attention's bias stays float32
				v.Args[i] = narrow(b, arg, half)
			}
		case isVariable(arg) && v.Op != ir.OpGather:
			v.Args[i] = b.Cast(narrow(b, arg, half), ir.F32)
		}
	}
}

// isVariable reports whether v is float32 and no constant. Constants are never rounded: masks would overflow.
func isVariable(v *ir.Value) bool { return v.DType == ir.F32 && beneathViews(v).Op != ir.OpConst }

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

// countOps tallies the ops that compute floats.
func countOps(f *ir.Func, plan precisionPlan, half ir.DType) ir.OpCounts {
	counts := ir.OpCounts{}
	for _, v := range f.Values {
		if class := v.Op.Class(); !v.DType.IsFloat() || v.Op == ir.OpCast || class == ir.Leaf || class == ir.View || class == ir.Plumbing {
			continue
		}
		name, dtype := opName(v), v.DType
		if v.FP8 {
			dtype = ir.E4M3
		} else if plan[v].half {
			dtype = half
		}
		if counts[name] == nil {
			counts[name] = map[ir.DType]int{}
		}
		counts[name][dtype]++
	}
	return counts
}
