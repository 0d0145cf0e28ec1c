package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// addOptimizer adds @update, which assumes that the gradients are summed over the ranks. It takes
// their norm, clips them, applies the update rule to whatever this rank holds of each parameter,
// refreshes any working copies, and clears the accumulators. If no label counted, or the norm or a
// buffer is not finite, it skips the step: it clears, and rolls back what the passes wrote.
//
// Three of its parts are also functions of their own: @load refreshes, @clear clears, and @inspect
// finds the factor that turns the stored gradients into the true ones.
func addOptimizer(c *compilation) {
	c.addBackup()
	newUpdater(c, updateFunc).update()

	u := newUpdater(c, loadFunc)
	for _, p := range c.WithRole(ir.Param) {
		u.refresh(p, loadValue(u.Builder, p))
	}

	u = newUpdater(c, clearFunc)
	u.Func.BetweenPasses = true
	for _, g := range slices.Clone(c.Globals) {
		if accumulates(g) {
			u.clear(g)
		}
	}

	u = newUpdater(c, inspectFunc)
	u.Func.Phase, u.Func.BetweenPasses = "", true // it touches no state of the optimizer
	count := settle(u.Builder, u.sumOver(c.batchGroup(), u.Load(u.tally(labelCount)))[0])
	u.Store(c.control(program.GradFactor, ir.F32), u.asRead(u.gradFactor(nonzero(u.Builder, count))))
}

type updater struct {
	*ir.Builder
	c       *compilation
	skipped *ir.Value

	// clearsApart keeps a gradient's zeros out of its update's kernel. The host's would have to be copied, and
	// of a kernel that writes common state, a rank runs only a share.
	clearsApart bool
}

func newUpdater(c *compilation, function string) *updater {
	b := c.NewFunc(function)
	b.Func.Phase = ir.Update
	return &updater{Builder: b, c: c, clearsApart: c.updatesAwayFromGradients() || c.mayHaveCommonState()}
}

func (u *updater) update() {
	c, weights := u.c, u.c.trainedWeights()
	t := u.totals(weights)
	factor := u.gradFactor(t.count)
	norm := u.Mul(u.Op(ir.OpSqrt, t.squares), factor)
	if clip := c.Strategy.Clip; clip > 0 {
		shrink := u.Div(u.Like(norm, clip), u.Add(norm, u.Like(norm, 1e-6)))
		factor = u.Mul(factor, u.Op(ir.OpMin, shrink, u.Like(norm, 1)))
	}
	overflow := u.Op(ir.OpNot, isFinite(u.Builder, t.anywhere))
	u.skipped = u.Op(ir.OpOr, overflow, u.Op(ir.OpNot, isFinite(u.Builder, norm))) // a count of zero makes the norm infinite or NaN
	if t.badBuffers != nil {
		bad := u.Cast(t.badBuffers, ir.Bool)
		u.skipped = u.Op(ir.OpOr, u.skipped, bad)
		u.Store(c.control(program.BadBuffer, ir.Bool), bad)
	}
	u.Store(c.control(program.GradNorm, ir.F32), norm)
	u.Store(c.control(program.StepLoss, ir.F32), u.Div(t.loss, t.count))
	u.Store(c.control(program.Skipped, ir.Bool), u.skipped)
	u.Store(c.control(program.Overflow, ir.Bool), overflow)
	if t.graded != nil {
		u.Store(c.control(program.StepCorrect, ir.F32), t.correct)
		u.Store(c.control(program.StepGraded, ir.F32), t.graded)
	}
	for _, name := range c.globalTallies() {
		u.clear(u.tally(name))
	}
	if c.countsPasses() {
		u.clear(u.tally(passCount))
	}
	u.rollBack()
	u.apply(weights, factor)
}

// globalTallies names those that the ranks sum before an update.
func (c *compilation) globalTallies() []string {
	if c.root.Facts.Accuracy {
		return []string{lossSum, labelCount, correctSum, gradedSum}
	}
	return []string{lossSum, labelCount}
}

// stepTotals is what the ranks agree on before an update.
type stepTotals struct {
	loss, count *ir.Value // of the global batch
	squares     *ir.Value // the sum of the squares of this replica's gradients
	anywhere    *ir.Value // finite only if squares is so on every rank
	badBuffers  *ir.Value // how many ranks have a buffer that is no longer finite; nil if none can

	correct, graded *ir.Value // labels of the global batch; nil unless the model is a classifier
}

func (u *updater) totals(weights []weight) (t stepTotals) {
	spreads, squares := []string{""}, []*ir.Value{u.Full(u.c.sumType(), 0)} // one sum for each way that weights are spread
	for _, w := range weights {
		if holders := u.c.tiedStages(w.Name); holders != nil && holders[0] != u.c.stage { // it counts once
			continue
		}
		spread := u.c.spreadOf(w.Global)
		if !slices.Contains(spreads, spread) {
			spreads, squares = append(spreads, spread), append(squares, u.Full(u.c.sumType(), 0))
		}
		i := slices.Index(spreads, spread)
		squares[i] = u.Add(squares[i], u.squares(u.gradient(w)))
	}
	var sums []*ir.Value
	for _, name := range u.c.globalTallies() {
		sums = append(sums, u.Load(u.tally(name)))
	}
	if u.c.checksBuffers() {
		sums = append(sums, u.badBuffer())
	}
	n, batch := len(sums), u.c.batchGroup()
	if u.c.replicasDiverge() {
		t.squares = u.addAll(u.sumEach(spreads, squares))
		sums = u.sumOver(batch, append(sums, t.squares)...)
		t.anywhere = sums[n]
	} else {
		sums = u.sumEach(append(slices.Repeat([]string{batch}, n), spreads...), append(sums, squares...))
		t.squares = u.withStrays(settle(u.Builder, u.sumOver(u.c.allStages(), u.addAll(sums[n:]))[0]))
		t.anywhere = t.squares
	}
	t.loss, t.count = settle(u.Builder, sums[0]), settle(u.Builder, sums[1])
	if u.c.root.Facts.Accuracy {
		t.correct, t.graded = settle(u.Builder, sums[2]), settle(u.Builder, sums[3])
	}
	if u.c.checksBuffers() {
		t.badBuffers = settle(u.Builder, sums[n-1])
	}
	return t
}

// gradFactor undoes the loss scale and finishes the averaging, given the count of the global batch.
func (u *updater) gradFactor(count *ir.Value) *ir.Value {
	factor := u.Like(count, u.c.meanOfReduced())
	if slots := u.c.Global(ir.Constant, capacity); slots != nil {
		factor = u.Mul(factor, u.Div(u.Load(slots), count))
	}
	if u.c.countsPasses() { // as in DeepSpeed, a step of fewer passes still divides by the config's number
		factor = u.Mul(factor, u.Div(settle(u.Builder, u.Load(u.tally(passCount))), u.Like(count, float64(u.c.Strategy.Accumulation))))
	}
	if u.c.Strategy.LossScale.Initial != 0 && !u.c.Strategy.Reproducible.On { // integers are stored unscaled
		factor = u.Div(factor, u.scalar(program.Scale))
	}
	return factor
}

// sumOver sums scalars over a group, if one is named.
func (u *updater) sumOver(group string, values ...*ir.Value) []*ir.Value {
	if group == "" || len(values) == 0 {
		return values
	}
	u.Scope = ""
	return u.Communicate(ir.OpAllReduce, statisticOver(group), values...)
}

// sumEach sums each scalar over a group of its own, in one collective for each group.
func (u *updater) sumEach(groups []string, values []*ir.Value) []*ir.Value {
	terms := map[string][]*ir.Value{}
	for i, group := range groups {
		terms[group] = append(terms[group], values[i])
	}
	sums, left := make([]*ir.Value, len(values)), map[string][]*ir.Value{}
	for i, group := range groups {
		if left[group] == nil {
			left[group] = u.sumOver(group, terms[group]...)
		}
		sums[i], left[group] = left[group][0], left[group][1:]
	}
	return sums
}

func (u *updater) addAll(terms []*ir.Value) *ir.Value {
	sum := terms[0]
	for _, term := range terms[1:] {
		sum = u.Add(sum, term)
	}
	return sum
}

func (u *updater) scalar(name string) *ir.Value { return u.Load(u.c.control(name, ir.F32)) }

func (u *updater) squares(x *ir.Value) *ir.Value { return u.total(u.Mul(x, x)) }

func (u *updater) gradient(w weight) *ir.Value {
	return u.asRead(u.Cast(u.Load(u.c.Global(ir.Grad, w.Name)), ir.F32))
}

func (u *updater) clear(g *ir.Global) { u.Store(g, u.Full(g.Type, 0)) }

// stored is a global and its value on entry.
type stored struct {
	*ir.Global
	old *ir.Value
}

func (u *updater) read(g *ir.Global) stored { return stored{g, loadValue(u.Builder, g)} }

// commit stores a new value, unless the step is skipped. It returns the value before and after storage rounds it.
func (u *updater) commit(s stored, next *ir.Value) (exact, rounded *ir.Value) {
	exact = u.Select(u.skipped, s.old, next)
	return exact, storeValue(u.Builder, s.Global, exact)
}

// descend moves a weight against a direction, and finishes its step.
func (u *updater) descend(w weight, direction *ir.Value) {
	u.Scope = w.Name
	master, rate := u.read(w.Global), u.Scale(u.scalar(program.LR), w.lrScale)
	_, next := u.commit(master, u.Sub(master.old, u.Mul(rate, u.c.sparingFrozen(u.Builder, w.Global, direction))))
	u.refresh(w.Global, next)
	if u.clearsApart {
		u.Scope = ""
	}
	for _, role := range []ir.Role{ir.Grad, ir.Pending} {
		if g := u.c.Global(role, w.Name); g != nil {
			u.clear(g)
		}
	}
}

// refresh derives a parameter's working copy, if it has one, from the value of its master.
func (u *updater) refresh(p *ir.Global, master *ir.Value) {
	working := u.c.Global(ir.Working, p.Name)
	if working == nil || isFlatShard(p) && u.c.placementOf(p).gather == strategy.InForward {
		return
	}
	u.Scope = p.Name
	fresh := u.Cast(master, working.DType)
	if working.Scaled {
		s := quantizeShared(u.Builder, master, working.DType, p.Name, u.c.spreadOf(p))
		fresh = s.data
		u.Store(factorOf(u.Module, working), s.factor)
	}
	if isFlatShard(p) && !isFlatShard(working) {
		fresh = u.c.gatherWeights(u.Builder, p, fresh)
	}
	u.Store(working, fresh)
}
