package passes

import (
	"math"
	"slices"
	"strconv"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
)

// simplify removes dead and repeated ops, and applies small identities until none applies.
// Afterwards no op has an empty operand or result, but for constants.
func simplify(c *compilation) {
	for _, f := range c.Funcs {
		simplifyFunc(c.Module, f)
	}
}

// A rule returns a simpler value that equals v, or nil.
type rule func(b *ir.Builder, v *ir.Value) *ir.Value

var rules = []rule{dropEmpty, foldScalars, mergeViews, sinkBroadcasts, applyAlgebra}

func simplifyFunc(m *ir.Module, f *ir.Func) {
	f.Values = slices.DeleteFunc(f.Values, func(v *ir.Value) bool { return v.Op == ir.OpStore && v.Global.Size() == 0 })
	f.Prune()
	for changed := true; changed; { // only a rule's new ops need another look
		changed = false
		seen := expressions{make([][4]*ir.Value, len(f.Values)), map[string]*ir.Value{}}
		f.Edit(m, func(b *ir.Builder, v *ir.Value) *ir.Value {
			if v.DType == ir.Void || v.Op == ir.OpDetach { // what follows one is repeated on purpose
				return nil
			}
			for _, simpler := range rules {
				if replacement := simpler(b, v); replacement != nil {
					changed = true
					return replacement
				}
			}
			return seen.find(v)
		})
		f.Prune()
	}
}

// expressions finds the ops that repeat an earlier one. Repeats have the same newest operand, and most values are that of only a few ops.
type expressions struct {
	byOperand [][4]*ir.Value // by the newest operand's position
	others    map[string]*ir.Value
}

// find returns an earlier op that computes the same as v, or else remembers v.
func (e *expressions) find(v *ir.Value) *ir.Value {
	newest := -1
	for _, arg := range v.Args {
		newest = max(newest, arg.Position())
	}
	for newest >= len(e.byOperand) {
		e.byOperand = append(e.byOperand, [4]*ir.Value{})
	}
	for i := 0; newest >= 0 && i < len(e.byOperand[newest]); i++ {
		if earlier := e.byOperand[newest][i]; earlier == nil {
			e.byOperand[newest][i] = v
			return nil
		} else if earlier.Op == v.Op && slices.Equal(earlier.Args, v.Args) && earlier.Signature() == v.Signature() {
			return earlier
		}
	}
	key := ""
	for _, arg := range v.Args {
		key += strconv.Itoa(arg.Position()) + " "
	}
	key += v.Signature()
	earlier := e.others[key]
	if earlier == nil {
		e.others[key] = v
	}
	return earlier
}

func isEmpty(v *ir.Value) bool { return v.Size() == 0 }

func dropEmpty(b *ir.Builder, v *ir.Value) *ir.Value {
	switch {
	case v.Op != ir.OpConst && isEmpty(v):
		return b.Const(ir.NewTensor(v.Type))
	case !slices.ContainsFunc(v.Args, isEmpty):
		return nil
	case v.Op == ir.OpConcat:
		return b.Concat(v.Axis, slices.DeleteFunc(slices.Clone(v.Args), isEmpty)...)
	case v.Op == ir.OpScatterAdd:
		return v.Args[0]
	case v.Op == ir.OpReduceMax || v.Op == ir.OpLogSumExp:
		return b.Full(v.Type, math.Inf(-1))
	}
	return b.Full(v.Type, 0)
}

func foldScalars(b *ir.Builder, v *ir.Value) *ir.Value {
	if class := v.Op.Class(); v.Size() != 1 || class != ir.Elementwise && class != ir.View {
		return nil
	}
	var args []*ir.Tensor
	for _, arg := range v.Args {
		if arg.Op != ir.OpConst {
			return nil
		}
		args = append(args, arg.Data)
	}
	return b.Const(interp.Apply(v, args...))
}

func mergeViews(b *ir.Builder, v *ir.Value) *ir.Value {
	if class := v.Op.Class(); len(v.Args) != 1 || class != ir.View && class != ir.Reduction {
		return nil
	}
	x := v.Args[0]
	switch {
	case keepsOrder(v) && (v.Op != ir.OpReshape || x.Shape.Equal(v.Shape)):
		return b.Reshape(x, v.Shape...)
	case v.Op == ir.OpPad && v.Shape.Equal(x.Shape): // with no margin, it only reverses some axes
		return b.Slice(x, v.Start, v.Step, v.Shape)
	case v.Op == ir.OpReshape && x.Op == ir.OpReshape:
		return b.Reshape(x.Args[0], v.Shape...)
	case v.Op == ir.OpTranspose && x.Op == ir.OpTranspose:
		axes := make([]int, v.Rank())
		for i, axis := range v.Axes {
			axes[i] = x.Axes[axis]
		}
		return b.Transpose(x.Args[0], axes...)
	case v.Op == ir.OpBroadcast && x.Op == ir.OpBroadcast:
		return b.Broadcast(x.Args[0], v.Shape)
	case v.Op.Class() == ir.View && v.Op != ir.OpPad && x.Op == ir.OpBroadcast && x.Args[0].Size() == 1:
		return b.Broadcast(b.Reshape(x.Args[0]), v.Shape)
	}
	return nil
}

// keepsOrder reports whether a view or reduction of one operand is only a reshape.
func keepsOrder(v *ir.Value) bool {
	x := v.Args[0]
	if v.Op == ir.OpWindow {
		return false
	}
	for axis, step := range v.Step {
		if step != 1 && x.Shape[axis] > 1 {
			return false
		}
	}
	if v.Op == ir.OpTranspose {
		return slices.IsSorted(slices.DeleteFunc(slices.Clone(v.Axes), func(axis int) bool { return x.Shape[axis] == 1 }))
	}
	return v.Size() == x.Size()
}

// sinkBroadcasts lets an elementwise op stretch its own operands, and so work on fewer elements.
func sinkBroadcasts(b *ir.Builder, v *ir.Value) *ir.Value {
	if v.Op.Class() != ir.Elementwise {
		return nil
	}
	narrow := *v
	narrow.Args = slices.Clone(v.Args)
	for i, arg := range v.Args {
		if arg.Op == ir.OpBroadcast {
			narrow.Args[i] = arg.Args[0]
		}
	}
	if slices.Equal(narrow.Args, v.Args) {
		return nil
	}
	return b.Broadcast(b.Emit(narrow), v.Shape)
}

func is(v *ir.Value, constant float64) bool {
	x, ok := v.Splat()
	return ok && x == constant
}

func applyAlgebra(b *ir.Builder, v *ir.Value) *ir.Value {
	if v.Op.Class() != ir.Elementwise {
		return nil
	}
	if simpler := identity(b, v); simpler != nil {
		return b.Broadcast(simpler, v.Shape)
	}
	return nil
}

func identity(b *ir.Builder, v *ir.Value) *ir.Value {
	x, y := v.Args[0], v.Args[len(v.Args)-1]
	switch v.Op {
	case ir.OpAdd, ir.OpOr:
		return either(v, func(x, y *ir.Value) *ir.Value { return when(is(y, 0), x) })
	case ir.OpMul, ir.OpAnd:
		return either(v, func(x, y *ir.Value) *ir.Value { return when(is(y, 1), x) })
	case ir.OpSub:
		return when(is(y, 0), x)
	case ir.OpDiv:
		// A power of two has an exact reciprocal.
		divisor, _ := y.Splat()
		if fraction, exponent := math.Frexp(divisor); fraction == 0.5 && v.DType == ir.F32 && max(exponent, -exponent) < 100 {
			return b.Scale(x, 1/divisor)
		}
	case ir.OpNeg, ir.OpNot:
		if x.Op == v.Op {
			return x.Args[0]
		}
	case ir.OpSelect:
		if cond, known := x.Splat(); known {
			return v.Args[2-int(cond)]
		}
	case ir.OpCast:
		if x.DType == v.DType {
			return x
		} else if isWidening(x) && x.DType.IsFloat() == v.DType.IsFloat() {
			return b.Cast(x.Args[0], v.DType)
		}
	case ir.OpPow:
		return expandPower(b, x, y)
	}
	return nil
}

// isWidening reports whether v is a cast that loses nothing.
func isWidening(v *ir.Value) bool {
	return v.Op == ir.OpCast && v.DType.IsFloat() == v.Args[0].DType.IsFloat() && v.DType.Size() > v.Args[0].DType.Size()
}

// expandPower spells out the powers that PyTorch does.
func expandPower(b *ir.Builder, x, exponent *ir.Value) *ir.Value {
	switch n, _ := exponent.Splat(); n {
	case 0.5:
		return b.Op(ir.OpSqrt, x)
	case 1:
		return x
	case 2:
		return b.Mul(x, x)
	case 3:
		return b.Mul(b.Mul(x, x), x)
	case -0.5, -1, -2:
		return b.Div(b.Like(x, 1), expandPower(b, x, b.Like(x, -n)))
	}
	return nil
}

// either tries a match on the operands of a commutative op in both orders.
func either(v *ir.Value, match func(x, y *ir.Value) *ir.Value) *ir.Value {
	if found := match(v.Args[0], v.Args[1]); found != nil {
		return found
	}
	return match(v.Args[1], v.Args[0])
}

func when(ok bool, v *ir.Value) *ir.Value {
	if ok {
		return v
	}
	return nil
}
