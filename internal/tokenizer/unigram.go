package tokenizer

import (
	"errors"
	"slices"
	"unicode/utf8"
)

// unigram finds, by Viterbi's algorithm, the tokens whose log-probabilities have the largest sum.
type unigram struct {
	trie         trie
	tokens       []scoredToken
	bytes        *byteTokens
	unknown      int32
	unknownScore float64
}

// unknownPenalty is how far below the rarest token SentencePiece scores an unknown character.
const unknownPenalty = 10

func (s *modelSpec) unigram() (model, error) {
	if s.UnkID == nil {
		return nil, notBuilt("a Unigram model with no unk_id")
	}
	m := &unigram{tokens: s.Vocab.scored, bytes: s.byteTokens(), unknown: *s.UnkID}
	if m.unknown < 0 || int(m.unknown) >= len(m.tokens) {
		return nil, errors.New("its unk_id is not in its vocabulary")
	}
	lowest := m.tokens[0].score
	for id, token := range m.tokens {
		m.trie.add(token.text, int32(id))
		lowest = min(lowest, token.score)
	}
	m.unknownScore = lowest - unknownPenalty
	return m, nil
}

func (m *unigram) encode(tokens []Token, word string, barred map[int32]bool) []Token {
	// best[i] is the score and the last token of the best way to spell word[:i].
	type path struct {
		score      float64
		id, length int32
	}
	best := make([]path, len(word)+1)
	offer := func(start, length int, id int32, score float64) {
		score += best[start].score
		if p := &best[start+length]; p.length == 0 || score > p.score {
			*p = path{score, id, int32(length)}
		}
	}
	for start := 0; start < len(word); {
		_, size := utf8.DecodeRuneInString(word[start:])
		known := false
		for n, id := range m.trie.prefixes(word[start:]) {
			if !barred[id] {
				offer(start, n, id, m.tokens[id].score)
				known = known || n == size
			}
		}
		if !known {
			offer(start, size, m.unknown, m.unknownScore)
		}
		start += size
	}

	first := len(tokens)
	for end := len(word); end > 0; {
		id, start := best[end].id, end-int(best[end].length)
		for id == m.unknown && start > 0 && best[start].id == m.unknown {
			start -= int(best[start].length)
		}
		if text := word[start:end]; id == m.unknown && text != m.tokens[id].text && m.bytes.spell(text) {
			for i := end - 1; i >= start; i-- {
				tokens = append(tokens, Token{m.bytes[word[i]], i, i + 1})
			}
		} else {
			tokens = append(tokens, Token{id, start, end})
		}
		end = start
	}
	slices.Reverse(tokens[first:])
	return tokens
}
