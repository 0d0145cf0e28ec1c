package passes

import "github.com/dscc-dev/dscc/internal/show"

// chooseRecomputed records the modules whose activations [split] is not to keep. It runs before a pipeline is cut,
// since a glob need not match in every stage.
//
//	dscc.recompute: ["h.*"]  →  fact recomputed ["h.0", "h.1"]
func chooseRecomputed(c *compilation) {
	asked := c.Strategy.Recompute
	if len(asked.Modules) == 0 && !asked.Blocks {
		return
	}
	paths := withAncestors(c.scopes()) // a module that only names parameters has nothing to recompute
	if len(paths) == 0 && len(asked.Modules) > 0 {
		refuse("dscc.recompute is %s, but the model does not say which module each op is in; export it again with its scopes, or remove the key", show.Names(asked.Modules))
	}
	modules := matchModules("dscc.recompute", asked.Modules, paths)
	if asked.Blocks {
		if modules = append(modules, outermost(paths, isNumbered)...); len(modules) == 0 {
			c.warn("nothing is recomputed, since the model has no numbered modules; name some in dscc.recompute")
		}
	}
	c.Facts.Recomputed = modules
}
