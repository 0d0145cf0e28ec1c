package corpus

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/dscc-dev/dscc/internal/show"
)

// columns are names, which match a file's whatever their case.
type columns []string

func (c columns) has(name string) bool {
	return slices.ContainsFunc(c, func(own string) bool { return strings.EqualFold(own, name) })
}

// fields is a JSON object: a row, or a message.
type fields map[string]json.RawMessage

var errNotUTF8 = errors.New("the text is not UTF-8; save the file in that encoding")

func parseRow(text []byte) (row fields, err error) {
	if !utf8.Valid(text) {
		return nil, errNotUTF8
	} else if json.Unmarshal(text, &row) != nil || row == nil {
		return nil, fmt.Errorf(`the row is %s; write it as an object, such as {"text": "…"} or {"messages": […]}`, kindOf(text))
	}
	return row, nil
}

// find returns the first of some names that f has, as f spells it, or "".
func (f fields) find(names ...string) (found string) {
	for _, name := range names {
		if f[name] != nil {
			return name
		}
		for key := range f {
			if strings.EqualFold(key, name) {
				found = max(found, key)
			}
		}
		if found != "" {
			break
		}
	}
	return found
}

// get is nil if f has none of some names, or has null.
func (f fields) get(names ...string) json.RawMessage {
	if key := f.find(names...); key != "" && string(f[key]) != "null" {
		return f[key]
	}
	return nil
}

// withoutNull leaves out each group of columns that has nothing but nulls.
func (f fields) withoutNull(groups []columns) fields {
	kept := maps.Clone(f)
	for _, group := range groups {
		if !slices.ContainsFunc(group, func(name string) bool { return f.get(name) != nil }) {
			maps.DeleteFunc(kept, func(name string, _ json.RawMessage) bool { return group.has(name) })
		}
	}
	return kept
}

func (f fields) names() string { return show.Names(slices.Sorted(maps.Keys(f))) }

func (f fields) lacks(name string) error {
	if f.find(name) != "" {
		return fmt.Errorf("%q is null; fill it in, or remove the row", name)
	}
	return fmt.Errorf("there is no %q, only %s; add it, or correct the name", name, f.names())
}

// text returns a field that must be there. A number is its digits, since exporters take a text such as 42 for one.
func (f fields) text(name string) (text string, err error) {
	switch value := f.get(name); {
	case value == nil:
		return "", f.lacks(name)
	case kindOf(value) == number:
		return string(value), nil
	case json.Unmarshal(value, &text) != nil:
		return "", fmt.Errorf("%q is %s; it must be a string", name, kindOf(value))
	}
	return text, nil
}

// optionalText is "" for a field that is absent or null.
func (f fields) optionalText(names ...string) (string, error) {
	if f.get(names...) == nil {
		return "", nil
	}
	return f.text(f.find(names...))
}

// list returns a field that is a list, or a string of JSON for one, as a CSV cell has to be. It may be absent.
func (f fields) list(name string) (list []json.RawMessage, err error) {
	value := f.get(name)
	if text, err := f.text(name); err == nil {
		value = []byte(strings.TrimSpace(text))
	}
	switch {
	case len(value) == 0 || json.Unmarshal(value, &list) == nil:
		return list, nil
	case bytes.HasPrefix(value, []byte("[{'")):
		return nil, fmt.Errorf("%q is a list as Python prints it, which is not JSON; save the table as JSON Lines or Parquet, or apply json.dumps to the column", name)
	}
	return nil, fmt.Errorf("%q is %s; it must be a list, in JSON", name, kindOf(f.get(name)))
}

type kind string

const (
	number kind = "a number"
	str    kind = "a string"
	array  kind = "a list"
	object kind = "an object"
)

// kindOf takes valid JSON.
func kindOf(value json.RawMessage) kind {
	switch value[0] {
	case '"':
		return str
	case '[':
		return array
	case '{':
		return object
	case 't', 'f', 'n':
		return kind(value)
	}
	return number
}
