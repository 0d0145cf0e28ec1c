// Package chat turns conversations into tokens with a model's own Jinja template, as transformers does, and finds the assistant's turns in them.
// A special token that is typed inside a message stays text.
package chat

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/ardanlabs/jinja"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// Conversation is a chat, as JSON in the form that transformers takes.
type Conversation struct {
	Messages []json.RawMessage // objects, each with a role
	Tools    json.RawMessage   // a list of schemas; or empty, or null
}

// Message returns a message that has only text.
func Message(role, content string) json.RawMessage {
	data, _ := json.Marshal(struct {
		Role    string `json:"role"`
		Content string `json:"content"`
	}{role, content})
	return data
}

// Template is a model's chat template, with its tokenizer. It is safe for concurrent use.
type Template struct {
	Now time.Time // what strftime_now tells: at first, when the template was loaded

	plain, withTools program
	tokenizer        *tokenizer.Tokenizer
	variables        map[string]jinja.Value
	guard            *guard
	ends             []int32
}

// Ends returns the tokens that end a turn of the assistant's: those of EndTokens, and the one that the template writes.
func (t *Template) Ends() []int32 { return slices.Clone(t.ends) }

// TellsTime reports whether the tokens may depend on Now.
func (t *Template) TellsTime() bool { return t.mentions("strftime_now") }

// WritesCalls reports whether the template looks at a message's tool_calls.
func (t *Template) WritesCalls() bool { return t.mentions("tool_calls") }

func (t *Template) mentions(name string) bool {
	return strings.Contains(t.plain.source, name) || strings.Contains(t.withTools.source, name)
}

// Prompt returns the tokens of a conversation, followed by those that open the assistant's next turn.
func (t *Template) Prompt(c Conversation) ([]int32, error) {
	d, err := t.open(c)
	if err != nil {
		return nil, err
	}
	r, err := d.render(d.messages, forPrompt)
	if err != nil {
		return nil, err
	}
	return idsOf(t.tokenizer.Encode(r.text, r.typed...)), nil
}

// Encode returns the tokens of a conversation. For each, turn has the index of the assistant's message that it belongs to, or -1.
// A turn is what the model would have to write: from the end of its header through its end-of-turn token.
func (t *Template) Encode(c Conversation) (ids []int32, turn []int, err error) {
	d, err := t.open(c)
	if err != nil {
		return nil, nil, err
	}
	if err := d.layOut(); err != nil {
		return nil, nil, err
	}
	turns, err := d.turns()
	if err != nil {
		return nil, nil, err
	}
	turn = slices.Repeat([]int{-1}, len(d.tokens))
	for _, u := range turns {
		for i := d.firstToken(u.Start); i < len(d.tokens) && d.tokens[i].Start < u.End && u.Start < u.End; i++ {
			turn[i] = u.message
		}
	}
	return idsOf(d.tokens), turn, nil
}

func idsOf(tokens []tokenizer.Token) []int32 {
	ids := make([]int32, len(tokens))
	for i, t := range tokens {
		ids[i] = t.ID
	}
	return ids
}

// A dialogue is one conversation on its way through a template.
type dialogue struct {
	*Template
	program  program
	renderer *renderer
	messages []jinja.Value
	size     int

	// layOut sets these.
	anchored []jinja.Value // the messages, with an anchor in each that can take one
	whole    rendering
	anchorAt map[int]int // by message
	tokens   []tokenizer.Token
}

func (t *Template) open(c Conversation) (*dialogue, error) {
	if len(c.Messages) == 0 {
		return nil, badinput.Errorf("the conversation has no messages")
	}
	d := &dialogue{Template: t, program: t.plain, renderer: newRenderer(t.variables, t.Now), size: len(c.Tools)}
	for i, raw := range c.Messages {
		m, err := decode(raw, t.guard.protect)
		if err != nil {
			return nil, badinput.Errorf("message %d: %w", i+1, err)
		}
		if !field(m, "role").IsString() {
			return nil, badinput.Errorf(`message %d has no role; write it as {"role": "user", "content": "…"}`, i+1)
		}
		d.messages, d.size = append(d.messages, normalize(m.AsDict())), d.size+len(raw)
	}
	tools := jinja.None()
	if len(c.Tools) > 0 {
		var err error
		if tools, err = decode(c.Tools, t.guard.protect); err != nil || !tools.IsList() && !tools.IsNone() {
			return nil, badinput.Errorf("tools must be a list of JSON schemas")
		}
	}
	if d.renderer.variables["tools"] = tools; tools.IsList() {
		d.program = t.withTools
	}
	return d, nil
}

// normalize drops a message's null keys, and gives its reasoning the names that templates know, as transformers does.
func normalize(m *jinja.Dict) jinja.Value {
	out := jinja.NewDict()
	for _, key := range m.Keys {
		if !m.Data[key].IsNone() {
			out.AsDict().Set(key, m.Data[key])
		}
	}
	for _, name := range []string{"reasoning_content", "thinking", "reasoning"} {
		if reasoning := field(out, name); !reasoning.IsUndefined() {
			if !out.AsDict().Has("thinking") {
				out.AsDict().Set("thinking", reasoning)
			}
			out.AsDict().Set("reasoning_content", reasoning)
			break
		}
	}
	return out
}

type purpose int

const (
	forText   purpose = iota
	forPrompt         // with the generation prompt
	forTurns          // with marks around generation blocks
)

func (d *dialogue) render(messages []jinja.Value, p purpose) (rendering, error) {
	d.renderer.variables["add_generation_prompt"] = jinja.NewBool(p == forPrompt)
	d.renderer.marked = p == forTurns
	text, err := d.renderer.render(d.program.Template, messages, d.size)
	if err != nil {
		return rendering{}, badinput.Errorf("the model's chat template cannot render this conversation: %.300s", show.Printable(unmark(err.Error()).text))
	}
	return unmark(text), nil
}
