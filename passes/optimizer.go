package passes

import (
	"math"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
	"github.com/dscc-dev/dscc/passes/config"
)

// addOptimizer adds @update, which assumes that the gradients are summed over the global batch.
// It takes their norm, clips them, applies the update rule, refreshes any working copies, and clears
// the accumulators. If no label counted or the norm is not finite, it only clears.
func addOptimizer(c *compilation) {
	u := updater{Builder: c.NewFunc(updateFunc), c: c, Optimizer: c.Config.Optimizer}
	var params []*ir.Global
	squares := u.Scalar(ir.F32, 0)
	for _, p := range c.WithRole(ir.Param) {
		if grad := c.Global(ir.Grad, p.Name); grad != nil {
			params = append(params, p)
			g := u.Load(grad)
			squares = u.Add(squares, u.Total(u.Mul(g, g)))
		}
	}

	count := u.scalar(labelCount)
	factor := u.Div(u.Load(c.Declare(ir.Constant, capacity, ir.TypeOf(ir.F32))), count)
	norm := u.Mul(u.Op(ir.OpSqrt, squares), factor)
	if clip := c.Config.Clip; clip > 0 {
		shrink := u.Div(u.Like(norm, clip), u.Add(norm, u.Like(norm, 1e-6)))
		factor = u.Mul(factor, u.Op(ir.OpMin, shrink, u.Like(norm, 1)))
	}
	// A count of zero makes the norm infinite or NaN too.
	u.skipped = u.Op(ir.OpNot, u.Op(ir.OpLt, norm, u.Like(norm, math.Inf(1))))
	u.Store(c.control(program.GradNorm, ir.F32), norm)
	u.Store(c.control(program.StepLoss, ir.F32), u.Div(u.scalar(lossSum), count))
	u.Store(c.control(program.Skipped, ir.Bool), u.skipped)
	u.clear(c.control(lossSum, ir.F32))
	u.clear(c.control(labelCount, ir.F32))
	for _, p := range params {
		u.update(p, factor)
	}
}

type updater struct {
	*ir.Builder
	config.Optimizer
	c       *compilation
	skipped *ir.Value
}

func (u *updater) scalar(name string) *ir.Value { return u.Load(u.c.control(name, ir.F32)) }

func (u *updater) clear(g *ir.Global) { u.Store(g, u.Full(g.Type, 0)) }

// commit stores a new value, unless the step is skipped, and returns what was stored.
func (u *updater) commit(old, next *ir.Value) *ir.Value {
	kept := u.Select(u.skipped, old, next)
	u.Store(old.Global, kept)
	return kept
}

func (u *updater) update(p *ir.Global, factor *ir.Value) {
	u.Scope = p.Name
	grad := u.c.Global(ir.Grad, p.Name)
	weight, g := u.Load(p), u.Mul(u.Load(grad), factor)
	decayed := func(x *ir.Value) *ir.Value {
		if u.WeightDecay == 0 {
			return x
		}
		return u.Add(x, u.Scale(weight, u.WeightDecay))
	}
	var direction *ir.Value
	switch u.Algorithm {
	case config.AdamW:
		direction = decayed(u.adam(p, g))
	case config.Adam:
		direction = u.adam(p, decayed(g))
	case config.SGD:
		direction = u.momentum(p, decayed(g))
	default:
		ir.Fail("unknown optimizer %q", u.Algorithm)
	}
	weight = u.commit(weight, u.Sub(weight, u.Mul(u.scalar(program.LR), direction)))
	if working := u.c.Global(ir.Working, p.Name); working != nil {
		u.Store(working, u.Cast(weight, working.DType))
	}
	u.clear(grad)
}

// advance steps one piece of a parameter's optimizer state: state = keep·state + fresh.
func (u *updater) advance(name string, p *ir.Global, keep, fresh *ir.Value) *ir.Value {
	old := u.Load(u.c.Declare(ir.Optimizer, name+"/"+p.Name, p.Type))
	return u.commit(old, u.Add(u.Mul(keep, old), fresh))
}

// adam is m̂ / (√v̂ + ε).
func (u *updater) adam(p *ir.Global, g *ir.Value) *ir.Value {
	m := u.advance("exp_avg", p, u.scalar(program.Beta1), u.Mul(u.scalar(program.Rest1), g))
	v := u.advance("exp_avg_sq", p, u.scalar(program.Beta2), u.Mul(u.scalar(program.Rest2), u.Mul(g, g)))
	if u.BiasCorrection {
		one := u.Like(g, 1)
		m, v = u.Mul(m, u.Div(one, u.scalar(program.Correction1))), u.Mul(v, u.Div(one, u.scalar(program.Correction2)))
	}
	return u.Div(m, u.Add(u.Op(ir.OpSqrt, v), u.Like(v, u.Epsilon)))
}

func (u *updater) momentum(p *ir.Global, g *ir.Value) *ir.Value {
	if u.Momentum == 0 {
		return g
	}
	velocity := u.advance("momentum_buffer", p, u.Like(g, u.Momentum), g)
	if u.Nesterov {
		return u.Add(g, u.Scale(velocity, u.Momentum))
	}
	return velocity
}
