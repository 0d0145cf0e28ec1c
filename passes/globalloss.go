package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/ir"
)

// spanGlobalBatch takes a model that was built for the whole global batch, and cuts it where its samples meet. The encoder,
// which is every op that works on each sample alone, shrinks to the micro-batch. The head keeps its size, and gathers what
// it reads of the encoder. So no label, mask or mean in it has to be understood: it is the very head of one rank.
//
// Every replica computes the same head, and autodiff transposes the gathers. With one micro-batch that is all, and the model may
// go back to its own samples after a statistic, as in a batch norm. With more, each writes its row of a table, which [hoistHead] sees to.
//
//	e = f(x : [8,…]); g(e)  →  e = f(x : [4,…]); g(all_gather(e))
func spanGlobalBatch(c *compilation) {
	if !c.Facts.GlobalLoss {
		return
	} else if c.Strategy.Reproducible.On {
		refuse("dscc.reproducible cannot keep its promise under dscc.global_loss, whose sums over samples follow the ranks; remove one of the two")
	} else if c.replicasDiverge() {
		refuse("dscc.global_loss needs one set of weights, and under SlowMo each node has its own; remove one of the two")
	}
	f := c.Func(ir.Model)
	f.Edit(c.Module, func(_ *ir.Builder, v *ir.Value) *ir.Value { // the model's own sums over ranks are now over one
		if start := v.Collective(); start != nil {
			return start.Args[v.Index]
		}
		return nil
	})
	f.Prune()

	k := &batchCutter{
		sampleFlow: &sampleFlow{batch: c.globalBatch(), axes: map[*ir.Value][]sampleAxis{}, sortedBy: map[*ir.Value]*ir.Value{}},
		Builder:    &ir.Builder{Module: c.Module, Func: f}, c: c,
		fromData: map[*ir.Value]bool{}, learned: map[*ir.Value]bool{},
		local: map[*ir.Value]*ir.Value{}, whole: map[*ir.Value]*ir.Value{}, cuts: map[batchCut]*ir.Value{},
	}
	for _, in := range c.WithRole(ir.Input) {
		in.Shape = in.Shape.With(0, c.Strategy.MicroBatch)
	}
	old := f.Values
	f.Values = nil
	for _, v := range old {
		k.Scope = v.Scope
		k.rebuild(v)
	}
	f.Prune()
	k.closeTables()
	if real := c.Global(ir.Control, realSamples); real != nil && !slices.ContainsFunc(c.modelOps(), func(v *ir.Value) bool { return v.Global == real }) {
		c.Remove(func(g *ir.Global) bool { return g == real })
	}
}

func (c *compilation) globalBatch() int {
	return c.Strategy.Replicas() * c.Strategy.Accumulation * c.Strategy.MicroBatch
}

// SamplesMeet reports whether a model's result depends on which samples share a batch. A model that it cannot follow has none that meet.
func SamplesMeet(m *ir.Module, job Job) (meet bool) {
	inputs := m.WithRole(ir.Input)
	if len(inputs) == 0 || inputs[0].Rank() == 0 {
		return false
	}
	return ir.Try(func() {
		c := &compilation{Job: &job, Module: m.Clone()}
		chooseOutput(c)
		s, _ := c.findCoupling(inputs[0].Shape[0])
		meet = s.coupling != ""
	}) == nil && meet
}

// holdsSamples reports whether v loads something that has a row for each sample.
func holdsSamples(v *ir.Value) bool {
	return loadsInput(v) || v.Op == ir.OpLoad && v.Global.Role == ir.Control && v.Global.Name == realSamples
}

// batchCutter rebuilds a model. Its sampleFlow has the axes of the encoder's values alone.
type batchCutter struct {
	*sampleFlow
	*ir.Builder
	c                 *compilation
	fromData, learned map[*ir.Value]bool

	// These lead from the old values to the new ones.
	local map[*ir.Value]*ir.Value // of the encoder, for the micro-batch
	whole map[*ir.Value]*ir.Value // for the global batch: the head's, those that no data feeds, and those that were gathered
	cuts  map[batchCut]*ir.Value  // the micro-batch's part of those

	tables []*ir.Value // see [batchCutter.tabulate]
}

type batchCut struct {
	*ir.Value
	sampleAxis
}

func (k *batchCutter) isLocal(v *ir.Value) bool { return k.local[v] != nil }

func (k *batchCutter) rebuild(v *ir.Value) {
	if v.Stream != 0 {
		k.numberDraws(v)
	}
	k.fromData[v] = holdsSamples(v) || slices.ContainsFunc(v.Args, func(x *ir.Value) bool { return k.fromData[x] })
	k.learned[v] = v.LoadsParam() || v.PassesGradient() && slices.ContainsFunc(v.Args, func(x *ir.Value) bool { return k.learned[x] })
	var move sampleMove
	if v.Op != ir.OpStore && slices.ContainsFunc(v.Args, k.isLocal) {
		move = k.follow(v)
	}
	switch {
	case v.Op == ir.OpStore:
		k.store(v.Global, v.Args[0])
	case loadsInput(v):
		k.axes[v], k.local[v] = []sampleAxis{{0, 1}}, k.Load(v.Global)
	case holdsSamples(v):
		rows := k.Iota(ir.TypeOf(ir.I32, k.c.Strategy.MicroBatch), 0)
		k.axes[v], k.local[v] = []sampleAxis{{0, 1}}, k.Op(ir.OpLt, rows, k.Load(k.c.control(ir.Samples, ir.I32)))
	case v.Op == ir.OpGroupEnds && k.isLocal(v.Args[0]) && !move.lost:
		k.local[v] = k.emitOn(v, k.local[v.Args[0]])
	case v.Op == ir.OpReduceSum && move.combined != nil && !move.lost:
		k.whole[v] = k.sumAll(k.emitOn(v, k.local[v.Args[0]]), k.learned[v])
	case k.staysLocal(v, move):
		k.axes[v], k.local[v] = move.kept, k.shrink(v, move.kept[0])
	default:
		delete(k.sortedBy, v)
		k.whole[v] = k.emitWhole(v)
	}
}

// numberDraws spells out the positions of a random op's elements in the global batch, so that it draws the same wherever it runs.
// An op of the encoder whose samples lie one after another does that by itself.
func (k *batchCutter) numberDraws(v *ir.Value) {
	if move := k.follow(v); k.staysLocal(v, move) && v.Shape[:move.kept[0].axis+1].Size() == move.kept[0].inner*k.batch {
		return
	}
	b := &ir.Builder{Module: k.Module, Func: &ir.Func{}, Scope: v.Scope}
	explicit := b.ExplicitDraws(v)
	for _, w := range b.Func.Values {
		if w == explicit {
			*v = *explicit
			return
		} else if w.Op == ir.OpLoad && w.Global.Name == ir.MicroBatch {
			w.Op, w.Attrs = ir.OpConst, ir.Attrs{Data: ir.NewTensor(w.Type)}
		}
		k.rebuild(w)
	}
}

// staysLocal reports whether v is part of the encoder, given what it does with the samples of its operands.
func (k *batchCutter) staysLocal(v *ir.Value, move sampleMove) bool {
	if len(move.kept) != 1 || move.combined != nil || move.lost || !k.canShrink(v, move.kept[0]) {
		return false
	}
	fillsResult := slices.ContainsFunc(v.Args, func(x *ir.Value) bool { return k.isLocal(x) && x.Size() == v.Size() })
	for i, x := range v.Args {
		if k.isLocal(x) || !k.fromData[x] {
			continue
		}
		// The head's values come too late for an encoder that runs twice. A mask of padding must not cut a matrix of similarities.
		if _, hasRows := k.operandAxis(v, i, move.kept[0]); k.c.Strategy.Accumulation > 1 || hasRows && !fillsResult {
			return false
		}
	}
	return true
}

// emitOn emits v with other operands.
func (k *batchCutter) emitOn(v *ir.Value, args ...*ir.Value) *ir.Value {
	dup := *v
	dup.Args = args
	return k.Emit(dup)
}

// emitWhole emits v for the global batch.
func (k *batchCutter) emitWhole(v *ir.Value) *ir.Value {
	var args []*ir.Value
	for _, x := range v.Args {
		args = append(args, k.wholeOf(x))
	}
	return k.emitOn(v, args...)
}

// wholeOf is x for the global batch. It gathers beneath the cheap ops that only stretch a value, and before any sort.
func (k *batchCutter) wholeOf(x *ir.Value) *ir.Value {
	if k.whole[x] != nil {
		return k.whole[x]
	}
	stretches := x.Op.Class() == ir.Elementwise && !slices.ContainsFunc(x.Args, func(arg *ir.Value) bool { return k.isLocal(arg) && arg.Size() == x.Size() })
	if stretches || x.Op.Class() == ir.View && len(x.Args) == 1 && x.Size() >= x.Args[0].Size() || k.sortedBy[x] != nil {
		k.whole[x] = k.emitWhole(x)
	} else {
		k.whole[x] = k.gatherAll(x)
	}
	return k.whole[x]
}

// store keeps an output of the encoder for the micro-batch, and so the one that a loss is attached to.
func (k *batchCutter) store(g *ir.Global, x *ir.Value) {
	var y *ir.Value
	switch c := k.c; {
	case g.Role == ir.Output && k.isLocal(x) && k.sortedBy[x] == nil:
		y = k.local[x]
	case g == c.modelOutputs()[0] && c.Loss != LossInGraph && x.Rank() > 0 && x.Dim(0) == k.batch:
		y = k.cut(x, sampleAxis{0, 1})
	case g.Role == ir.Buffer && c.Strategy.Accumulation > 1: // it changes once, when no pass has yet to read it
		isLast := k.Op(ir.OpEq, k.place(), k.Scalar(ir.I64, float64(c.Strategy.Accumulation-1)))
		y = k.Select(isLast, k.wholeOf(x), k.Load(g))
	default:
		y = k.wholeOf(x)
	}
	g.Shape = y.Shape
	k.Store(g, y)
}
