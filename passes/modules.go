package passes

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/internal/glob"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/ir"
)

// A module is known by its path, such as transformer.h.3.attn. The paths come from the scopes of ops
// and the names of parameters.

// within reports whether a path, or a parameter's name, is a module's own or lies below it.
func within(path, module string) bool {
	return module == "" || path == module || strings.HasPrefix(path, module+".")
}

// parent is the path of the module that holds a module or a parameter.
func parent(path string) string { return path[:max(strings.LastIndexByte(path, '.'), 0)] }

// modulePaths lists every module of the model but the root, each before those inside it.
func (c *compilation) modulePaths() []string {
	paths := c.scopes()
	for _, p := range c.WithRole(ir.Param) {
		paths = append(paths, parent(p.Name))
	}
	return withAncestors(paths)
}

// modelOps lists the ops of every entry point's model.
func (c *compilation) modelOps() (ops []*ir.Value) {
	for _, view := range c.entries() {
		ops = append(ops, view.Func(ir.Model).Values...)
	}
	return ops
}

// scopes lists the module of each of the model's ops.
func (c *compilation) scopes() (paths []string) {
	for _, v := range c.modelOps() {
		paths = append(paths, v.Scope)
	}
	return paths
}

func withAncestors(paths []string) []string {
	all := map[string]bool{}
	for _, path := range paths {
		for ; path != "" && !all[path]; path = parent(path) {
			all[path] = true
		}
	}
	return slices.Sorted(maps.Keys(all))
}

// outermost keeps the paths that match, unless they lie inside an earlier one that does.
func outermost(paths []string, matches func(path string) bool) (kept []string) {
	outer := moduleSet{}
	for _, path := range paths {
		if matches(path) && outer.innermost(path) == "" {
			kept, outer[path] = append(kept, path), true
		}
	}
	return kept
}

// matchModules lists the outermost matches of each of a setting's globs. Each must have one.
func matchModules(setting string, globs, paths []string) (modules []string) {
	for _, pattern := range globs {
		matches := outermost(paths, glob.Compile(pattern))
		if matches == nil {
			refuse("%s %q matches no module; it must match a whole path, such as %s", setting, pattern, show.Names(examples(paths)))
		}
		modules = append(modules, matches...)
	}
	return modules
}

// examples puts first the paths that a user most likely wants.
func examples(paths []string) []string {
	blocks := outermost(paths, isNumbered)
	isBlock := setOf(blocks)
	return append(blocks, slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return isBlock[path] })...)
}

// isNumbered reports whether a module is one of a list, as the blocks of a transformer are.
func isNumbered(path string) bool {
	_, err := strconv.ParseUint(path[strings.LastIndexByte(path, '.')+1:], 10, 32)
	return err == nil
}

// moduleSet is some modules, by path.
type moduleSet map[string]bool

func setOf(paths []string) moduleSet {
	set := make(moduleSet, len(paths))
	for _, path := range paths {
		set[path] = true
	}
	return set
}

// innermost returns the deepest of the modules that holds all the paths, or "" for the root.
func (s moduleSet) innermost(path string, others ...string) string {
	for ; path != ""; path = parent(path) {
		if s[path] && !slices.ContainsFunc(others, func(other string) bool { return !within(other, path) }) {
			break
		}
	}
	return path
}
