package spmd

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// reshard turns a rank's part of a value of some shape into its part under another layout.
//
//	from \ to  whole       split           partial
//	whole                  its own block   1/n of it
//	split      all-gather  all-to-all
//	partial    all-reduce  reduce-scatter
func (l *lowering) reshard(from held, to layout, shape ir.Shape) *ir.Value {
	x, attrs := from.Value, ir.Attrs{Group: l.Group, Purpose: ir.ForActivations}
	local := to.local(shape, l.ranks())
	switch {
	case from.partial && to.isSplit():
		attrs.Shapes = []ir.Shape{{local.Size()}}
		return l.Reshape(l.Communicate(ir.OpReduceScatter, attrs, l.blocks(x, to, l.repeatLast))[0], local...)
	case from.partial:
		return l.Communicate(ir.OpAllReduce, attrs, x)[0]
	case from.isSplit() && to.isSplit():
		return l.join(l.AllToAll(attrs, l.blocks(x, to, l.repeatLast)), from.layout, local)
	case from.isSplit():
		return l.join(l.gatherBlocks(x), from.layout, shape)
	case to.isSplit():
		return l.take(x, to)
	}
	return l.Scale(x, 1/float64(l.ranks()))
}

// gatherBlocks stacks every rank's x along a new first axis.
func (l *lowering) gatherBlocks(x *ir.Value) *ir.Value {
	return l.AllGather(ir.Attrs{Group: l.Group, Purpose: ir.ForActivations}, l.Reshape(x, x.Size()), l.stacked(x.Shape))
}

func (l *lowering) stacked(block ir.Shape) ir.Shape { return slices.Concat(ir.Shape{l.ranks()}, block) }

func (l *lowering) position() *ir.Value { return l.Position(l.Mesh, l.Name) }

// take is this rank's part of a whole value.
func (l *lowering) take(x *ir.Value, split layout) *ir.Value {
	return l.Gather(l.blocks(x, split, l.repeatLast), l.position())
}

// positions says where along a split axis each of this rank's elements lies. It broadcasts to the local shape.
func (l *lowering) positions(shape ir.Shape, split layout) *ir.Value {
	return l.Op(ir.OpCopy, l.take(l.Iota(ir.Type{DType: ir.I32, Shape: onlyAxis(shape, split.axis)}, split.axis), split))
}

// real is false where this rank's part is padding. It broadcasts to the local shape.
func (l *lowering) real(shape ir.Shape, split layout) *ir.Value {
	zeros := func(x *ir.Value, units int) *ir.Value { return l.Frame(x, 1, 0, units) }
	ones := l.Full(ir.Type{DType: ir.I32, Shape: onlyAxis(shape, split.axis)}, 1)
	return l.Cast(l.Op(ir.OpCopy, l.Gather(l.blocks(ones, split, zeros), l.position())), ir.Bool)
}

func onlyAxis(shape ir.Shape, axis int) ir.Shape {
	return ir.Shape(slices.Repeat([]int{1}, len(shape))).With(axis, shape[axis])
}

// repeatLast pads [runs, units, width] with copies of the last unit. Any op is then as finite on the padding as on real data,
// and the zero cotangents there cannot meet an infinity.
func (l *lowering) repeatLast(x *ir.Value, units int) *ir.Value {
	if units == x.Dim(1) {
		return x
	}
	return l.Concat(1, x, l.Broadcast(l.Narrow(x, 1, x.Dim(1)-1, 1), x.Shape.With(1, units-x.Dim(1))))
}

// blocks stacks each rank's part of x along a new first axis. It only views x.
func (l *lowering) blocks(x *ir.Value, split layout, pad func(x *ir.Value, units int) *ir.Value) *ir.Value {
	ranks, unit := l.ranks(), x.Shape[split.axis+1:].Size()
	runs, share := x.Size()/(split.Period()*unit), split.Share(ranks)
	periods, first := l.Reshape(x, runs, split.Period()*unit), 0
	var parts []*ir.Value
	for _, width := range split.Widths {
		width *= unit
		segment := l.Reshape(l.Narrow(periods, 1, first, split.Units*width), runs, split.Units, width)
		parts, first = append(parts, l.Reshape(pad(segment, ranks*share), runs, ranks, share*width)), first+split.Units*width
	}
	return l.Reshape(l.SwapAxes(l.concat(2, parts), 0, 1), l.stacked(split.local(x.Shape, ranks))...)
}

// join undoes [lowering.blocks].
func (l *lowering) join(blocks *ir.Value, split layout, shape ir.Shape) *ir.Value {
	ranks, unit := l.ranks(), shape[split.axis+1:].Size()
	runs, share := shape.Size()/(split.Period()*unit), split.Share(ranks)
	periods, first := l.SwapAxes(l.Reshape(blocks, ranks, runs, blocks.Size()/(ranks*runs)), 0, 1), 0
	var parts []*ir.Value
	for _, width := range split.Widths {
		width *= unit
		segment := l.Reshape(l.Narrow(periods, 2, first, share*width), runs, ranks*share, width)
		parts, first = append(parts, l.Reshape(l.Narrow(segment, 1, 0, split.Units), runs, split.Units*width)), first+share*width
	}
	return l.Reshape(l.concat(1, parts), shape...)
}

func (l *lowering) concat(axis int, parts []*ir.Value) *ir.Value {
	if len(parts) == 1 {
		return parts[0]
	}
	return l.Concat(axis, parts...)
}
