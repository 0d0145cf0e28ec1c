package tokenizer

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// bpe is byte-pair encoding. A word starts as its characters, and the neighbours whose merge was learnt first are
// merged, leftmost first, until none can be.
type bpe struct {
	ids            map[string]int32
	ranks          map[[2]int32]int32 // the position of each pair in the list of merges
	merged         []int32            // the token that each merge makes
	prefix, suffix string             // mark what continues a word, and what ends one
	bytes          *byteTokens
	unknown        int32 // or -1, if unknown characters are dropped
	fuseUnknown    bool
	wholeWords     bool // a word that is in the vocabulary is one token, whatever the merges say
}

// A mergeSpec is written as a pair, or as one string with a space in it.
type mergeSpec [2]string

func (m *mergeSpec) UnmarshalJSON(data []byte) error {
	if data[0] != '"' {
		return json.Unmarshal(data, (*[2]string)(m))
	}
	var both string
	err := json.Unmarshal(data, &both)
	m[0], m[1], _ = strings.Cut(both, " ")
	return err
}

func (s *modelSpec) bpe() (model, error) {
	if s.Dropout != 0 {
		return nil, notBuilt("BPE dropout")
	}
	m := &bpe{
		ids: s.Vocab.ids, ranks: make(map[[2]int32]int32, len(s.Merges)), suffix: s.Suffix,
		bytes: s.byteTokens(), unknown: -1, fuseUnknown: s.FuseUnk, wholeWords: s.IgnoreMerges,
	}
	if s.Prefix != nil {
		m.prefix = *s.Prefix
	}
	if s.UnkToken != "" {
		var err error
		if m.unknown, err = s.unknown(); err != nil {
			return nil, err
		}
	}
	for _, pair := range s.Merges {
		if pair[0] == "#version:" {
			continue
		}
		var ids [3]int32
		for i, text := range [3]string{pair[0], pair[1], pair[0] + strings.TrimPrefix(pair[1], m.prefix)} {
			var ok bool
			if ids[i], ok = m.ids[text]; !ok {
				return nil, fmt.Errorf("it merges %q and %q, but %q is not in its vocabulary", pair[0], pair[1], text)
			}
		}
		m.ranks[[2]int32{ids[0], ids[1]}] = int32(len(m.merged))
		m.merged = append(m.merged, ids[2])
	}
	return m, nil
}

func (m *bpe) encode(tokens []Token, word string, barred map[int32]bool) []Token {
	if m.wholeWords {
		if id, ok := m.ids[word]; ok && !barred[id] {
			return append(tokens, Token{id, 0, len(word)})
		}
	}
	first := len(tokens)
	tokens = m.characters(slices.Grow(tokens, len(word)), word, barred)
	return tokens[:first+m.merge(tokens[first:], barred)]
}

// characters appends the tokens that a word starts as.
func (m *bpe) characters(tokens []Token, word string, barred map[int32]bool) []Token {
	afterUnknown := false
	for start, end := 0, 0; start < len(word); start = end {
		_, size := utf8.DecodeRuneInString(word[start:])
		end = start + size
		text := word[start:end]
		if start > 0 {
			text = m.prefix + text
		}
		if end == len(word) {
			text += m.suffix
		}
		unknown := false
		switch id, ok := m.ids[text]; {
		case ok && !barred[id]:
			tokens = append(tokens, Token{id, start, end})
		case m.bytes.spell(text):
			for i := range len(text) {
				tokens = append(tokens, Token{m.bytes[text[i]], start, end})
			}
		case afterUnknown && m.fuseUnknown:
			tokens[len(tokens)-1].End, unknown = end, true
		case m.unknown >= 0:
			tokens, unknown = append(tokens, Token{m.unknown, start, end}), true
		}
		afterUnknown = unknown
	}
	return tokens
}

// merge works in place, and returns how many tokens are left.
// They form a linked list and the merges wait in a heap, so that a word of n characters takes O(n log n).
func (m *bpe) merge(tokens []Token, barred map[int32]bool) int {
	type link struct{ previous, next int32 }
	const gone = -1
	n := int32(len(tokens))
	links, queue := make([]link, 0, n), make(mergeQueue, 0, n)
	rankAt := func(left int32) (int32, bool) {
		if left < 0 || tokens[left].ID == gone || links[left].next == n {
			return 0, false
		}
		rank, ok := m.ranks[[2]int32{tokens[left].ID, tokens[links[left].next].ID}]
		return rank, ok && !barred[m.merged[rank]]
	}
	for i := range n {
		links = append(links, link{i - 1, i + 1})
	}
	for i := range n {
		if rank, ok := rankAt(i); ok {
			queue = queue.push(rank, i)
		}
	}
	for len(queue) > 0 {
		rank, left := queue.first()
		queue = queue.pop()
		if now, ok := rankAt(left); !ok || now != rank {
			continue // One of the pair has been merged since.
		}
		right := links[left].next
		tokens[left].ID, tokens[left].End, tokens[right].ID = m.merged[rank], tokens[right].End, gone
		next := links[right].next
		links[left].next = next
		if next < n {
			links[next].previous = left
		}
		for _, i := range [2]int32{links[left].previous, left} {
			if rank, ok := rankAt(i); ok {
				queue = queue.push(rank, i)
			}
		}
	}
	kept := 0
	for i := int32(0); i < n; i = links[i].next {
		tokens[kept] = tokens[i]
		kept++
	}
	return kept
}

// A mergeQueue is a binary min-heap of rank<<32 | position. Package heap would allocate for each entry.
type mergeQueue []int64

func (q mergeQueue) first() (rank, position int32) { return int32(q[0] >> 32), int32(q[0]) }

func (q mergeQueue) push(rank, position int32) mergeQueue {
	q = append(q, int64(rank)<<32|int64(position))
	for i := len(q) - 1; i > 0 && q[i] < q[(i-1)/2]; i = (i - 1) / 2 {
		q[i], q[(i-1)/2] = q[(i-1)/2], q[i]
	}
	return q
}

func (q mergeQueue) pop() mergeQueue {
	q[0] = q[len(q)-1]
	q = q[:len(q)-1]
	for i, child := 0, 1; child < len(q); i, child = child, 2*child+1 {
		if child+1 < len(q) && q[child+1] < q[child] {
			child++
		}
		if q[i] <= q[child] {
			break
		}
		q[i], q[child] = q[child], q[i]
	}
	return q
}
