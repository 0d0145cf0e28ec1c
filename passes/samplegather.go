package passes

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// This is the part of global-loss that moves values between the micro-batches and the global batch.

// gathered is the kind of the boundaries that have a row for each of a replica's micro-batches.
const gathered ir.Kind = "gathered"

// runs sees a value of the global batch as [outer, micro-batches, run]: each micro-batch has so many runs of neighbouring elements.
func (k *batchCutter) runs(shape ir.Shape, a sampleAxis) (outer, parts, run int) {
	micro := k.c.Strategy.MicroBatch
	return shape[:a.axis+1].Size() / (a.inner * k.batch), k.batch / micro, micro * a.inner * shape[a.axis+1:].Size()
}

// ownPart picks this micro-batch's samples from a value of the global batch.
func (k *batchCutter) ownPart(whole *ir.Value, a sampleAxis) *ir.Value {
	outer, parts, run := k.runs(whole.Shape, a)
	table := k.Transpose(k.Reshape(whole, outer, parts, run), 1, 0, 2)
	return k.Reshape(k.Gather(table, k.position()), k.shrunk(whole.Shape, a)...)
}

// gatherAll is a value of the encoder for the global batch.
func (k *batchCutter) gatherAll(x *ir.Value) *ir.Value {
	own := k.local[x]
	if own.DType == ir.Bool { // which no transport carries
		own = k.Cast(own, ir.I32)
	}
	all := k.tabulate(own, k.learned[x])
	if group := k.c.replicas(); group != "" {
		all = k.AllGather(statisticOver(group), k.Reshape(all, all.Size()), ir.Shape{x.Size()})
	}
	outer, parts, run := k.runs(x.Shape, k.axes[x][0])
	return k.Cast(k.Reshape(k.Transpose(k.Reshape(all, parts, outer, run), 1, 0, 2), x.Shape...), x.DType)
}

// sumAll adds up each micro-batch's term of a sum over the samples.
func (k *batchCutter) sumAll(term *ir.Value, learned bool) *ir.Value {
	sum := k.Reshape(k.Sum(k.tabulate(term, learned), 0), term.Shape...)
	if group := k.c.replicas(); group != "" {
		return k.Communicate(ir.OpAllReduce, statisticOver(group), sum)[0]
	}
	return sum
}

// position is the micro-batch's in the global batch.
func (k *batchCutter) position() *ir.Value { return k.Load(k.c.control(ir.MicroBatch, ir.I64)) }

// place is its position among those of its replica.
func (k *batchCutter) place() *ir.Value {
	return k.Op(ir.OpRem, k.position(), k.Scalar(ir.I64, float64(k.c.Strategy.Accumulation)))
}

// tabulate is a table with x as its row for this micro-batch, and with what the replica's others last wrote as theirs.
//
// Each of a step's passes takes an equal share of the loss, which gives the head's parameters their gradient once. A row has
// a gradient in only one of those passes, so it is scaled up to make up for the others.
func (k *batchCutter) tabulate(x *ir.Value, learned bool) *ir.Value {
	row, passes := k.Reshape(x, 1, x.Size()), k.c.Strategy.Accumulation
	if passes == 1 {
		return row
	}
	if learned && row.DType.IsFloat() {
		fixed := k.Op(ir.OpDetach, row)
		row = k.Select(isFinite(k.Builder, k.Op(ir.OpAbs, fixed)), k.Add(fixed, k.Scale(k.Sub(row, fixed), float64(passes))), fixed)
	}
	own := k.Op(ir.OpEq, k.Iota(ir.TypeOf(ir.I64, passes, 1), 0), k.place())
	g := k.c.ownBoundary(fmt.Sprint(gathered, ".", len(k.tables)), ir.TypeOf(row.DType, passes, row.Size()))
	g.Kind, k.tables = gathered, append(k.tables, k.Select(own, row, k.Load(g)))
	return k.tables[len(k.tables)-1]
}

// ownBoundary declares one that no other entry point uses.
func (c *compilation) ownBoundary(name string, t ir.Type) *ir.Global {
	if !c.isMain() {
		name += "/" + c.entry
	}
	return c.Declare(ir.Boundary, name, t)
}

// closeTables stores the tables, and moves the head to the end of the model, where a pipeline's last stage takes it.
func (k *batchCutter) closeTables() {
	if len(k.tables) == 0 {
		return
	}
	isTable, live := positions(k.tables), positions(k.Func.Values)
	head := k.Func.Downstream(func(v *ir.Value) bool { _, is := isTable[v]; return is }, nil)
	k.checkHead(head)
	ends := slices.DeleteFunc(slices.Clone(k.Func.Values), func(v *ir.Value) bool { return head[v] || v.DType != ir.Void })
	k.Scope = ""
	for _, table := range k.tables {
		g := table.Args[2].Global
		if _, isLive := live[table]; isLive {
			ends = append(ends, table.Args[1])
			k.Store(g, table)
		} else {
			k.c.Remove(func(other *ir.Global) bool { return other == g })
		}
	}
	encoder, values := k.Func.Upstream(nil, ends...), k.Func.Values
	k.Func.Values = slices.Concat(
		slices.DeleteFunc(slices.Clone(values), func(v *ir.Value) bool { return !encoder[v] }),
		slices.DeleteFunc(values, func(v *ir.Value) bool { return encoder[v] }))
	k.Func.Prune()
}

// checkHead refuses a head that cannot run once, between the passes of several micro-batches.
func (k *batchCutter) checkHead(head map[*ir.Value]bool) {
	const fix = "take one micro-batch on each of more ranks, with gradient_accumulation_steps of 1"
	c := k.c
	for _, v := range k.Func.Values {
		switch {
		case !head[v]:
		case isConv(v):
			refuse("dscc.global_loss cannot accumulate gradients: %s comes after the samples meet, as they do in a batch norm, "+
				"so it needs the whole batch at once; %s, or use a layer or group norm", describe(v), fix)
		case v.Op == ir.OpStore && c.Loss != LossInGraph && c.Loss != NoLoss && (v.Global == c.modelOutputs()[0] || v.Global == c.Global(ir.Control, ir.Penalty)):
			refuse("dscc.global_loss cannot accumulate gradients for %v %s, since samples meet on the way to %v, before that loss is known; %s",
				option.Loss, c.Loss, v.Global, fix)
		}
	}
}
