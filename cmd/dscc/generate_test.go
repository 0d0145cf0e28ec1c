package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// withTokenizer copies a tiny model, and gives it a letter for each token.
func withTokenizer(t *testing.T, name string) (model string) {
	model = t.TempDir()
	check(t, os.CopyFS(model, os.DirFS(testdata+"hub/models/"+name)))
	var vocabulary []string
	for b := range 256 {
		vocabulary = append(vocabulary, fmt.Sprintf("%q: %d", string(rune('А'+b)), b))
	}
	tokenizer := `{"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "merges": [], "vocab": {` + strings.Join(vocabulary, ",") + `}}}`
	check(t, os.WriteFile(filepath.Join(model, "tokenizer.json"), []byte(tokenizer), 0o644))
	return model
}

// The prompt is one graph, which gives the first token, and each later token is one more.
func TestGenerateOnTheStandInDriver(t *testing.T) {
	if *standIn == "" {
		t.Skip(".ci/checks/cuda runs this")
	}
	for name, frozen := range map[string]string{"llama": "nf4", "mixtral": "bf16"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			args := words("generate", withTokenizer(t, name), "--prompt", "ЖДИ", "--max-new-tokens", "6", "--json",
				"--temperature", "1", "--set", "dscc.frozen_dtype="+frozen, "--device")
			through := strings.Fields(*standIn)
			onGPU := exec.CommandContext(t.Context(), through[0], words(through[1:], args, "cuda")...)
			if got, want := expect(t, onGPU, exitOK, " 6 graph launches"), expect(t, command(t, args, "cpu"), exitOK); got != want {
				t.Errorf("the GPU gives %s, and the CPU %s", got, want)
			}
		})
	}
}

func TestGenerate(t *testing.T) {
	model := withTokenizer(t, "llama")
	write := func(name, text string) { check(t, os.WriteFile(filepath.Join(model, name), []byte(text), 0o644)) }
	base := []string{"generate", model, "--max-new-tokens", "12", "--prompt"}
	generate := func(args ...any) (result struct {
		Tokens []int
		Text   string
		Ended  bool
	}) {
		check(t, json.Unmarshal([]byte(expect(t, command(t, base, words(args...), "--json"), exitOK)), &result))
		return result
	}

	greedy := generate("ЖДИ")
	if streamed := expect(t, command(t, base, "ЖДИ"), exitOK, "12 tokens", "cut short"); len(greedy.Tokens) != 12 || streamed != greedy.Text+"\n" {
		t.Errorf("it streams %q, and its JSON is %+v", streamed, greedy)
	}
	sample := func(seed string) string { return generate("ЖДИ", "--temperature", "1", "--seed", seed).Text }
	if first := sample("1"); first != sample("1") || first == sample("2") {
		t.Error("the text does not follow from the seed")
	}

	adapter, merged := testdata+"hub/adapters/llama", filepath.Join(t.TempDir(), "merged")
	expect(t, command(t, "export", model, "--adapter", adapter, "-o", merged), exitOK)
	if got, want := generate("ЖДИ", "--adapter", adapter), generate("ЖДИ", "--weights", merged); got.Text != want.Text || got.Text == greedy.Text {
		t.Errorf("the adapter gives %q, its merged weights %q, and the model %q", got.Text, want.Text, greedy.Text)
	}

	expect(t, command(t, "generate", adapter, "--prompt", "Д"), exitBadInput, "add --adapter")
	expect(t, command(t, base, "Д", "--chat"), exitBadInput, "no chat template", "Without --chat")
	write("chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}{{ 'И' if add_generation_prompt }}")
	write("generation_config.json", fmt.Sprintf(`{"eos_token_id": [%d]}`, greedy.Tokens[3]))
	end := slices.Index(greedy.Tokens, greedy.Tokens[3])
	if got := generate("Д", "--system", "Ж"); !got.Ended || !slices.Equal(got.Tokens, greedy.Tokens[:end+1]) || got.Text != string([]rune(greedy.Text)[:end]) {
		t.Errorf("a chat with the same tokens and an end token gives %+v, after %+v", got, greedy)
	}
	expect(t, command(t, base, strings.Repeat("Ж", 250)), exitBadInput, "--max-new-tokens 6")
	expect(t, command(t, base, "Ж", "--top-k", "many"), exitBadInput, "--top-k")
}
