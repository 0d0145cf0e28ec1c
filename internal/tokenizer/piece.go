package tokenizer

import (
	"sort"
	"strings"
	"unicode/utf8"
)

// A piece is part of the text at some stage of encoding. It knows which bytes of the original it comes from.
type piece struct {
	text   string
	offset int      // of text in the result of source
	source *rewrite // nil for the original text
}

func (p piece) slice(start, end int) piece {
	return piece{p.text[start:end], p.offset + start, p.source}
}

// origin follows a piece back through every rewrite.
func (p piece) origin() Span {
	s := Span{p.offset, p.offset + len(p.text)}
	for r := p.source; r != nil; r = r.input.source {
		start, end := r.before(s.Start).Start, r.before(s.End-1).End
		s = Span{r.input.offset + start, r.input.offset + max(start, end)}
	}
	return s
}

func (p piece) token(id int32) Token {
	s := p.origin()
	return Token{id, s.Start, s.End}
}

// A rewrite makes a piece from another by replacements, from left to right, and remembers them.
type rewrite struct {
	input piece
	read  int // how much of the input the output covers
	out   strings.Builder
	edits []edit
}

// An edit is a run of adjacent replacements, each of oldLen bytes by newLen.
type edit struct {
	from, to              int // where it starts in the input and the output
	oldLen, newLen, count int
}

// replace writes some text in place of the input's bytes from start up to end.
func (r *rewrite) replace(start, end int, text string) {
	if r.input.text[start:end] == text {
		return
	}
	r.out.WriteString(r.input.text[r.read:start])
	last := len(r.edits) - 1
	switch {
	case end-start == 1 && len(text) == 1: // No offset changes.
	case last >= 0 && r.edits[last].oldLen == end-start && r.edits[last].newLen == len(text) &&
		r.edits[last].from+r.edits[last].count*(end-start) == start:
		r.edits[last].count++
	default:
		r.edits = append(r.edits, edit{start, r.out.Len(), end - start, len(text), 1})
	}
	r.out.WriteString(text)
	r.read = end
}

func (r *rewrite) result() piece {
	if r.read == 0 && len(r.edits) == 0 {
		return r.input
	}
	r.out.WriteString(r.input.text[r.read:])
	return piece{text: r.out.String(), source: r}
}

// before returns the bytes of the input that a byte of the output comes from.
func (r *rewrite) before(at int) Span {
	i := sort.Search(len(r.edits), func(i int) bool { return r.edits[i].to > at })
	if i == 0 {
		return Span{at, at + 1}
	}
	e := r.edits[i-1]
	if past := at - e.to - e.count*e.newLen; past >= 0 {
		start := e.from + e.count*e.oldLen + past
		return Span{start, start + 1}
	}
	start := e.from + (at-e.to)/e.newLen*e.oldLen
	return Span{start, start + e.oldLen}
}

// prepend leaves an empty piece empty.
func (p piece) prepend(prefix string) piece {
	if p.text == "" {
		return p
	}
	r := rewrite{input: p}
	r.replace(0, 0, prefix)
	return r.result()
}

func (p piece) replaceAll(find pattern, text string) piece {
	r := rewrite{input: p}
	for s := range find(p.text) {
		r.replace(s.Start, s.End, text)
	}
	return r.result()
}

// mapRunes replaces each character for which f returns true.
func (p piece) mapRunes(f func(rune) (string, bool)) piece {
	r := rewrite{input: p}
	for i := 0; i < len(p.text); {
		c, size := utf8.DecodeRuneInString(p.text[i:])
		if text, ok := f(c); ok {
			r.replace(i, i+size, text)
		}
		i += size
	}
	return r.result()
}
