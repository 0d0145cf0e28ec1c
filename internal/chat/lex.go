package chat

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// The limits keep the engine's recursion far from the end of its stack.
const (
	maxSource  = 256 << 10
	maxTokens  = 4096 // in one tag
	maxNesting = 64   // of brackets, of blocks, and of calls
)

// A tag is a piece of a template. Text is given as a tag that prints a string.
type tag struct {
	statement bool // it is {% %} and not {{ }}
	tokens    []string
	line      int
}

var (
	tagStart = regexp.MustCompile(`\{[{%#][-+]?`)
	tagEnd   = map[byte]*regexp.Regexp{
		'{': regexp.MustCompile(`^\s*(?:-\}\}\s*|\}\})`),
		'%': regexp.MustCompile(`^\s*(?:-%\}\s*|\+%\}|%\}\n?)`),
		'#': regexp.MustCompile(`^(?s:.*?)(?:-#\}\s*|\+#\}|#\}\n?)`),
	}
	rawEnd   = regexp.MustCompile(`\{%[-+]?\s*endraw\b`)
	token    = regexp.MustCompile(`^\s*(?s:('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+(?:\.\d+)?|[A-Za-z_]\w*|\*\*|//|[=!<>]=|[-+*/%~<>=|.,:()\[\]{}]))`)
	newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")
	escapes  = strings.NewReplacer(`\`, `\\`, `'`, `\'`, "\n", `\n`)
)

// lex cuts a template into tags, and removes the white space that Jinja does under trim_blocks and lstrip_blocks.
func lex(source string) ([]tag, error) {
	if len(source) > maxSource {
		return nil, fmt.Errorf("it is longer than %d KiB", maxSource>>10)
	}
	source = strings.TrimSuffix(newlines.Replace(source), "\n")
	var tags []tag
	next := tagStart
	for at, line := 0, 1; at < len(source); {
		found := next.FindStringIndex(source[at:])
		if found == nil {
			return append(tags, tag{tokens: []string{quote(source[at:])}, line: line}), nil
		}
		start := at + found[0]
		opener := tagStart.FindString(source[start:])
		if text := stripBefore(opener, source[at:start], at == 0 || source[at-1] == '\n'); text != "" {
			tags = append(tags, tag{tokens: []string{quote(text)}, line: line})
		}
		line += strings.Count(source[at:start], "\n")
		tokens, rest, err := lexTag(source[start+len(opener):], tagEnd[opener[1]])
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		switch statement := opener[1] == '%'; {
		case opener[1] == '#':
		case len(tokens) == 0:
			return nil, fmt.Errorf("line %d: a tag is empty", line)
		case statement && tokens[0] == "raw":
			next = rawEnd
		case statement && tokens[0] == "endraw":
			next = tagStart
		default:
			tags = append(tags, tag{statement, tokens, line})
		}
		at = len(source) - len(rest)
		line += strings.Count(source[start:at], "\n")
	}
	return tags, nil
}

// stripBefore removes from a text the white space that the next tag takes with it.
func stripBefore(opener, text string, startsLine bool) string {
	if strings.HasSuffix(opener, "-") {
		return strings.TrimRightFunc(text, isSpace)
	}
	indent := strings.LastIndexByte(text, '\n') + 1
	if (opener == "{%" || opener == "{#") && (indent > 0 || startsLine) && strings.TrimFunc(text[indent:], isSpace) == "" {
		return text[:indent]
	}
	return text
}

// lexTag reads tokens up to the end of a tag. Strings come back as quote writes them, with adjacent ones joined.
func lexTag(source string, end *regexp.Regexp) (tokens []string, rest string, err error) {
	for depth := 0; len(tokens) <= maxTokens && depth <= maxNesting; {
		if closer := end.FindString(source); depth == 0 && closer != "" {
			return tokens, source[len(closer):], nil
		}
		match := token.FindStringSubmatch(source)
		if match == nil || end == tagEnd['#'] || depth == 0 && closes(match[1]) {
			return nil, "", fmt.Errorf("a tag is not closed before %.20q", source)
		}
		t := match[1]
		switch source = source[len(match[0]):]; t[0] {
		case '(', '[', '{':
			depth++
		case ')', ']', '}':
			depth--
		case '\'', '"':
			t = quote(unquote(t))
			if n := len(tokens); n > 0 && tokens[n-1][0] == '\'' {
				tokens, t = tokens[:n-1], strings.TrimSuffix(tokens[n-1], "'")+t[1:]
			}
		}
		tokens = append(tokens, t)
	}
	return nil, "", errors.New("an expression is too long, or nested too deeply")
}

func closes(token string) bool { return token == ")" || token == "]" || token == "}" }

// quote writes a string with the few escapes that the engine knows.
func quote(text string) string { return "'" + escapes.Replace(text) + "'" }

// unquote reads a string in Python's syntax, where an unknown escape stands for itself.
func unquote(literal string) string {
	var text strings.Builder
	for rest := literal[1 : len(literal)-1]; rest != ""; {
		r, _, tail, err := strconv.UnquoteChar(rest, 0)
		switch {
		case err == nil:
			text.WriteRune(r)
			rest = tail
		case rest[1] == '\n':
			rest = rest[2:]
		case rest[1] == '\'' || rest[1] == '"':
			rest = rest[1:]
		default:
			text.WriteByte('\\')
			rest = rest[1:]
		}
	}
	return text.String()
}
