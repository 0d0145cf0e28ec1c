package config

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
)

// Real configs carry keys that DeepSpeed ignores, so an unknown key is only a mistake if it is a near miss of
// a real key that the config does not give. One in an assignment always is, since nothing but dscc reads that.

// synonyms gives the right key for a name that other trainers use, or that DeepSpeed refuses.
var synonyms = map[string]string{
	"max_grad_norm":               keyClipping,
	"clip_grad":                   keyClipping,
	"learning_rate":               keyLR,
	"epsilon":                     optimizerParams + "eps",
	"batch_size":                  keyBatch,
	"per_device_train_batch_size": keyMicroBatch,
	"micro_batch_size":            keyMicroBatch,
	"warmup_steps":                keyWarmupSteps,
}

// meantKey returns the key or object that an unknown path is a near miss of, or "". That is one beside
// it with almost its name, or else the only one that has its name somewhere else.
func meantKey(path string) (meant string) {
	parent, name := splitPath(path)
	var namesakes []string
	for _, known := range knownPaths() {
		switch knownParent, knownName := splitPath(known); {
		case knownName == name && isNearMiss(parent, knownParent): // it is dotted, and the parent is what is misspelt
			return known
		case knownName == name || known == synonyms[name]:
			namesakes = append(namesakes, known)
		case strings.HasPrefix(path, known+"_") && isIdle(known): // a script's "checkpoint_dir" is not "checkpoint"
		case knownParent == parent && isNearMiss(name, knownName) && (meant == "" || distance(path, known) < distance(path, meant)):
			meant = known
		}
	}
	if meant == "" && len(namesakes) == 1 && couldBeMisplaced(namesakes[0], path) {
		return namesakes[0]
	}
	return meant
}

func isIdle(path string) bool {
	k := lookUp(path)
	return k != nil && k.status == statusIdle
}

// couldBeMisplaced is false for an idle key, which does no less in the wrong place, and for an argument of one optimizer,
// scheduler or monitor that is far from home: a script's own "epochs" is not OneCycleLR's, nor its "job_name" TensorBoard's.
func couldBeMisplaced(known, path string) bool {
	k := lookUp(known)
	home, _, _ := strings.Cut(known, ".")
	return k == nil || k.status != statusIdle && (k.owners == nil && home != "tensorboard" || strings.HasPrefix(path, home+"."))
}

// couldBeFor is false for a word where a key takes a number, as in a script's "stage": "sft", and for a clip that is off.
func couldBeFor(path string, value any) bool {
	k := lookUp(path)
	if k == nil {
		return true
	}
	_, fits := k.kind.convert(value)
	text, isText := value.(string)
	isWord := isText && !fits && text != "auto" && math.IsNaN(asNumber(value))
	_, takesNumber := k.kind.convert(1.0)
	return (!isWord || !takesNumber) && (path != keyClipping || !isOff(value))
}

// knownPaths lists every key and every object, in each spelling.
var knownPaths = sync.OnceValue(func() (paths []string) {
	for _, k := range keys {
		for path := strings.TrimSuffix(k.path, ".*"); path != "" && !slices.Contains(paths, path); {
			if paths = append(paths, path); strings.HasPrefix(path, stage3) {
				paths = append(paths, zero+path[len(stage3):])
			}
			parent, _ := splitPath(path)
			path = strings.TrimSuffix(parent, ".")
		}
	}
	return paths
})

// admitUnknown refuses a key that is not in the table, or sets it aside for a note.
func (v *values) admitUnknown(s setting, gives map[string]bool) {
	switch meant := canonical(meantKey(s.path)); {
	case firstUnder(s.path) != nil && asksForNothing(s.value): // as in "fp16": false
	case s.fromSet || firstUnder(s.path) != nil || meant != "" && !gives[meant] && couldBeFor(meant, s.value):
		v.mistake(s, "%s", whyUnknown(s))
	default:
		v.unknown = append(v.unknown, s.path)
	}
}

// givenPaths marks the keys that a config gives, and the objects that hold those of its file.
func givenPaths(settings []setting) map[string]bool {
	gives := map[string]bool{}
	for _, s := range settings {
		gives[s.path] = s.value != nil
		for i, c := range s.path {
			if c == '.' && !s.fromSet {
				gives[s.path[:i]] = true
			}
		}
	}
	gives[keyBatch] = gives[keyBatch] || gives[keyMicroBatch] && gives[keyAccumulation] // any two say what the third is
	return gives
}

func whyUnknown(s setting) string {
	if first := firstUnder(s.path); first != nil {
		return fmt.Sprintf("%s is %s; it must be an object, with keys such as %s", s.path, show(s.value), first.path)
	}
	if meant := meantKey(s.path); meant != "" {
		return fmt.Sprintf(`unknown key "%s"; did you mean %q?`, printable(s.path), meant)
	}
	return fmt.Sprintf(`unknown key "%s"; remove it, or see docs/config.md for the keys`, printable(s.path))
}
