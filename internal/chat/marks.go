package chat

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// Marks follow text through a template, and are taken out before it is tokenized. One is a short code between two of the characters that
// Unicode sets aside for a program's own use. A number is an anchor, which ends the content of the message with that index.
const (
	markStart = '\uFDD0'
	markEnd   = '\uFDD1'

	literal    = "=" // the user's own markStart
	typed      = "!" // the byte before it is the user's, and so is no part of a special token
	opensTurn  = "(" // a generation block starts
	closesTurn = ")"
)

func mark(code string) string { return string(markStart) + code + string(markEnd) }

// A rendering is what a template wrote, and where the marks were in it.
type rendering struct {
	text    string
	typed   []tokenizer.Span
	anchors []anchor // in the order of the text
	blocks  []tokenizer.Span
}

type anchor struct{ message, at int }

func unmark(marked string) rendering {
	var r rendering
	var text strings.Builder
	opened := 0
	for {
		before, rest, found := strings.Cut(marked, string(markStart))
		if text.WriteString(before); !found {
			r.text = text.String()
			return r
		}
		code := rest[:len(rest)-len(strings.TrimLeft(rest, literal+typed+opensTurn+closesTurn+"0123456789"))]
		if marked, found = strings.CutPrefix(rest[len(code):], string(markEnd)); !found {
			code, marked = literal, rest
		}
		switch at := text.Len(); code {
		case literal:
			text.WriteRune(markStart)
		case typed:
			if at > 0 {
				r.typed = append(r.typed, tokenizer.Span{Start: at - 1, End: at})
			}
		case opensTurn:
			opened = at
		case closesTurn:
			r.blocks = append(r.blocks, tokenizer.Span{Start: opened, End: at})
		default:
			if message, err := strconv.Atoi(code); err == nil {
				r.anchors = append(r.anchors, anchor{message, at})
			}
		}
	}
}

// A guard marks the special tokens in what a user wrote.
type guard struct {
	replacer *strings.Replacer
	prefixes map[string]bool
	longest  int
}

func newGuard(specials []string) *guard {
	g := &guard{prefixes: map[string]bool{}}
	pairs := []string{string(markStart), mark(literal)}
	for _, special := range specials {
		g.longest = max(g.longest, len(special))
		for i := range special {
			g.prefixes[special[:i]] = true
		}
		// The mark lies inside the token, so that the template does not act on it either.
		_, first := utf8.DecodeRuneInString(special)
		pairs = append(pairs, special, special[:first]+mark(typed)+special[first:])
	}
	g.replacer = strings.NewReplacer(pairs...)
	return g
}

func (g *guard) protect(key, text string) string {
	text = g.replacer.Replace(text)
	if key != "text" {
		return text
	}
	// Templates join the parts of a message, so one may start a token that the next ends.
	end := len(strings.TrimRightFunc(text, isSpace))
	for start := max(end-g.longest, 0); start < end; start++ {
		if g.prefixes[text[start:end]] {
			return text[:end] + mark(typed) + text[end:]
		}
	}
	return text
}
