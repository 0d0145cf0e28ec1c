package config

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/hjson/hjson-go/v4"
)

// kind is a set of legal values.
type kind struct {
	want    string // completes "it must be"
	example string
	choices []string
	// convert returns a bool, int, float64, string, [2]float64, []int or []string. It takes numbers and
	// booleans as text too, which is how an assignment gives them.
	convert func(value any) (any, bool)
}

var anything = kind{example: "VALUE", convert: func(value any) (any, bool) { return value, true }}

var boolean = kind{want: "true or false", example: "true", convert: func(value any) (any, bool) {
	if text, ok := value.(string); ok {
		return strings.EqualFold(text, "true"), strings.EqualFold(text, "true") || strings.EqualFold(text, "false")
	}
	return value == true || value == 1.0, slices.Contains([]any{true, false, 1.0, 0.0}, value)
}}

var beta = kind{want: "a number that is at least 0 and below 1", example: "0.9", convert: number(0, math.Nextafter(1, 0)).convert}

var betas = kind{want: "two numbers, each at least 0 and below 1", example: "[0.9,0.999]", convert: func(value any) (any, bool) {
	var pair [2]float64
	list, _ := value.([]any)
	if len(list) != len(pair) {
		return nil, false
	}
	for i := range pair {
		if pair[i] = asNumber(list[i]); !within(pair[i], 0, math.Nextafter(1, 0)) {
			return nil, false
		}
	}
	return pair, true
}}

// word is a name that the resolver judges.
var word = kind{want: "a name", example: "NAME", convert: func(value any) (any, bool) {
	name, _ := value.(string)
	return name, isName(name)
}}

// words is a list of names or globs. One alone needs no brackets.
var words = kind{want: `a list of names, such as ["a", "b"]`, example: `'["NAME"]'`, convert: func(value any) (any, bool) {
	list, ok := value.([]any)
	if !ok {
		list = []any{value}
	}
	var names []string
	for _, item := range list {
		name, _ := item.(string)
		if !isName(name) {
			return nil, false
		}
		names = append(names, name)
	}
	return names, true
}}

var switchOrWords = kind{want: "true, false or " + words.want, example: "true", convert: func(value any) (any, bool) {
	if on, ok := boolean.convert(value); ok {
		return on, true
	}
	return words.convert(value)
}}

func isName(text string) bool {
	return text != "" && utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) })
}

func number(lo, hi float64) kind {
	return kind{want: fmt.Sprintf("a number from %.3g to %.3g", lo, hi), example: "NUMBER", convert: func(value any) (any, bool) {
		x := asNumber(value)
		return x, within(x, lo, hi)
	}}
}

func integer(lo, hi int) kind {
	return kind{want: fmt.Sprintf("a whole number from %d to %d", lo, hi), example: "N", convert: func(value any) (any, bool) {
		x := asNumber(value)
		return int(x), x == math.Trunc(x) && within(x, float64(lo), float64(hi))
	}}
}

// size counts elements. Files hold fractions, such as 0.9 of a square, and huge numbers that mean no limit.
var size = kind{want: "a number that is at least 0", example: "N", convert: func(value any) (any, bool) {
	x := asNumber(value)
	return int(min(x, 1<<50)), x >= 0
}}

// stepList is a list of update counts.
var stepList = kind{want: "a list of whole numbers, such as [100, 200]", example: "[100,200]", convert: func(value any) (any, bool) {
	list, ok := value.([]any)
	counts := make([]int, len(list))
	for i, item := range list {
		count, isCount := integer(0, maxSteps).convert(item)
		counts[i], ok = count.(int), ok && isCount
	}
	return counts, ok
}}

// perGroup also takes a list with an entry for each parameter group, as schedulers do, if the entries are equal.
func perGroup(k kind) kind {
	convert := k.convert
	k.want += ", or a list of equal ones; for other rates, give " + keyGroups + " an lr_scale"
	k.convert = func(value any) (any, bool) {
		list, _ := value.([]any)
		if len(list) > 0 && !slices.ContainsFunc(list, func(item any) bool { return asNumber(item) != asNumber(list[0]) }) {
			value = list[0]
		}
		return convert(value)
	}
	return k
}

// oneOf ignores case, and converts to the spelling given here.
func oneOf(choices ...string) kind {
	return kind{want: "one of " + strings.Join(choices, ", "), example: choices[0], choices: choices, convert: func(value any) (any, bool) {
		text, _ := value.(string)
		for _, choice := range choices {
			if strings.EqualFold(text, choice) {
				return choice, true
			}
		}
		return nil, false
	}}
}

// alias lets other spellings, in any case, stand for one of k's choices.
func (k kind) alias(choice string, spellings ...string) kind {
	convert, others := k.convert, oneOf(spellings...)
	k.convert = func(value any) (any, bool) {
		if _, ok := others.convert(value); ok {
			return choice, true
		}
		return convert(value)
	}
	return k
}

// asNumber returns NaN, which is within no range, for what is not a number.
func asNumber(value any) float64 {
	switch value := value.(type) {
	case float64:
		return value
	case string:
		if x, err := strconv.ParseFloat(value, 64); err == nil {
			return x
		}
	}
	return math.NaN()
}

func within(x, lo, hi float64) bool { return lo <= x && x <= hi }

// isEmpty reports whether a value is a list or an object that asks for nothing.
func isEmpty(value any) bool {
	switch value := value.(type) {
	case []any:
		return len(value) == 0
	case *hjson.OrderedMap:
		return value.Len() == 0
	}
	return false
}

// asksForNothing reports whether a value that stands for a whole feature leaves it off: it is false or empty,
// or it has "enabled" switches, at any depth, that are all off.
func asksForNothing(value any) bool {
	on, off := countSwitches(value)
	return isOff(value) || isEmpty(value) || on == 0 && off > 0
}

func countSwitches(value any) (on, off int) {
	object, ok := value.(*hjson.OrderedMap)
	if !ok {
		return 0, 0
	}
	if enabled := object.Map["enabled"]; isOff(enabled) {
		return 0, 1
	} else if enabled != nil {
		return 1, 0
	}
	for _, member := range object.Map {
		innerOn, innerOff := countSwitches(member)
		on, off = on+innerOn, off+innerOff
	}
	return on, off
}

func isOff(value any) bool {
	on, isSwitch := boolean.convert(value)
	return isSwitch && on == false || asNumber(value) == 0
}

// show gives a value as a message quotes it.
func show(value any) string {
	if _, ok := value.(*hjson.OrderedMap); ok {
		return "{...}"
	}
	text, err := json.Marshal(value)
	if err != nil {
		return "[...]"
	}
	return printable(string(text))
}

// printable shortens the user's text and escapes what a terminal would act on.
func printable(text string) string {
	const limit = 200
	var out strings.Builder
	for _, r := range text {
		switch {
		case out.Len() > limit:
			return out.String() + "..."
		case strconv.IsPrint(r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}
