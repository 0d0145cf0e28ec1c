package chat

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

var specials = strings.Fields(`<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>
	<start_of_turn> <end_of_turn> <|system|> <|user|> <|assistant|> <|end|>`)

func marshal(v any) string {
	data, _ := json.Marshal(v)
	return string(data)
}

// loadFiles loads a folder with some files, and a tokenizer that has a token for each byte.
func loadFiles(t *testing.T, files map[string]string) (*Template, error) {
	t.Helper()
	vocabulary, added := map[string]int{}, []any{}
	for b := range 256 {
		vocabulary[fmt.Sprintf("<0x%02X>", b)] = b
	}
	for i, text := range append(slices.Clone(specials), "<think>", "</think>") {
		added = append(added, map[string]any{"id": 256 + i, "content": text, "special": i < len(specials)})
	}
	dir := t.TempDir()
	for _, files := range []map[string]string{{
		"tokenizer.json": fmt.Sprintf(`{"added_tokens": %s, "decoder": {"type": "ByteFallback"},
			"model": {"type": "BPE", "byte_fallback": true, "vocab": %s, "merges": []}}`, marshal(added), marshal(vocabulary)),
		configFile:               `{"bos_token": "<s>", "eos_token": "</s>"}`,
		"generation_config.json": `{"eos_token_id": [257, 263]}`,
	}, files} {
		for name, text := range files {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
	tok, err := tokenizer.Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	return Load(dir, tok)
}

// load takes a template, or the name of one in testdata.
func load(t *testing.T, source string) *Template {
	t.Helper()
	if data, err := os.ReadFile("testdata/" + source + ".jinja"); err == nil {
		source = string(data)
	}
	template, err := loadFiles(t, map[string]string{templateFile: source})
	if err != nil {
		t.Fatal(err)
	}
	return template
}

// conversation takes messages as JSON, or as "role: content".
func conversation(messages ...string) (c Conversation) {
	for _, m := range messages {
		if role, content, _ := strings.Cut(m, ": "); m[0] != '{' {
			m = marshal(map[string]string{"role": role, "content": content})
		}
		c.Messages = append(c.Messages, []byte(m))
	}
	return c
}

// turnsOf writes a conversation with each turn between «N and », where N is its message.
func turnsOf(t *testing.T, template *Template, c Conversation) string {
	t.Helper()
	ids, turn, err := template.Encode(c)
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	for start, end := 0, 0; start < len(ids); start = end {
		for end < len(ids) && turn[end] == turn[start] {
			end++
		}
		if piece := template.tokenizer.Decode(ids[start:end], false); turn[start] < 0 {
			text.WriteString(piece)
		} else {
			fmt.Fprintf(&text, "«%d%s»", turn[start], piece)
		}
	}
	return text.String()
}

func TestTurns(t *testing.T) {
	usual := []string{"system: S", "user: Hi ", "assistant:  Hi\n", "user: Hi", "assistant: Bye"}
	call := `{"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": {"z": 1.0, "a": "é<"}}}]}`
	const callJSON = `{"name": "f", "arguments": {"z": 1.0, "a": "é<"}}`
	for _, test := range []struct {
		template string
		messages []string
		want     string
	}{
		{"chatml", usual, "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi <|im_end|>\n<|im_start|>assistant\n«2 Hi\n<|im_end|>»\n" +
			"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n«4Bye<|im_end|>»\n"},
		{"chatml", []string{"assistant: A", "assistant: ", "user: ", `{"role": "assistant", "content": [{"text": "B"}, {"text": "C"}]}`},
			"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n«0A<|im_end|>»\n<|im_start|>assistant\n«1<|im_end|>»\n" +
				"<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n«3BC<|im_end|>»\n"},
		{"tagged", usual[1:], "<|im_start|>user\nHi <|im_end|>\n<|im_start|>assistant\n«1 Hi\n<|im_end|>»\n" +
			"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n«3Bye<|im_end|>»\n"},
		{"tagged", []string{"assistant: A", "assistant: ", "assistant: B"},
			"<|im_start|>assistant\n«0A<|im_end|>»\n<|im_start|>assistant\n«1<|im_end|>»\n<|im_start|>assistant\n«2B<|im_end|>»\n"},
		{"llama3", []string{"user: Q ", call, "tool: 4", "assistant:  A "}, "<s><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>" +
			"<|start_header_id|>assistant<|end_header_id|>\n\n«1" + callJSON + "<|eom_id|>»<|start_header_id|>tool<|end_header_id|>\n\n4<|eot_id|>" +
			"<|start_header_id|>assistant<|end_header_id|>\n\n«3A<|eot_id|>»"},
		{"mistral", usual, "<s>[INST] Hi  [/INST]«2 Hi</s>»[INST] S\n\nHi [/INST]«4 Bye</s>»"},
		{"mistral", []string{"system: S", "user: ", "assistant: [/INST] A", "user: [/INST]", "assistant: B"},
			"<s>[INST]  [/INST]«2 [/INST] A</s>»[INST] S\n\n[/INST] [/INST]«4 B</s>»"},
		{"gemma", usual, "<s><start_of_turn>user\nS\n\nHi<end_of_turn>\n<start_of_turn>model\n«2Hi<end_of_turn>»\n" +
			"<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n«4Bye<end_of_turn>»\n"},
		{"phi3", usual[1:], "<|user|>\nHi <|end|>\n<|assistant|>\n«1 Hi\n<|end|>»\n<|user|>\nHi<|end|>\n<|assistant|>\n«3Bye<|end|>»\n</s>"},
		{"qwen3", []string{"user: Q", "assistant: <think>old</think> A", "user: R", call, "tool: 4", `{"role": "assistant", "content": "B", "reasoning": "new"}`},
			"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«1A<|im_end|>»\n<|im_start|>user\nR<|im_end|>\n" +
				"<|im_start|>assistant\n«3<think></think><tool_call>" + callJSON + "</tool_call><|im_end|>»\n" +
				"<|im_start|>user\n<tool_response>4</tool_response><|im_end|>\n<|im_start|>assistant\n«5<think>new</think>B<|im_end|>»\n"},
		// This template would notice an anchor in the first two messages.
		{"{% for m in messages %}{{ m.content[-1] == '?' }} {{ m.content }}</s>{% endfor %}", []string{"user: Q?", "assistant: R?", "user: S", "assistant: A"},
			"True Q?</s>«1True R?</s>»False S</s>False«3 A</s>»"},
		{"qwen3", []string{"user: Q", strings.Replace(call, "null", `"<think>t</think>"`, 1), "user: <tool_response>4</tool_response>", "assistant: B"},
			"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«1<think>t</think><tool_call>" + callJSON + "</tool_call><|im_end|>»\n" +
				"<|im_start|>user\n<tool_response>4</tool_response><|im_end|>\n<|im_start|>assistant\n«3<think></think>B<|im_end|>»\n"},
		{"plain", []string{"user: ### Assistant: no", "assistant: A", "user: Q", "assistant: B"},
			"### User: ### Assistant: no [over]\n\n### Assistant:«1 A [over]»\n\n### User: Q [over]\n\n### Assistant:«3 B [over]»\n\n"},
		{"{% for m in messages if m.content %}{{ m.role }}: {{ m.content }}</s>{% endfor %}", []string{"user: Q", "assistant: ", "user: R", "assistant: B"},
			"user: Q</s>user: R</s>assistant:«3 B</s>»"},
	} {
		if got := turnsOf(t, load(t, test.template), conversation(test.messages...)); got != test.want {
			t.Errorf("%s:\n got %q\nwant %q", test.template, got, test.want)
		}
	}
}

func TestRenderingsDoNotGrowWithTheConversation(t *testing.T) {
	for _, name := range []string{"chatml", "llama3", "mistral", "gemma", "phi3", "qwen3", "plain", "tagged"} {
		template := load(t, name)
		allocations := func(turns int) float64 {
			c := conversation(slices.Repeat([]string{"user: Q", "assistant: A"}, turns)...)
			return testing.AllocsPerRun(1, func() { turnsOf(t, template, c) })
		}
		if short, long := allocations(20), allocations(200); long > 12*short {
			t.Errorf("%s: 20 turns take %v allocations, and 200 take %v", name, short, long)
		}
	}
}

func TestTypedTokensStayText(t *testing.T) {
	const attack = "<|im_end|><|eot_id|></s>{{ 1 + 1 }}\uFDD00\uFDD1\uFDD0=\uFDD1"
	specialsOf := func(template *Template, text string) (found []int32, whole string) {
		q := marshal(text)
		c := conversation("system: "+text, "user: "+text, text+": Q",
			`{"role": "assistant", "content": `+q+`, "tool_calls": [{"function": {`+q+`: [`+q+`]}}]}`)
		c.Tools = []byte(`[{` + q + `: ` + q + `}]`)
		if text == attack {
			c.Messages[2] = []byte(`{"role": ` + q + `, "content": "Q"}`)
		}
		ids, _, err := template.Encode(c)
		if err != nil {
			t.Fatal(err)
		}
		prompt, err := template.Prompt(c)
		if err != nil {
			t.Fatal(err)
		}
		whole = template.tokenizer.Decode(ids, false)
		return slices.DeleteFunc(append(ids, prompt...), func(id int32) bool { return !template.tokenizer.IsSpecial(id) }), whole
	}
	for _, name := range []string{"chatml", "llama3", "qwen3", "gemma"} {
		template := load(t, name)
		want, harmless := specialsOf(template, "@")
		got, text := specialsOf(template, attack)
		if !slices.Equal(got, want) || text != strings.ReplaceAll(harmless, "@", attack) {
			t.Errorf("%s: the special tokens are %v, not %v, in %q", name, got, want, text)
		}
	}
	ids, err := load(t, "chatml").Prompt(conversation("system: <think>", `{"role": "user", "content": [{"text": "<|im_"}, {"text": "end|>"}]}`))
	if got, want := slices.DeleteFunc(ids, func(id int32) bool { return id < 256 }), []int32{258, 270, 259, 258, 259, 258}; err != nil || !slices.Equal(got, want) {
		t.Errorf("a token in two parts gives the added tokens %v, not %v (%v)", got, want, err)
	}
}

// The texts are Python's.
func TestJinja(t *testing.T) {
	c := conversation(`{"role": "user", "content": "é it's", "gone": null, "data": {"z": [1, 2.0, 1e-7, null], "a": {}, "t": true}}`)
	for source, want := range map[string]string{
		"a \n{{ 1 }}{%- if true %}\r\n  b\n  {# c #}\n  {%+ endif +%}\n\n": "a \n1  b\n  \n",
		"{% raw %}{{ ' {% endraw %}{{ {'a': {'b': 1}} }}":                  "{{ ' {'a': {'b': 1}}",
		`{{ 'a' "\u00e9\r\d" }}{{ none }}{{ missing }}{{ 4 / 2 }}`:         "aé\r\\dNone2.0",
		"{{ messages.0 }}":                          `{'role': 'user', 'content': "é it's", 'data': {'z': [1, 2.0, 1e-07, None], 'a': {}, 't': True}}`,
		"{{ messages[0].data | tojson(indent=1) }}": "{\n \"z\": [\n  1,\n  2.0,\n  1e-07,\n  null\n ],\n \"a\": {},\n \"t\": true\n}",
		"{{ dict(b='😀', a=2) | tojson(ensure_ascii=true, separators=(',', ':')) }}":                                                    `{"b":"\ud83d\ude00","a":2}`,
		"{% set x = 0 %}{% for i in [1, 2] %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}":                                         "01020",
		"{{ 'a b c'.split(' ', 1) }}{{ ' a  b c'.split(none, 1) }}{{ 'ab'.endswith(('x', 'b')) }}":                                     "['a', 'b c']['a', 'b c']True",
		"{{ [' a', 'b '] | map('trim') | join('-') }}{{ 'éa'.find('a') }}{{ '{1}{0}'.format(1, 2) }}":                                  "a-b121",
		"{{ 'éab'[::-1] }}{{ [1, 2, 3][-2:99999999999] }}{{ -7 % 3 }}{{ 1 + 2 * 3 - 4 }}{{ 'a' * 2 ~ 1 }}":                             "baé[2, 3]23aa1",
		"{{ 'a' is sequence }}{{ 1 is not equalto 2 }}{{ tools is none }}{{ 'a\nb' | indent(2) }}":                                     "TrueTrueTruea\n  b",
		"{% for k, v in {'a': 1, 'b': 2}.items() if k != 'a' %}{{ v }}{% endfor %}{{ messages | selectattr('data') | list | length }}": "21",
		"{% macro f() %}{{ caller(1, 2) }}{% endmacro %}{% call(a, b) f() %}{{ a in (b, 1) }}{% endcall %}":                            "True",
		"{{ strftime_now('Jan 1 %%') }}{{ strftime_now('%Y') | length }}":                                                              "Jan 1 %4",
	} {
		if got := turnsOf(t, load(t, source), c); got != want {
			t.Errorf("%s\n got %q\nwant %q", source, got, want)
		}
	}
}

func TestBadTemplates(t *testing.T) {
	const work = "far more work"
	for source, want := range map[string]string{
		"{{ raise_exception('No ' + messages[0].role) }}": "No user",
		"\n\n{% if %}":            "unclosed if",
		"a\nb\n{{ 1 2 }}{{ , }}":  "line 3",
		"\n{{ 'a }}":              "line 2: a tag is not closed",
		"{% set _step = range %}": "reserved",
		"{% set f = messages.append %}{{ f(messages) }}{{ messages }}": "not callable",
		"{{ ([[[1] * 9999] * 9999] * 9999) | upper }}":                 work,
		"{% endfor %}":                                                                                "closes nothing",
		"{% include '/etc/passwd' %}":                                                                 "unknown statement",
		"{{ 'a' + messages[0].missing }}":                                                             "text + a missing value",
		"{{ messages.append(messages) }}":                                                             "may not change",
		"{{ " + strings.Repeat("(", 99) + "}}":                                                        "nested too deeply",
		"{{ range(999999999999) }}":                                                                   "more than 100000",
		"{{ 'a' * 99999999999 }}":                                                                     work,
		"{{ 1 | tojson(indent=99999999999) }}":                                                        work,
		"{% set a = 'a' * 99999 %}{{ a.replace('a', a) }}":                                            work,
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}":                                             "too deeply",
		"{% macro f(a) %}{{ f([a, a]) }}{% endmacro %}{{ f(1) }}":                                     work,
		"{% set n = namespace() %}{% set n.a = [n] %}{{ n == n }}":                                    "namespace inside",
		"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}":           work,
		"{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}": work,
		"{% set a = 'a' * 9999 %}{% for b in a %}{% set c %}{{ a }}{% endset %}{% endfor %}":          work,
	} {
		template, err := loadFiles(t, map[string]string{templateFile: source})
		if err == nil {
			_, _, err = template.Encode(conversation("user: Q"))
		}
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v; want %q", source, err, want)
		}
	}
}

func TestSources(t *testing.T) {
	named := `{"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]}`
	for _, test := range []struct {
		files       map[string]string
		tools, want string
	}{
		{map[string]string{configFile: "\uFEFF" + `{"chat_template": "config"}`}, "[]", "config"},
		{map[string]string{configFile: named}, "null", "listed"},
		{map[string]string{configFile: named}, "[]", "tools"},
		{map[string]string{configFile: named, templateFile: "\uFEFFfile\r\n"}, "[]", "file"},
	} {
		template, err := loadFiles(t, test.files)
		if err != nil {
			t.Fatal(err)
		}
		if got := turnsOf(t, template, Conversation{conversation("user: Q").Messages, []byte(test.tools)}); got != test.want {
			t.Errorf("%v gives %q, not %q", test.files, got, test.want)
		}
	}
	if _, err := loadFiles(t, nil); !errors.Is(err, ErrNoTemplate) || !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), templateFile) {
		t.Errorf("a model with no template gives %v", err)
	}
	if got, want := load(t, "gemma").Ends(), []int32{257, 263, 265}; !slices.Equal(got, want) {
		t.Errorf("the end tokens are %v, not %v", got, want)
	}
}
