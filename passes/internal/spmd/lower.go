package spmd

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// lowering builds one rank's function from a plan.
type lowering struct {
	*plan
	*ir.Builder
	built map[*ir.Value][]held // each value in the layouts that it has been needed in, its own first
}

// held is a rank's part of a value.
type held struct {
	layout
	*ir.Value
}

func lower(m *ir.Module, p *plan) {
	l := &lowering{p, &ir.Builder{Module: m, Func: p.f}, map[*ir.Value][]held{}}
	ops := p.ops()
	p.f.Values = nil
	for _, v := range ops {
		f := p.formOf(v)
		l.built[v] = []held{{f.result, l.emit(v, f)}}
	}
	p.f.Prune()
}

// need is v in a layout. Whatever that takes is done once, and in the scope of the first op to ask.
func (l *lowering) need(v *ir.Value, want layout) *ir.Value {
	if i := slices.IndexFunc(l.built[v], func(h held) bool { return h.is(want) }); i >= 0 {
		return l.built[v][i].Value
	}
	defer func(scope string) { l.Scope = scope }(l.Scope)
	x, own := l.rebuild(v, want), l.built[v][0]
	if own.partial {
		l.Scope = v.Scope // so that a recomputed module keeps the sum, and not its terms
	}
	switch {
	case x != nil:
	case own.isSplit() && !want.is(whole) && (want.partial || want.axis == own.axis):
		x = l.reshard(held{whole, l.need(v, whole)}, want, v.Shape)
	default:
		x = l.reshard(own, want, v.Shape)
	}
	l.built[v] = append(l.built[v], held{want, x})
	return x
}

// rebuild computes v again in another layout, where that beats moving it: no weight feeds it, or it repeats a smaller value, as
// grouped heads do. It returns nil otherwise.
func (l *lowering) rebuild(v *ir.Value, want layout) *ir.Value {
	source := v
	for len(source.Args) == 1 && (source.Op.Class() == ir.View || source.Op == ir.OpCast) {
		source = source.Args[0]
	}
	repeats := l.built[v][0].isSplit() && l.built[source][0].isSplit() && source.Size() < v.Size()
	switch {
	case !l.isFree(v) && !repeats || want.partial:
		return nil
	case want.is(whole):
		return l.emit(v, wholeForm(v))
	}
	if f, ok := follow(v, theResult, want); ok {
		return l.emit(v, f)
	} else if repeats && source.Size()*l.ranks() <= v.Size() {
		return l.take(l.need(v, whole), want)
	}
	return nil
}

// emit builds v in a form.
func (l *lowering) emit(v *ir.Value, f form) *ir.Value {
	ranks, op, padsWeight := l.ranks(), *v, false
	op.Args, op.Shape, l.Scope = nil, f.result.local(v.Shape, ranks), v.Scope
	for i, x := range v.Operands() {
		part, padded := l.need(x, f.operands[i]), f.operands[i].isPadded(ranks)
		isWeight := l.origins[x] == fromWeights && l.isActivation(v)
		switch padsWeight = padsWeight || padded && isWeight; {
		case !padded:
		case l.Weights && hasPole(v, i): // the zeros that pad a weight must give no infinity, which even a zero cotangent would spread
			part = l.Select(l.real(x.Shape, f.operands[i]), part, l.offPole(part))
		case f.result.partial && !isWeight && v.Op != ir.OpGroupEnds: // padding must add nothing to a sum
			part = l.Where(l.real(x.Shape, f.operands[i]), part)
		}
		op.Args = append(op.Args, part)
	}
	result := l.localOp(v, op, f)
	if padsWeight && f.result.isSplit() { // whatever follows from the zeros that pad a weight, their gradient is zero
		result = l.Where(l.real(v.Shape, f.result), result)
	}
	if f.result.partial && v.DType.IsFloat() && !slices.ContainsFunc(f.operands, partial.is) {
		result = l.markPartial(result)
	}
	return result
}

// hasPole reports whether v, or its slope, may be infinite where operand i is zero.
func hasPole(v *ir.Value, i int) bool {
	switch v.Op {
	case ir.OpDiv:
		return i == 1
	case ir.OpLog, ir.OpSqrt, ir.OpPow:
		return i == 0
	}
	return (v.Op == ir.OpLayerNorm || v.Op == ir.OpRMSNorm) && v.Epsilon == 0
}

// offPole is 1 and 2 in turn along x's last axis, so that neither an element nor a row's variance is zero.
func (l *lowering) offPole(x *ir.Value) *ir.Value {
	steps := l.Iota(ir.TypeOf(ir.I32, x.Dim(-1)), 0)
	return l.Cast(l.Add(l.Op(ir.OpRem, steps, l.Like(steps, 2)), l.Like(steps, 1)), x.DType)
}

// markPartial tells the verifier where a partial sum begins.
func (l *lowering) markPartial(x *ir.Value) *ir.Value {
	if x.Sharding != nil { // it is one over another axis too
		x = l.Emit(ir.Value{Op: ir.OpReshape, Args: []*ir.Value{x}, Type: x.Type})
	}
	x.Sharding = &ir.Sharding{Partial: l.Group}
	return x
}

// localOp is op, which is v with its local operands and shape. A few ops must also know where in the whole their part lies.
func (l *lowering) localOp(v *ir.Value, op ir.Value, f form) *ir.Value {
	switch split := f.result; {
	case v.Op == ir.OpResult:
		attrs := v.Collective().Attrs
		if attrs.Shapes != nil {
			attrs.Shapes = []ir.Shape{op.Shape}
		}
		return l.Communicate(v.Collective().Op, attrs, op.Args[0])[0]
	case v.Op == ir.OpIota && split.isSplit() && split.axis == v.Axis:
		return l.Broadcast(l.Cast(l.positions(v.Shape, split), v.DType), op.Shape)
	case v.Op == ir.OpSlice && split.isSplit():
		op.Start = ir.Shape(v.Start).With(split.axis, split.Extent(v.Start[split.axis], l.ranks()))
	case v.Op == ir.OpGather && f.operands[0].isSplit() && split.partial:
		return l.lookUp(op.Args[0], op.Args[1])
	case v.Op == ir.OpCrossEntropy && f.operands[0].isSplit() && !split.isSplit():
		return l.crossEntropy(op.Args[0], op.Args[1], v.Args[0].Shape, f.operands[0])
	case v.Op == ir.OpAttention && v.Causal && split.isSplit() && split.axis == v.Rank()-2:
		l.hideFuture(&op, l.positions(v.Shape, split))
	}
	return l.Emit(op)
}

// hideFuture turns an attention's causal bound into a bias, given where its queries lie.
func (l *lowering) hideFuture(attention *ir.Value, queries *ir.Value) {
	keys := l.Iota(ir.TypeOf(ir.I32, attention.Args[1].Dim(-2)), 0)
	visible, rest := l.Op(ir.OpLe, keys, queries), attention.Args[3:]
	bias := attention.Bias()
	if bias == nil {
		bias = l.Scalar(attention.DType, 0)
	} else {
		rest = rest[1:]
	}
	bias = l.Select(visible, bias, l.Like(bias, math.Inf(-1)))
	attention.Args, attention.Causal = slices.Concat(attention.Args[:3], []*ir.Value{bias}, rest), false
}
