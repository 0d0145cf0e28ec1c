// Package glob matches the names of parameters and modules.
package glob

import (
	"regexp"
	"strings"
)

// Compile matches a whole name against any of some globs, in which * is any text, dots included, and ? any one character.
func Compile(globs ...string) func(name string) bool {
	if len(globs) == 0 {
		return func(string) bool { return false }
	}
	var patterns []string
	for _, glob := range globs {
		quoted := regexp.QuoteMeta(strings.ToValidUTF8(glob, "\ufffd"))
		patterns = append(patterns, strings.NewReplacer(`\\`, `\\`, `\*`, ".*", `\?`, ".").Replace(quoted))
	}
	return regexp.MustCompile("(?s)^(?:" + strings.Join(patterns, "|") + ")$").MatchString
}
