package tokenizer

import (
	"cmp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// A normalizer rewrites text before it is split into words.
type normalizer func(piece) piece

type normalizerSpec struct {
	Type        string
	Normalizers []*normalizerSpec // Sequence

	Prepend string      // Prepend
	Pattern patternSpec // Replace
	Content string

	StripLeft  bool `json:"strip_left"` // Strip
	StripRight bool `json:"strip_right"`

	CleanText    bool  `json:"clean_text"` // BertNormalizer
	Chinese      bool  `json:"handle_chinese_chars"`
	StripAccents *bool `json:"strip_accents"`
	Lowercase    bool

	CharsMap []byte `json:"precompiled_charsmap"` // Precompiled
}

var normalForms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func (s *normalizerSpec) build() (normalizer, error) {
	if s == nil {
		return inTurn[normalizer](), nil
	}
	switch s.Type {
	case "Sequence":
		steps, err := buildAll(s.Normalizers, (*normalizerSpec).build)
		return inTurn(steps...), err
	case "NFC", "NFD", "NFKC", "NFKD":
		return normalForm(normalForms[s.Type]), nil
	case "Lowercase":
		return lowercase, nil
	case "StripAccents":
		return without(unicode.M), nil
	case "Strip":
		return s.strip, nil
	case "Prepend":
		return func(p piece) piece { return p.prepend(s.Prepend) }, nil
	case "Replace":
		find, err := s.Pattern.compile()
		return func(p piece) piece { return p.replaceAll(find, s.Content) }, err
	case "BertNormalizer":
		return s.bert(), nil
	case "Precompiled":
		return precompiled(s.CharsMap)
	}
	return nil, unknownPart("normalizer", s.Type)
}

// inTurn composes functions.
func inTurn[F ~func(T) T, T any](steps ...F) F {
	return func(x T) T {
		for _, step := range steps {
			x = step(x)
		}
		return x
	}
}

func (s *normalizerSpec) strip(p piece) piece {
	if s.StripLeft {
		p = p.slice(len(p.text)-len(strings.TrimLeftFunc(p.text, unicode.IsSpace)), len(p.text))
	}
	if s.StripRight {
		p.text = strings.TrimRightFunc(p.text, unicode.IsSpace)
	}
	return p
}

// lowercase takes no account of context, so a final sigma is like any other.
func lowercase(p piece) piece {
	return p.mapRunes(func(c rune) (string, bool) {
		if c == 'İ' { // the one character whose lower case is two
			return "i\u0307", true
		}
		if lower := unicode.ToLower(c); lower != c {
			return string(lower), true
		}
		return "", false
	})
}

func without(class *unicode.RangeTable) normalizer {
	return func(p piece) piece {
		return p.mapRunes(func(c rune) (string, bool) { return "", unicode.Is(class, c) })
	}
}

func (s *normalizerSpec) bert() normalizer {
	steps := []normalizer{func(p piece) piece {
		return p.mapRunes(func(c rune) (string, bool) {
			switch {
			case s.CleanText && isControl(c):
				return "", true
			case s.CleanText && unicode.IsSpace(c):
				return " ", true
			case s.Chinese && unicode.Is(bertIdeographs, c):
				return " " + string(c) + " ", true
			}
			return "", false
		})
	}}
	if *cmp.Or(s.StripAccents, &s.Lowercase) {
		steps = append(steps, normalForm(norm.NFD), without(unicode.Mn))
	}
	if s.Lowercase {
		steps = append(steps, lowercase)
	}
	return inTurn(steps...)
}

func isControl(c rune) bool {
	if c < utf8.RuneSelf {
		return unicode.IsControl(c) && c != '\t' && c != '\n' && c != '\r'
	}
	return c == utf8.RuneError || unicode.In(c, unicode.Cc, unicode.Cf, unicode.Co)
}

// bertIdeographs are the characters that BERT makes words of their own.
var bertIdeographs = &unicode.RangeTable{
	R16: []unicode.Range16{{Lo: 0x3400, Hi: 0x4DBF, Stride: 1}, {Lo: 0x4E00, Hi: 0x9FFF, Stride: 1}, {Lo: 0xF900, Hi: 0xFAFF, Stride: 1}},
	R32: []unicode.Range32{
		{Lo: 0x20000, Hi: 0x2A6DF, Stride: 1}, {Lo: 0x2A700, Hi: 0x2B81F, Stride: 1},
		{Lo: 0x2B920, Hi: 0x2CEAF, Stride: 1}, {Lo: 0x2F800, Hi: 0x2FA1F, Stride: 1},
	},
}

// normalForm normalizes a character and its combining marks at a time, so that offsets stay close.
func normalForm(form norm.Form) normalizer {
	return func(p piece) piece {
		r := rewrite{input: p}
		for start := 0; ; {
			start += form.QuickSpanString(p.text[start:])
			if start == len(p.text) {
				return r.result()
			}
			end := start + segmentLength(form, p.text[start:])
			r.replace(start, end, normalSegment(form, p.text[start:end]))
			start = end
		}
	}
}

// segmentLength finds the next character that nothing before it can combine with.
func segmentLength(form norm.Form, text string) int {
	for i := range text {
		properties := form.PropertiesString(text[i:])
		if decomposed := properties.Decomposition(); decomposed != nil {
			properties = form.Properties(decomposed)
		}
		if i > 0 && properties.BoundaryBefore() {
			return i
		}
	}
	return len(text)
}

// normalSegment is form.String without the joiner that package norm puts after every 30 marks.
func normalSegment(form norm.Form, segment string) string {
	const joiner = "\u034f"
	if normal := form.String(segment); strings.Count(normal, joiner) == strings.Count(segment, joiner) {
		return normal
	}
	decompose := norm.NFD
	if form == norm.NFKC || form == norm.NFKD {
		decompose = norm.NFKD
	}
	var runes []rune
	for _, c := range segment {
		runes = append(runes, []rune(decompose.String(string(c)))...)
	}
	class := func(c rune) uint8 { return form.PropertiesString(string(c)).CCC() }
	for start, end := 0, 0; start < len(runes); start = end + 1 {
		for end = start; end < len(runes) && class(runes[end]) != 0; {
			end++
		}
		slices.SortStableFunc(runes[start:end], func(a, b rune) int { return cmp.Compare(class(a), class(b)) })
	}
	if form == decompose {
		return string(runes)
	}
	composed, starter := runes[:0], -1
	for _, c := range runes {
		if last := len(composed) - 1; starter >= 0 && (starter == last || class(composed[last]) < class(c)) {
			if pair := []rune(norm.NFC.String(string(composed[starter]) + string(c))); len(pair) == 1 {
				composed[starter] = pair[0]
				continue
			}
		}
		if class(c) == 0 {
			starter = len(composed)
		}
		composed = append(composed, c)
	}
	return string(composed)
}
