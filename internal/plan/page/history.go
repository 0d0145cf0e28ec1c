package page

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/rogpeppe/go-internal/diff"

	"github.com/dscc-dev/dscc/ir"
)

// History is the IR after each pass, with what that pass changed. Its zero value is empty.
type History struct {
	passes []pass
	lines  []string // after the last pass
	keys   string
}

type pass struct {
	Name    string `json:"name"`
	Lines   int    `json:"lines"`
	Added   int    `json:"added"`
	Removed int    `json:"removed"`
	Marked  string `json:"marked,omitempty"` // packed lines, each after +, - or a space; empty if nothing changed
}

// Record adds the IR as a pass left it.
func (h *History) Record(name string, m *ir.Module) {
	lines := linesOf(m.Outline())
	keys, next := keysOf(lines), pass{Name: name, Lines: len(lines)}
	if h.passes == nil {
		next.Marked = pack(" " + strings.Join(lines, "\n "))
	} else if keys != h.keys {
		marked := mark(h.lines, lines, string(diff.Diff("", []byte(h.keys), "", []byte(keys))))
		for _, line := range marked {
			switch line[0] {
			case '+':
				next.Added++
			case '-':
				next.Removed++
			}
		}
		next.Marked = pack(strings.Join(marked, "\n"))
	}
	h.passes, h.lines, h.keys = append(h.passes, next), lines, keys
}

// linesOf cuts short the lines that hold large constants.
func linesOf(text string) []string {
	const longest = 2000
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	for i, line := range lines {
		if len(line) > longest {
			lines[i] = strings.ToValidUTF8(line[:longest], "") + " …"
		}
	}
	return lines
}

var valueNumber = regexp.MustCompile(`%\d+`)

// keysOf gives the text that is compared. One new op renumbers all after it, so in a key each operand is
// named by its op. A key also has its function's name, which keeps like lines of others from matching.
func keysOf(lines []string) string {
	var keys strings.Builder
	function, ops := "", map[string]string{}
	for _, line := range lines {
		if !strings.HasPrefix(line, " ") && strings.HasSuffix(line, "{") {
			function = line
		}
		if number, rest, ok := strings.Cut(line, " = "); ok && strings.HasPrefix(number, "  %") {
			line = rest
			ops[number[2:]], _, _ = strings.Cut(rest, " %")
		}
		keys.WriteString(valueNumber.ReplaceAllStringFunc(line, func(number string) string { return ops[number] }) + function + "\n")
		if line == "}" {
			function = ""
		}
	}
	return keys.String()
}

// mark merges two texts by a unified diff of their keys.
func mark(old, current []string, unified string) (marked []string) {
	i, j := 0, 0
	keepUntil := func(end int) {
		for ; j < end; i, j = i+1, j+1 {
			marked = append(marked, " "+current[j])
		}
	}
	for _, line := range strings.Split(strings.TrimSuffix(unified, "\n"), "\n")[3:] { // after the files' names
		switch line[0] {
		case '@':
			var oldStart, oldCount, start int
			_, _ = fmt.Sscanf(line, "@@ -%d,%d +%d", &oldStart, &oldCount, &start)
			keepUntil(start - 1)
		case '-':
			marked, i = append(marked, "-"+old[i]), i+1
		case '+':
			marked, j = append(marked, "+"+current[j]), j+1
		default:
			keepUntil(j + 1)
		}
	}
	keepUntil(len(current))
	return marked
}
