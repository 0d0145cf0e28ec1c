package corpus

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// classifier encodes a text or a pair of them, and any label, for a model that has one output for the whole sample.
type classifier struct {
	tokenizer *tokenizer.Tokenizer
	texts     [][]string // the columns that a row may have them in
	labels    []string   // likewise; nil if none is read
	optional  bool       // a row need not have a label
	limit     int
}

var (
	usualTexts  = [][]string{{"sentence1", "sentence2"}, {"premise", "hypothesis"}, {"text"}, {"sentence"}}
	usualLabels = []string{"label", "labels", "class", "target"}
)

func (b *builder) newClassifier(tok *tokenizer.Tokenizer) (*classifier, error) {
	c := &classifier{tokenizer: tok, texts: usualTexts, labels: b.table.Labels, limit: b.limit}
	if b.Columns != nil {
		c.texts = [][]string{b.Columns}
	}
	switch {
	case b.Use == Prediction:
		c.labels = nil
	case !b.choosesOneClass():
		return nil, fmt.Errorf("a text's label is one class, and the head of %s is for several, for a quantity, or for each token; "+
			"start from its base model, or save the tokens and labels as safetensors", b.Model)
	case c.labels == nil:
		c.labels, c.optional = usualLabels, b.Use == Inspection
	}
	return c, nil
}

func (c *classifier) reads() columns { return append(slices.Concat(c.texts...), c.labels...) }

func (c *classifier) encode(row fields) (s sample, err error) {
	names := c.texts[0]
	if len(c.texts) > 1 {
		at := slices.IndexFunc(c.texts, func(names []string) bool { return row.find(names[0]) != "" })
		if at < 0 {
			return s, fmt.Errorf("no column is plainly the text; name it with %v, from %s", option.TextColumn, row.names())
		}
		names = c.texts[at]
	}
	var texts [2][]int32
	for i, name := range names {
		text, err := row.text(name)
		if err != nil {
			return s, err
		}
		texts[i] = []int32{}
		for _, t := range encodePlain(c.tokenizer, text) {
			texts[i] = append(texts[i], t.ID)
		}
	}
	specials, _ := c.tokenizer.WithSpecials(nil, texts[1][:0])
	if c.limit < len(specials)+len(names) {
		return s, fmt.Errorf("%v is %d, which leaves no room beside the special tokens; raise it", option.MaxLength, c.limit)
	}
	m, n := truncate(len(texts[0]), len(texts[1]), c.limit-len(specials))
	ids, types := c.tokenizer.WithSpecials(texts[0][:m], texts[1][:n])
	s.tokens, s.cut = make([]Token, len(ids)), m+n < len(texts[0])+len(texts[1])
	for i, id := range ids {
		if s.tokens[i] = Token(id); types[i] > 0 {
			s.tokens[i] |= second
		}
	}
	s.label, err = c.labelOf(row)
	return s, err
}

// truncate shortens the longer of two texts first, as transformers does by default.
func truncate(m, n, room int) (int, int) {
	if m > n {
		n, m = truncate(n, m, room)
	} else if m+n > room {
		m = min(m, room/2)
		n = room - m
	}
	return m, n
}

// labelOf spells a label in one way, so that 1, 1.0 and "1" are the same class.
func (c *classifier) labelOf(row fields) (string, error) {
	column := row.find(c.labels...)
	switch {
	case c.labels == nil || column == "" && c.optional:
		return "", nil
	case column == "" && len(c.labels) > 1:
		return "", fmt.Errorf("no column is plainly the label; name it with %v, from %s", option.Label, row.names())
	case column == "":
		return "", row.lacks(c.labels[0])
	}
	label := string(row[column])
	if label != "true" && label != "false" {
		var err error
		if label, err = row.text(column); err != nil {
			return "", err
		}
	}
	if label = canonical(label); label == "" {
		return "", fmt.Errorf("%q is empty; give the row a class, or remove it", column)
	}
	return label, nil
}

func canonical(label string) string {
	label = norm.NFC.String(strings.TrimSpace(label))
	if whole, zeros, found := strings.Cut(label, "."); found && strings.Trim(zeros, "0") == "" {
		if _, err := strconv.Atoi(whole); err == nil {
			return whole
		}
	}
	return label
}

func isFraction(label string) bool {
	x, err := strconv.ParseFloat(label, 64)
	return err == nil && x != math.Trunc(x)
}
