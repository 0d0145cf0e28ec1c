package chat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/ardanlabs/jinja"
)

const maxValueDepth = 200

// decode reads JSON as a template's value, with its keys in order. Every string, keys included, passes through text, which is also told its key.
func decode(data []byte, text func(key, s string) string) (jinja.Value, error) {
	d := json.NewDecoder(bytes.NewReader(data))
	d.UseNumber()
	return decodeNext(d, "", text, 0)
}

func decodeNext(d *json.Decoder, key string, text func(key, s string) string, depth int) (jinja.Value, error) {
	if depth > maxValueDepth {
		return jinja.Undefined(), errors.New("it is nested too deeply")
	}
	t, err := d.Token()
	if s, ok := t.(string); ok {
		t = text(key, s)
	}
	if t != json.Delim('[') && t != json.Delim('{') {
		return jinja.FromGoValue(t), err
	}
	v := jinja.NewList(nil)
	if t == json.Delim('{') {
		v = jinja.NewDict()
	}
	for d.More() {
		if key = ""; v.IsDict() {
			name, err := d.Token()
			if err != nil {
				return v, err
			}
			key, _ = name.(string)
		}
		item, err := decodeNext(d, key, text, depth+1)
		switch {
		case err != nil:
			return v, err
		case v.IsDict():
			v.AsDict().Set(text("", key), item)
		default:
			v.AsList().Append(item)
		}
	}
	_, err = d.Token()
	return v, err
}

// str is Python's str.
func (r *renderer) str(v jinja.Value) string {
	switch {
	case v.IsUndefined():
		return ""
	case v.IsString():
		r.spend(len(v.AsString()))
		return v.AsString()
	}
	p := printer{renderer: r, comma: ", ", colon: ": "}
	p.value(v, 0)
	return p.out.String()
}

// tojson is json.dumps, with the arguments that transformers passes on.
func (r *renderer) tojson(a arguments) jinja.Value {
	p := printer{renderer: r, json: true, ascii: a.get(1, "ensure_ascii").IsTruthy(), sorted: a.get(4, "sort_keys").IsTruthy(), comma: ", ", colon: ": "}
	indent := a.get(2, "indent")
	if indent.IsInt() {
		indent = r.operator("*", jinja.NewString(" "), indent)
	}
	if indent.IsString() {
		p.lines, p.indent, p.comma = true, indent.AsString(), ","
	}
	if separators := a.get(3, "separators"); separators.IsList() {
		p.comma, p.colon = separators.AsList().Get(0).AsString(), separators.AsList().Get(1).AsString()
	}
	p.value(a.at(0), 0)
	return jinja.NewString(p.out.String())
}

// A printer writes a value as Python's repr or its json.dumps does.
type printer struct {
	*renderer
	out                        strings.Builder
	json, ascii, sorted, lines bool
	indent, comma, colon       string
}

func (p *printer) write(text string) {
	p.spend(len(text))
	p.out.WriteString(text)
}

func (p *printer) value(v jinja.Value, depth int) {
	switch {
	case v.IsString():
		p.quoted(v.AsString())
	case v.IsFloat():
		p.write(formatFloat(v.AsFloat()))
	case v.IsList():
		p.collection("[", "]", v.AsList().Len(), depth, func(i int) { p.value(v.AsList().Get(i), depth+1) })
	case v.IsDict():
		keys := v.AsDict().Keys
		if p.sorted {
			keys = slices.Sorted(slices.Values(keys))
		}
		p.collection("{", "}", len(keys), depth, func(i int) {
			p.quoted(keys[i])
			p.write(p.colon)
			p.value(field(v, keys[i]), depth+1)
		})
	case !p.json:
		p.write(v.String())
	case v.IsNone():
		p.write("null")
	case v.IsBool() || v.IsInt():
		p.write(strings.ToLower(v.String()))
	default:
		panic(fmt.Errorf("it writes %s as JSON", kind(v)))
	}
}

func (p *printer) collection(opener, closer string, n, depth int, item func(int)) {
	newline := func(depth int) {
		if p.lines {
			p.write("\n")
			for range depth {
				p.write(p.indent)
			}
		}
	}
	p.write(opener)
	for i := range n {
		if i > 0 {
			p.write(p.comma)
		}
		newline(depth + 1)
		item(i)
	}
	if n > 0 {
		newline(depth)
	}
	p.write(closer)
}

func (p *printer) quoted(text string) {
	p.spend(len(text) + 2)
	delimiter := '\''
	if p.json || strings.Contains(text, "'") && !strings.Contains(text, `"`) {
		delimiter = '"'
	}
	p.out.WriteRune(delimiter)
	for _, c := range text {
		switch {
		case c == delimiter || c == '\\':
			p.out.WriteString(`\` + string(c))
		case c == '\n' || c == '\r' || c == '\t' || p.json && (c == '\b' || c == '\f'):
			p.out.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		case c == markStart || c == markEnd:
			p.out.WriteRune(c)
		case p.json && (c < ' ' || p.ascii && c > '~'):
			for _, unit := range utf16.AppendRune(nil, c) {
				fmt.Fprintf(&p.out, `\u%04x`, unit)
			}
		case p.json || unicode.IsPrint(c):
			p.out.WriteRune(c)
		case c <= 0xff:
			fmt.Fprintf(&p.out, `\x%02x`, c)
		default:
			p.out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(c), "'"))
		}
	}
	p.out.WriteRune(delimiter)
}

func formatFloat(x float64) string {
	if size := math.Abs(x); size != 0 && (size < 1e-4 || size >= 1e16) {
		return strconv.FormatFloat(x, 'e', -1, 64)
	}
	text := strconv.FormatFloat(x, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}
