package ir

import (
	"errors"
	"strconv"
	"strings"
)

// line is a cursor over one line of IR text. Its methods call Fail on what they do not expect.
type line struct{ rest string }

const punctuation = "@%=:,[]{}"

// peek returns the next token: a punctuation mark, a quoted string, a word, or "" at the end.
func (l *line) peek() string {
	l.rest = strings.TrimLeft(l.rest, " \t\r\n")
	switch {
	case l.rest == "" || l.rest[0] == '#':
		return ""
	case strings.Contains(punctuation, l.rest[:1]):
		return l.rest[:1]
	case l.rest[0] == '"':
		quoted, err := strconv.QuotedPrefix(l.rest)
		if err != nil {
			Fail("a string is not closed, or has a bad escape")
		}
		return quoted
	}
	if end := strings.IndexAny(l.rest, punctuation+" \t\r\n\"#"); end >= 0 {
		return l.rest[:end]
	}
	return l.rest
}

func (l *line) next() string {
	token := l.peek()
	l.rest = l.rest[len(token):]
	return token
}

func (l *line) accept(token string) bool {
	if l.peek() != token {
		return false
	}
	l.next()
	return true
}

func (l *line) expect(token string) {
	if l.accept(token) {
		return
	}
	if token == "" {
		l.unexpected("the end of the line")
	}
	l.unexpected(strconv.Quote(token))
}

func (l *line) unexpected(want string) {
	if l.peek() == "" {
		Fail("expected %s, but the line ends", want)
	}
	Fail("expected %s, found %.40q", want, l.peek())
}

// text reads a word or a quoted string.
func (l *line) text() string {
	token := l.peek()
	if token == "" || strings.Contains(punctuation, token) {
		l.unexpected("a name")
	}
	l.next()
	if token[0] == '"' {
		token, _ = strconv.Unquote(token) // peek has checked it
	}
	return token
}

func (l *line) symbol() string {
	l.expect("@")
	return l.text()
}

func (l *line) integer() int {
	n, err := strconv.Atoi(l.peek())
	if err != nil {
		l.unexpected("an integer")
	}
	l.next()
	return n
}

func (l *line) float(bits int) float64 {
	x, err := strconv.ParseFloat(l.peek(), bits)
	if errors.Is(err, strconv.ErrRange) {
		Fail("%.40s is out of the range of f%d", l.peek(), bits)
	} else if err != nil {
		l.unexpected("a number")
	}
	l.next()
	return x
}

// list reads [a, b, c], calling item for each.
func (l *line) list(item func()) {
	l.expect("[")
	for first := true; !l.accept("]"); first = false {
		if !first {
			l.expect(",")
		}
		item()
	}
}

func (l *line) integers() []int {
	var all []int
	l.list(func() { all = append(all, l.integer()) })
	return all
}
