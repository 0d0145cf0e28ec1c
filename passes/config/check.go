package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// values holds the settings that passed the table of keys, each converted to its kind.
type values struct {
	byPath map[string]any
	autos  []string // keys that were "auto", in order; a derived one is absent from byPath until it is read
	idle   []string // keys that have no effect
	notes  []string

	mistakes []string
	unbuilt  []string
}

// check judges every setting, so that one message can name all that is wrong.
func check(settings []setting) (*values, error) {
	v := &values{byPath: map[string]any{}}
	// The meaning of params depends on the type beside it, wherever that stands.
	types := map[string]any{keyOptimizer: string(AdamW)}
	for _, s := range settings {
		if (s.path == keyOptimizer || s.path == keyScheduler) && s.value != nil {
			types[s.path], _ = lookUp(s.path).kind.convert(s.value)
		}
	}
	for _, s := range settings {
		object, _, isParam := strings.Cut(s.path, ".params.")
		owner, hasOwner := types[object+".type"]
		switch {
		case s.value == nil: // null says that the key is absent
		case isParam && hasOwner && !slices.Contains(lookUp(object+".type").allows, owner):
			// The type is refused, and that says it all.
		default:
			v.admit(s, owner)
		}
	}
	return v, v.verdict()
}

func (v *values) admit(s setting, owner any) {
	k := lookUp(s.path)
	name, _ := owner.(string)
	switch {
	case k == nil:
		v.mistake(s, "%s", whyUnknown(s))
	case k.owners != nil && owner != nil && !slices.Contains(k.owners, name):
		v.mistake(s, "%s is for %s, not %s; remove it or change the type", s.path, strings.Join(k.owners, " and "), name)
	case s.value == "auto":
		v.admitAuto(s, k)
	default:
		v.admitValue(s, k)
	}
}

func (v *values) admitAuto(s setting, k *key) {
	switch {
	case k.status == statusIdle:
		v.idle = append(v.idle, s.path)
	case k.auto == nil:
		v.mistake(s, `%s is "auto", and nothing supplies it; add --set %[1]s=%s`, s.path, k.kind.example)
	default:
		v.autos = append(v.autos, s.path)
		if k.auto != (derived{}) {
			v.byPath[s.path] = k.auto
		}
	}
}

func (v *values) admitValue(s setting, k *key) {
	value, ok := k.kind.convert(s.value)
	switch {
	case !ok:
		text, _ := s.value.(string)
		if near := nearest(text, k.kind.choices); near != "" {
			v.mistake(s, "%s is %s; did you mean %q?", s.path, show(s.value), near)
		} else if k.status == statusUnbuilt && k.kind.choices != nil {
			v.mistake(s, "%s is %s, which dscc does not know; %s", s.path, show(s.value), k.remedy())
		} else {
			v.mistake(s, "%s is %s; it must be %s", s.path, show(s.value), k.kind.want)
		}
	case k.status == statusIdle:
		v.idle = append(v.idle, s.path)
	case k.status == statusBuilt || isEmpty(value) || slices.Contains(k.allows, value):
		v.byPath[s.path] = value
	default:
		v.unbuilt = append(v.unbuilt, fmt.Sprintf("%s = %s (%s)", s.path, show(value), k.remedy()))
	}
}

func (k *key) remedy() string {
	if len(k.allows) == 0 {
		return "remove it"
	}
	var words []string
	for _, value := range k.allows {
		words = append(words, fmt.Sprint(value))
	}
	return "use " + strings.Join(words, " or ")
}

func (v *values) mistake(s setting, format string, args ...any) {
	if s.fromSet {
		format = "in --set, " + format
	}
	v.mistakes = append(v.mistakes, fmt.Sprintf(format, args...))
}

func (v *values) verdict() error {
	const limit = 20
	problems := v.mistakes
	if len(problems) > limit {
		problems = append(problems[:limit], fmt.Sprintf("and %d more; is this a DeepSpeed config?", len(problems)-limit))
	}
	if len(v.unbuilt) > 0 {
		problems = append(problems, "not built yet: "+strings.Join(v.unbuilt, ", "))
	}
	if len(problems) == 0 {
		return nil
	}
	return errors.New(strings.Join(problems, "\n  "))
}

func whyUnknown(s setting) string {
	if first := firstUnder(s.path); first != nil {
		return fmt.Sprintf("%s is %s; it must be an object, with keys such as %s", s.path, show(s.value), first.path)
	}
	if near := nearestKey(s.path); near != "" {
		return fmt.Sprintf(`unknown key "%s"; did you mean %q?`, printable(s.path), near)
	}
	return fmt.Sprintf(`unknown key "%s"; remove it, or see docs/config.md for the keys`, printable(s.path))
}

// get returns the value of a key, or else the fallback, which also fills a derived "auto".
func get[T any](v *values, path string, fallback T) T {
	if value, ok := v.byPath[path].(T); ok {
		return value
	}
	if v.isAuto(path) {
		v.byPath[path] = fallback
	}
	return fallback
}

func (v *values) isAuto(path string) bool { return slices.Contains(v.autos, path) }

// stated reports whether the user chose a value for a key.
func (v *values) stated(path string) bool { return v.byPath[path] != nil && !v.isAuto(path) }

// mentions reports whether any key inside an object is given.
func (v *values) mentions(object string) bool {
	paths := slices.AppendSeq(slices.Clone(v.autos), maps.Keys(v.byPath))
	return slices.ContainsFunc(paths, func(path string) bool { return strings.HasPrefix(path, object+".") })
}

func (v *values) note(format string, args ...any) {
	v.notes = append(v.notes, fmt.Sprintf(format, args...))
}

// allNotes says what became of every key that was not taken at its word.
func (v *values) allNotes() []string {
	var filled []string
	for _, path := range v.autos {
		filled = append(filled, path+" = "+show(v.byPath[path]))
	}
	if len(filled) > 0 {
		v.note(`filled in "auto": %s`, strings.Join(filled, ", "))
	}
	if len(v.idle) > 0 {
		v.note("no effect, as they tune or monitor something that this run does not have: %s", grouped(v.idle))
	}
	return v.notes
}

// grouped writes neighbours with one parent as fp16.{loss_scale, hysteresis}.
func grouped(paths []string) string {
	var groups []string
	for len(paths) > 0 {
		parent, _ := splitPath(paths[0])
		var names []string
		for ; len(paths) > 0; paths = paths[1:] {
			p, name := splitPath(paths[0])
			if p != parent {
				break
			}
			names = append(names, printable(name))
		}
		list := strings.Join(names, ", ")
		if parent != "" && len(names) > 1 {
			list = "{" + list + "}"
		}
		groups = append(groups, parent+list)
	}
	return strings.Join(groups, ", ")
}
