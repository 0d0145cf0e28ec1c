package tokenizer

import (
	"errors"
	"fmt"
	"iter"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// A pattern finds its matches in a text, from left to right.
type pattern func(text string) iter.Seq[Span]

// A patternSpec is a pattern as the file gives it.
type patternSpec struct{ String, Regex string }

func (s patternSpec) compile() (pattern, error) {
	if s.Regex != "" {
		return regex(s.Regex)
	}
	return literal(s.String), nil
}

func literal(s string) pattern {
	return func(text string) iter.Seq[Span] {
		return func(yield func(Span) bool) {
			for end := 0; s != ""; {
				i := strings.Index(text[end:], s)
				end += i + len(s)
				if i < 0 || !yield(Span{end - len(s), end}) {
					return
				}
			}
		}
	}
}

// anyRune matches single characters.
func anyRune(is func(rune) bool) pattern {
	return func(text string) iter.Seq[Span] {
		return func(yield func(Span) bool) {
			for i := 0; i < len(text); {
				c, size := utf8.DecodeRuneInString(text[i:])
				if is(c) && !yield(Span{i, i + size}) {
					return
				}
				i += size
			}
		}
	}
}

// regex compiles an expression that was written for Oniguruma. It needs a backtracking engine, as nearly all look ahead.
func regex(expr string) (pattern, error) {
	re, err := regexp2.Compile(expr, regexp2.Multiline, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err == nil {
		err = checkSyntax(expr)
	}
	if err != nil {
		return nil, notBuilt(fmt.Sprintf("the regular expression %q (%v)", expr, err))
	}
	return func(text string) iter.Seq[Span] {
		return func(yield func(Span) bool) {
			runes, bytes := 0, 0
			offset := func(index int) int {
				for ; runes < index; runes++ {
					_, size := utf8.DecodeRuneInString(text[bytes:])
					bytes += size
				}
				return bytes
			}
			// Only a limit on time or stack makes a search fail, and there is neither.
			_ = re.FindRunesMatches([]rune(text), 0, func(m regexp2.MatchView) bool {
				index, length, _ := m.GroupRange(0)
				return yield(Span{offset(index), offset(index + length)})
			})
		}
	}, nil
}

// checkSyntax finds what both engines accept, but read differently.
func checkSyntax(expr string) error {
	inClass := false
	for i := 0; i < len(expr); i++ {
		switch rest := expr[i:]; {
		case strings.HasPrefix(rest, `\h`), strings.HasPrefix(rest, `\H`), strings.HasPrefix(rest, "(?m"):
			return fmt.Errorf("it uses %s", rest[:2])
		case rest[0] == '\\':
			i++
		case inClass && (rest[0] == '[' || strings.HasPrefix(rest, "&&")):
			return errors.New("it nests or intersects character classes")
		case rest[0] == '[' || rest[0] == ']':
			inClass = rest[0] == '['
		}
	}
	return nil
}

// isWord is Unicode's \w.
func isWord(c rune) bool {
	return unicode.In(c, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Other_Alphabetic, unicode.Join_Control)
}

// isPunctuation counts ASCII's symbols too.
func isPunctuation(c rune) bool {
	return unicode.IsPunct(c) || c < utf8.RuneSelf && unicode.IsSymbol(c)
}
