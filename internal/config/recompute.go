package config

import (
	"strings"

	"github.com/dscc-dev/dscc/passes/strategy"
)

// recompute takes dscc's own key, or else one of DeepSpeed's two, which cannot name modules.
func (r resolver) recompute() strategy.Recompute {
	if r.stated(keyRecompute) {
		return strategy.Recompute{Modules: get[[]string](r.values, keyRecompute, nil), Blocks: get(r.values, keyRecompute, false)}
	}
	var asker string
	switch interval := get(r.values, keyInterval, 0); {
	case r.asksForCheckpoints():
		asker = keyCheckpointing
	case interval > 0:
		asker = r.quote(keyInterval)
	default:
		return strategy.Recompute{}
	}
	r.note("%s recomputes every numbered block in backward; set %s to choose the modules, or to false", asker, keyRecompute)
	return strategy.Recompute{Blocks: true}
}

// asksForCheckpoints reports whether anything in DeepSpeed's object is turned on. Templates
// carry the object with everything off, whether or not the model recomputes.
func (r resolver) asksForCheckpoints() bool {
	if get(r.values, keyCheckpointing, false) {
		return true
	}
	if isOff(r.byPath[keyCheckpointing+".enabled"]) {
		return false
	}
	asks := false
	for path, value := range r.byPath {
		if strings.HasPrefix(path, keyCheckpointing+".") && !isOff(value) {
			asks, r.read[path] = true, true // so no note says that it has no effect
		}
	}
	return asks
}
