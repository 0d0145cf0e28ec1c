package corpus

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dscc-dev/dscc/internal/chat"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// causal encodes the samples of a model that predicts the next token.
type causal struct {
	tokenizer *tokenizer.Tokenizer
	template  func() (*chat.Template, error) // only chats need it
	date      string                         // that the template is told, once it is loaded
	specials  *regexp.Regexp                 // matches their texts; nil if there are none
	columns   []string
	countsAll bool
	limit     int

	// opening is what the tokenizer puts before a text. closing is what it puts after one, and the end-of-text token.
	opening, closing []Token
}

func newCausal(tok *tokenizer.Tokenizer, o Options, limit int) (*causal, error) {
	c := &causal{tokenizer: tok, columns: o.Columns, countsAll: o.TrainOn == All, limit: limit}
	c.template = sync.OnceValues(func() (*chat.Template, error) {
		t, err := chat.Load(o.Model, tok)
		if err == nil && t.TellsTime() { // Midnight, so that the ranks agree, and a resumed run can be told the same.
			c.date = cmp.Or(o.Today, t.Now.Format(time.DateOnly))
			t.Now, err = time.Parse(time.DateOnly, c.date)
		}
		return t, err
	})
	const text = -1
	ids, _ := tok.WithSpecials([]int32{text}, nil)
	at := slices.Index(ids, text)
	if at < 0 {
		return nil, fmt.Errorf("the tokenizer of %s leaves out the text; correct its post-processor", o.Model)
	}
	if _, eos, ok := tok.Special("eos"); ok && ids[len(ids)-1] != eos {
		ids = append(ids, eos)
	}
	for i, id := range ids {
		if i < at {
			c.opening = append(c.opening, Token(id))
		} else if i > at {
			c.closing = append(c.closing, Token(id)|counted)
		}
	}
	if limit < len(c.opening)+2 {
		return nil, fmt.Errorf("%v is %d, which leaves no token to predict; raise it", option.MaxLength, limit)
	}
	var spellings []string
	for id := range int32(tok.Size()) {
		if tok.IsSpecial(id) {
			spellings = append(spellings, regexp.QuoteMeta(tok.Decode([]int32{id}, false)))
		}
	}
	if spellings = slices.DeleteFunc(spellings, func(s string) bool { return s == "" }); len(spellings) > 0 {
		c.specials = regexp.MustCompile(strings.Join(spellings, "|"))
	}
	return c, nil
}

var chatColumns = []string{"messages", "conversations", "conversation"}

// shapes has the columns of each shape but text. A table that joins rows of several has null in all those of the others.
var shapes = []columns{{"messages"}, {"conversations"}, {"conversation"}, {"prompt", "completion"}, {"instruction", "output", "response"}}

func (c *causal) reads() columns {
	if c.columns != nil {
		return slices.Concat(c.columns, columns{"tools", "system"})
	}
	return slices.Concat(chatColumns, columns{"tools", "system", "prompt", "completion", "instruction", "input", "context", "output", "response", "history", "text"})
}

func (c *causal) encode(row fields) (s sample, err error) {
	encode := c.encoderFor(row.withoutNull(shapes))
	if encode == nil {
		encode = c.encoderFor(row) // which says what is null
	}
	if encode == nil {
		return s, fmt.Errorf(`the row has %s, and needs "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "text"; `+
			"name its text with %v, twice for a prompt and its completion", row.names(), option.TextColumn.Taking("COLUMN"))
	}
	if s, err = encode(row); len(s.tokens) > c.limit {
		s.tokens, s.cut = s.tokens[:c.limit], true
	}
	return s, err
}

// encoderFor goes by a row's shape. It is nil if the row has none.
func (c *causal) encoderFor(shape fields) func(fields) (sample, error) {
	names := c.columns
	switch chatColumn := shape.find(chatColumns...); {
	case len(names) > 0:
	case chatColumn != "":
		names = []string{chatColumn}
	case shape.find("prompt") != "" && shape.find("completion") != "":
		names = []string{"prompt", "completion"}
	case shape.find("instruction") != "" && shape.find("output", "response") != "":
		return c.encodeAlpaca
	case shape.find("text") != "":
		names = []string{"text"}
	default:
		return nil
	}
	if len(names) == 2 {
		return func(row fields) (sample, error) { return c.encodePair(row, names[0], names[1]) }
	}
	return func(row fields) (sample, error) { return c.encodeColumn(row, names[0]) }
}

// isChat reports whether a column holds messages.
func isChat(row fields, name string) bool {
	value := row.get(name)
	return value != nil && (kindOf(value) == array || columns(chatColumns).has(name))
}

func (c *causal) encodeColumn(row fields, name string) (sample, error) {
	if isChat(row, name) {
		messages, err := messagesOf(row, name, "")
		if err != nil {
			return sample{}, err
		}
		return c.encodeChat(row, messages)
	}
	text, err := row.text(name)
	if err != nil || strings.TrimSpace(text) == "" {
		return sample{}, err
	}
	return c.encodeText("", text), nil
}

func (c *causal) encodePair(row fields, first, second string) (sample, error) {
	if isChat(row, first) || isChat(row, second) {
		prompt, err := messagesOf(row, first, user)
		if err != nil {
			return sample{}, err
		}
		completion, err := messagesOf(row, second, assistant)
		if err != nil {
			return sample{}, err
		}
		for i := range prompt {
			prompt[i].counts = false
		}
		return c.encodeChat(row, append(prompt, completion...))
	}
	prompt, err := row.text(first)
	if err != nil {
		return sample{}, err
	}
	completion, err := row.text(second)
	return c.encodeText(prompt, completion), err
}

// encodeText tokenizes a prompt with its completion, as one text. A token that has a part of both counts.
func (c *causal) encodeText(prompt, completion string) sample {
	text := prompt + completion
	s := sample{tokens: slices.Clone(c.opening), spelt: c.spelt(text)}
	for _, t := range encodePlain(c.tokenizer, text) {
		s.tokens = append(s.tokens, countedIf(t.ID, t.End > len(prompt)))
	}
	if s.tokens = append(s.tokens, c.closing...); c.countsAll || prompt == "" {
		countAll(s.tokens)
	}
	return s
}

// encodePlain recognises no special token.
func encodePlain(tok *tokenizer.Tokenizer, text string) []tokenizer.Token {
	return tok.Encode(text, tokenizer.Span{End: len(text)})
}

func (c *causal) spelt(text string) string {
	if c.specials == nil {
		return ""
	}
	return strings.Clone(c.specials.FindString(text))
}

func countedIf(id int32, counts bool) Token {
	if counts {
		return Token(id) | counted
	}
	return Token(id)
}

func countAll(tokens []Token) {
	for i := range tokens {
		tokens[i] |= counted
	}
}

// encodeChat takes the tools and any system prompt from the row.
func (c *causal) encodeChat(row fields, messages []message) (s sample, err error) {
	template, err := c.template()
	if err != nil {
		return s, err
	}
	system, err := row.optionalText("system")
	if err != nil || len(messages) == 0 {
		return s, err
	} else if system != "" && messages[0].role != "system" {
		messages = slices.Insert(messages, 0, newMessage("system", system))
	}
	var conversation chat.Conversation
	if conversation.Tools, err = toolsOf(row); err != nil {
		return s, err
	}
	for _, m := range messages {
		if m.onlyCalls && !template.WritesCalls() {
			return s, errors.New("a message has only tool calls, which the model's chat template leaves out; write the calls as its content, or use a model that calls tools")
		}
		conversation.Messages = append(conversation.Messages, m.json)
	}
	ids, turns, err := template.Encode(conversation)
	for i, id := range ids {
		s.tokens = append(s.tokens, countedIf(id, c.countsAll || turns[i] >= 0 && messages[turns[i]].counts))
	}
	return s, err
}

// The prompts that Stanford's Alpaca was trained with.
const (
	alpacaPrompt = "Below is an instruction that describes a task. " +
		"Write a response that appropriately completes the request.\n\n### Instruction:\n%s\n\n### Response:\n"
	alpacaPromptWithInput = "Below is an instruction that describes a task, paired with an input that provides further context. " +
		"Write a response that appropriately completes the request.\n\n### Instruction:\n%s\n\n### Input:\n%s\n\n### Response:\n"
)

func (c *causal) encodeAlpaca(row fields) (sample, error) {
	instruction, err1 := row.text("instruction")
	input, err2 := row.optionalText("input", "context")
	output, err3 := row.text(row.find("output", "response"))
	system, err4 := row.optionalText("system")
	history, err5 := historyOf(row)
	if err := cmp.Or(err1, err2, err3, err4, err5); err != nil {
		return sample{}, err
	}
	prompt, request := fmt.Sprintf(alpacaPrompt, instruction), instruction
	if strings.TrimSpace(input) != "" {
		prompt, request = fmt.Sprintf(alpacaPromptWithInput, instruction, input), instruction+"\n\n"+input
	}
	if _, err := c.template(); !errors.Is(err, chat.ErrNoTemplate) || history != nil {
		return c.encodeChat(row, append(history, newMessage(user, request), newMessage(assistant, output)))
	} else if system != "" {
		prompt = system + "\n\n" + prompt
	}
	return c.encodeText(prompt, output), nil
}
