package tokenizer

import (
	"cmp"
	"slices"
	"strings"
	"unicode"
)

// A preTokenizer splits text into words, which no token crosses. No word is empty.
type preTokenizer func(p piece, word func(piece))

type preTokenizerSpec struct {
	Type          string
	PreTokenizers []*preTokenizerSpec // Sequence

	Pattern  patternSpec // Split
	Behavior string      // Split and Punctuation
	Invert   bool

	IndividualDigits bool   `json:"individual_digits"` // Digits
	Delimiter        string // CharDelimiterSplit
	UseRegex         *bool  `json:"use_regex"` // ByteLevel
	metaspaceSpec
}

// A metaspaceSpec says how SentencePiece's visible space is written. A ByteLevel has its AddPrefixSpace too.
type metaspaceSpec struct {
	Replacement    string
	AddPrefixSpace *bool  `json:"add_prefix_space"`
	PrependScheme  string `json:"prepend_scheme"`
	Split          *bool
}

// unlessFalse reads a flag that is set by default.
func unlessFalse(flag *bool) bool { return flag == nil || *flag }

// scheme says which pieces get a space before them: "always", "first" or "never".
func (s metaspaceSpec) scheme() string {
	if !unlessFalse(s.AddPrefixSpace) {
		return "never"
	}
	return cmp.Or(s.PrependScheme, "always")
}

const gpt2Words = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

func (s *preTokenizerSpec) build() (preTokenizer, error) {
	if s == nil {
		return nested(), nil
	}
	atSpaces := splitter(anyRune(unicode.IsSpace), removed, false)
	switch s.Type {
	case "Sequence":
		steps, err := buildAll(s.PreTokenizers, (*preTokenizerSpec).build)
		return nested(steps...), err
	case "Split":
		find, err := s.Pattern.compile()
		if err != nil {
			return nil, err
		}
		return s.splitter(find)
	case "Punctuation":
		return s.splitter(anyRune(isPunctuation))
	case "Digits":
		if s.IndividualDigits {
			return splitter(anyRune(unicode.IsNumber), isolated, false), nil
		}
		return splitter(anyRune(unicode.IsNumber), contiguous, false), nil
	case "CharDelimiterSplit":
		return splitter(literal(s.Delimiter), removed, false), nil
	case "WhitespaceSplit":
		return atSpaces, nil
	case "Whitespace":
		return nested(atSpaces, splitter(anyRune(isWord), contiguous, false)), nil
	case "BertPreTokenizer":
		return nested(atSpaces, splitter(anyRune(isPunctuation), isolated, false)), nil
	case "Metaspace":
		return s.metaspace()
	case "ByteLevel":
		return s.byteLevel()
	}
	return nil, unknownPart("pre-tokenizer", s.Type)
}

// nested has each step split the words of the one before.
func nested(steps ...preTokenizer) preTokenizer {
	switch len(steps) {
	case 0:
		return func(p piece, word func(piece)) { word(p) }
	case 1:
		return steps[0]
	}
	rest := nested(steps[1:]...)
	return func(p piece, word func(piece)) { steps[0](p, func(p piece) { rest(p, word) }) }
}

// A behavior says what becomes of the delimiters that a text is split at.
type behavior int

const (
	removed behavior = iota
	isolated
	mergedWithPrevious
	mergedWithNext
	contiguous
)

var behaviorNames = []string{"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"}

// joins reports whether two neighbours are one word, given which of them are delimiters.
func (b behavior) joins(left, right bool) bool {
	return b == mergedWithPrevious && !left && right || b == mergedWithNext && left && !right || b == contiguous && left == right
}

func (s *preTokenizerSpec) splitter(find pattern) (preTokenizer, error) {
	b := slices.Index(behaviorNames, cmp.Or(s.Behavior, "Isolated"))
	if b < 0 {
		return nil, unknownPart("split behavior", s.Behavior)
	}
	return splitter(find, behavior(b), s.Invert), nil
}

// splitter takes the matches of a pattern as delimiters, or if inverted, what lies between them.
func splitter(delimiters pattern, b behavior, invert bool) preTokenizer {
	return func(p piece, word func(piece)) {
		var pending Span
		var afterDelimiter bool
		flush := func() {
			if pending.Start < pending.End && (b != removed || !afterDelimiter) {
				word(p.slice(pending.Start, pending.End))
			}
			pending.Start = pending.End
		}
		extend := func(end int, delimiter bool) {
			if !b.joins(afterDelimiter, delimiter) {
				flush()
			}
			pending.End, afterDelimiter = end, delimiter
		}
		for match := range delimiters(p.text) {
			if pending.End < match.Start {
				extend(match.Start, invert)
			}
			extend(match.End, !invert)
		}
		if pending.End < len(p.text) {
			extend(len(p.text), invert)
		}
		flush()
	}
}

func (s metaspaceSpec) metaspace() (preTokenizer, error) {
	scheme := s.scheme()
	if !slices.Contains([]string{"always", "first", "never"}, scheme) {
		return nil, unknownPart("prepend scheme", scheme)
	}
	split := nested()
	if unlessFalse(s.Split) {
		split = splitter(literal(s.Replacement), mergedWithNext, false)
	}
	return func(p piece, word func(piece)) {
		p = p.replaceAll(literal(" "), s.Replacement)
		if !strings.HasPrefix(p.text, s.Replacement) && (scheme == "always" || scheme == "first" && p.origin().Start == 0) {
			p = p.prepend(s.Replacement)
		}
		if p.text != "" {
			split(p, word)
		}
	}, nil
}

func (s *preTokenizerSpec) byteLevel() (preTokenizer, error) {
	split := nested()
	if unlessFalse(s.UseRegex) {
		words, err := regex(gpt2Words)
		if err != nil {
			return nil, err
		}
		split = splitter(words, isolated, false)
	}
	return func(p piece, word func(piece)) {
		if unlessFalse(s.AddPrefixSpace) && !strings.HasPrefix(p.text, " ") {
			p = p.prepend(" ")
		}
		split(p, func(p piece) {
			r := rewrite{input: p}
			r.out.Grow(len(p.text) + 1) // most often, only a leading space grows
			for i := range len(p.text) {
				r.replace(i, i+1, byteLetters[p.text[i]])
			}
			word(r.result())
		})
	}, nil
}

// A byte-level vocabulary writes each byte as a visible letter: itself if it is one in Latin-1, and otherwise the next from U+0100.
var byteLetters, letterBytes = func() (letters [256]string, bytes map[rune]byte) {
	bytes = map[rune]byte{}
	spare := rune(0x100)
	for b := range letters {
		c := rune(b)
		if c == ' ' || !unicode.IsPrint(c) {
			c = spare
			spare++
		}
		letters[b], bytes[c] = string(c), byte(b)
	}
	return letters, bytes
}()
