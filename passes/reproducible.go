package passes

import (
	"math"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// accumulateExactly makes every sum over a step a sum of integers, which neither order nor grouping
// changes. It assumes that autodiff has just run. Each term of a gradient is unscaled and rounded to
// a multiple of the unit, and the loss and the count become exact sums.
//
//	store grad w, add(load grad w, g)  →  store grad w, add(load grad w, i64(round(g/unit)))
//
// An integer has no infinity, so the tally [compilation.strays] turns to NaN if a term is not finite, or is
// so large that a step of its like could overflow.
func accumulateExactly(c *compilation) {
	if !c.Strategy.Reproducible.On {
		return
	}
	for _, g := range c.Globals {
		if g.Role == ir.Grad {
			g.DType = ir.I64
		} else if g.Kind == ir.Tally {
			g.Type = digitsType
		}
	}
	for _, view := range c.entries() {
		a := accumulator{compilation: view, sums: map[*ir.Value]*ir.Global{}}
		view.Func(ir.Model).Rewrite(c.Module, a.rewrite)
		if a.stray != nil {
			view.extend(ir.Model).Store(c.strays(), a.stray)
		}
	}
}

// strays is a tally that is 0 or NaN.
func (c *compilation) strays() *ir.Global { return c.tally("stray_terms", ir.TypeOf(ir.F32)) }

// gradUnit is what an integer gradient counts. It leaves one bit to spare.
func (c *compilation) gradUnit() float64 { return c.Strategy.Reproducible.Limit * 0x1p-62 }

// integerGradScale brings the square of any integer gradient within the places of an exact sum.
const integerGradScale = 0x1p-40

// asRead scales a stored gradient, or a factor for one, as the optimizer reads it.
func (u *updater) asRead(x *ir.Value) *ir.Value {
	if u.c.Strategy.Reproducible.On {
		return u.Scale(x, integerGradScale)
	}
	return x
}

// meanOfIntegers is [compilation.meanOfReduced] for integer gradients, as the optimizer reads them.
func (c *compilation) meanOfIntegers() float64 { return c.gradUnit() / integerGradScale }

type accumulator struct {
	*compilation
	sums  map[*ir.Value]*ir.Global // the partial sums, and what each is on its way to
	stray *ir.Value
}

func (a *accumulator) rewrite(b *ir.Builder, v *ir.Value) (sum *ir.Value) {
	var into *ir.Global
	if len(v.Args) > 0 {
		into = a.sums[v.Args[0]]
	}
	switch {
	case v.Op == ir.OpLoad && accumulates(v.Global):
		sum, into = b.Load(v.Global), v.Global
	case into == nil || v.Op == ir.OpStore:
		return nil
	case into.Kind == ir.Tally:
		sum = b.Add(v.Args[0], digitSums(b, v.Args[1]))
	case v.Op == ir.OpScatterAdd:
		rows := b.Reshape(a.unscaled(b, v.Args[2]), v.Args[1].Size(), v.Shape[1:].Size())
		a.watch(b, into, b.Sum(b.Op(ir.OpAbs, rows), 0)) // they may all land on one row
		sum = b.Op(ir.OpScatterAdd, v.Args[0], v.Args[1], b.Reshape(a.inUnits(b, rows), v.Args[2].Shape...))
	default:
		term := a.unscaled(b, v.Args[1])
		a.watch(b, into, term)
		sum = b.Add(v.Args[0], a.inUnits(b, term))
	}
	a.sums[sum] = into
	return sum
}

func (a *accumulator) unscaled(b *ir.Builder, term *ir.Value) *ir.Value {
	if a.Strategy.LossScale.Initial == 0 {
		return term
	}
	return b.Mul(term, b.Div(b.Like(term, 1), b.Load(a.control(program.Scale, ir.F32))))
}

func (a *accumulator) inUnits(b *ir.Builder, term *ir.Value) *ir.Value {
	return b.Cast(b.Op(ir.OpRound, b.Scale(term, 1/a.gradUnit())), ir.I64)
}

// watch holds a term to its share of the limit.
func (a *accumulator) watch(b *ir.Builder, grad *ir.Global, term *ir.Value) {
	terms := a.Strategy.Accumulation * a.Strategy.Replicas() * max(a.Global(ir.Param, grad.Name).Uses, 1)
	fits := b.Op(ir.OpLe, amaxOf(b, term), b.Like(term, a.Strategy.Reproducible.Limit/float64(terms)))
	if a.stray == nil {
		a.stray = b.Load(a.strays())
	}
	a.stray = b.Select(fits, a.stray, b.Like(term, math.NaN()))
}

// withStrays is the sum of a gradient's squares, or NaN if any rank had a stray term. It clears their tally.
func (u *updater) withStrays(squares *ir.Value) *ir.Value {
	if !u.c.Strategy.Reproducible.On {
		return squares
	}
	u.clear(u.c.strays())
	return u.Add(squares, u.sumOver(u.c.world(), u.Load(u.c.strays()))[0])
}

// firstShare turns a reduced gradient back into a local sum, which integers cannot do by dividing: the
// first rank that holds it keeps it all.
func (c *compilation) firstShare(b *ir.Builder, grad *ir.Global) *ir.Value {
	if holders := c.tiedStages(grad.Name); holders != nil && holders[0] != c.stage {
		return b.Full(grad.Type, 0)
	}
	position := b.Load(c.control(ir.MicroBatch, ir.I64))
	return b.Where(b.Op(ir.OpLt, position, b.Like(position, float64(c.Strategy.Accumulation))), b.Load(grad))
}
