package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// This is the part of global-loss that takes an op from the global batch to the micro-batch.

// canShrink reports whether v does the same to a sample wherever along an axis that stands.
func (k *batchCutter) canShrink(v *ir.Value, a sampleAxis) bool {
	if v.Op == ir.OpScatterAdd && a.axis == 0 {
		_, ownRows := k.operandAxis(v, 1, a)
		return ownRows
	}
	return a.axis < v.Rank()-2 || v.Op != ir.OpAttention && v.Triangle == ir.Whole && v.Limited == ir.Unlimited
}

// shrink emits v for the micro-batch, given the axis of its result that holds the samples.
func (k *batchCutter) shrink(v *ir.Value, a sampleAxis) *ir.Value {
	dup := *v
	dup.Args, dup.Shape = nil, k.shrunk(v.Shape, a)
	if v.Op == ir.OpSlice || v.Op == ir.OpPad {
		dup.Start = k.shrunk(v.Start, a)
	}
	for i, x := range v.Args {
		switch own, hasRows := k.operandAxis(v, i, a); {
		case k.isLocal(x):
			dup.Args = append(dup.Args, k.local[x])
		case hasRows:
			dup.Args = append(dup.Args, k.cut(x, own))
		default:
			dup.Args = append(dup.Args, k.whole[x])
		}
	}
	if table := k.axes[v.Args[0]]; v.Op == ir.OpGather && table != nil && table[0].axis == 0 {
		dup.Args[1] = k.localIndices(v.Args[1], dup.Args[1], a, table[0].inner)
	} else if v.Op == ir.OpScatterAdd && a.axis == 0 {
		picked, _ := k.operandAxis(v, 1, a)
		dup.Args[1] = k.localIndices(v.Args[1], dup.Args[1], picked, a.inner)
	}
	return k.Emit(dup)
}

func (k *batchCutter) shrunk(shape ir.Shape, a sampleAxis) ir.Shape {
	return shape.With(a.axis, shape[a.axis]/k.batch*k.c.Strategy.MicroBatch)
}

// operandAxis is the inverse of [sampleFlow.follow]: the axis of operand i, if any, that becomes a sample axis of v.
func (k *batchCutter) operandAxis(v *ir.Value, i int, a sampleAxis) (_ sampleAxis, ok bool) {
	x := v.Args[i]
	switch {
	case v.Op == ir.OpReshape:
		var m sampleMove
		if k.followAxis(&m, &ir.Value{Op: ir.OpReshape, Args: []*ir.Value{v}, Type: x.Type}, 0, a); m.lost {
			return a, false
		}
		return m.kept[0], true
	case v.Op == ir.OpGather && i == 0:
		return sampleAxis{a.axis - v.Args[1].Rank() + 1, a.inner}, a.axis >= v.Args[1].Rank()
	case v.Op == ir.OpGather:
		return a, a.axis < x.Rank()
	case v.Op == ir.OpScatterAdd && i > 0 && a.axis == 0:
		return k.pickedSamples(v.Args[1], a.inner)
	case v.Op == ir.OpScatterAdd && i > 0:
		return sampleAxis{a.axis + v.Args[1].Rank() - 1, a.inner}, i == 2
	case v.Op == ir.OpScatterAdd, v.Op == ir.OpPermute, v.Op == ir.OpUnpermute:
		return a, true
	case v.Grouped != "":
		return a, i == 0
	}
	for axis, n := range x.Shape {
		var m sampleMove
		if own := (sampleAxis{axis, a.inner}); n%(a.inner*k.batch) == 0 {
			if k.followAxis(&m, v, i, own); !m.lost && m.combined == nil && slices.Contains(m.kept, a) {
				return own, true
			}
		}
	}
	return a, false
}

// localIndices turns the micro-batch's indices into a table of the global batch, in which each sample has a run of inner rows,
// into those into its own table. They are the part of old along a.
func (k *batchCutter) localIndices(old, own *ir.Value, a sampleAxis, inner int) *ir.Value {
	micro := k.c.Strategy.MicroBatch
	if known := k.folder.Fold(old); known != nil && known.Tile.Shape[a.axis] == 1 && k.stepsBySample(known, a.axis, inner) {
		return k.Narrow(k.whole[old], a.axis, 0, micro) // they stay constant
	}
	period := k.Like(own, float64(micro*inner))
	return k.Add(k.Mul(k.Div(own, k.Like(own, float64(k.batch*inner))), period), k.Op(ir.OpRem, own, period))
}

// cut is the micro-batch's part of a value that is no part of the encoder. One that is the same for all samples is never built whole.
func (k *batchCutter) cut(x *ir.Value, a sampleAxis) *ir.Value {
	key := batchCut{x, a}
	if k.cuts[key] != nil {
		return k.cuts[key]
	}
	followed := x.Op == ir.OpBroadcast
	for i := range x.Args {
		_, hasRows := k.operandAxis(x, i, a)
		followed = followed || hasRows && !k.fromData[x]
	}
	own := ir.Type{DType: x.DType, Shape: k.shrunk(x.Shape, a)}
	switch known := k.folder.Fold(x); {
	case x.Op == ir.OpIota && x.Axis == a.axis && x.Shape[a.axis] == a.inner*k.batch:
		first := k.Scale(k.Cast(k.position(), x.DType), float64(own.Shape[a.axis]))
		k.cuts[key] = k.Add(first, k.Iota(own, a.axis))
	case followed && k.canShrink(x, a) && !sortsRows(x) && !slices.ContainsFunc(x.Args, k.isLocal):
		k.cuts[key] = k.shrink(x, a)
	case known != nil && known.Slopes[a.axis] == 0 && a.inner%known.Tile.Shape[a.axis] == 0:
		k.cuts[key] = k.Narrow(k.whole[x], a.axis, 0, own.Shape[a.axis])
	default:
		k.cuts[key] = k.ownPart(k.wholeOf(x), a)
	}
	return k.cuts[key]
}

func sortsRows(v *ir.Value) bool {
	return v.Op == ir.OpPermute || v.Op == ir.OpUnpermute || v.Op == ir.OpGroupEnds || v.Grouped != ""
}
