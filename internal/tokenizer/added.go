package tokenizer

import (
	"encoding/json"
	"strings"
	"unicode"
	"unicode/utf8"
)

// An addedToken is found in the text before the model sees it.
type addedToken struct {
	Content        string
	SingleWord     bool `json:"single_word"` // not within a word
	LStrip, RStrip bool // it takes the white space on that side with it
	Normalized     bool // it is looked for in the normalized text
	Special        bool
}

// UnmarshalJSON also takes a bare string, which is how a config may name a special token.
func (a *addedToken) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		return json.Unmarshal(data, &a.Content)
	}
	type fields addedToken
	return json.Unmarshal(data, (*fields)(a))
}

type addedTokens struct {
	trie trie
	byID map[int32]addedToken
}

func (a *addedTokens) add(text string, id int32, token addedToken) {
	if a.byID == nil {
		a.byID = map[int32]addedToken{}
	}
	a.trie.add(text, id)
	a.byID[id] = token
}

// split reports the added tokens in a piece, leftmost and then longest, and the text between them.
func (a *addedTokens) split(p piece, plain spanSet, found func(Token), between func(piece)) {
	done := 0
	for at := 0; at < len(p.text) && len(a.byID) > 0; {
		start, end, id := at, at, int32(0)
		for n, candidate := range a.trie.prefixes(p.text[at:]) {
			if !a.byID[candidate].Special || !plain.overlaps(p.slice(at, at+n)) {
				end, id = at+n, candidate
			}
		}
		at = max(end, at+1)
		if start == end {
			continue
		}
		token := a.byID[id]
		if token.SingleWord {
			left, _ := utf8.DecodeLastRuneInString(p.text[:start])
			right, _ := utf8.DecodeRuneInString(p.text[end:])
			if isWord(left) || isWord(right) {
				continue
			}
		}
		if token.LStrip {
			start = done + len(strings.TrimRightFunc(p.text[done:start], unicode.IsSpace))
		}
		if token.RStrip {
			end = len(p.text) - len(strings.TrimLeftFunc(p.text[end:], unicode.IsSpace))
		}
		if done < start {
			between(p.slice(done, start))
		}
		found(p.slice(start, end).token(id))
		at, done = end, end
	}
	if done < len(p.text) {
		between(p.slice(done, len(p.text)))
	}
}
