package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
)

type modelSpec struct {
	Type  string
	Vocab vocabulary

	UnkToken     string  `json:"unk_token"`
	Prefix       *string `json:"continuing_subword_prefix"`
	ByteFallback bool    `json:"byte_fallback"`

	Merges       []mergeSpec // BPE
	Dropout      float64
	Suffix       string `json:"end_of_word_suffix"`
	FuseUnk      bool   `json:"fuse_unk"`
	IgnoreMerges bool   `json:"ignore_merges"`

	MaxChars *int   `json:"max_input_chars_per_word"` // WordPiece
	UnkID    *int32 `json:"unk_id"`                   // Unigram
}

// kind tells from its fields what a model is, if the file does not say.
func (s *modelSpec) kind() string {
	switch {
	case s.Type != "":
		return s.Type
	case s.Merges != nil:
		return "BPE"
	case s.MaxChars != nil:
		return "WordPiece"
	case s.Vocab.scored != nil:
		return "Unigram"
	}
	return "WordLevel"
}

func (s *modelSpec) build() (model, error) {
	if len(s.Vocab.ids) == 0 {
		return nil, errors.New("its model has no vocabulary")
	}
	switch s.kind() {
	case "BPE":
		return s.bpe()
	case "WordPiece":
		return s.wordPiece()
	case "WordLevel":
		unknown, err := s.unknown()
		return wordLevel{s.Vocab.ids, unknown}, err
	case "Unigram":
		return s.unigram()
	}
	return nil, unknownPart("model", s.Type)
}

func (s *modelSpec) unknown() (int32, error) {
	id, ok := s.Vocab.ids[s.UnkToken]
	if !ok {
		return 0, fmt.Errorf("its unk_token %q is not in its vocabulary", s.UnkToken)
	}
	return id, nil
}

// A vocabulary is an object of ids, or for Unigram a list of tokens and their scores.
type vocabulary struct {
	ids    map[string]int32
	scored []scoredToken
}

type scoredToken struct {
	text  string
	score float64
}

func (s *scoredToken) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, &[2]any{&s.text, &s.score})
}

func (v *vocabulary) UnmarshalJSON(data []byte) error {
	if data[0] != '[' {
		return json.Unmarshal(data, &v.ids)
	}
	err := json.Unmarshal(data, &v.scored)
	v.ids = make(map[string]int32, len(v.scored))
	for id, token := range v.scored {
		v.ids[token.text] = int32(id)
	}
	return err
}

// byteTokens has the id of <0x00> to <0xFF>, which spell what a vocabulary lacks, or -1.
type byteTokens [256]int32

// byteTokens returns nil for a model with no byte fallback.
func (s *modelSpec) byteTokens() *byteTokens {
	if !s.ByteFallback {
		return nil
	}
	var tokens byteTokens
	for b := range tokens {
		id, ok := s.Vocab.ids[fmt.Sprintf("<0x%02X>", b)]
		if !ok {
			id = -1
		}
		tokens[b] = id
	}
	return &tokens
}

func (t *byteTokens) spell(text string) bool {
	for i := range len(text) {
		if t == nil || t[text[i]] < 0 {
			return false
		}
	}
	return true
}

// wordLevel has a token for each word that it knows.
type wordLevel struct {
	ids     map[string]int32
	unknown int32
}

func (m wordLevel) encode(tokens []Token, word string, barred map[int32]bool) []Token {
	id, ok := m.ids[word]
	if !ok || barred[id] {
		id = m.unknown
	}
	return append(tokens, Token{id, 0, len(word)})
}
