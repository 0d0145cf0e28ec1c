package corpus

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/dscc-dev/dscc/internal/option"
)

// A plain text is one document of any size. It is tokenized in passages, and its tokens are then cut into samples.

// passage is a part of a text, with enough on either side that it gets the tokens that it would in the whole.
type passage struct {
	text       string
	start, end int // of the part itself
	line       int // at the start of the text
}

const contextBytes = 1 << 10

func (r *reader) passages() iter.Seq2[passage, error] {
	return func(yield func(passage, error) bool) {
		text, buffer := r.text(), make([]byte, workBytes+2*contextBytes)
		for held, start, line := 0, 0, 1; ; {
			n, err := io.ReadFull(text, buffer[held:])
			if held += n; errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
				yield(passage{string(buffer[:held]), start, held, line}, nil)
				return
			}
			end := cutBefore(buffer, held-contextBytes)
			if !yield(passage{string(buffer[:runeStart(buffer, held-1)]), start, end, line}, err) {
				return
			}
			kept := runeStart(buffer, end-contextBytes)
			line += bytes.Count(buffer[:kept], []byte{'\n'})
			held, start = copy(buffer, buffer[kept:held]), end-kept
		}
	}
}

// cutBefore prefers the end of a word, since how a long run is split may depend on where it begins.
func cutBefore(text []byte, limit int) int {
	for i := limit; i > limit/2; i-- {
		if text[i] <= ' ' && text[i-1] > ' ' {
			return i
		}
	}
	return runeStart(text, limit)
}

func runeStart(text []byte, i int) int {
	for least := i - utf8.UTFMax; i > least && !utf8.RuneStart(text[i]); {
		i--
	}
	return i
}

func (p passage) lineAt(offset int) int { return p.line + strings.Count(p.text[:offset], "\n") }

func (c *causal) encodePassage(p passage) (sample, error) {
	for i, r := range p.text {
		if r == utf8.RuneError && !strings.HasPrefix(p.text[i:], string(utf8.RuneError)) {
			return sample{}, fmt.Errorf("line %d: %w", p.lineAt(i), errNotUTF8)
		}
	}
	own := p.text[p.start:p.end]
	s := sample{spelt: c.spelt(own)}
	if s.place = p.lineAt(p.start + strings.Index(own, s.spelt)); p.start == 0 && strings.TrimSpace(p.text) == "" {
		return s, nil
	}
	for _, t := range encodePlain(c.tokenizer, p.text) {
		if p.start <= t.Start && (t.Start < p.end || p.end == len(p.text)) {
			s.tokens = append(s.tokens, Token(t.ID))
		}
	}
	return s, nil
}

// readPlain begins each sample as the tokenizer begins a text, and ends only the last one as it ends a text.
func (b *builder) readPlain() error {
	c, ok := b.encoder.(*causal)
	if !ok || b.Columns != nil {
		return fmt.Errorf("this is plain text, which has no columns; save it as CSV or JSON Lines, or if it is a table, add %v csv", option.DataFormat)
	}
	var stream []Token
	room, begun := b.limit-len(c.opening), false
	flush := func(least int) error {
		var samples []sample
		for len(stream) >= least {
			n := min(room, len(stream))
			tokens := slices.Concat(c.opening, stream[:n])
			countAll(tokens)
			samples, stream = append(samples, sample{tokens: tokens}), stream[n:]
		}
		return b.addAll(samples)
	}
	err := inOrder(b.file.passages(), c.encodePassage, func(part sample) error {
		b.tally.addSpelling(part, b.where(part))
		stream, begun = append(stream, part.tokens...), begun || part.tokens != nil
		return flush(room)
	})
	if err != nil || !begun {
		return err
	}
	stream = append(stream, c.closing...)
	return flush(max(2-len(c.opening), 1)) // a sample of one token has nothing to predict
}
