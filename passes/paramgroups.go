package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// weight is a parameter that is trained, with the settings of its parameter group.
type weight struct {
	*ir.Global
	decay, lrScale float64
}

func (c *compilation) trainedWeights() []weight {
	o, groupOf := c.Strategy.Optimizer, c.assignGroups()
	var weights []weight
	for _, p := range c.WithRole(ir.Param) {
		w := weight{p, o.WeightDecay, 1}
		if o.NoDecay && p.WholeType().Rank() < 2 {
			w.decay = 0
		}
		if i, grouped := groupOf[p.Name]; grouped {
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

// assignGroups gives each parameter that is in a group, by name, the first group that matches it.
// It refuses a glob whose matches all go to earlier groups, and a group with no parameter that is trained.
func (c *compilation) assignGroups() map[string]int {
	groupOf := map[string]int{}
	for i, group := range c.Strategy.Optimizer.Groups {
		var members []*ir.Global
		for _, glob := range group.Params {
			matches := c.matchParams("dscc.param_groups", glob)
			own := slices.DeleteFunc(slices.Clone(matches), func(p *ir.Global) bool {
				other, taken := groupOf[p.Name]
				return taken && other != i
			})
			if len(own) == 0 {
				refuse("%q in dscc.param_groups[%d] matches only parameters that an earlier group has taken, as dscc.param_groups[%d] has %q; "+
					"a parameter belongs to the first group that matches it, so put the narrower group first", glob, i, groupOf[matches[0].Name], matches[0].Name)
			}
			for _, p := range own {
				if some := membersNamed(p, glob); some != nil {
					refuse("%q in dscc.param_groups[%d] matches %q, but not the same weight of every other expert; a layer's experts share their settings, so match all or none",
						glob, i, p.Members[some[0]])
				}
				groupOf[p.Name] = i
			}
			members = append(members, own...)
		}
		if !c.Inference && !slices.ContainsFunc(members, func(p *ir.Global) bool { return !p.Frozen }) {
			refuse("dscc.param_groups[%d] has no parameter that is trained: %s matches only ones such as %q, which is frozen or does not reach the loss; "+
				"remove the group, or train them", i, show.Names(group.Params), members[0].Name)
		}
	}
	return groupOf
}
