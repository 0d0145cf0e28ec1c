package passes

import (
	"fmt"
	"math/bits"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// The kinds of optimizer state that the slow step keeps.
const (
	slowWeight   = "slow_weight"
	slowMomentum = "slow_momentum"
)

// addSlowMo keeps together nodes that each train their own weights. It adds functions that mix the
// weights, and makes them hooks, which run with some updates. Of those that are due, only the first runs.
//
//	@slow      x̄ = mean(x); u = βu + (x₀-x̄)/lr; x = x₀ = x₀ - α·lr·u
//	@average   x = mean(x)
//	@gossip.j  x = (x + x of the node 2ʲ before) / 2
func addSlowMo(c *compilation) {
	if !c.replicasDiverge() {
		return
	}
	s, nodes := *c.Strategy.SlowMo, c.mesh.Size(c.interNode())
	hook := func(name string, when ir.Hook, mix func(u *updater, w weight, x *ir.Value) *ir.Value) {
		u := newUpdater(c, name)
		u.Func.Hook = when
		for _, w := range c.trainedWeights() {
			u.Scope = w.Name
			if x := mix(u, w, u.Load(w.Global)); x != nil {
				u.Store(w.Global, x)
				u.refresh(w.Global, x)
			}
		}
	}
	mean := func(u *updater, w weight, x *ir.Value) *ir.Value {
		return u.Communicate(ir.OpAllReduce, about(w.Name, ir.ForWeights, c.interNode()), u.Div(x, u.Like(x, float64(nodes))))[0]
	}

	if s.Momentum != 0 || s.Rate != 1 {
		hook("slow.start", ir.Hook{First: 1, Before: true}, func(u *updater, w weight, x *ir.Value) *ir.Value {
			u.Store(u.state(slowWeight, w).Global, x)
			return nil
		})
		hook("slow", ir.Hook{First: s.Period, Every: s.Period}, func(u *updater, w weight, x *ir.Value) *ir.Value {
			return u.slowStep(w, mean(u, w, x), s)
		})
	}
	if !s.Gossip {
		hook("average", ir.Hook{First: s.Frequency, Every: s.Frequency}, mean)
		return
	}
	rounds := bits.Len(uint(nodes - 1))
	for j := range rounds {
		hook(fmt.Sprint("gossip.", j), ir.Hook{First: j + 1, Every: rounds}, func(u *updater, w weight, x *ir.Value) *ir.Value {
			shift := about(w.Name, ir.ForWeights, c.interNode())
			shift.Distance = 1 << j
			return u.Scale(u.Add(x, u.Communicate(ir.OpShift, shift, x)[0]), 0.5)
		})
	}
}

// slowStep returns the new weight. At a rate of zero the formula has no value, and the mean stands.
func (u *updater) slowStep(w weight, mean *ir.Value, s strategy.SlowMo) *ir.Value {
	anchor, velocity := u.state(slowWeight, w), u.state(slowMomentum, w)
	anchor.Optional, anchor.Default, velocity.Optional = true, w.Name, true // a run under another strategy has neither
	rate := u.Scale(u.scalar(program.LR), w.lrScale)
	moves := u.Op(ir.OpLt, u.Like(rate, 0), rate)
	faster := u.Add(u.Scale(velocity.old, s.Momentum), u.Where(moves, u.Div(u.Sub(anchor.old, mean), rate)))
	next := u.Select(moves, u.Sub(anchor.old, u.Mul(u.Scale(rate, s.Rate), faster)), mean)
	u.Store(velocity.Global, faster)
	u.Store(anchor.Global, next)
	return next
}
