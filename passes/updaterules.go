package passes

import (
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// updateRules give the direction that a weight moves against, from its gradient.
var updateRules = map[strategy.Algorithm]func(u *updater, w weight, g *ir.Value) *ir.Value{
	strategy.Adam:    func(u *updater, w weight, g *ir.Value) *ir.Value { return u.adam(w, u.decayed(w, g)) },
	strategy.AdamW:   func(u *updater, w weight, g *ir.Value) *ir.Value { return u.decayed(w, u.adam(w, g)) },
	strategy.SGD:     func(u *updater, w weight, g *ir.Value) *ir.Value { return u.momentum(w, u.decayed(w, g)) },
	strategy.Adagrad: func(u *updater, w weight, g *ir.Value) *ir.Value { return u.adagrad(w, u.decayed(w, g)) },
	strategy.Lion:    func(u *updater, w weight, g *ir.Value) *ir.Value { return u.decayed(w, u.lion(w, g)) },
	strategy.Lamb:    func(u *updater, w weight, g *ir.Value) *ir.Value { return u.decayed(w, u.lamb(w, g)) },
}

// apply steps every weight. Their stored gradients are to be multiplied by factor.
func (u *updater) apply(weights []weight, factor *ir.Value) {
	algorithm := u.c.Strategy.Optimizer.Algorithm
	rule := updateRules[algorithm]
	if rule == nil {
		ir.Fail("unknown optimizer %q", algorithm)
	}
	direction := func(w weight) *ir.Value {
		u.Scope = w.Name
		return rule(u, w, u.Mul(u.gradient(w), factor))
	}
	if algorithm == strategy.Lamb {
		u.descendByTrust(weights, direction)
		return
	}
	for _, w := range weights {
		u.descend(w, direction(w))
	}
}

func (u *updater) decayed(w weight, x *ir.Value) *ir.Value {
	if w.decay == 0 {
		return x
	}
	return u.Add(x, u.Scale(u.read(w.Global).old, w.decay))
}

// fp8States has the types in which MS-AMP keeps the moments of an FP8 weight, from O2 on.
var fp8States = map[string]ir.DType{"exp_avg": ir.E4M3, "exp_avg_sq": ir.F16}

// state reads one piece of a weight's optimizer state, which is placed as the weight is.
func (u *updater) state(name string, w weight) stored {
	t, scaled := ir.Type{DType: ir.F32, Shape: w.Shape}, w.Scaled && u.c.Strategy.FP8 >= 2
	if scaled {
		t.DType = fp8States[name]
	}
	g := u.c.Declare(ir.Optimizer, name+"/"+w.Name, t)
	g.Kind, g.Of, g.Sharding, g.Scaled = ir.Kind(name), w.Name, w.Sharding, scaled
	return u.read(g)
}

// advance steps a piece of state: state = keep·state + fresh.
func (u *updater) advance(s stored, keep, fresh *ir.Value) *ir.Value {
	next, _ := u.commit(s, u.Add(u.Mul(keep, s.old), fresh))
	return next
}

func (u *updater) moments(w weight, g *ir.Value) (m, v *ir.Value) {
	m = u.advance(u.state("exp_avg", w), u.scalar(program.Beta1), u.Mul(u.scalar(program.Rest1), g))
	v = u.advance(u.state("exp_avg_sq", w), u.scalar(program.Beta2), u.Mul(u.scalar(program.Rest2), u.Mul(g, g)))
	return m, v
}

// overRoot is x / (√squares + ε).
func (u *updater) overRoot(x, squares *ir.Value) *ir.Value {
	o := u.c.Strategy.Optimizer
	switch {
	case o.Epsilon == 0: // padding would be 0/0, and that of a split parameter reaches the model
		return u.Where(u.Cast(x, ir.Bool), u.Div(x, u.Op(ir.OpSqrt, squares)))
	case o.EpsilonInsideSqrt:
		return u.Div(x, u.Op(ir.OpSqrt, u.Add(squares, u.Like(x, o.Epsilon))))
	}
	return u.Div(x, u.Add(u.Op(ir.OpSqrt, squares), u.Like(x, o.Epsilon)))
}

// adam is m̂ / (√v̂ + ε).
func (u *updater) adam(w weight, g *ir.Value) *ir.Value {
	m, v := u.moments(w, g)
	if u.c.Strategy.Optimizer.BiasCorrection {
		one := u.Like(g, 1)
		m, v = u.Mul(m, u.Div(one, u.scalar(program.Correction1))), u.Mul(v, u.Div(one, u.scalar(program.Correction2)))
	}
	return u.overRoot(m, v)
}

func (u *updater) momentum(w weight, g *ir.Value) *ir.Value {
	o, cycles := u.c.Strategy.Optimizer, u.c.Strategy.Schedule.Cycle.Momentum
	if o.Momentum == 0 && !cycles {
		return g
	}
	buffer, momentum := u.state("momentum_buffer", w), u.Like(g, o.Momentum)
	if cycles {
		momentum = u.scalar(program.Beta1)
	}
	velocity := u.Add(u.Mul(momentum, buffer.old), g)
	if cycles { // PyTorch leaves the buffer alone in a step whose momentum is 0
		u.commit(buffer, u.Select(u.Cast(momentum, ir.Bool), velocity, buffer.old))
	} else {
		velocity, _ = u.commit(buffer, velocity)
	}
	if o.Nesterov {
		return u.Add(g, u.Mul(velocity, momentum))
	}
	return velocity
}

// adagrad keeps the sum of squares without its starting value, so that all state starts at zero.
func (u *updater) adagrad(w weight, g *ir.Value) *ir.Value {
	sum := u.advance(u.state("sum", w), u.Like(g, 1), u.Mul(g, g))
	return u.overRoot(g, u.Add(sum, u.Like(g, u.c.Strategy.Optimizer.InitialSum)))
}

// lion is sign(β₁m + (1-β₁)g). The moment then moves by β₂.
func (u *updater) lion(w weight, g *ir.Value) *ir.Value {
	m, zero := u.state("exp_avg", w), u.Like(g, 0)
	mix := u.Add(u.Mul(u.scalar(program.Beta1), m.old), u.Mul(u.scalar(program.Rest1), g))
	u.advance(m, u.scalar(program.Beta2), u.Mul(u.scalar(program.Rest2), g))
	return u.Select(u.Op(ir.OpLt, mix, zero), u.Like(g, -1), u.Where(u.Op(ir.OpLt, zero, mix), u.Like(g, 1)))
}

// lamb is m / (√v + ε). As in DeepSpeed, its bias correction goes into the rate.
func (u *updater) lamb(w weight, g *ir.Value) *ir.Value { return u.overRoot(u.moments(w, g)) }

// descendByTrust scales each direction by its weight's norm over its own, within bounds. Both norms
// are of the whole parameter, however it is split or sharded.
func (u *updater) descendByTrust(weights []weight, direction func(weight) *ir.Value) {
	var spreads []string
	var directions, squares []*ir.Value
	for i, w := range weights {
		directions = append(directions, direction(w))
		squares = append(squares, u.squares(u.Load(w.Global)), u.squares(directions[i]))
		spreads = append(spreads, u.c.spreadOf(w.Global), u.c.spreadOf(w.Global))
	}
	squares = u.sumEach(spreads, squares)

	o, one := u.c.Strategy.Optimizer, u.Scalar(ir.F32, 1)
	correction := one
	if o.BiasCorrection {
		correction = u.Div(u.Op(ir.OpSqrt, u.scalar(program.Correction2)), u.scalar(program.Correction1))
	}
	for i, w := range weights {
		u.Scope = w.Name
		ofWeight, ofDirection := settle(u.Builder, squares[2*i]), settle(u.Builder, squares[2*i+1])
		ratio := u.Div(u.Op(ir.OpSqrt, ofWeight), u.Op(ir.OpSqrt, ofDirection))
		trust := u.Op(ir.OpMin, u.Op(ir.OpMax, ratio, u.Like(one, o.MinTrust)), u.Like(one, o.MaxTrust))
		undefined := u.Op(ir.OpEq, u.Op(ir.OpMin, ofWeight, ofDirection), u.Like(one, 0))
		u.descend(w, u.Mul(u.Mul(u.Select(undefined, one, trust), correction), directions[i]))
	}
}
