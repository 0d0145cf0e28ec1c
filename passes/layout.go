package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// keepChannelsLast lets images stay as convolutions want them. Front ends follow PyTorch, where channels come
// first, and transpose on the way into and out of each convolution. This pass moves the way out down through the ops
// that do not care, until it cancels the next way in. Autodiff comes later, so gradients get the same layout.
//
//	conv(last(relu(first(conv(x)))))  →  conv(relu(conv(x)))
func keepChannelsLast(c *compilation) {
	f := c.Func(ir.Model)
	if !slices.ContainsFunc(f.Values, isConv) {
		return
	}
	f.Rewrite(c.Module, func(b *ir.Builder, v *ir.Value) *ir.Value {
		if v.Op == ir.OpTranspose {
			return mergeViews(b, v)
		}
		if !slices.ContainsFunc(v.Args, func(arg *ir.Value) bool { return decidesLayout(v, arg) }) {
			return nil
		}
		moved, ok := withChannelsLast(*v)
		if !ok {
			return nil
		}
		for i, arg := range v.Args {
			moved.Args[i] = channelsLast(b, arg, v.Rank())
		}
		return b.ChannelsFirst(b.Emit(moved))
	})
	simplifyFunc(c.Module, f)
}

func isConv(v *ir.Value) bool { return v.Op == ir.OpConv || v.Op == ir.OpConvTranspose }

// isChannelsFirst reports whether v is an [ir.Builder.ChannelsFirst].
func isChannelsFirst(v *ir.Value) bool {
	return v.Op == ir.OpTranspose && v.Rank() > 2 && slices.Equal(rotated(v.Axes), ir.AxisRange(0, v.Rank()))
}

// decidesLayout reports whether an operand of v is a whole image that is stored with its channels last.
func decidesLayout(v, arg *ir.Value) bool {
	return isChannelsFirst(arg) && arg.Rank() == v.Rank() && (v.Op.Class() != ir.Elementwise || arg.Size() == v.Size())
}

// withChannelsLast is v as it would be for operands whose channels come last, if there is such an op.
func withChannelsLast(v ir.Value) (_ ir.Value, ok bool) {
	order := rotated(ir.AxisRange(0, v.Rank()))
	switch {
	case v.Op.Class() == ir.Elementwise, v.Op == ir.OpIfTraining, v.Op == ir.OpDetach: // not dropout, whose mask follows positions
	case v.Op.Class() == ir.Reduction:
		v.Axes = slices.DeleteFunc(ir.AxisRange(0, v.Rank()), func(axis int) bool { return !slices.Contains(v.Axes, order[axis]) })
	case v.Op == ir.OpSlice, v.Op == ir.OpPad:
		v.Start, v.Step = rotated(v.Start), rotated(v.Step)
	case v.Op == ir.OpConcat:
		v.Axis = slices.Index(order, v.Axis)
	default:
		return v, false
	}
	v.Shape, v.Args = rotated(v.Shape), slices.Clone(v.Args)
	return v, true
}

// channelsLast transposes an operand, which may broadcast, of an op with this many axes.
func channelsLast(b *ir.Builder, x *ir.Value, rank int) *ir.Value {
	switch {
	case x.Rank() == 0:
		return x
	case isChannelsFirst(x) && x.Rank() == rank:
		return x.Args[0]
	}
	return b.ChannelsLast(b.Reshape(x, append(slices.Repeat([]int{1}, rank-x.Rank()), x.Shape...)...))
}

// rotated moves the second of a list, which stands for the channels, to its end.
func rotated(list []int) []int { return slices.Concat(list[:1], list[2:], list[1:2]) }
