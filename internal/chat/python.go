package chat

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/ardanlabs/jinja"
)

// This file has the operators, filters and methods for which the engine's own differ from Python's, or could allocate without bound.

var filters, methods map[string]function

func init() {
	filters = map[string]function{
		"tojson":  (*renderer).tojson,
		"string":  func(r *renderer, a arguments) jinja.Value { return jinja.NewString(r.str(a.at(0))) },
		"trim":    strip(strings.TrimFunc),
		"replace": (*renderer).replace,
		"indent":  (*renderer).indent,
		"map":     (*renderer).mapItems,
		"list":    func(r *renderer, a arguments) jinja.Value { return jinja.NewList(r.items(a.at(0))) },
		"join": func(r *renderer, a arguments) jinja.Value {
			items := r.items(a.at(0))
			if path := a.get(2, "attribute"); path.IsString() {
				items = attributes(items, path.AsString(), jinja.Undefined())
			}
			return r.join(items, r.str(a.get(1, "d")))
		},
	}
	immutable := func(*renderer, arguments) jinja.Value {
		panic(errors.New("a template may not change a list or a mapping"))
	}
	methods = map[string]function{
		"strip":      strip(strings.TrimFunc),
		"lstrip":     strip(strings.TrimLeftFunc),
		"rstrip":     strip(strings.TrimRightFunc),
		"startswith": hasAffix(strings.HasPrefix),
		"endswith":   hasAffix(strings.HasSuffix),
		"replace":    (*renderer).replace,
		"split":      (*renderer).split,
		"format":     (*renderer).format,
		"join":       func(r *renderer, a arguments) jinja.Value { return r.join(r.items(a.at(1)), r.str(a.at(0))) },
		"find": func(r *renderer, a arguments) jinja.Value {
			before, _, found := strings.Cut(r.str(a.at(0)), r.str(a.at(1)))
			if !found {
				return jinja.NewInt(-1)
			}
			return jinja.NewInt(int64(len([]rune(before))))
		},
		"append": immutable, "insert": immutable, "pop": immutable, "update": immutable,
	}
}

func isSpace(r rune) bool { return unicode.IsSpace(r) || '\x1c' <= r && r <= '\x1f' }

func integer(v jinja.Value, absent int) int {
	if v.IsUndefined() || v.IsNone() {
		return absent
	}
	return int(v.AsInt())
}

// items returns a copy of what a loop over v would give.
func (r *renderer) items(v jinja.Value) (items []jinja.Value) {
	switch {
	case v.IsList():
		r.spendEach(v.AsList().Len(), valueCost)
		return slices.Clone(v.AsList().Items)
	case v.IsDict():
		return r.strings(v.AsDict().Keys)
	case v.IsString():
		r.spendEach(len(v.AsString()), valueCost)
		return r.strings(strings.Split(v.AsString(), ""))
	}
	return nil
}

func (r *renderer) strings(texts []string) []jinja.Value {
	r.spendEach(len(texts), valueCost)
	items := make([]jinja.Value, len(texts))
	for i, text := range texts {
		items[i] = jinja.NewString(text)
	}
	return items
}

func (r *renderer) operator(op string, x, y jinja.Value) jinja.Value {
	switch {
	case op == "~", op == "+" && x.IsString() && y.IsString():
		return jinja.NewString(r.str(x) + r.str(y))
	case op == "+" && x.IsList() && y.IsList():
		return r.hold(jinja.NewList(append(r.items(x), r.items(y)...)))
	case op == "*" && x.IsInt() && (y.IsString() || y.IsList()):
		return r.operator(op, y, x)
	case op == "*" && x.IsString() && y.IsInt():
		r.spendEach(int(y.AsInt()), len(x.AsString()))
		return jinja.NewString(strings.Repeat(x.AsString(), max(int(y.AsInt()), 0)))
	case op == "*" && x.IsList() && y.IsInt():
		r.spendEach(int(y.AsInt()), x.AsList().Len()*valueCost)
		return r.hold(jinja.NewList(slices.Repeat(x.AsList().Items, max(int(y.AsInt()), 0))))
	}
	a, okA := number(x)
	b, okB := number(y)
	if !okA || !okB {
		panic(fmt.Errorf("it computes %s %s %s", kind(x), op, kind(y)))
	}
	result := a + b
	switch op {
	case "*":
		result = a * b
	case "%":
		result = a - b*math.Floor(a/b)
	}
	if x.IsFloat() || y.IsFloat() {
		return jinja.NewFloat(result)
	}
	if !(math.Abs(result) <= 1<<53) {
		panic(fmt.Errorf("%v %s %v is out of range", x, op, y))
	}
	return jinja.NewInt(int64(result))
}

func number(v jinja.Value) (float64, bool) {
	switch {
	case v.IsFloat():
		return v.AsFloat(), true
	case v.IsInt():
		return float64(v.AsInt()), true
	case v.IsBool() && v.AsBool():
		return 1, true
	}
	return 0, v.IsBool()
}

func kind(v jinja.Value) string {
	switch {
	case v.IsString():
		return "text"
	case v.IsList():
		return "a list"
	case v.IsDict():
		return "an object"
	case v.IsUndefined():
		return "a missing value"
	}
	return v.String()
}

// slice is x[start:stop:step].
func (r *renderer) slice(a arguments) jinja.Value {
	step := integer(a.at(3), 1)
	if x := a.at(0); x.IsString() {
		return jinja.NewString(string(sliceOf([]rune(r.str(x)), a.at(1), a.at(2), step)))
	}
	return jinja.NewList(sliceOf(r.items(a.at(0)), a.at(1), a.at(2), step))
}

func sliceOf[T any](items []T, from, to jinja.Value, step int) (out []T) {
	if step == 0 {
		panic(errors.New("the step of a slice is 0"))
	}
	n := len(items)
	bound := func(v jinja.Value, absent, lowest int) int {
		i := integer(v, absent)
		if v.IsInt() && i < 0 {
			i += n
		}
		return min(max(i, lowest), n+lowest)
	}
	start, stop := bound(from, 0, 0), bound(to, n, 0)
	if step < 0 {
		start, stop = bound(from, n-1, -1), bound(to, -1, -1)
	}
	for i := start; step > 0 && i < stop || step < 0 && i > stop; i += step {
		out = append(out, items[i])
	}
	return out
}

func strip(trim func(string, func(rune) bool) string) function {
	return func(r *renderer, a arguments) jinja.Value {
		drop := isSpace
		if chars := a.get(1, "chars"); chars.IsString() {
			drop = func(c rune) bool { return strings.ContainsRune(r.str(chars), c) }
		}
		return jinja.NewString(trim(r.str(a.at(0)), drop))
	}
}

func hasAffix(has func(s, affix string) bool) function {
	return func(r *renderer, a arguments) jinja.Value {
		text, affixes := r.str(a.at(0)), []jinja.Value{a.at(1)}
		if a.at(1).IsList() {
			affixes = r.items(a.at(1))
		}
		return jinja.NewBool(slices.ContainsFunc(affixes, func(affix jinja.Value) bool { return has(text, r.str(affix)) }))
	}
}

func (r *renderer) replace(a arguments) jinja.Value {
	text, old, with := r.str(a.at(0)), r.str(a.at(1)), r.str(a.at(2))
	r.spendEach(strings.Count(text, old), len(with))
	return jinja.NewString(strings.Replace(text, old, with, integer(a.get(3, "count"), -1)))
}

func (r *renderer) split(a arguments) jinja.Value {
	text, separator, cuts := r.str(a.at(0)), a.get(1, "sep"), integer(a.get(2, "maxsplit"), -1)
	if separator.IsString() {
		if cuts >= 0 {
			cuts++
		}
		return jinja.NewList(r.strings(strings.SplitN(text, separator.AsString(), cuts)))
	}
	var words []string
	for text = strings.TrimLeftFunc(text, isSpace); text != ""; {
		end := strings.IndexFunc(text, isSpace)
		if end < 0 || len(words) == cuts {
			end = len(text)
		}
		words, text = append(words, text[:end]), strings.TrimLeftFunc(text[end:], isSpace)
	}
	return jinja.NewList(r.strings(words))
}

func (r *renderer) join(items []jinja.Value, separator string) jinja.Value {
	r.spendEach(len(items), len(separator))
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = r.str(item)
	}
	return jinja.NewString(strings.Join(texts, separator))
}

func (r *renderer) indent(a arguments) jinja.Value {
	pad := a.get(1, "width")
	if !pad.IsString() {
		pad = r.operator("*", jinja.NewString(" "), jinja.NewInt(int64(integer(pad, 4))))
	}
	lines := strings.Split(r.str(a.at(0)), "\n")
	for i, line := range lines {
		if i == 0 && a.get(2, "first").IsTruthy() || i > 0 && (line != "" || a.get(3, "blank").IsTruthy()) {
			lines[i] = r.str(pad) + line
		}
	}
	return jinja.NewString(strings.Join(lines, "\n"))
}

func (r *renderer) format(a arguments) jinja.Value {
	next := 0
	return jinja.NewString(placeholder.ReplaceAllStringFunc(r.str(a.at(0)), func(field string) string {
		if field == "{{" || field == "}}" {
			return field[:1]
		}
		name := field[1 : len(field)-1]
		v := a.named[name]
		if _, err := fmt.Sscan(name, &next); err == nil || name == "" {
			next++
			v = a.at(next)
		}
		if v.IsUndefined() {
			panic(fmt.Errorf("it cannot format %s", field))
		}
		return r.str(v)
	}))
}

// mapItems is the filter map.
func (r *renderer) mapItems(a arguments) jinja.Value {
	items := r.items(a.at(0))
	if path := a.named["attribute"]; path.IsString() {
		return r.hold(jinja.NewList(attributes(items, path.AsString(), a.named["default"])))
	}
	filter := filters[a.at(1).AsString()]
	if change := map[string]func(string) string{"upper": strings.ToUpper, "lower": strings.ToLower}[a.at(1).AsString()]; change != nil {
		filter = func(r *renderer, a arguments) jinja.Value { return jinja.NewString(change(r.str(a.at(0)))) }
	}
	if filter == nil {
		panic(fmt.Errorf("map(%v) is not supported", a.at(1)))
	}
	for i, item := range items {
		items[i] = filter(r, arguments{append([]jinja.Value{item}, a.positional[2:]...), a.named})
	}
	return jinja.NewList(items)
}

// attributes replaces each item by what a dotted path leads to in it.
func attributes(items []jinja.Value, path string, absent jinja.Value) []jinja.Value {
	for i := range items {
		for name := range strings.SplitSeq(path, ".") {
			items[i] = field(items[i], name)
		}
		if items[i].IsUndefined() {
			items[i] = absent
		}
	}
	return items
}

func field(object jinja.Value, name string) jinja.Value {
	if !object.IsDict() {
		return jinja.Undefined()
	}
	return object.AsDict().Data[name]
}

// layouts are strftime's directives in Go's terms.
var layouts = map[string]string{
	"%Y": "2006", "%y": "06", "%m": "01", "%-m": "1", "%B": "January", "%b": "Jan", "%d": "02", "%-d": "2", "%e": "_2", "%j": "002", "%A": "Monday", "%a": "Mon",
	"%H": "15", "%I": "03", "%-I": "3", "%M": "04", "%S": "05", "%p": "PM", "%F": "2006-01-02", "%T": "15:04:05", "%Z": "", "%z": "", "%%": "%",
}

func strftime(t time.Time, format string) string {
	return directive.ReplaceAllStringFunc(format, func(d string) string {
		layout, ok := layouts[d]
		if !ok {
			panic(fmt.Errorf("strftime_now does not support %s", d))
		}
		return t.Format(layout)
	})
}

var (
	placeholder = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)
	directive   = regexp.MustCompile(`%-?.`)
)
