package tokenizer

import (
	"cmp"
	"strings"
	"unicode/utf8"
)

// wordPiece takes the longest token again and again. A word that it cannot finish is one unknown token.
type wordPiece struct {
	starts, continuations trie
	unknown               int32
	maxChars              int
}

func (s *modelSpec) wordPiece() (model, error) {
	unknown, err := s.unknown()
	m := &wordPiece{unknown: unknown, maxChars: *cmp.Or(s.MaxChars, new(100))}
	prefix := *cmp.Or(s.Prefix, new("##"))
	for text, id := range s.Vocab.ids {
		m.starts.add(text, id)
		if rest, ok := strings.CutPrefix(text, prefix); ok {
			m.continuations.add(rest, id)
		}
	}
	return m, err
}

func (m *wordPiece) encode(tokens []Token, word string, barred map[int32]bool) []Token {
	first, unknown := len(tokens), Token{m.unknown, 0, len(word)}
	if utf8.RuneCountInString(word) > m.maxChars {
		return append(tokens, unknown)
	}
	for start, candidates := 0, &m.starts; start < len(word); candidates = &m.continuations {
		var longest Token
		for n, id := range candidates.prefixes(word[start:]) {
			if !barred[id] {
				longest = Token{id, start, start + n}
			}
		}
		if longest.End == 0 {
			return append(tokens[:first], unknown)
		}
		tokens, start = append(tokens, longest), longest.End
	}
	return tokens
}
