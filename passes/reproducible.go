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
// An integer has no infinity, so the tally [strayTerms] turns to NaN if a term is not finite, or is
// so large that a step of its like could overflow.
func accumulateExactly(c *compilation) {
	if !c.Config.Reproducible.On {
		return
	}
	for _, g := range c.Globals {
		if g.Role == ir.Grad {
			g.DType = ir.I64
		} else if isTally(g) {
			g.Type = digitsType
		}
	}
	a := accumulator{compilation: c, sums: map[*ir.Value]*ir.Global{}}
	c.Func(ir.Model).Rewrite(c.Module, a.rewrite)
	if a.strays != nil {
		c.extend(ir.Model).Store(c.control(strayTerms, ir.F32), a.strays)
	}
	c.program.Settings.GradUnit = c.gradUnit() * float64(c.Config.Replicas())
}

// strayTerms is a tally that is 0 or NaN.
const strayTerms = "stray_terms"

// gradUnit is what an integer gradient counts. It leaves one bit to spare.
func (c *compilation) gradUnit() float64 { return c.Config.Reproducible.Limit * 0x1p-62 }

// integerGradScale brings the square of any integer gradient within the places of an exact sum.
const integerGradScale = 0x1p-40

// asRead scales a stored gradient, or a factor for one, as the optimizer reads it.
func (u *updater) asRead(x *ir.Value) *ir.Value {
	if u.c.Config.Reproducible.On {
		return u.Scale(x, integerGradScale)
	}
	return x
}

// meanOfIntegers is [compilation.meanOfReduced] for integer gradients, as the optimizer reads them.
func (c *compilation) meanOfIntegers() float64 { return c.gradUnit() / integerGradScale }

type accumulator struct {
	*compilation
	sums   map[*ir.Value]*ir.Global // the partial sums, and what each is on its way to
	strays *ir.Value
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
	case isTally(into):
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
	if a.Config.LossScale.Initial == 0 {
		return term
	}
	return b.Mul(term, b.Div(b.Like(term, 1), b.Load(a.control(program.Scale, ir.F32))))
}

func (a *accumulator) inUnits(b *ir.Builder, term *ir.Value) *ir.Value {
	return b.Cast(b.Op(ir.OpRound, b.Scale(term, 1/a.gradUnit())), ir.I64)
}

// watch holds a term to its share of the limit.
func (a *accumulator) watch(b *ir.Builder, grad *ir.Global, term *ir.Value) {
	terms := a.Config.Accumulation * a.Config.Replicas() * max(a.uses[grad.Name], 1)
	fits := b.Op(ir.OpLe, amaxOf(b, term), b.Like(term, a.Config.Reproducible.Limit/float64(terms)))
	if a.strays == nil {
		a.strays = b.Load(a.control(strayTerms, ir.F32))
	}
	a.strays = b.Select(fits, a.strays, b.Like(term, math.NaN()))
}

// withStrays is the sum of a gradient's squares, or NaN if any rank had a stray term. It clears their tally.
func (u *updater) withStrays(squares *ir.Value) *ir.Value {
	if !u.c.Config.Reproducible.On {
		return squares
	}
	u.clear(u.c.control(strayTerms, ir.F32))
	return u.Add(squares, u.sumOver(u.c.world(), u.scalar(strayTerms))[0])
}

// firstShare turns a reduced gradient back into a local sum, which integers cannot do by dividing: the
// first rank that holds it keeps it all.
func (c *compilation) firstShare(b *ir.Builder, grad *ir.Global) *ir.Value {
	if holders := c.ties[grad.Name]; holders != nil && holders[0] != c.stage {
		return b.Full(grad.Type, 0)
	}
	place := b.Load(c.control(ir.MicroBatch, ir.I64))
	return b.Where(b.Op(ir.OpLt, place, b.Like(place, float64(c.Config.Accumulation))), b.Load(grad))
}
