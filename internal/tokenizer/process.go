package tokenizer

import (
	"encoding/json"
	"fmt"
	"slices"
)

// WithSpecials puts around a text's ids the tokens that the model expects, such as [CLS] and [SEP], and gives the type
// of each. If second is not nil, it does so for a pair of texts.
func (t *Tokenizer) WithSpecials(first, second []int32) (ids, types []int32) {
	template := t.processor.single
	if second != nil {
		template = t.processor.pair
	}
	for _, slot := range template {
		part := slot.ids
		switch slot.sequence {
		case "A":
			part = first
		case "B":
			part = second
		}
		ids = append(ids, part...)
		types = append(types, slices.Repeat([]int32{slot.typeID}, len(part))...)
	}
	return ids, types
}

// A processor is the post-processor: a template for one text, and one for a pair.
type processor struct{ single, pair []slot }

// A slot of a template holds the text A, the text B or some special tokens.
type slot struct {
	sequence string
	ids      []int32
	typeID   int32
}

var (
	textA, textB = slot{sequence: "A"}, slot{sequence: "B", typeID: 1}
	noSpecials   = processor{[]slot{textA}, []slot{textA, textB}}
)

func bertProcessor(cls, sep int32) processor {
	single := []slot{{ids: []int32{cls}}, textA, {ids: []int32{sep}}}
	return processor{single, slices.Concat(single, []slot{textB, {ids: []int32{sep}, typeID: 1}})}
}

func robertaProcessor(cls, sep int32) processor {
	single := []slot{{ids: []int32{cls}}, textA, {ids: []int32{sep}}}
	return processor{single, slices.Concat(single, []slot{{ids: []int32{sep}}, {sequence: "B"}, {ids: []int32{sep}}})}
}

type processorSpec struct {
	Type       string
	Processors []*processorSpec // Sequence

	Cls, Sep namedToken // BertProcessing and RobertaProcessing

	Single, Pair  []slotSpec                       // TemplateProcessing
	SpecialTokens map[string]struct{ IDs []int32 } `json:"special_tokens"`
}

type slotSpec struct {
	Sequence, SpecialToken *struct {
		ID     string
		TypeID int32 `json:"type_id"`
	}
}

func (t *namedToken) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, &[2]any{&t.text, &t.id})
}

// build returns nil for a post-processor that adds no tokens.
func (s *processorSpec) build() (*processor, error) {
	if s == nil {
		return nil, nil
	}
	switch s.Type {
	case "Sequence":
		steps, err := buildAll(s.Processors, (*processorSpec).build)
		steps = slices.DeleteFunc(steps, func(p *processor) bool { return p == nil })
		if len(steps) > 1 {
			return nil, notBuilt("a sequence of post-processors that each add tokens")
		}
		if len(steps) == 0 {
			return nil, err
		}
		return steps[0], err
	case "ByteLevel": // It only trims spaces from offsets.
		return nil, nil
	case "BertProcessing":
		return new(bertProcessor(s.Cls.id, s.Sep.id)), nil
	case "RobertaProcessing":
		return new(robertaProcessor(s.Cls.id, s.Sep.id)), nil
	case "TemplateProcessing":
		single, err := buildAll(s.Single, s.slot)
		if err != nil {
			return nil, err
		}
		pair, err := buildAll(s.Pair, s.slot)
		return &processor{single, pair}, err
	}
	return nil, unknownPart("post-processor", s.Type)
}

func (s *processorSpec) slot(spec slotSpec) (slot, error) {
	switch {
	case spec.Sequence != nil:
		return slot{sequence: spec.Sequence.ID, typeID: spec.Sequence.TypeID}, nil
	case spec.SpecialToken == nil:
		return slot{}, notBuilt("a template with more than sequences and special tokens")
	}
	token, ok := s.SpecialTokens[spec.SpecialToken.ID]
	if !ok {
		return slot{}, fmt.Errorf("its post-processor has no id for %q", spec.SpecialToken.ID)
	}
	return slot{ids: token.IDs, typeID: spec.SpecialToken.TypeID}, nil
}
