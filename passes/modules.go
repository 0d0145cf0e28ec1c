package passes

import (
	"maps"
	"slices"
	"strconv"
	"strings"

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
	paths := map[string]bool{}
	add := func(path string) {
		for ; path != "" && !paths[path]; path = parent(path) {
			paths[path] = true
		}
	}
	for _, p := range c.WithRole(ir.Param) {
		add(parent(p.Name))
	}
	for _, v := range c.Func(ir.Model).Values {
		add(v.Scope)
	}
	return slices.Sorted(maps.Keys(paths))
}

// outermost keeps the paths that match, unless they lie inside another that does.
func outermost(paths []string, matches func(path string) bool) (kept []string) {
	for _, path := range paths {
		if matches(path) && !slices.ContainsFunc(kept, func(outer string) bool { return within(path, outer) }) {
			kept = append(kept, path)
		}
	}
	return kept
}

// matchModules lists the outermost matches of each of a setting's globs. Each must have one.
func matchModules(setting string, globs, paths []string) (modules []string) {
	for _, glob := range globs {
		matches := outermost(paths, compileGlob(glob).MatchString)
		if matches == nil {
			refuse("%s %q matches no module; it must match a whole path, such as %s", setting, glob, some(examples(paths)))
		}
		modules = append(modules, matches...)
	}
	return modules
}

// examples puts first the paths that a user most likely wants.
func examples(paths []string) []string {
	blocks := outermost(paths, isNumbered)
	return append(blocks, slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return slices.Contains(blocks, path) })...)
}

// isNumbered reports whether a module is one of a list, as the blocks of a transformer are.
func isNumbered(path string) bool {
	_, err := strconv.ParseUint(path[strings.LastIndexByte(path, '.')+1:], 10, 32)
	return err == nil
}

// innermost returns the deepest of some modules that holds all the paths, or "" for the root.
func innermost(modules []string, paths ...string) (found string) {
	for _, module := range modules {
		if len(module) > len(found) && !slices.ContainsFunc(paths, func(path string) bool { return !within(path, module) }) {
			found = module
		}
	}
	return found
}
