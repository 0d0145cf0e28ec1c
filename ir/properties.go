package ir

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// property is a word of a declaration's text form, and the field that it stands for. A true flag is
// the word alone, any other value follows it, and a zero is left out.
type property struct {
	word  string
	field any
}

func (g *Global) properties() []property {
	return []property{
		{"kind", (*string)(&g.Kind)}, {"of", &g.Of}, {"unit", &g.Unit}, {"scaled", &g.Scaled}, {"frozen", &g.Frozen}, {"fp8", &g.FP8},
		{"exact", &g.Exact}, {"uses", &g.Uses}, {"host", &g.Host}, {"limit", &g.Limit}, {"labels", &g.Labels}, {"loss_only", &g.LossOnly},
		{"optional", &g.Optional}, {"default", &g.Default}, {"message", &g.Message},
		{"members", &g.Members}, {"frozen_members", &g.FrozenMembers},
	}
}

func (s *Sharding) properties() []property {
	return []property{{"split", &s.Split}, {"deals", &s.Deals}, {"in", &s.Group}}
}

func (f *Func) properties() []property {
	return []property{
		{"entry", &f.Entry}, {"length", &f.Length}, {"phase", (*string)(&f.Phase)}, {"between_passes", &f.BetweenPasses},
		{"first", &f.Hook.First}, {"every", &f.Hook.Every}, {"before", &f.Hook.Before}, {"host", &f.Host}, {"ragged", &f.Ragged},
	}
}

func (g *Group) properties() []property { return []property{{"over", &g.Axes}, {"stages", &g.Stages}} }

func (f *Facts) properties() []property {
	return []property{
		{"padding", &f.Padding}, {"coupling", &f.Coupling}, {"global_loss", &f.GlobalLoss}, {"counts", &f.Counts}, {"tokens", &f.Tokens},
		{"perplexity", &f.Perplexity}, {"accuracy", &f.Accuracy},
		{"index_checks", &f.IndexChecks}, {"recomputed", &f.Recomputed}, {"layers", &f.Layers},
	}
}

// String is the text form of p after a space, or "" if its field is zero.
func (p property) String() string {
	var value string
	switch field := p.field.(type) {
	case *bool:
		if *field {
			return " " + p.word
		}
	case *int:
		if *field != 0 {
			value = strconv.Itoa(*field)
		}
	case *string:
		if *field != "" {
			value = strconv.Quote(*field)
		}
	case *[]int:
		if len(*field) > 0 {
			value = Shape(*field).String()
		}
	case *[]string:
		if len(*field) > 0 {
			value = quoteAll(*field)
		}
	case *[]Deal:
		if len(*field) > 0 {
			value = dealsText(*field)
		}
	}
	if value == "" {
		return ""
	}
	return " " + p.word + " " + value
}

func propertyText(properties []property) (text string) {
	for _, p := range properties {
		text += p.String()
	}
	return text
}

func quoteAll(words []string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = strconv.Quote(word)
	}
	return fmt.Sprintf("[%s]", strings.Join(quoted, ", "))
}

// plainDeal is the text of the zero [Deal].
const plainDeal = "plain"

// dealsText gives such text as [plain, 4 of [192,64,64]].
func dealsText(deals []Deal) string {
	texts := make([]string, len(deals))
	for i, d := range deals {
		if texts[i] = plainDeal; d.Units != 0 {
			texts[i] = fmt.Sprint(d.Units, " of ", Shape(d.Widths))
		}
	}
	return fmt.Sprintf("[%s]", strings.Join(texts, ", "))
}

func (l *line) deal() Deal {
	if l.accept(plainDeal) {
		return Deal{}
	}
	units := l.integer()
	l.expect("of")
	return Deal{units, l.integers()}
}

// properties reads any of the given ones, in any order.
func (l *line) properties(known []property) {
	for {
		i := slices.IndexFunc(known, func(p property) bool { return p.word == l.peek() })
		if i < 0 {
			return
		}
		l.next()
		l.value(known[i].field)
	}
}

// value reads into a field of a property or an attribute. A flag has no text but its word.
func (l *line) value(field any) {
	switch field := field.(type) {
	case *bool:
		*field = true
	case *int:
		*field = l.integer()
	case *float64:
		*field = l.float(64)
	case *string:
		*field = l.text()
	case *[]int:
		*field = l.integers()
	case *[]Shape:
		l.list(func() { *field = append(*field, parseShape(l)) })
	case *[]string:
		l.list(func() { *field = append(*field, l.text()) })
	case *[]Deal:
		l.list(func() { *field = append(*field, l.deal()) })
	}
}
