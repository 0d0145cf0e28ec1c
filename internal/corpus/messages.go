package corpus

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/show"
)

// This file brings the messages of each dialect into the form that chat templates take.

const (
	user      = "user"
	assistant = "assistant"

	functionCall = "function_call" // ShareGPT's role for an assistant's message that is the JSON of a call
)

// roles is closed, since a template passes over a role that it does not know, and a misspelt one would not be trained.
var roles = map[string]string{
	"system": "system", "developer": "developer",
	user: user, "human": user,
	assistant: assistant, "gpt": assistant, "chatgpt": assistant, "bot": assistant, "model": assistant, functionCall: assistant,
	"tool": "tool", "observation": "tool", "function": "function", "ipython": "ipython",
}

type message struct {
	role   string
	json   json.RawMessage
	counts bool // if it is the assistant's

	onlyCalls bool // it calls tools, and says nothing
}

func newMessage(role, content string) message {
	return message{role: role, json: fields{"role": quote(role), "content": quote(content)}.marshal(), counts: true}
}

func quote(text string) json.RawMessage { return appendString(nil, text) }

func (f fields) marshal() json.RawMessage {
	out := []byte{'{'}
	for _, key := range slices.Sorted(maps.Keys(f)) {
		out = append(appendKey(out, key), f[key]...)
	}
	return append(out, '}')
}

func marshalList(list []json.RawMessage) json.RawMessage {
	out := []byte{'['}
	for _, element := range list {
		out = append(appendComma(out), element...)
	}
	return append(out, ']')
}

// messagesOf reads a column of messages. If it is text, it is one message with a role.
func messagesOf(row fields, column, role string) ([]message, error) {
	if !isChat(row, column) {
		text, err := row.text(column)
		return []message{newMessage(role, text)}, err
	}
	list, err := row.list(column)
	messages := make([]message, len(list))
	for i, raw := range list {
		if messages[i], err = parseMessage(raw); err != nil {
			return nil, fmt.Errorf("message %d of %q: %w", i+1, column, err)
		}
	}
	return messages, err
}

func parseMessage(raw json.RawMessage) (message, error) {
	var m fields
	if kindOf(raw) != object || json.Unmarshal(raw, &m) != nil {
		return message{}, fmt.Errorf(`it is %s; write it as {"role": "user", "content": "…"}`, kindOf(raw))
	}
	for shareGPT, key := range map[string]string{"from": "role", "value": "content"} {
		if value := m.get(shareGPT); value != nil && m.get(key) == nil {
			m[key] = value
			delete(m, shareGPT)
		}
	}
	given, err := m.text("role")
	if err != nil {
		return message{}, err
	}
	role := roles[strings.ToLower(given)]
	if role == "" {
		return message{}, fmt.Errorf("there is no role %.40q; use %s", given, show.Names([]string{"system", user, assistant, "tool"}))
	}
	m["role"] = quote(role)
	if m.get("content") != nil || m.get("tool_calls") == nil {
		content, err := contentOf(m)
		if m["content"] = quote(content); err != nil {
			return message{}, err
		} else if given == functionCall {
			if m["tool_calls"], err = toolCalls(content); err != nil {
				return message{}, err
			}
			m["content"] = quote("")
		}
	}
	weight := string(m.get("weight")) // OpenAI's way to leave a turn out of the loss
	calls, _ := m.list("tool_calls")  // the template judges their form
	silent := m.get("content") == nil || string(m["content"]) == `""`
	return message{role, m.marshal(), weight != "0" && weight != "0.0", len(calls) > 0 && silent}, nil
}

// contentOf joins the parts of a message's content, if it has any.
func contentOf(m fields) (string, error) {
	value := m.get("content")
	if value == nil || kindOf(value) != array {
		return m.text("content")
	}
	var parts []struct {
		Type string
		Text *string
	}
	if json.Unmarshal(value, &parts) != nil {
		return "", fmt.Errorf(`"content" must be a string, or a list of parts such as {"type": "text", "text": "…"}`)
	}
	var text strings.Builder
	for i, part := range parts {
		if part.Text == nil || part.Type != "" && !strings.HasSuffix(part.Type, "text") {
			return "", fmt.Errorf("part %d has the type %.40q, and no text; the model takes only text, so remove it", i+1, part.Type)
		}
		text.WriteString(*part.Text)
	}
	return text.String(), nil
}

// toolCalls takes the JSON of one call, or of a list of them.
func toolCalls(text string) (json.RawMessage, error) {
	var calls []json.RawMessage
	if json.Unmarshal([]byte(text), &calls) != nil && json.Unmarshal([]byte("["+text+"]"), &calls) != nil {
		return nil, fmt.Errorf(`a %s must be JSON, such as {"name": "…", "arguments": {}}`, functionCall)
	}
	for i, call := range calls {
		calls[i] = fmt.Appendf(nil, `{"type":"function","function":%s}`, call)
	}
	return marshalList(calls), nil
}

// toolsOf is nil for an empty list, which a column has for the rows with no tools.
func toolsOf(row fields) (json.RawMessage, error) {
	tools, err := row.list("tools")
	if len(tools) == 0 {
		return nil, err
	}
	return marshalList(tools), nil
}

// historyOf reads the earlier turns of an Alpaca row.
func historyOf(row fields) (messages []message, err error) {
	turns, err := row.list("history")
	for _, turn := range turns {
		var pair []string
		if json.Unmarshal(turn, &pair) != nil || len(pair) != 2 {
			return nil, fmt.Errorf(`"history" must be a list of pairs, such as [["an instruction", "its response"]]`)
		}
		messages = append(messages, newMessage(user, pair[0]), newMessage(assistant, pair[1]))
	}
	return messages, err
}
