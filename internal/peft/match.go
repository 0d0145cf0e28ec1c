package peft

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"

	"github.com/dscc-dev/dscc/internal/show"
)

// matcher applies a config's rules for the paths of modules, as PEFT does. Python's regular expressions may look
// around, so package regexp cannot run them. After an error nothing matches.
type matcher struct {
	*Config
	compiled map[string]*regexp2.Regexp
	err      error
}

const matchTimeout = time.Second

func newMatcher(c *Config) *matcher {
	return &matcher{Config: c, compiled: map[string]*regexp2.Regexp{}}
}

// find matches a pattern, which has been put into a format, at the start of a path.
func (m *matcher) find(format, pattern, path string) (match *regexp2.Match) {
	if m.err != nil {
		return nil
	}
	whole, err := fmt.Sprintf("^(?:"+format+")", pattern), error(nil)
	if m.compiled[whole] == nil {
		if m.compiled[whole], err = regexp2.Compile(whole, regexp2.RE2); err == nil {
			m.compiled[whole].MatchTimeout = matchTimeout
		}
	}
	if err == nil {
		match, err = m.compiled[whole].FindStringMatch(path)
	}
	if err != nil {
		m.err = fmt.Errorf("the regular expression %.80q cannot be used: %.200s; correct it, or give a list of names", pattern, show.Printable(err.Error()))
	}
	return match
}

// endsIn reports whether a name is a path, or its last parts.
func endsIn(path, name string) bool { return strings.HasSuffix("."+path, "."+name) }

func (m *matcher) selects(s selector, path string) bool {
	if s.pattern != "" {
		return m.find("(?:%s)$", s.pattern, path) != nil
	}
	return slices.ContainsFunc(s.names, func(name string) bool { return endsIn(path, name) })
}

// targets reports whether the config adapts a module.
func (m *matcher) targets(path string) bool {
	if m.selects(m.Excluded, path) || m.wholeModule(path) != "" || !m.selects(m.Targets, path) {
		return false
	}
	return m.Targets.pattern != "" || slices.Contains(m.Targets.names, path) || len(m.Layers) == 0 || slices.Contains(m.Layers, m.layerOf(path))
}

// layerOf is the number of the block that a module is in, or -1.
func (m *matcher) layerOf(path string) int {
	lists := slices.DeleteFunc(slices.Clone(m.LayerLists), func(list string) bool { return list == "" })
	format := `(?:|.*?\.)%s\.(?<index>\d+)\.`
	if len(lists) == 0 {
		lists, format = []string{`[^.]*`}, `.*?\.%s\.(?<index>\d+)\.`
	}
	for _, list := range lists {
		if match := m.find(format, list, path); match != nil {
			index, _ := strconv.Atoi(match.GroupByName("index").String())
			return index
		}
	}
	return -1
}

// classifierNames are the modules that PEFT trains whole in a classifier, whatever its config lists.
var classifierNames = []string{"classifier", "score", "pre_classifier"}

// wholeModule is the outermost module that is trained whole and that holds a path, or "".
func (c *Config) wholeModule(path string) string {
	names := c.Whole
	if c.is(Classification) || c.is(TokenClassification) {
		names = slices.Concat(names, classifierNames)
	}
	return enclosing(path, names)
}

// enclosing is the shortest start of a path that ends in one of some names, or "".
func enclosing(path string, names []string) string {
	for end, r := range path + "." {
		if r == '.' && slices.ContainsFunc(names, func(name string) bool { return endsIn(path[:end], name) }) {
			return path[:end]
		}
	}
	return ""
}

// rankAndScale gives those of a module's update.
func (m *matcher) rankAndScale(path string) (rank int, scale float64) {
	choose := func(overrides patterns, fallback float64) float64 {
		for _, p := range overrides {
			if m.find(`(.*\.)?(%s)$`, p.key, path) != nil {
				return p.value
			}
		}
		return fallback
	}
	r, alpha := choose(m.Ranks, float64(m.Rank)), choose(m.Alphas, m.Alpha)
	if m.RSLoRA {
		return int(r), alpha / math.Sqrt(r)
	}
	return int(r), alpha / r
}
