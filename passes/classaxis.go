package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// classesLast transposes logits, if need be, so that their classes are on the last axis. PyTorch's cross_entropy takes
// them on axis 1, as a convolution gives them, and a linear layer gives them last. The shape of the labels decides
// where it can, and otherwise the model's last layer does.
func (l lossBuilder) classesLast(logits *ir.Value) (_ *ir.Value, moved bool) {
	last, labels := logits.Rank()-1, l.c.LabelShape
	fits := func(axis int) bool {
		return len(labels) > 0 && slices.Equal(withoutOnes(labels[1:]), withoutOnes(slices.Delete(slices.Clone(logits.Shape), axis, axis+1)[1:]))
	}
	axis := l.c.ClassAxis
	switch {
	case axis < 0 || last == 1:
		axis = last
	case axis != 0:
	case fits(1) && !fits(last):
		axis = 1
	case fits(last) && !fits(1):
		axis = last
	default:
		if axis = featureAxis(logits); axis != 1 && logits.Shape[1] != logits.Shape[last] { // labels for axis 1 would be refused
			axis = last
		}
	}
	if axis != 1 && axis != last {
		refuse("the classes of %q, which is %v, could be on axis 1 or on the last; say which with %v 1 or %[3]v -1", l.output.Name, logits.Type, option.ClassAxis)
	}
	if axis == last {
		return logits, false
	}
	return l.ChannelsLast(logits), true
}

func withoutOnes(shape ir.Shape) ir.Shape {
	return slices.DeleteFunc(slices.Clone(shape), func(n int) bool { return n == 1 })
}

// featureAxis is the axis of v that holds the outputs of the layer that computed it, or 0 if that is not clear.
func featureAxis(v *ir.Value) int {
	var x *ir.Value
	for _, arg := range v.Args {
		if arg.DType.IsFloat() && (x == nil || arg.Size() > x.Size()) {
			x = arg
		}
	}
	switch {
	case x == nil:
		return 0
	case v.Op == ir.OpMatMul, v.Op == ir.OpAttention, isConv(v), v.Op == ir.OpGather && weightBeneath(x) != nil:
		return v.Rank() - 1
	}
	axis := featureAxis(x)
	switch {
	case axis == 0:
		return 0
	case v.Op == ir.OpTranspose:
		return slices.Index(v.Axes, axis)
	case v.Op == ir.OpReshape:
		for at, n := range v.Shape {
			if n == x.Shape[axis] && v.Shape[at+1:].Size() == x.Shape[axis+1:].Size() {
				return at
			}
		}
		return 0
	}
	return axis + v.Rank() - x.Rank()
}
