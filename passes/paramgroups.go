package passes

import (
	"github.com/dscc-dev/dscc/ir"
)

// weight is a parameter that is trained, with the settings of its parameter group.
type weight struct {
	*ir.Global
	decay, lrScale float64
}

func (c *compilation) trainedWeights() []weight {
	o, groupOf := c.Config.Optimizer, map[*ir.Global]int{}
	for i, group := range o.Groups {
		for _, glob := range group.Params {
			for _, p := range c.matchParams("dscc.param_groups", glob) {
				if _, taken := groupOf[p]; !taken {
					groupOf[p] = i
				}
			}
		}
	}
	var weights []weight
	for _, p := range c.WithRole(ir.Param) {
		w := weight{p, o.WeightDecay, 1}
		if o.NoDecay && p.WholeType().Rank() < 2 {
			w.decay = 0
		}
		if i, grouped := groupOf[p]; grouped {
			if w.lrScale = o.Groups[i].LRScale; o.Groups[i].WeightDecay != nil {
				w.decay = *o.Groups[i].WeightDecay
			}
		}
		if c.Global(ir.Grad, p.Name) != nil {
			weights = append(weights, w)
		}
	}
	return weights
}
