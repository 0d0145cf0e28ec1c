package tokenizer

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// A decoder rewrites the texts of tokens, in place, so that they can be joined.
type decoder func(texts []string) []string

type decoderSpec struct {
	Type     string
	Decoders []*decoderSpec // Sequence

	Pattern     patternSpec // Replace
	Content     string      // Replace and Strip
	Start, Stop int         // Strip

	Prefix  string // WordPiece
	Cleanup bool
	Suffix  string // BPEDecoder
	metaspaceSpec
}

func (s *decoderSpec) build() (decoder, error) {
	if s == nil {
		return joinWith(" "), nil
	}
	switch s.Type {
	case "Sequence":
		steps, err := buildAll(s.Decoders, (*decoderSpec).build)
		return inTurn(steps...), err
	case "Fuse":
		return joinWith(""), nil
	case "ByteLevel":
		return decodeByteLevel, nil
	case "ByteFallback":
		return decodeByteFallback, nil
	case "Replace":
		find, err := s.Pattern.compile()
		return eachText(func(text string, _, _ bool) string { return piece{text: text}.replaceAll(find, s.Content).text }), err
	case "Strip":
		return eachText(s.strip), nil
	case "Metaspace":
		return eachText(func(text string, first, _ bool) string {
			return strings.ReplaceAll(text, s.Replacement, spaceUnless(first && s.scheme() != "never"))
		}), nil
	case "BPEDecoder":
		return eachText(func(text string, _, last bool) string { return strings.ReplaceAll(text, s.Suffix, spaceUnless(last)) }), nil
	case "WordPiece":
		return eachText(s.wordPiece), nil
	}
	return nil, unknownPart("decoder", s.Type)
}

func joinWith(separator string) decoder {
	return func(texts []string) []string { return []string{strings.Join(texts, separator)} }
}

func eachText(f func(text string, first, last bool) string) decoder {
	return func(texts []string) []string {
		for i, text := range texts {
			texts[i] = f(text, i == 0, i == len(texts)-1)
		}
		return texts
	}
}

func spaceUnless(atEdge bool) string {
	if atEdge {
		return ""
	}
	return " "
}

func (s *decoderSpec) strip(text string, _, _ bool) string {
	for range min(s.Start, len(text)) {
		text = strings.TrimPrefix(text, s.Content)
	}
	for range min(s.Stop, len(text)) {
		text = strings.TrimSuffix(text, s.Content)
	}
	return text
}

// wordPieceCleanups close the gaps that splitting at punctuation opened.
var wordPieceCleanups = [][2]string{
	{" .", "."}, {" ?", "?"}, {" !", "!"}, {" ,", ","}, {" ' ", "'"}, {" n't", "n't"},
	{" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
}

func (s *decoderSpec) wordPiece(text string, first, _ bool) string {
	if !first {
		rest, continues := strings.CutPrefix(text, s.Prefix)
		text = spaceUnless(continues) + rest
	}
	if s.Cleanup {
		for _, c := range wordPieceCleanups {
			text = strings.ReplaceAll(text, c[0], c[1])
		}
	}
	return text
}

func decodeByteLevel(texts []string) []string {
	var bytes []byte
	for _, text := range texts {
		start := len(bytes)
		for _, c := range text {
			b, ok := letterBytes[c]
			if !ok { // An added token is written as it is.
				bytes = append(bytes[:start], text...)
				break
			}
			bytes = append(bytes, b)
		}
	}
	valid, _ := unicode.UTF8.NewDecoder().Bytes(bytes) // It replaces what is not UTF-8, and never fails.
	return []string{string(valid)}
}

// decodeByteFallback turns each run of tokens such as <0xE2> into text, or into a replacement character for each.
func decodeByteFallback(texts []string) []string {
	decoded := texts[:0]
	var run []byte
	flush := func() {
		if len(run) > 0 && utf8.Valid(run) {
			decoded, run = append(decoded, string(run)), nil
		}
		for ; len(run) > 0; run = run[1:] {
			decoded = append(decoded, replacement)
		}
	}
	for _, text := range texts {
		if len(text) == len("<0x00>") && strings.HasPrefix(text, "<0x") && text[5] == '>' {
			if b, err := strconv.ParseUint(text[3:5], 16, 8); err == nil {
				run = append(run, byte(b))
				continue
			}
		}
		flush()
		decoded = append(decoded, text)
	}
	flush()
	return decoded
}

const replacement = string(utf8.RuneError)

// A Stream decodes tokens as they come. It is not safe for concurrent use.
//
// A token's text depends on the one before it, which may call for a space, and a character may take several tokens.
// So a stream decodes what it holds after what it last gave out, and gives out the difference once that is whole.
type Stream struct {
	tokenizer *Tokenizer
	ids       []int32 // those last given out, and then those that are held
	given     int
}

// NewStream starts a stream. It continues the text of a prompt, if there is one, so that a space between them is kept.
func (t *Tokenizer) NewStream(prompt ...int32) *Stream {
	s := &Stream{tokenizer: t}
	for _, id := range prompt {
		s.Next(id)
	}
	s.Flush()
	return s
}

// Next returns the text that a token adds, which is empty while a character is unfinished.
// A special token has its text too.
func (s *Stream) Next(id int32) string {
	if _, ok := s.tokenizer.texts[id]; !ok {
		return ""
	}
	s.ids = append(s.ids, id)
	text := s.held()
	if strings.HasSuffix(text, replacement) {
		return ""
	}
	s.advance()
	return text
}

// Flush returns what is still held, with replacement characters for an unfinished one.
func (s *Stream) Flush() string {
	if s.given == len(s.ids) {
		return ""
	}
	text := s.held()
	s.advance()
	return text
}

func (s *Stream) held() string {
	decode := func(ids []int32) string { return s.tokenizer.Decode(ids, false) }
	if text, ok := strings.CutPrefix(decode(s.ids), decode(s.ids[:s.given])); ok {
		return text
	}
	return decode(s.ids[s.given:]) // A stray byte spoils the run of bytes before it, which is already out.
}

func (s *Stream) advance() {
	s.ids = s.ids[s.given:]
	s.given = len(s.ids)
}
