package passes

import (
	"regexp"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// freeze marks the parameters that the job's globs name. Autodiff and the optimizer leave those alone.
func freeze(c *compilation) {
	var names []string
	params := c.WithRole(ir.Param)
	for _, p := range params {
		if p.DType != ir.F32 {
			refuse("%v is %v; declare parameters as f32, and choose the precision in the config", p, p.DType)
		}
		names = append(names, p.Name)
	}
	for _, glob := range c.Freeze {
		pattern, matched := compileGlob(glob), false
		for _, p := range params {
			if pattern.MatchString(p.Name) {
				p.Frozen, matched = true, true
			}
		}
		if !matched {
			refuse("--freeze %q matches no parameter; it must match a whole name, such as %s", glob, some(names))
		}
	}
}

// compileGlob reads * as any text, dots included, and ? as any one character.
func compileGlob(glob string) *regexp.Regexp {
	quoted := regexp.QuoteMeta(strings.ToValidUTF8(glob, "\ufffd"))
	return regexp.MustCompile("(?s)^" + strings.NewReplacer(`\\`, `\\`, `\*`, ".*", `\?`, ".").Replace(quoted) + "$")
}
