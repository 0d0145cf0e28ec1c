package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// sampleAxis says that position i of an axis belongs to sample (i / inner) mod micro-batch. An input has {0, 1}, and
// [batch·time, width] has {0, time}. A matrix of similarities between samples has two.
type sampleAxis struct{ axis, inner int }

// sampleMove is what an op does with the sample axes of its operands.
type sampleMove struct {
	kept     []sampleAxis   // of the result
	combined [][]sampleAxis // of each operand, those that the op sums or normalizes over; nil if there is none
	lost     bool           // the op rearranges samples in a way that no sampleAxis describes
}

func (m *sampleMove) keep(axes ...sampleAxis) {
	for _, a := range axes {
		if !slices.Contains(m.kept, a) {
			m.kept = append(m.kept, a)
		}
	}
}

func (m *sampleMove) combine(v *ir.Value, operand int, a sampleAxis) {
	if m.combined == nil {
		m.combined = make([][]sampleAxis, len(v.Args))
	}
	m.combined[operand] = append(m.combined[operand], a)
}

// follow is the rule of each op. It needs the sample axes of the operands.
func (s *sampleFlow) follow(v *ir.Value) (m sampleMove) {
	if s.batch == 1 {
		return s.followSingle(v)
	} else if m, ok := s.followPermuted(v); ok {
		return m
	}
	switch v.Op {
	case ir.OpGather:
		return s.followGather(v)
	case ir.OpScatterAdd:
		return s.followScatter(v)
	case ir.OpResult:
		return sampleMove{kept: s.axes[v.Operands()[0]]}
	case ir.OpRowsLike:
		for _, a := range s.axes[v.Args[1]] {
			if a.axis == v.Axis {
				m.keep(sampleAxis{0, a.inner})
			}
		}
	}
	for i, x := range v.DataArgs() {
		for _, a := range s.axes[x] {
			s.followAxis(&m, v, i, a)
		}
	}
	// Within one axis, two sample axes must be separate digits of the position.
	slices.SortFunc(m.kept, func(a, b sampleAxis) int { return cmp.Or(a.axis-b.axis, a.inner-b.inner) })
	for i := 1; i < len(m.kept); i++ {
		if a, b := m.kept[i-1], m.kept[i]; a.axis == b.axis && b.inner%(a.inner*s.batch) != 0 {
			m.lost = true
		}
	}
	return m
}

// followAxis follows one sample axis of operand i.
func (s *sampleFlow) followAxis(m *sampleMove, v *ir.Value, i int, a sampleAxis) {
	x, last := v.Args[i], v.Args[i].Rank()-1
	period := a.inner * s.batch
	keepIf := func(ok bool, axis int) {
		if m.lost = m.lost || !ok; ok {
			m.keep(sampleAxis{axis, a.inner})
		}
	}
	switch v.Op {
	case ir.OpReshape:
		stride := a.inner * x.Shape[a.axis+1:].Size()
		for axis, step := range v.Shape.Strides() {
			if step > 0 && stride%step == 0 && v.Shape[axis]*step%(stride*s.batch) == 0 {
				m.keep(sampleAxis{axis, stride / step})
				return
			}
		}
		m.lost = true
	case ir.OpTranspose:
		keepIf(true, slices.Index(v.Axes, a.axis))
	case ir.OpSlice, ir.OpPad:
		keepIf(v.Step[a.axis] == 1 && v.Start[a.axis]%period == 0 && v.Shape[a.axis]%period == 0, a.axis)
	case ir.OpConcat:
		keepIf(!slices.ContainsFunc(v.Args, func(part *ir.Value) bool { return part.Shape[a.axis]%period != 0 }), a.axis)
	case ir.OpWindow:
		keepIf(a.axis != v.Axis, a.axis+min(max(a.axis-v.Axis, 0), 1))
	case ir.OpReduceSum, ir.OpReduceMax:
		if slices.Contains(v.Axes, a.axis) {
			m.combine(v, i, a)
		} else {
			m.keep(a)
		}
	case ir.OpMatMul:
		if a.axis == last-i {
			m.combine(v, i, a)
		} else {
			m.keep(a)
		}
	case ir.OpSoftmax, ir.OpLogSoftmax, ir.OpLogSumExp, ir.OpCrossEntropy:
		over := i == 0 && a.axis == last
		if over {
			m.combine(v, i, a)
		}
		if !over || v.Op == ir.OpSoftmax || v.Op == ir.OpLogSoftmax {
			m.keep(a)
		}
	case ir.OpLayerNorm, ir.OpRMSNorm:
		keepIf(a.axis != last, a.axis)
	case ir.OpAttention: // only the batch axes and the queries may hold samples
		axis := a.axis + v.Rank() - x.Rank()
		keepIf(a.axis < last-1 || a.axis == last-1 && i%3 == 0, axis)
	case ir.OpConv, ir.OpConvTranspose:
		keepIf(i == 0 && a.axis == 0, 0)
	case ir.OpAllReduce:
		m.combine(v, i, a)
	case ir.OpStore:
	default: // elementwise ops, and the composites that act like them, broadcast from the last axis
		keepIf(true, a.axis+v.Rank()-x.Rank())
	}
}

// followSingle is for a micro-batch of one, whose sample axis no shape shows. No padding can share it with a
// sample, so all that matters is where the sample is summed to a scalar.
func (s *sampleFlow) followSingle(v *ir.Value) (m sampleMove) {
	args := v.DataArgs()
	if v.Op == ir.OpResult {
		args = v.Operands()
	}
	for i, x := range args {
		switch {
		case s.axes[x] == nil:
		case v.Op == ir.OpAllReduce || v.Op == ir.OpReduceSum && v.Size() == 1 && v.Axes[0] == 0:
			m.combine(v, i, sampleAxis{0, x.Size()})
		case v.DType != ir.Void:
			m.keep(sampleAxis{0, 1})
		}
	}
	return m
}
