package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// alignRows gives a margin to the rows that a GPU could not copy in aligned pieces, such as those of 50257 logits.
// A product gets more columns, and the elementwise ops after it run over them too. Whatever else reads such a value
// reads a slice of it, so the margin may hold anything, unless it is cleared. State keeps its shape.
//
//	matmul(f(matmul(h, wᵀ)), w)  →  matmul(slice(f(matmul(h, pad(wᵀ)))), w)
func alignRows(c *compilation) {
	piece := c.Target.Loops().RowAlign
	if piece == 0 {
		return
	}
	for _, f := range c.Funcs {
		a := aligner{piece: piece, transients: f.Transients(), widened: map[*ir.Value]*ir.Value{}, copies: map[*ir.Value]*ir.Value{},
			cleared: map[*ir.Value]bool{}}
		region, zeroed := a.findRegion(f), map[*ir.Value]bool{}
		if c.Strategy.Reproducible.On { // a pipeline's cuts would decide what gets a margin, and a sum's order follows its shape
			clear(region)
		}
		for _, v := range f.Values {
			if a.multipliesLarge(v) && region[v.Args[0]] && !c.Target.GPU().HasWarpGroups {
				zeroed[beneathKeep(v.Args[0])] = true
			}
		}
		f.Edit(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if a.Builder = b; a.multipliesLarge(v) {
				v.Args[0], v.Args[1] = a.operand(v.Args[0], v.Dim(-1)), a.operand(v.Args[1], v.Dim(-2))
				a.sumOverMargin(v)
			}
			switch last := v.Rank() - 1; {
			case zeroed[v] && region[v]:
				return b.Narrow(a.clearMargin(a.widen(v), v.Dim(-1)), -1, 0, v.Dim(-1))
			case region[v]:
				return b.Narrow(a.widen(v), -1, 0, v.Dim(-1))
			case v.Op.Class() == ir.Reduction && dropsMargin(v.Args[0]) && len(v.Axes) > 1 && slices.Contains(v.Axes, last):
				return b.Reduce(v.Op, b.Reduce(v.Op, v.Args[0], last), v.Axes[:len(v.Axes)-1]...) // so that no run crosses a margin
			}
			return nil
		})
		f.Prune()
	}
}

// shortestAligned is the least extent of a matmul that is worth a margin.
const shortestAligned = 64

// withMargin is the length of a row of n elements and its margin. Long rows start on a cache line.
func withMargin(n int) int {
	unit := 16
	if n >= 1024 {
		unit = 64
	}
	return (n + unit - 1) / unit * unit
}

// dropsMargin reports whether v is the rows of a value without their margin.
func dropsMargin(v *ir.Value) bool {
	return v.Op == ir.OpSlice && v.Rank() > 0 && v.Dim(-1) >= shortestAligned && v.Args[0].Shape.Equal(marginShape(v)) &&
		!slices.ContainsFunc(v.Start, func(start int) bool { return start != 0 })
}

func marginShape(v *ir.Value) ir.Shape { return v.Shape.With(v.Rank()-1, withMargin(v.Dim(-1))) }

type aligner struct {
	*ir.Builder
	piece           int // bytes
	transients      ir.Transients
	widened, copies map[*ir.Value]*ir.Value
	cleared         map[*ir.Value]bool // values whose margin is zeros
}

func (a *aligner) multipliesLarge(v *ir.Value) bool {
	return v.Op == ir.OpMatMul && v.Triangle == ir.Whole && v.Grouped == "" && !v.Transient && !a.transients.Feed(v) && v.Dim(-2) >= shortestAligned
}

func (a *aligner) misaligned(n int, dtype ir.DType) bool {
	return n >= shortestAligned && n*dtype.Size()%a.piece != 0
}

// keepsColumns reports whether each column of v comes from the same column of its operands.
func keepsColumns(v *ir.Value) bool {
	switch v.Op.Class() {
	case ir.Elementwise:
		return true
	case ir.Reduction:
		return !slices.Contains(v.Axes, v.Rank()-1)
	}
	return v.Op == ir.OpBroadcast || v.Op == ir.OpReshape && min(v.Rank(), v.Args[0].Rank()) > 0 && v.Dim(-1) == v.Args[0].Dim(-1)
}

// findRegion finds the values that get a margin: those on the way from a misaligned product to a matmul or a reduction.
// One that also goes to state would have to be copied there, which only a matmul repays.
func (a *aligner) findRegion(f *ir.Func) map[*ir.Value]bool {
	var operands, reduced, stored []*ir.Value
	for _, v := range f.Values {
		switch class := v.Op.Class(); {
		case a.multipliesLarge(v):
			operands = append(operands, beneathTranspose(v.Args[0]), beneathTranspose(v.Args[1]))
		case class == ir.Reduction && keepsColumns(v):
			reduced = append(reduced, v)
		case class == ir.Reduction:
			reduced = append(reduced, v.Args[0])
		case class == ir.Effect || class == ir.Collective:
			stored = append(stored, v.Args...)
		}
	}
	multiplied, isStored := f.Upstream(keepsColumns, operands...), f.Upstream(keepsColumns, stored...)
	needed := f.Upstream(keepsColumns, slices.Concat(operands, reduced)...)
	return f.Downstream(func(v *ir.Value) bool {
		return a.multipliesLarge(v) && a.misaligned(v.Dim(-1), v.Args[0].DType) && (multiplied[v] || needed[v] && !isStored[v])
	}, func(v *ir.Value) bool { return needed[v] && keepsColumns(v) && a.transients[v] == nil })
}

// widen computes v with a margin.
func (a *aligner) widen(v *ir.Value) *ir.Value {
	dup := *v
	dup.Args, dup.Shape = slices.Clone(v.Args), marginShape(v)
	for i, arg := range v.Args {
		if arg.Rank() > 0 && arg.Dim(-1) == v.Dim(-1) && v.Op != ir.OpMatMul {
			dup.Args[i] = a.widenOperand(arg)
		}
	}
	switch {
	case v.Op == ir.OpMatMul && dropsMargin(v.Args[1]):
		dup.Args[1] = v.Args[1].Args[0]
	case v.Op == ir.OpMatMul:
		dup.Args[1] = a.pad(v.Args[1])
	}
	return a.Emit(dup)
}

// widenOperand computes again what an op of the region takes from outside it, such as one-hot rows, down to what is in memory.
func (a *aligner) widenOperand(v *ir.Value) *ir.Value {
	switch isStored := v.Op == ir.OpKeep || v.Op == ir.OpCopy || v.Op.Class() == ir.Reduction; {
	case dropsMargin(v):
		return v.Args[0]
	case a.widened[v] != nil:
	case v.Op == ir.OpIota || keepsColumns(v) && !isStored && (v.Op != ir.OpCast || !v.Args[0].DType.IsQuantized()):
		a.widened[v] = a.widen(v)
	case isOneRow(v): // a bias, which is read for every row
		a.widened[v] = a.Op(ir.OpCopy, a.pad(v))
	default:
		a.widened[v] = a.pad(v)
	}
	return a.widened[v]
}

func (a *aligner) pad(v *ir.Value) *ir.Value { return a.Frame(v, -1, 0, withMargin(v.Dim(-1))) }

// operand makes an aligned copy of a matmul's operand that has misaligned rows, if each element is used often enough to repay that.
func (a *aligner) operand(v *ir.Value, uses int) *ir.Value {
	const leastUses = 256
	w := weightBeneath(v)
	switch {
	case uses < leastUses || w != nil && w.DType.IsQuantized():
		return v
	case v.SwapsLastAxes():
		if x := a.operand(v.Args[0], uses); x != v.Args[0] {
			return a.Transpose(x, v.Axes...)
		}
		return v
	case v.Op.Class() == ir.View && v.Op != ir.OpReshape || !a.misaligned(v.Dim(-1), v.DType):
		return v
	case a.copies[v] == nil:
		padded := a.Op(ir.OpCopy, a.pad(v))
		a.copies[v], a.cleared[padded] = a.Narrow(padded, -1, 0, v.Dim(-1)), true
	}
	return a.copies[v]
}

func beneathKeep(v *ir.Value) *ir.Value {
	if v.Op == ir.OpKeep {
		return v.Args[0]
	}
	return v
}

// clearMargin is for a GPU without tensor maps. Its copies could not end a row within a piece, once split-k has padded that row again.
func (a *aligner) clearMargin(v *ir.Value, columns int) *ir.Value {
	v = a.Where(a.Op(ir.OpLt, a.Iota(ir.TypeOf(ir.I32, v.Dim(-1)), 0), a.Scalar(ir.I32, float64(columns))), v)
	a.cleared[v] = true
	return v
}

// sumOverMargin lets a product's terms run on over a margin of zeros, so that its k is aligned too.
func (a *aligner) sumOverMargin(product *ir.Value) {
	isCleared := func(v *ir.Value) bool { return dropsMargin(v) && a.cleared[beneathKeep(v.Args[0])] }
	left, right := product.Args[0], product.Args[1]
	if !isCleared(left) {
		return
	}
	product.Args[0], product.Args[1] = left.Args[0], a.Frame(right, -2, 0, left.Args[0].Dim(-1))
	if right.SwapsLastAxes() && isCleared(right.Args[0]) {
		product.Args[1] = a.Transpose(right.Args[0].Args[0], right.Axes...)
	}
}
