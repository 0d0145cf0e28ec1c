package corpus

import (
	"errors"
	"fmt"

	"github.com/dscc-dev/dscc/internal/option"
)

// tally is what became of the records, which the user should hear of.
type tally struct {
	samples, tokens, counted int
	cut                      int
	dropped, cutAway         cases  // the second had labels only past the limit, if any
	spelt, speltAt           string // the first special token that a text spells out
}

// cases counts some records, and says where the first is.
type cases struct {
	n     int
	first string
}

func (c *cases) add(where func() string) {
	if c.n++; c.n == 1 {
		c.first = where()
	}
}

func (t *tally) add(s sample, dropped bool, where func() string) {
	if s.cut {
		t.cut++
	}
	t.addSpelling(s, where)
	switch {
	case dropped && s.cut:
		t.cutAway.add(where)
	case dropped:
		t.dropped.add(where)
	default:
		t.samples, t.tokens = t.samples+1, t.tokens+len(s.tokens)
		for i, token := range s.tokens {
			if i > 0 && token.Counts() {
				t.counted++
			}
		}
	}
}

func (t *tally) addSpelling(s sample, where func() string) {
	if t.spelt == "" && s.spelt != "" {
		t.spelt, t.speltAt = s.spelt, where()
	}
}

func (t *tally) report(limit int, warn func(format string, args ...any)) {
	summary := fmt.Sprintf("%s of %s in all", plural(t.samples, "sample"), plural(t.tokens, "token"))
	if t.counted > 0 {
		summary += fmt.Sprintf(", and the loss counts %d of those", t.counted)
	}
	warn("%s", summary)
	if t.cut > 0 {
		warn("%s cut to %d tokens, which %v sets", were(t.cut, "sample"), limit, option.MaxLength)
	}
	if c := t.cutAway; c.n > 0 {
		warn("%s dropped, since the cut left no label; the first is at %s", were(c.n, "sample"), c.first)
	}
	if c := t.dropped; c.n > 0 {
		warn("%s dropped for having no label, such as an empty text or a chat with no answer; the first is at %s", were(c.n, "sample"), c.first)
	}
	if t.spelt != "" {
		warn("a special token that the text spells out stays text, such as %q at %s; to train on a chat, give it as messages", t.spelt, t.speltAt)
	}
}

func (t *tally) whyNone(limit int) error {
	switch {
	case t.cutAway.n > 0:
		return fmt.Errorf("no sample has a label in its first %d tokens; raise %v, or count every token with %v %s", limit, option.MaxLength, option.TrainOn, All)
	case t.dropped.n > 0:
		return fmt.Errorf("no sample has a label; fill in the texts or the assistant's turns, or count every token with %v %s", option.TrainOn, All)
	}
	return errors.New("there are no samples; it needs at least one row")
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func were(n int, noun string) string {
	if n == 1 {
		return plural(n, noun) + " was"
	}
	return plural(n, noun) + " were"
}
