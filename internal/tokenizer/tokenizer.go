// Package tokenizer turns text into a model's token ids and back, as its tokenizer.json says.
//
// Encoding has the stages of Hugging Face's tokenizers library, and gives the same ids. Added tokens are cut out of
// the text. What lies between them goes through the normalizer, the pre-tokenizer splits that into words, and the
// model splits each word into tokens. A file with a part that is not built here is refused.
package tokenizer

import (
	"cmp"
	"slices"
	"strings"
)

// A Span is the bytes of a text from Start up to End.
type Span struct{ Start, End int }

// A Token is an id, and the bytes of the text that it stands for. Neither offset ever falls from one token to the next.
// Tokens that come from one normalized character share its bytes, and one that the tokenizer inserted has none.
type Token struct {
	ID         int32
	Start, End int
}

// A Tokenizer is safe for concurrent use.
type Tokenizer struct {
	verbatim, normalized addedTokens // those that are looked for before and after normalization

	normalizer   normalizer
	preTokenizer preTokenizer
	model        model
	processor    processor
	decoder      decoder

	texts   map[int32]string // of every id
	size    int
	special map[int32]bool
	roles   map[string]namedToken
}

type namedToken struct {
	text string
	id   int32
}

// A model splits a word into tokens of its vocabulary.
type model interface {
	// encode appends the tokens, with offsets into the word. It spells out those that are barred.
	encode(tokens []Token, word string, barred map[int32]bool) []Token
}

// Encode returns the tokens of a text, and adds none around it.
// A special token that overlaps a plain span is not recognised, and is encoded as any other text is.
func (t *Tokenizer) Encode(text string, plain ...Span) []Token {
	var tokens []Token
	inPlain := newSpanSet(plain)
	added := func(token Token) { tokens = append(tokens, token) }
	word := func(word piece) {
		// A vocabulary may hold the special tokens too, so the model could find them again.
		var barred map[int32]bool
		if inPlain.overlaps(word) {
			barred = t.special
		}
		first := len(tokens)
		tokens = t.model.encode(tokens, word.text, barred)
		for i, token := range tokens[first:] {
			tokens[first+i] = word.slice(token.Start, token.End).token(token.ID)
		}
	}
	t.verbatim.split(piece{text: text}, inPlain, added, func(p piece) {
		t.normalized.split(t.normalizer(p), inPlain, added, func(p piece) { t.preTokenizer(p, word) })
	})
	return tokens
}

// Decode returns the text of some tokens. It leaves out ids that have none, as the spare rows of an embedding do.
func (t *Tokenizer) Decode(ids []int32, skipSpecial bool) string {
	texts := make([]string, 0, len(ids))
	for _, id := range ids {
		if text, ok := t.texts[id]; ok && (!skipSpecial || !t.special[id]) {
			texts = append(texts, text)
		}
	}
	return strings.Join(t.decoder(texts), "")
}

// Special returns the token that has a role, such as "bos", "eos", "pad", "unk", "cls", "sep" or "mask".
func (t *Tokenizer) Special(role string) (text string, id int32, ok bool) {
	token, ok := t.roles[role]
	return token.text, token.id, ok
}

// IsSpecial reports whether a token marks structure, and is not text.
func (t *Tokenizer) IsSpecial(id int32) bool { return t.special[id] }

// Size returns one more than the largest id.
func (t *Tokenizer) Size() int { return t.size }

// A spanSet is sorted, and its spans neither overlap nor are empty.
type spanSet []Span

func newSpanSet(spans []Span) spanSet {
	var set spanSet
	for _, s := range slices.SortedFunc(slices.Values(spans), func(a, b Span) int { return cmp.Compare(a.Start, b.Start) }) {
		if last := len(set) - 1; last >= 0 && s.Start <= set[last].End {
			set[last].End = max(set[last].End, s.End)
		} else if s.Start < s.End {
			set = append(set, s)
		}
	}
	return set
}

// overlaps reports whether any of a piece comes from the set's spans.
func (set spanSet) overlaps(p piece) bool {
	if len(set) == 0 {
		return false
	}
	origin := p.origin()
	i, _ := slices.BinarySearchFunc(set, origin.Start+1, func(s Span, end int) int { return cmp.Compare(s.End, end) })
	return i < len(set) && set[i].Start < origin.End
}
