package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// check judges every setting, so that one message can name all that is wrong.
func check(settings []setting) (*values, error) {
	v := &values{byPath: map[string]any{}, read: map[string]bool{}, fromSet: map[string]bool{}}
	// The meaning of params depends on the type beside it, wherever that stands.
	types := map[string]any{keyOptimizer: string(strategy.AdamW)}
	for _, s := range settings {
		v.fromSet[s.path] = s.fromSet
		if (s.path == keyOptimizer || s.path == keyScheduler) && s.value != nil {
			types[s.path], _ = lookUp(s.path).kind.convert(s.value)
		}
	}
	gives, off := givenPaths(settings), switchedOff(settings)
	for _, s := range settings {
		parent, _ := splitPath(s.path)
		object, _, isParam := strings.Cut(s.path, ".params.")
		owner, hasOwner := types[object+".type"]
		switch {
		case s.value == nil: // null says that the key is absent
		case isParam && hasOwner && !lookUp(object+".type").honours(owner):
			// The type is refused, and that says it all.
		case off[parent] && !s.fromSet && !isSound(s):
			v.given = append(v.given, s.path) // it asks for nothing, whatever it says
		case lookUp(s.path) == nil:
			v.admitUnknown(s, gives)
		case s.isDefault:
			v.admitDefault(s, owner)
		default:
			v.admit(s, owner)
		}
	}
	return v, v.verdict()
}

// switchedOff marks the objects whose "enabled" is off, each by its path and a dot.
func switchedOff(settings []setting) map[string]bool {
	off := map[string]bool{}
	for _, s := range settings {
		if object, name := splitPath(s.path); name == "enabled" && lookUp(s.path) != nil {
			off[object] = isOff(s.value) || s.value == "auto" && lookUp(s.path).auto == false
		}
	}
	return off
}

// isSound reports whether a setting would be accepted on its own.
func isSound(s setting) bool {
	if lookUp(s.path) == nil {
		return false
	}
	trial := &values{byPath: map[string]any{}, read: map[string]bool{}}
	trial.admit(s, nil)
	return trial.verdict() == nil
}

func (v *values) admit(s setting, owner any) {
	k := lookUp(s.path)
	name, _ := owner.(string)
	switch {
	case k.owners != nil && owner != nil && !slices.Contains(k.owners, name):
		v.mistake(s, "%s is for %s, not %s; remove it or change the type", s.path, strings.Join(k.owners, ", "), name)
	case s.value == "auto":
		v.admitAuto(s, k)
	default:
		v.admitValue(s, k)
	}
}

// admitDefault drops a default that is for another optimizer or scheduler than the user chose.
func (v *values) admitDefault(s setting, owner any) {
	if name, _ := owner.(string); lookUp(s.path).owners == nil || slices.Contains(lookUp(s.path).owners, name) {
		v.admit(s, owner)
		v.read[s.path] = true
	}
}

func (v *values) admitAuto(s setting, k *key) {
	switch {
	case k.status == statusIdle:
		v.given = append(v.given, s.path)
	case k.auto == nil:
		v.mistake(s, `%s is "auto", and nothing supplies it; add %v %[1]s=%[3]s`, s.path, option.Set, k.kind.example)
	default:
		v.autos = append(v.autos, s.path)
		if k.status == statusBuilt {
			v.given = append(v.given, s.path)
		}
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
	case k.status == statusBuilt || k.status == statusIdle:
		v.given, v.byPath[s.path] = append(v.given, s.path), value
		v.read[s.path] = k.status == statusBuilt && isEmpty(s.value) // an empty list needs no note
	case k.allows == nil && asksForNothing(value) || k.honours(value):
		v.byPath[s.path] = value
	default:
		v.unbuilt = append(v.unbuilt, fmt.Sprintf("%s = %s (%s)", s.path, show(value), k.remedy()))
	}
}

// honours takes nil for a value that is not of k's kind.
func (k *key) honours(value any) bool {
	return value != nil && (k.status == statusBuilt || slices.Contains(k.allows, value))
}

func (k *key) remedy() string {
	if k.instead != "" {
		return k.instead
	}
	if len(k.allows) == 0 {
		return "remove it"
	}
	var choices []string
	for _, value := range k.allows {
		choices = append(choices, fmt.Sprint(value))
	}
	return "use " + strings.Join(choices, " or ")
}

func (v *values) mistake(s setting, format string, args ...any) {
	if s.fromSet {
		format = "in " + option.Set.String() + ", " + format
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
