package chat

import (
	"encoding/json"
	"maps"
	"slices"
	"sort"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// Few templates say where the assistant's turns are, and what they write for a message may depend on those that follow, so the turns cannot be
// found by rendering longer and longer conversations. They are found from anchors instead, which mark where each message's content ends:
//
//	<|im_start|>user\nHello•<|im_end|>\n<|im_start|>assistant\nHi•<|im_end|>\n
//	                        └───────────── lead-in ──────────┘└─── turn ────┘
//
// The lead-in is what follows the previous anchor in a prompt. It is rendered once for each role that precedes a turn, and then only compared.

// A turn is a part of the text that belongs to a message of the assistant's.
type turn struct {
	tokenizer.Span
	message int
}

// layOut renders and tokenizes the whole conversation, and finds its anchors.
func (d *dialogue) layOut() (err error) {
	if d.whole, err = d.render(d.messages, forText); err != nil {
		return err
	}
	d.tokens = d.tokenizer.Encode(d.whole.text, d.whole.typed...)
	d.anchored = slices.Clone(d.messages)
	d.addAnchors(0, len(d.messages))
	d.anchorAt = map[int]int{}
	for _, a := range d.whole.anchors {
		d.anchorAt[a.message] = a.at
	}
	return nil
}

// addAnchors anchors a range of messages, but for those where the template would notice.
func (d *dialogue) addAnchors(from, to int) {
	for i := from; i < to; i++ {
		d.anchored[i] = withAnchor(d.messages[i], i)
	}
	if r, err := d.render(d.anchored, forTurns); err == nil && r.text == d.whole.text {
		d.whole = r
		return
	}
	copy(d.anchored[from:to], d.messages[from:to])
	if middle := (from + to) / 2; middle > from {
		d.addAnchors(from, middle)
		d.addAnchors(middle, to)
	}
}

// withAnchor puts an anchor after the last visible character of a message's text, where trimming leaves it.
func withAnchor(m jinja.Value, index int) jinja.Value {
	key := "content"
	if !m.IsDict() || !m.AsDict().Has(key) {
		key = "text"
	}
	content := field(m, key)
	switch {
	case field(m, "tool_calls").IsTruthy(): // templates ask whether any text comes before the calls
		return m
	case content.IsString():
		text := content.AsString()
		end := len(strings.TrimRightFunc(text, isSpace))
		// Some templates know the result of a tool by how it ends.
		if tag := strings.LastIndex(text[:end], "</"); tag >= 0 && strings.HasSuffix(text[:end], "</tool_response>") {
			end = tag
		}
		content = jinja.NewString(text[:end] + mark(strconv.Itoa(index)) + text[end:])
	case content.IsList() && content.AsList().Len() > 0:
		parts := slices.Clone(content.AsList().Items)
		parts[len(parts)-1] = withAnchor(parts[len(parts)-1], index)
		content = jinja.NewList(parts)
	default:
		return m
	}
	out := jinja.NewDict()
	*out.AsDict() = jinja.Dict{Keys: m.AsDict().Keys, Data: maps.Clone(m.AsDict().Data)}
	out.AsDict().Set(key, content)
	return out
}

func (d *dialogue) role(message int) string { return field(d.messages[message], "role").AsString() }

func (d *dialogue) turns() ([]turn, error) {
	if len(d.whole.blocks) > 0 {
		return d.declaredTurns(), nil
	}
	var turns []turn
	known := map[string]string{}
	for i := range d.messages {
		if d.role(i) != "assistant" {
			continue
		}
		start, err := d.follow(known, i, d.leadIn)
		if err != nil {
			return nil, err
		}
		turns = append(turns, turn{tokenizer.Span{Start: start}, i})
	}
	clear(known)
	for n := range turns {
		u := &turns[n]
		limit := d.nextAnchor(u.message)
		if n+1 < len(turns) {
			limit = min(limit, turns[n+1].Start)
		}
		if end, ok := d.endToken(max(u.Start, d.anchorAt[u.message]), limit); ok {
			u.End = end
			continue
		}
		end, err := d.follow(known, u.message+1, d.closing)
		if err != nil {
			return nil, err
		}
		u.End = min(end, limit)
	}
	return turns, nil
}

// A tail is what a rendering has after the anchor of a message, or all of it if that is -1.
type tail struct {
	message int
	text    string
}

func tailOf(r rendering) tail {
	if len(r.anchors) == 0 {
		return tail{-1, r.text}
	}
	last := r.anchors[len(r.anchors)-1]
	return tail{last.message, r.text[last.at:]}
}

// follow returns how far the whole text agrees with a tail of its first n messages. Known has the tails that were seen after messages of each kind.
func (d *dialogue) follow(known map[string]string, n int, render func(n int) (tail, error)) (int, error) {
	at, anchored := d.anchorAt[n-1]
	var kind string
	if anchored {
		kind = d.kind(n - 1)
		if text, ok := known[kind]; ok && strings.HasPrefix(d.whole.text[at:], text) {
			return at + len(text), nil
		}
	}
	t, err := render(n)
	if err != nil {
		return 0, err
	}
	at = d.anchorAt[t.message]
	agreed := 0
	for agreed < len(t.text) && at+agreed < len(d.whole.text) && t.text[agreed] == d.whole.text[at+agreed] {
		agreed++
	}
	if anchored && t.message == n-1 {
		known[kind] = t.text
	}
	return at + agreed, nil
}

// kind has what decides the text after a message's anchor: its role, its other keys, and the end of its content.
func (d *dialogue) kind(message int) string {
	kind := d.role(message) + strings.Join(d.messages[message].AsDict().Keys, ",")
	if content := field(d.anchored[message], "content"); content.IsString() {
		kind += content.AsString()[strings.LastIndex(content.AsString(), string(markEnd)):]
	}
	return kind
}

// leadIn renders what precedes the assistant's reply to the first n messages.
func (d *dialogue) leadIn(n int) (tail, error) {
	reply := jinja.NewDict()
	reply.AsDict().Set("role", jinja.NewString("assistant"))
	reply.AsDict().Set("content", jinja.NewString(mark(strconv.Itoa(n))+"x"))
	r, err := d.render(append(d.anchored[:n:n], reply), forText)
	if err != nil {
		return tail{}, err
	}
	at := slices.IndexFunc(r.anchors, func(a anchor) bool { return a.message == n })
	if at < 0 {
		return tail{}, badinput.Errorf("the model's chat template leaves out what the assistant says in message %d", n+1)
	}
	header := tailOf(rendering{text: r.text[:r.anchors[at].at], anchors: r.anchors[:at]})
	// What a template puts between the generation prompt and the content, such as an empty block of reasoning, is the model's to write.
	if d.program.prompts {
		if r, err := d.render(d.anchored[:n], forPrompt); err == nil {
			if prompt := tailOf(r); prompt.message == header.message && prompt.text != "" && strings.HasPrefix(header.text, prompt.text) {
				return prompt, nil
			}
		}
	}
	header.text = strings.TrimRight(header.text, " ")
	return header, nil
}

// closing renders what ends the last of n messages, for a template that writes no end token there.
func (d *dialogue) closing(n int) (tail, error) {
	r, err := d.render(d.anchored[:n], forText)
	t := tailOf(r)
	if visible := strings.TrimRightFunc(t.text, isSpace); visible != "" {
		t.text = visible
	}
	return t, err
}

// nextAnchor returns the first anchor of a message after the given one, or else the end of the text.
func (d *dialogue) nextAnchor(message int) int {
	for i := message + 1; i < len(d.messages); i++ {
		if at, ok := d.anchorAt[i]; ok {
			return at
		}
	}
	return len(d.whole.text)
}

// firstToken returns the index of the first token that reaches past a position. A special one may have swallowed white space from there, and is passed over.
func (d *dialogue) firstToken(at int) int {
	i := sort.Search(len(d.tokens), func(i int) bool { return d.tokens[i].Start >= at || d.tokens[i].End > at })
	if i < len(d.tokens) && d.tokens[i].Start < at && d.tokenizer.IsSpecial(d.tokens[i].ID) && strings.TrimSpace(d.whole.text[at:d.tokens[i].End]) == "" {
		i++
	}
	return i
}

// endToken returns where the first end token in a range of the text ends.
func (d *dialogue) endToken(from, to int) (end int, ok bool) {
	for _, t := range d.tokens[d.firstToken(from):] {
		if t.Start >= to {
			break
		}
		if slices.Contains(d.ends, t.ID) {
			return t.End, true
		}
	}
	return 0, false
}

// declaredTurns returns the template's generation blocks. A model that is not trained on an end token never stops, so one that follows a block is added.
func (d *dialogue) declaredTurns() (turns []turn) {
	passed, message := 0, 0
	for _, b := range d.whole.blocks {
		for ; passed < len(d.whole.anchors) && d.whole.anchors[passed].at <= b.End; passed++ {
			message = max(message, d.whole.anchors[passed].message)
		}
		for message < len(d.messages) && d.role(message) != "assistant" {
			message++
		}
		if message >= len(d.messages) {
			break
		}
		next := len(d.whole.text) - len(strings.TrimLeftFunc(d.whole.text[b.End:], isSpace))
		end, ended := d.endToken(b.Start, next+1)
		b.End = max(b.End, end)
		if turns = append(turns, turn{b, message}); ended && message+1 < len(d.messages) {
			message++
		}
	}
	return turns
}

// endOfTurn returns the first special token that the template writes after the assistant's words.
func (t *Template) endOfTurn() (id int32, ok bool) {
	d, err := t.open(Conversation{Messages: []json.RawMessage{Message("user", "a"), Message("assistant", "b")}})
	if err != nil || d.layOut() != nil {
		return 0, false
	}
	if at, ok := d.anchorAt[1]; ok {
		for _, token := range d.tokens[d.firstToken(at):] {
			if t.tokenizer.IsSpecial(token.ID) {
				return token.ID, true
			}
		}
	}
	return 0, false
}
