package passes

import (
	"cmp"
	"slices"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// rootUnit names the FSDP unit of the parameters that no other unit holds.
const rootUnit = "."

// assignUnits gives each parameter to the innermost FSDP unit that holds it and all its uses, so a
// shared one goes to a unit around its users. The parameters of a unit are gathered and reduced together.
// Those of ignored modules get no unit, and stay as under DDP.
//
//	param @h.0.attn.weight  →  param @h.0.attn.weight unit "h.0"
func assignUnits(c *compilation) {
	params := c.WithRole(ir.Param)
	uses, holders := map[*ir.Global][]string{}, setOf(withAncestors(namesOf(params)))
	for _, v := range c.modelOps() {
		for _, arg := range v.Args {
			if arg.Op == ir.OpLoad && v.Scope != "" {
				uses[arg.Global] = append(uses[arg.Global], v.Scope)
			}
		}
		if v.Op == ir.OpUnshard && v.Scope != "" && !holders[v.Scope] {
			refuse("the model unshards %q, which holds no parameter; give the path of a module, such as %s", v.Scope, show.Names(c.modulesOfParams()))
		}
	}
	asked := c.Strategy.Units
	if asked == nil {
		return
	}
	paths := c.modulePaths()
	units := setOf(matchModules("dscc.wrap", asked.Wrap, paths))
	for _, p := range params {
		paths = append(paths, p.Name) // a parameter can be ignored on its own
	}
	ignored := setOf(matchModules("dscc.ignored_modules", asked.Ignored, paths))
	for _, p := range params {
		if ignored.innermost(p.Name) == "" {
			p.Unit = cmp.Or(units.innermost(p.Name, uses[p]...), rootUnit)
		}
	}
}

func (c *compilation) modulesOfParams() (paths []string) {
	for _, p := range c.WithRole(ir.Param) {
		paths = append(paths, parent(p.Name))
	}
	return slices.Compact(paths)
}
