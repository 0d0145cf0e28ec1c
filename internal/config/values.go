package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// values holds the settings that passed the table of keys, each converted to its kind.
type values struct {
	byPath  map[string]any
	given   []string        // built and idle keys, in order
	read    map[string]bool // a key that is given and never read has no effect, and gets a note
	autos   []string        // keys that were "auto", in order; a derived one is absent from byPath until it is read
	fromSet map[string]bool // keys that assignments gave
	notes   []string
	unknown []string // keys that are ignored

	mistakes []string
	unbuilt  []string
}

// get returns the value of a key, or else the fallback, which also fills a derived "auto".
func get[T any](v *values, path string, fallback T) T {
	v.read[path] = true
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

// quote gives a key with its value, as a message names it.
func (v *values) quote(path string) string { return path + " = " + show(v.byPath[path]) }

// conflict is the error for two keys that cannot both hold.
func (v *values) conflict(a, b, why string) error {
	return fmt.Errorf("%s does not go with %s, as %s; remove one", v.quote(a), v.quote(b), why)
}

// mentions reports whether any key inside an object is given.
func (v *values) mentions(object string) bool {
	paths := slices.AppendSeq(slices.Clone(v.autos), maps.Keys(v.byPath))
	return slices.ContainsFunc(paths, func(path string) bool { return strings.HasPrefix(path, object+".") })
}

func (v *values) note(format string, args ...any) {
	v.notes = append(v.notes, fmt.Sprintf(format, args...))
}

// overrule says why a key has no effect, if the user set it.
func (v *values) overrule(path, format string, args ...any) {
	if v.stated(path) {
		v.read[path] = true
		v.note("%s has no effect, as %s", v.quote(path), fmt.Sprintf(format, args...))
	}
}

// allNotes says what became of every key that was not taken at its word.
func (v *values) allNotes() []string {
	idle := slices.DeleteFunc(slices.Clone(v.given), func(path string) bool { return v.read[path] })
	var filled []string
	for _, path := range v.autos {
		if !slices.Contains(idle, path) {
			filled = append(filled, v.quote(path))
		}
	}
	if len(filled) > 0 {
		v.note(`filled in "auto": %s`, strings.Join(filled, ", "))
	}
	if len(idle) > 0 {
		v.note("no effect, as they tune or monitor something that this run does not have: %s", grouped(idle))
	}
	if len(v.unknown) > 0 {
		v.note("unknown, and ignored: %s", grouped(v.unknown))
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
		groups = append(groups, printable(parent)+list)
	}
	return strings.Join(groups, ", ")
}
