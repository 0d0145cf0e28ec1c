package onnx

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/dscc-dev/dscc/ir"
)

// fxCall is the PyTorch call that torch.export lowered to one or more nodes. Each of them has it as text:
//
//	%max_1 : [num_users=1] = call_function[target=torch.ops.aten.max.dim](args = (%mul, 1), kwargs = {})
type fxCall struct {
	name         string // of its result: max_1
	op, overload string // max and dim
	args         []string
	kwargs       map[string]string
}

// parseCall reads such a line. Any other gives a call with no name.
func parseCall(line string) (c fxCall) {
	head, rest, ok := strings.Cut(line, "](args = (")
	name, target, _ := strings.Cut(head, " ")
	end := strings.LastIndex(rest, "), kwargs = {")
	if !ok || end < 0 {
		return c
	}
	c.name, c.args = strings.TrimPrefix(name, "%"), splitList(rest[:end])
	if _, op, ok := strings.Cut(target, "target=torch.ops.aten."); ok {
		c.op, c.overload, _ = strings.Cut(op, ".")
	}
	c.kwargs = map[string]string{}
	for _, pair := range splitList(strings.TrimSuffix(rest[end+len("), kwargs = {"):], "})")) {
		key, value, _ := strings.Cut(pair, ": ")
		c.kwargs[key] = value
	}
	return c
}

// splitList cuts Python's printed list at the commas that are outside brackets.
func splitList(text string) (items []string) {
	depth, start := 0, 0
	for i, r := range text + "," {
		switch r {
		case '(', '[', '{':
			depth++
		case ')', ']', '}':
			depth--
		case ',':
			if depth == 0 {
				if item := strings.TrimSpace(text[start:i]); item != "" {
					items = append(items, item)
				}
				start = i + 1
			}
		}
	}
	return items
}

// arg is the argument at a position or else under a keyword, or "" if it is None or left out.
func (c fxCall) arg(position int, keyword string) string {
	text := c.kwargs[keyword]
	if position < len(c.args) {
		text = c.args[position]
	}
	if text == "None" {
		return ""
	}
	return text
}

func (c fxCall) flag(position int, keyword string) bool { return c.arg(position, keyword) == "True" }

func (c fxCall) number(position int, keyword string, absent float64) float64 {
	text := c.arg(position, keyword)
	if text == "" {
		return absent
	}
	x, err := strconv.ParseFloat(text, 64)
	if err != nil {
		ir.Fail("the %s of %s is %s; make it a constant number, and export again", keyword, c.op, text)
	}
	return x
}

// value names the tensor that is an argument, or is "" if that is no tensor.
func (c fxCall) value(position int, keyword string) string {
	name, ok := strings.CutPrefix(c.arg(position, keyword), "%")
	if !ok {
		return ""
	}
	return name
}

// values names every tensor among the arguments, those in lists included.
func (c fxCall) values() (names []string) {
	for _, arg := range slices.Concat(c.args, slices.Sorted(maps.Values(c.kwargs))) {
		for _, item := range splitList(strings.Trim(arg, "[]")) {
			if name, ok := strings.CutPrefix(item, "%"); ok {
				names = append(names, name)
			}
		}
	}
	return names
}
