package passes

import (
	"slices"

	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// freeze marks the parameters that the job's globs leave untrained. Autodiff and the optimizer leave those alone.
func freeze(c *compilation) {
	for _, p := range c.WithRole(ir.Param) {
		p.Frozen = p.Frozen || c.Inference
	}
	for _, pattern := range c.Trainable {
		for _, p := range c.matchParams(option.Trainable.String(), pattern) {
			setFrozen(p, pattern, c.Inference)
		}
	}
	if len(c.TrainOnly) > 0 {
		c.freezeAllBut(c.TrainOnly)
	}
	for _, pattern := range c.Freeze {
		for _, p := range c.matchParams(option.Freeze.String(), pattern) {
			setFrozen(p, pattern, true)
		}
	}
	for _, p := range c.WithRole(ir.Param) {
		if p.DType != ir.F32 && (!p.Frozen || !isHalf(p.DType)) {
			refuse("%v is %v; declare parameters as f32, and choose the precision in the config; only a frozen one may be bf16 or f16", p, p.DType)
		}
	}
}

// freezeAllBut thaws nothing: a frozen parameter may be an adapter's base, or be stored in a type that cannot train.
func (c *compilation) freezeAllBut(patterns []string) {
	whole, members := map[*ir.Global]bool{}, map[*ir.Global][]int{}
	for _, pattern := range patterns {
		matches := c.matchParams(option.TrainOnly.String(), pattern)
		if !c.Inference && !slices.ContainsFunc(matches, func(p *ir.Global) bool { return !p.Frozen }) {
			refuse("%v %q matches only frozen parameters, such as %s; to train them, also name them with %v, or beside an adapter in dscc.lora.modules_to_save",
				option.TrainOnly, pattern, show.Names(namesOf(matches)), option.Trainable)
		}
		for _, p := range matches {
			named := membersNamed(p, pattern)
			whole[p], members[p] = whole[p] || named == nil, append(members[p], named...)
		}
	}
	for _, p := range c.WithRole(ir.Param) {
		if p.Frozen || whole[p] {
			continue
		}
		p.FrozenMembers = slices.DeleteFunc(ir.AxisRange(0, len(p.Members)), func(i int) bool {
			return slices.Contains(members[p], i) && !slices.Contains(p.FrozenMembers, i)
		})
		if p.Frozen = len(p.FrozenMembers) == len(p.Members); p.Frozen {
			p.FrozenMembers = nil
		}
	}
}

// matchParams lists the parameters that a setting's glob names, a tied one by any of its names and a stack by any member. There must be one.
func (c *compilation) matchParams(setting, pattern string) (matches []*ir.Global) {
	var names []string
	named := glob.Compile(pattern)
	params := c.WithRole(ir.Param)
	for _, stage := range c.stages { // a glob need not match in every stage
		if stage != c {
			params = append(params, stage.WithRole(ir.Param)...)
		}
	}
	for _, p := range params {
		if names = append(names, p.Name); named(p.Name) || slices.ContainsFunc(p.Aliases, named) || slices.ContainsFunc(p.Members, named) {
			matches = append(matches, p)
		}
	}
	if matches == nil {
		refuse("%s %q matches no parameter; it must match a whole name, such as %s", setting, pattern, show.Names(names))
	}
	return matches
}
