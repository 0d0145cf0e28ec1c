package chat

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// rewrite turns a template into one that the engine renders as Python's Jinja does, and within a budget. The engine has no hooks, so
// whatever prints, loops, calls or allocates is routed through a function of render.go or python.go:
//
//	{% for m in messages %}{{ m.role + ': ' }}{% endfor %}
//
// becomes
//
//	{% for m in messages %}{{ _step() }}{{ _print(_operator('+', m.role, ': ')) }}{% endfor %}
//
// Each tag stays on its line, so the engine's messages hold for the original.
func rewrite(tags []tag) (string, error) {
	var w rewriter
	line := 1
	for _, t := range tags {
		if t.line > line {
			w.emit("{#%s#}", strings.Repeat("\n", t.line-line))
			line = t.line
		}
		if i := slices.IndexFunc(t.tokens, isReserved); i >= 0 {
			return "", fmt.Errorf("line %d: the name %s is reserved", line, t.tokens[i])
		} else if !t.statement {
			w.emit("{{ _print(%s) }}", expression(t.tokens))
		} else if err := w.statement(t.tokens[0], t.tokens[1:]); err != nil {
			return "", fmt.Errorf("line %d: %w", line, err)
		}
	}
	return strings.Join(w.out, ""), nil
}

// isReserved keeps a template from replacing the functions that guard it, and from calling the engine's filters around them.
func isReserved(name string) bool {
	return name[0] == '_' && (functions[name] != nil || strings.Contains(name, "_filter_") || strings.Contains(name, "_method_"))
}

type rewriter struct {
	out  []string
	open []block
}

type block struct {
	keyword string
	head    int // where its opening tag is in the output
}

func (w *rewriter) emit(format string, args ...any) {
	w.out = append(w.out, fmt.Sprintf(format, args...))
}

func (w *rewriter) statement(keyword string, tokens []string) error {
	if opened, ok := strings.CutPrefix(keyword, "end"); ok {
		if len(w.open) == 0 || w.open[len(w.open)-1].keyword != opened {
			return fmt.Errorf("%s closes nothing", keyword)
		}
		w.open = w.open[:len(w.open)-1]
	}
	equals := slices.Index(tokens, "=")
	if slices.Contains([]string{"if", "for", "macro", "call", "filter", "generation"}, keyword) || keyword == "set" && equals < 0 {
		if w.open = append(w.open, block{keyword, len(w.out)}); len(w.open) > maxNesting {
			return errors.New("blocks are nested too deeply")
		}
	}
	switch keyword {
	case "set":
		return w.set(tokens, equals)
	case "for":
		w.emit("{%% for %s %%}{{ _step() }}", expression(unpackInCondition(tokens)))
	case "macro", "call":
		head := 0 // the parameters of a call block come first, and are no tuple
		if slices.Index(tokens, "(") == 0 {
			head = slices.Index(tokens, ")") + 1
		}
		w.emit("{%% %s %s %s %%}{{ _enter(%s) }}", keyword, strings.Join(tokens[:head], " "), expression(tokens[head:]), strings.Join(parameters(keyword, tokens), ", "))
	case "endmacro", "endcall":
		w.emit("{{ _leave() }}{%% %s %%}", keyword)
	case "generation":
		w.emit("{%% generation %%}{{ _generation(%s) }}", quote(mark(opensTurn)))
	case "endgeneration":
		w.emit("{{ _generation(%s) }}{%% endgeneration %%}", quote(mark(closesTurn)))
	case "filter":
		if len(tokens) != 1 {
			return errors.New("a filter block with arguments is not supported")
		}
		fallthrough
	default:
		w.emit("{%% %s %s %%}", keyword, expression(tokens))
	}
	return nil
}

func (w *rewriter) set(tokens []string, equals int) error {
	switch {
	case equals < 0 && len(tokens) == 1:
		w.forgetEachIteration(tokens[0])
		w.emit("{%% set %s %%}", tokens[0])
	case equals == 1:
		w.forgetEachIteration(tokens[0])
		w.emit("{%% set %s = _hold(%s) %%}", tokens[0], expression(tokens[2:]))
	case equals == 3 && tokens[1] == ".":
		w.emit("{{ _assign(%s, %s, %s) }}", tokens[0], quote(tokens[2]), expression(tokens[4:]))
	default:
		return errors.New("this form of set is not supported")
	}
	return nil
}

// forgetEachIteration starts each iteration of the enclosing loop with the value that a variable had outside it, as Jinja does.
// The engine would keep the last iteration's.
func (w *rewriter) forgetEachIteration(name string) {
	for _, b := range slices.Backward(w.open) {
		if b.keyword == "macro" || b.keyword == "call" {
			return
		}
		if b.keyword == "for" {
			targets, _, _ := strings.Cut(w.out[b.head][strings.Index(w.out[b.head], "{% for "):], " in ")
			save := fmt.Sprintf("{%% set _%d_%s = %[2]s %%}", b.head, name)
			if !slices.Contains(strings.Fields(targets)[2:], name) && !strings.Contains(w.out[b.head], save) {
				w.out[b.head] = save + w.out[b.head] + fmt.Sprintf("{%% set %s = _%d_%[1]s %%}", name, b.head)
			}
			return
		}
	}
}

// unpackInCondition writes "for k, v in pairs if k" as "for k, v in pairs if v[0]", since the engine unpacks an item only for the body.
func unpackInCondition(tokens []string) []string {
	condition := slices.Index(tokens, "if")
	if condition < 4 || tokens[1] != "," {
		return tokens
	}
	out := slices.Clone(tokens[:condition])
	for i := condition; i < len(tokens); i++ {
		if n := slices.Index([]string{tokens[0], tokens[2]}, tokens[i]); n >= 0 && tokens[i-1] != "." && tokens[i-1] != "|" {
			out = append(out, tokens[2], "[", fmt.Sprint(n), "]")
		} else {
			out = append(out, tokens[i])
		}
	}
	return out
}

// parameters returns the names that a macro or a call block binds.
func parameters(keyword string, tokens []string) (names []string) {
	if keyword == "call" && slices.Index(tokens, "(") != 0 {
		return nil
	}
	for i := 1; i < len(tokens) && tokens[i] != ")"; i++ {
		if isName(tokens[i]) && (tokens[i-1] == "(" || tokens[i-1] == ",") {
			names = append(names, tokens[i])
		}
	}
	return names
}

// expression rewrites the operands among some tokens. What lies between them, such as keywords and comparisons, is the engine's to parse.
func expression(tokens []string) string {
	p := parser{tokens: tokens}
	return strings.Join(p.sequence(), " ")
}

type parser struct {
	tokens []string
	listed bool // the last brackets had a comma of their own
}

func (p *parser) peek(i int) string {
	if i >= len(p.tokens) {
		return ""
	}
	return p.tokens[i]
}

func (p *parser) next() string {
	t := p.peek(0)
	if t != "" {
		p.tokens = p.tokens[1:]
	}
	return t
}

var keywords = []string{"and", "or", "not", "in", "is", "if", "else", "recursive"}

func isName(t string) bool {
	return t != "" && (t[0] == '_' || 'a' <= t[0]|0x20 && t[0]|0x20 <= 'z') && !slices.Contains(keywords, t)
}

func (p *parser) atOperand() bool {
	t := p.peek(0)
	return isName(t) || t != "" && strings.Contains("'0123456789([{-+", t[:1])
}

// sequence reads up to a closing bracket.
func (p *parser) sequence() (items []string) {
	for p.peek(0) != "" && !closes(p.peek(0)) {
		switch {
		case p.atOperand():
			items = append(items, p.binary(0))
		case p.peek(0) == "is":
			items = append(items, p.test())
		default:
			items = append(items, p.next())
		}
	}
	return items
}

func (p *parser) test() string {
	is := p.next()
	if p.peek(0) == "not" {
		is += " " + p.next()
	}
	name := p.next()
	if name == "sequence" {
		name = "iterable" // Jinja's sequences include strings and mappings
	}
	if p.atOperand() && p.peek(0) != "(" {
		return fmt.Sprintf("%s %s (%s)", is, name, p.postfix())
	}
	return is + " " + name
}

// precedence lists the arithmetic operators, from the loosest.
var precedence = [][]string{{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}

func (p *parser) binary(level int) string {
	if level == len(precedence) {
		return p.postfix()
	}
	left := p.binary(level + 1)
	for slices.Contains(precedence[level], p.peek(0)) {
		if op, right := p.next(), p.binary(level+1); strings.Contains("+~*%", op) {
			left = fmt.Sprintf("_operator('%s', %s, %s)", op, left, right)
		} else {
			left = fmt.Sprintf("(%s %s %s)", left, op, right)
		}
	}
	return left
}

func (p *parser) postfix() string {
	var out string
	switch t := p.peek(0); {
	case t == "-" || t == "+":
		return p.next() + p.postfix()
	case t == "(" || t == "[" || t == "{":
		if out = p.brackets(false); t != "(" || p.listed {
			out = "_hold(" + out + ")"
		}
	case t == "dict" && p.peek(1) == "(" && p.peek(3) == "=":
		out = "_hold(" + p.dict() + ")"
	case p.atOperand():
		out = p.next()
	}
	for {
		switch t, name := p.peek(0), p.peek(1); {
		case t == "(" || t == "[":
			out += p.brackets(t == "[")
			continue
		case t == "." && !isName(name) && !slices.Contains(keywords, name):
			out += "[" + name + "]"
		case t == "." && p.peek(2) == "(" && methods[name] != nil:
			out += "|_method_" + name
		case t == "." && methods[name] != nil: // the engine's own method must not escape as a value
			out += "[" + quote(name) + "]"
		case t == "|" && filters[name] != nil:
			out += "|_filter_" + name
		case t == "|" && (name == "selectattr" || name == "rejectattr") && p.peek(4) == ")": // the engine must be told the default test
			out, p.tokens = out+t+name, slices.Concat(p.tokens[:4], []string{",", "'truthy'"}, p.tokens[4:])
		case t == "." || t == "|":
			out += t + name
		default:
			return out
		}
		p.next()
		p.next()
	}
}

func (p *parser) brackets(subscript bool) string {
	opener, items, closer := p.next(), p.sequence(), p.next()
	if p.listed = slices.Contains(items, ","); !subscript || !slices.Contains(items, ":") {
		return opener + strings.Join(items, " ") + " " + closer // apart, or two braces would end the tag
	}
	var bounds []string
	for items = append(items, ":"); len(items) > 0; {
		n := slices.Index(items, ":")
		bounds, items = append(bounds, cmp.Or(strings.Join(items[:n], " "), "none")), items[n+1:]
	}
	return "|_slice(" + strings.Join(bounds, ", ") + ")"
}

// dict writes dict(a=1) as {'a': 1}, since the engine forgets the order of keyword arguments.
func (p *parser) dict() string {
	p.tokens = p.tokens[2:]
	items := p.sequence()
	for i, item := range items {
		if item == "=" && i > 0 {
			items[i-1], items[i] = quote(items[i-1]), ":"
		}
	}
	p.next()
	return "{" + strings.Join(items, " ") + " }"
}
