package passes

import (
	"math"
	"slices"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// addOptimizer adds @update, which assumes that the gradients are summed over the ranks. It takes
// their norm, clips them, applies the update rule to whatever this rank holds of each parameter,
// refreshes any working copies, and clears the accumulators. If no label counted or the norm is not
// finite, it only clears.
//
// Three of its parts are also functions of their own: @load refreshes, @clear clears, and @inspect
// finds the factor that turns the stored gradients into the true ones.
func addOptimizer(c *compilation) {
	newUpdater(c, updateFunc).update()

	u := newUpdater(c, loadFunc)
	for _, p := range c.WithRole(ir.Param) {
		u.refresh(p, u.Load(p))
	}

	u = newUpdater(c, clearFunc)
	for _, g := range slices.Clone(c.Globals) {
		if accumulates(g) {
			u.clear(g)
		}
	}

	u = newUpdater(c, inspectFunc)
	count := u.sumOver(c.world(), u.scalar(labelCount))[0]
	u.Store(c.control(program.GradFactor, ir.F32), u.gradFactor(u.Op(ir.OpMax, count, u.Like(count, 1))))
}

type updater struct {
	*ir.Builder
	c       *compilation
	skipped *ir.Value
}

func newUpdater(c *compilation, function string) *updater {
	return &updater{Builder: c.NewFunc(function), c: c}
}

func (u *updater) update() {
	c, weights := u.c, u.c.trainedWeights()
	loss, count, squares, anywhere := u.totals(weights)
	finite := func(x *ir.Value) *ir.Value { return u.Op(ir.OpLt, x, u.Like(x, math.Inf(1))) }
	factor := u.gradFactor(count)
	norm := u.Mul(u.Op(ir.OpSqrt, squares), factor)
	if clip := c.Config.Clip; clip > 0 {
		shrink := u.Div(u.Like(norm, clip), u.Add(norm, u.Like(norm, 1e-6)))
		factor = u.Mul(factor, u.Op(ir.OpMin, shrink, u.Like(norm, 1)))
	}
	overflow := u.Op(ir.OpNot, finite(anywhere))
	u.skipped = u.Op(ir.OpOr, overflow, u.Op(ir.OpNot, finite(norm))) // a count of zero makes the norm infinite or NaN
	u.Store(c.control(program.GradNorm, ir.F32), norm)
	u.Store(c.control(program.StepLoss, ir.F32), u.Div(loss, count))
	u.Store(c.control(program.Skipped, ir.Bool), u.skipped)
	u.Store(c.control(program.Overflow, ir.Bool), overflow)
	u.clear(c.control(lossSum, ir.F32))
	u.clear(c.control(labelCount, ir.F32))
	u.apply(weights, factor)
}

// totals returns the global batch's loss and count, and the sum of the squares of this replica's
// gradients. The last result is finite only if that sum is so on every rank.
func (u *updater) totals(weights []weight) (loss, count, squares, anywhere *ir.Value) {
	var shards string
	whole, pieces := u.Scalar(ir.F32, 0), u.Scalar(ir.F32, 0)
	for _, w := range weights {
		if squares := u.squares(u.gradient(w)); w.Sharded() {
			shards, pieces = w.Group, u.Add(pieces, squares)
		} else {
			whole = u.Add(whole, squares)
		}
	}
	loss, count = u.scalar(lossSum), u.scalar(labelCount)
	switch world := u.c.world(); {
	case u.c.drifts():
		sums := u.sumOver(world, loss, count, whole)
		return sums[0], sums[1], whole, sums[2]
	case shards == world: // one collective serves both
		sums := u.sumOver(world, loss, count, pieces)
		loss, count, pieces = sums[0], sums[1], sums[2]
	default:
		sums := u.sumOver(world, loss, count)
		loss, count, pieces = sums[0], sums[1], u.sumOver(shards, pieces)[0]
	}
	squares = u.Add(whole, pieces)
	return loss, count, squares, squares
}

// gradFactor undoes the loss scale and finishes the averaging, given the count of the global batch.
func (u *updater) gradFactor(count *ir.Value) *ir.Value {
	factor := u.Like(count, u.c.meanOfReduced())
	if slots := u.c.Global(ir.Constant, capacity); slots != nil {
		factor = u.Mul(factor, u.Div(u.Load(slots), count))
	}
	if scale := u.c.Global(ir.Control, program.Scale); scale != nil {
		factor = u.Div(factor, u.Load(scale))
	}
	return factor
}

// sumOver sums scalars over a group, if one is named.
func (u *updater) sumOver(group string, values ...*ir.Value) []*ir.Value {
	if group == "" || len(values) == 0 {
		return values
	}
	u.Scope = ""
	return u.AllReduce(group, values...)
}

func (u *updater) scalar(name string) *ir.Value { return u.Load(u.c.control(name, ir.F32)) }

func (u *updater) squares(x *ir.Value) *ir.Value { return u.Total(u.Mul(x, x)) }

func (u *updater) gradient(w weight) *ir.Value {
	return u.Cast(u.Load(u.c.Global(ir.Grad, w.Name)), ir.F32)
}

func (u *updater) clear(g *ir.Global) { u.Store(g, u.Full(g.Type, 0)) }

// commit stores a new value, unless the step is skipped, and returns what was stored.
func (u *updater) commit(old, next *ir.Value) *ir.Value {
	kept := u.Select(u.skipped, old, next)
	u.Store(old.Global, kept)
	return kept
}

// descend moves a weight against a direction, and finishes its step.
func (u *updater) descend(w weight, direction *ir.Value) {
	u.Scope = w.Name
	old, rate := u.Load(w.Global), u.Scale(u.scalar(program.LR), w.lrScale)
	u.refresh(w.Global, u.commit(old, u.Sub(old, u.Mul(rate, direction))))
	for _, role := range []ir.Role{ir.Grad, ir.Pending} {
		if g := u.c.Global(role, w.Name); g != nil {
			u.clear(g)
		}
	}
}

// refresh derives a parameter's working copy, if it has one, from the value of its master.
func (u *updater) refresh(p *ir.Global, master *ir.Value) {
	working := u.c.Global(ir.Working, p.Name)
	if working == nil || p.Sharded() && u.c.placementOf(p).gather == inForward {
		return
	}
	u.Scope = p.Name
	fresh := u.Cast(master, working.DType)
	if p.Sharded() && !working.Sharded() {
		fresh = u.AllGather(p.Shard, fresh)
	}
	u.Store(working, fresh)
}
