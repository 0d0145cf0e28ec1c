package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// needsFP8AlongK reports whether the target multiplies 8-bit floats as they are. Tensor cores then take both operands only along k.
func (c *compilation) needsFP8AlongK() bool {
	return slices.Contains(c.Target.GPU().NarrowFloats, ir.E4M3)
}

// layOutFP8 gives such a target a transposed copy of each 8-bit operand that runs the other way. The copy of an input or a gradient
// follows its quantization, and fuse makes one kernel of the two. Forward keeps the copy, and not the original, if backward reads
// only that. A weight is copied before its first such use in each pass, so its copy takes no lasting memory.
//
//	q = cast(x); store activation, q … matmul(transpose(load activation), g)  →
//	q = cast(x); store activation, keep(transpose(q)) … matmul(load activation, transpose(keep(transpose(g))))
func layOutFP8(c *compilation) {
	if !c.needsFP8AlongK() {
		return
	}
	for _, f := range c.Funcs {
		if copyAlongK(c.Module, f, c.Target.Loops().RowAlign) {
			simplifyFunc(c.Module, f) // so that matmuls share a copy
		}
	}
	for _, view := range c.entries() {
		if forward, backward := view.Func(forwardFunc), view.Func(backwardFunc); forward != nil && backward != nil {
			keepCopies(c.Module, forward, backward)
		}
	}
	for _, f := range c.Funcs {
		raiseCopies(f)
	}
}

// copyAlongK reports whether any operand in f needed a copy.
func copyAlongK(m *ir.Module, f *ir.Func, piece int) (copied bool) {
	f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op != ir.OpMatMul || !v.Args[0].DType.IsFP8() || !v.Args[1].DType.IsFP8() || v.IsThin() {
			return nil
		}
		if left := v.Args[0]; left.Dim(-1) > 1 && fastestAxis(left) != left.Rank()-1 {
			v.Args[0], copied = transposedCopy(b, swapLastAxes(b, left), piece), true
		}
		if right := v.Args[1]; right.Dim(-2) > 1 && fastestAxis(right) != right.Rank()-2 {
			v.Args[1], copied = swapLastAxes(b, transposedCopy(b, right, piece)), true
		}
		return nil
	})
	return copied
}

// transposedCopy stores the transpose of x in rows of whole pieces. If x's own have a margin, it copies that too, and so the whole of a tensor.
func transposedCopy(b *ir.Builder, x *ir.Value, piece int) *ir.Value {
	rows, columns := x.Dim(-2), x.Dim(-1)
	if dropsMargin(x) {
		x = x.Args[0]
	}
	if rows%piece != 0 {
		x = b.Frame(x, -2, 0, withMargin(rows))
	}
	return b.Narrow(b.Narrow(b.Op(ir.OpKeep, swapLastAxes(b, x)), -2, 0, columns), -1, 0, rows)
}

func swapLastAxes(b *ir.Builder, x *ir.Value) *ir.Value {
	if x.SwapsLastAxes() {
		return x.Args[0]
	}
	return b.SwapAxes(x, x.Rank()-2, x.Rank()-1)
}

// fastestAxis is that along which the elements of v are neighbours in the tensor beneath its views.
func fastestAxis(v *ir.Value) int {
	run := 1 // the elements of v between two such neighbours
	if v.Op.Class() == ir.View && len(v.Args) == 1 && v.Args[0].Rank() > 0 {
		x := v.Args[0]
		switch axis := fastestAxis(x); v.Op {
		case ir.OpTranspose:
			return slices.Index(v.Axes, axis)
		case ir.OpReshape:
			run = x.Shape[axis+1:].Size()
		default:
			return axis + v.Rank() - x.Rank()
		}
	}
	axis := v.Rank() - 1
	for axis > 0 && v.Shape[axis:].Size() <= run {
		axis--
	}
	return axis
}

func isFP8Copy(v *ir.Value) bool {
	return v.Op == ir.OpKeep && v.DType.IsFP8() && v.Args[0].SwapsLastAxes()
}

// viewsUpTo lists the tensor beneath a copy's views, those views, and the copy.
func viewsUpTo(v *ir.Value) []*ir.Value {
	chain := []*ir.Value{v}
	for source := beneathViews(v.Args[0]); chain[0] != source; {
		chain = slices.Insert(chain, 0, chain[0].Args[0])
	}
	return chain
}

// keepCopies moves to forward each copy that is all that backward wants of an activation which forward wrote.
func keepCopies(m *ir.Module, forward, backward *ir.Func) {
	users, written, moved := backward.Users(), writtenBy(forward), map[*ir.Global][]*ir.Value{}
	backward.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if !isFP8Copy(v) {
			return nil
		}
		chain := viewsUpTo(v)
		load, isShared := chain[0], func(step *ir.Value) bool { return len(users[step]) > 1 }
		if load.Op != ir.OpLoad || load.Global.Role != ir.Activation || !written[load.Global] || slices.ContainsFunc(chain[:len(chain)-1], isShared) {
			return nil
		}
		moved[load.Global], load.Global.Type = chain[1:], v.Type
		return b.Load(load.Global)
	})
	if len(moved) == 0 {
		return
	}
	backward.Prune()
	forward.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op == ir.OpStore {
			for _, step := range moved[v.Global] {
				again := *step
				again.Args = []*ir.Value{v.Args[0]}
				v.Args[0] = b.Emit(again)
			}
		}
		return nil
	})
}

// raiseCopies moves each copy of a computed tensor up to that tensor, and so ahead of its other users.
func raiseCopies(f *ir.Func) {
	followers, placed := map[*ir.Value][]*ir.Value{}, map[*ir.Value]bool{}
	for _, v := range f.Values {
		if isFP8Copy(v) {
			if chain := viewsUpTo(v); chain[0].Op.Class() == ir.Elementwise {
				followers[chain[0]] = append(followers[chain[0]], chain[1:]...)
			}
		}
	}
	if len(followers) == 0 {
		return
	}
	old := f.Values
	f.Values = nil
	for _, v := range old {
		for _, next := range append([]*ir.Value{v}, followers[v]...) {
			if !placed[next] {
				f.Values, placed[next] = append(f.Values, next), true
			}
		}
	}
	f.Prune() // which numbers them again
}

// transposes reports whether all that g does is copy the transpose of v. Its kernel can then store v too, as it reads it.
func (g *group) transposes(v *ir.Value) bool {
	if !isFP8Copy(g.root) {
		return false
	}
	source := g.root.Args[0].Args[0]
	return source == v || source.Op == ir.OpReshape && source.Args[0] == v
}
