// Package tinytext gives the tiny Hugging Face models of testdata a tokenizer, for the tests of text.
// Each ASCII character's id is its code. Its paths suit a package two folders deep.
package tinytext

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

// Template ends each turn with <end>, and a line feed that is no part of it.
const Template = `<s>{% if tools %}tools:{{ tools | tojson }}{{ '\n' }}{% endif %}{% for m in messages %}{{ m.role }}:{{ m.content }}` +
	`{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}`

// Decoder is a Llama of 256 positions, with a chat template unless that is "". It begins a text with <s>.
func Decoder(t testing.TB, template string) string {
	text, start := map[string]any{"Sequence": map[string]any{"id": "A"}}, map[string]any{"SpecialToken": map[string]any{"id": "<s>"}}
	config := map[string]any{"bos_token": "<s>", "eos_token": "</s>"}
	if template != "" {
		config["chat_template"] = template
	}
	return folder(t, "llama", config, map[string]any{
		"type": "TemplateProcessing", "single": []any{start, text}, "pair": []any{start, text, map[string]any{"Sequence": map[string]any{"id": "B"}}},
		"special_tokens": map[string]any{"<s>": map[string]any{"ids": []int{1}}},
	})
}

// Encoder is a BERT of 32 positions, which has the classes LABEL_0 to LABEL_2. It puts a text between <s> and </s>.
func Encoder(t testing.TB) string {
	return folder(t, "bert", map[string]any{}, map[string]any{"type": "BertProcessing", "cls": []any{"<s>", 1}, "sep": []any{"</s>", 2}})
}

func folder(t testing.TB, model string, config, postProcessor map[string]any) string {
	t.Helper()
	vocabulary, added := map[string]int{"é": 128, " y": 129, "ab": 130}, []any{}
	for id, special := range []string{"<unk>", "<s>", "</s>", "<end>"} {
		vocabulary[special], added = id, append(added, map[string]any{"id": id, "content": special, "special": true})
	}
	for id := len(added); id < 128; id++ {
		vocabulary[string(rune(id))] = id
	}
	tokenizer := map[string]any{
		"added_tokens": added, "post_processor": postProcessor, "decoder": map[string]any{"type": "Fuse"},
		"model": map[string]any{"type": "BPE", "vocab": vocabulary, "unk_token": "<unk>", "merges": [][]string{{" ", "y"}, {"a", "b"}}},
	}
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("../../testdata/hub/models/"+model)); err != nil {
		t.Fatal(err)
	}
	for name, content := range map[string]any{"tokenizer.json": tokenizer, "tokenizer_config.json": config} {
		text, _ := json.Marshal(content) // maps of strings and numbers cannot fail
		if err := os.WriteFile(filepath.Join(dir, name), text, 0o666); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}
