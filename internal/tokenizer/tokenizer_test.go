package tokenizer

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// scripts/oracle/token_ids.py compares whole tokenizers with the tokenizers library. These tests need no Python.

func folder(t *testing.T, namesAndTexts ...string) string {
	dir := t.TempDir()
	for file := range slices.Chunk(namesAndTexts, 2) {
		if err := os.WriteFile(filepath.Join(dir, file[0]), []byte(file[1]), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func load(t *testing.T, spec string, otherFiles ...string) *Tokenizer {
	t.Helper()
	tokenizer, err := Load(folder(t, append(otherFiles, "tokenizer.json", spec)...))
	if err != nil {
		t.Fatal(err)
	}
	return tokenizer
}

func toJSON(v any) string {
	data, _ := json.Marshal(v)
	return string(data)
}

func vocab(tokens ...string) string {
	ids := map[string]int{}
	for _, token := range tokens {
		if _, ok := ids[token]; !ok {
			ids[token] = len(ids)
		}
	}
	return toJSON(ids)
}

// bpeFields has a vocabulary of some tokens and of what the merges make.
func bpeFields(tokens []string, merges ...string) string {
	tokens = slices.Clone(tokens)
	for _, merge := range merges {
		tokens = append(tokens, strings.ReplaceAll(merge, " ", ""))
	}
	return fmt.Sprintf(`"vocab": %s, "merges": %s`, vocab(tokens...), toJSON(merges))
}

func fallbackTokens(others string) []string {
	tokens := strings.Fields(others)
	for b := range 256 {
		tokens = append(tokens, fmt.Sprintf("<0x%02X>", b))
	}
	return tokens
}

var (
	gpt2Style = `{"added_tokens": [{"content": "<|end|>", "special": true}, {"content": "<think>"}],
		"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}, "decoder": {"type": "ByteLevel"},
		"model": {` + bpeFields(byteLetters[:], "l l", "h e", "Ġ he", "e l", "ll o", "Ġhe llo", "a a", "aa aa") + `}}`

	llamaStyle = `{"added_tokens": [{"content": "<s>", "special": true}],
		"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
		"decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
			{"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1}]},
		"post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}},
			"single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
			"pair": [{"Sequence": {"id": "B", "type_id": 1}}, {"SpecialToken": {"id": "<s>", "type_id": 1}}, {"Sequence": {"id": "A"}}]},
		"model": {"type": "BPE", "byte_fallback": true, ` + bpeFields(fallbackTokens("<unk> <s> ▁ a b < s >"), "▁ a", "▁a b", "< s", "<s >") + `}}`

	bertStyle = `{"normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
		"pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
		"model": {"unk_token": "[UNK]", "max_input_chars_per_word": 8, "vocab": ` + vocab(strings.Fields("[UNK] [CLS] [SEP] caf cafe Café ##e ##s a ##a , 你")...) + `}}`

	unigramStyle = `{"added_tokens": [{"content": "</s>", "special": true}], "normalizer": {"type": "NFKC"},
		"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}, "decoder": {"type": "Metaspace", "replacement": "▁"},
		"model": {"unk_id": 0, "vocab": [["<unk>", 0], ["</s>", 0], ["▁", -1], ["▁ab", -3], ["c", -9], ["▁a", -3], ["bc", -3], ["a", -5], ["</", -4], ["s>", -4], ["fi", -2]]}}`
)

// spell writes each token, a colon, and the text that it stands for.
func spell(tokenizer *Tokenizer, text string, plain ...Span) string {
	var parts []string
	for _, token := range tokenizer.Encode(text, plain...) {
		parts = append(parts, tokenizer.texts[token.ID]+":"+text[token.Start:token.End])
	}
	return strings.Join(parts, "|")
}

func ids(tokens []Token) (ids []int32) {
	for _, token := range tokens {
		ids = append(ids, token.ID)
	}
	return ids
}

func TestEncodeAndDecode(t *testing.T) {
	letters := strings.Fields("<unk> a b c")
	for _, c := range []struct{ name, spec, text, tokens, decoded string }{
		{"the earliest merge wins", gpt2Style, "hello hello", "he:he|llo:llo|Ġhello: hello", "hello hello"},
		{"the leftmost merge wins", gpt2Style, "aaaaaaa", "aaaa:aaaa|aa:aa|a:a", "aaaaaaa"},
		{"the last space joins the word", gpt2Style, "  he\n", "Ġ: |Ġhe: he|Ċ:\n", "  he\n"},
		{"bytes", gpt2Style, "é\xff", "Ã:\xc3|©:\xa9|ÿ:\xff", "é\ufffd"},
		{"a byte order mark", "\ufeff" + gpt2Style, "he<|end|>he", "he:he|<|end|>:<|end|>|he:he", "he<|end|>he"},
		{"byte fallback", llamaStyle, "ab é<s>b", "▁ab:ab|▁: |<0xC3>:é|<0xA9>:é|<s>:<s>|▁:|b:b", "ab é<s> b"},
		{"word pieces", bertStyle, "CAFÉs,\u200b你 ax aaaaaaaaa", "cafe:CAFÉ|##s:s|,:,|你:你|[UNK]:ax|[UNK]:aaaaaaaaa", "cafes, 你 [UNK] [UNK]"},
		{"the best path is not the greedy one", unigramStyle, "abc ﬁxyz", "▁a:a|bc:bc|▁: |fi:ﬁ|<unk>:xyz", "abc fi<unk>"},
		{"an unknown character is dropped", `{"model": {` + bpeFields(letters, "a b") + `}}`, "xaxbc", "ab:axb|c:c", "ab c"},
		{"unknown characters", `{"model": {"unk_token": "<unk>", ` + bpeFields(letters, "a b") + `}}`, "xya", "<unk>:x|<unk>:y|a:a", "<unk> <unk> a"},
		{"fuse_unk", `{"model": {"unk_token": "<unk>", "fuse_unk": true, ` + bpeFields(letters, "a b") + `}}`, "xya", "<unk>:xy|a:a", "<unk> a"},
		{"merges as pairs", `{"model": {"vocab": ` + vocab("a", " ", "a ") + `, "merges": [["a", " "]]}}`, "a a", "a :a |a:a", "a  a"},
		{"ignore_merges", `{"model": {"ignore_merges": true, ` + bpeFields(append(letters, "abc"), "a b") + `}}`, "abc", "abc:abc", "abc"},
		{"added tokens", `{"normalizer": {"type": "Lowercase"}, "model": {` + bpeFields(strings.Split("a x _", ""), "a a") + `}, "added_tokens": [
			{"content": "L", "lstrip": true}, {"content": "R", "rstrip": true}, {"content": "RR"}, {"content": "X", "single_word": true},
			{"content": "No", "normalized": true}]}`, "a  LR \tRR X aX NO", "a:a|L:  L|R:R \t|RR:RR| : |X:X| : |a:a|x:X| : |no:NO", "a L R RR   X   a x   no"},
	} {
		t.Run(c.name, func(t *testing.T) {
			tokenizer := load(t, c.spec)
			if got := spell(tokenizer, c.text); got != c.tokens {
				t.Errorf("encoded as %q, want %q", got, c.tokens)
			}
			if got := tokenizer.Decode(ids(tokenizer.Encode(c.text)), false); got != c.decoded {
				t.Errorf("decoded as %q, want %q", got, c.decoded)
			}
		})
	}
}

func TestPreTokenizers(t *testing.T) {
	split := func(behavior string) string {
		return `{"type": "Split", "pattern": {"String": "-"}, "behavior": "` + behavior + `"}`
	}
	const llama3 = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	for _, c := range [][3]string{
		{split("Removed"), "-a--b-", "a|b"},
		{split("Isolated"), "-a--b-", "-|a|-|-|b|-"},
		{split("MergedWithPrevious"), "-a--b-", "-|a-|-|b-"},
		{split("MergedWithNext"), "-a--b-", "-a|-|-b|-"},
		{split("Contiguous"), "-a--b-", "-|a|--|b|-"},
		{`{"type": "Split", "pattern": {"Regex": "\\d+"}, "behavior": "Removed", "invert": true}`, "é12 3", "12|3"},
		{`{"type": "Split", "pattern": {"Regex": ` + toJSON(llama3) + `}}`, "IT'S 12345!\n\n  é", "IT|'S| |123|45|!\n\n| | é"},
		{`{"type": "Whitespace"}`, "a_1 +=b", "a_1|+=|b"},
		{`{"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}]}`, "a12", "Ġa|Ġ1|Ġ2"},
		{`{"type": "Sequence", "pretokenizers": [{"type": "Digits"}, {"type": "Metaspace", "replacement": "_", "prepend_scheme": "first"}]}`, "a b12", "_a|_b|12"},
	} {
		var words []string
		load(t, `{"model": {"merges": [], "vocab": {"a": 0}}, "pre_tokenizer": `+c[0]+`}`).preTokenizer(piece{text: c[1]}, func(p piece) { words = append(words, p.text) })
		if got := strings.Join(words, "|"); got != c[2] {
			t.Errorf("%s gives %q, want %q", c[0], got, c[2])
		}
	}
}

func TestNormalFormsAddNoJoiner(t *testing.T) {
	above := strings.Repeat("\u0301", 40)
	for form, want := range map[norm.Form]string{norm.NFD: "e\u0323" + above, norm.NFC: "\u1eb9" + above} {
		if got := normalForm(form)(piece{text: "é" + above[2:] + "\u0323"}).text; got != want {
			t.Errorf("got %+q, want %+q", got, want)
		}
	}
}

func TestPrecompiled(t *testing.T) {
	// The root's children are at 256, and a node's own at the offset in its bits from 10 up.
	units := make([]uint32, 1024)
	units[0] = 256 << 10
	units[256^'x'] = 'x' | 1<<8 | (256^'x'^512)<<10
	units[512] = 1<<31 | 2
	data, _ := binary.Append(binary.LittleEndian.AppendUint32(nil, 4096), binary.LittleEndian, units)
	normalize, err := precompiled(append(data, "-\x00yz\x00"...))
	if err != nil {
		t.Fatal(err)
	}
	// A grapheme of under six bytes is replaced whole.
	if got, want := normalize(piece{text: "axé x\u0301 x\u0301\u0301\u0301"}).text, "ayzé yz yz\u0301\u0301\u0301"; got != want {
		t.Errorf("got %+q, want %+q", got, want)
	}
}

func TestSpecialTokensInPlainSpansStayText(t *testing.T) {
	for _, c := range []struct {
		name, spec, text string
		plain            []Span
		want             string
	}{
		{"one byte is enough", gpt2Style, "<|end|><|end|>", []Span{{13, 14}, {3, 3}}, "<|end|>:<|end|>|<:<||:||e:e|n:n|d:d||:||>:>"},
		{"an ordinary added token", gpt2Style, "<think>", []Span{{0, 7}}, "<think>:<think>"},
		{"a merge makes it", llamaStyle, "<s><s>", []Span{{0, 3}}, "▁:|<s:<s|>:>|<s>:<s>"},
		{"the vocabulary has it", unigramStyle, "</s></s>", []Span{{4, 8}}, "</s>:</s>|▁:|</:</|s>:s>"},
		{"normalization makes it", unigramStyle, "＜/s>", []Span{{0, 6}}, "▁:|</:＜/|s>:s>"},
	} {
		if got := spell(load(t, c.spec), c.text, c.plain...); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestWithSpecials(t *testing.T) {
	for _, c := range [][4]string{
		{gpt2Style, "gpt2", "[7] [0]", "[7 8] [0 1]"},
		{llamaStyle, "llama", "[1 7] [0 0]", "[8 1 7] [1 1 0]"},
		{bertStyle, "bert", "[1 7 2] [0 0 0]", "[1 7 2 8 2] [0 0 0 1 1]"},
		{`{"post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},` + gpt2Style[1:], "", "[0 7 2] [0 0 0]", "[0 7 2 2 8 2] [0 0 0 0 0 0]"},
	} {
		tokenizer := load(t, c[0], "config.json", `{"model_type": "`+c[1]+`"}`)
		single, pair := fmt.Sprint(tokenizer.WithSpecials([]int32{7}, nil)), fmt.Sprint(tokenizer.WithSpecials([]int32{7}, []int32{8}))
		if single != c[2] || pair != c[3] {
			t.Errorf("%s: got %s and %s, want %s and %s", c[1], single, pair, c[2], c[3])
		}
	}
}

func TestConfigOverridesTheFile(t *testing.T) {
	for _, c := range [][5]string{
		{llamaStyle, "llama", `{"tokenizer_class": "LlamaTokenizer"}`, " a<s>a", "▁a: a|<s>:<s>|a:a"},
		{llamaStyle, "llama", `{"tokenizer_class": "LlamaTokenizerFast", "legacy": true}`, " a<s>a", "▁a: a|<s>:<s>|▁a:a"},
		{llamaStyle, "phi3", `{"tokenizer_class": "LlamaTokenizer"}`, " a<s>a", "▁:|▁a: a|<s>:<s>|▁a:a"},
		{gpt2Style, "llama", `{"tokenizer_class": "LlamaTokenizer"}`, "he he", "he:he|Ġhe: he"},
		{gpt2Style, "gpt2", `{"add_prefix_space": true}`, "he", "Ġhe:he"},
		{bertStyle, "bert", `{"do_lower_case": false}`, "Cafés", "Café:Café|##s:s"},
		{gpt2Style, "", `{"added_tokens_decoder": {"266": {"content": "<b>"}, "264": {"content": "<|end|>", "rstrip": true}}}`, "<|end|> <b>", "<|end|>:<|end|> |<b>:<b>"},
	} {
		if got := spell(load(t, c[0], "config.json", `{"model_type": "`+c[1]+`"}`, "tokenizer_config.json", c[2]), c[3]); got != c[4] {
			t.Errorf("%s with %s: got %q, want %q", c[1], c[2], got, c[4])
		}
	}
}

func TestRoles(t *testing.T) {
	tokenizer := load(t, gpt2Style, "special_tokens_map.json", `{"eos_token": {"content": "<|end|>"}}`, "tokenizer_config.json",
		`{"tokenizer_class": "GPT2Tokenizer", "add_bos_token": true, "bos_token": null, "pad_token": "<pad>", "extra_special_tokens": {"image_token": "<i>"}}`)
	for role, want := range map[string]string{"eos": "<|end|> 264 true", "pad": "<pad> 266 true", "image": "<i> 267 true", "bos": " 0 false", "unk": " 0 false"} {
		if text, id, ok := tokenizer.Special(role); fmt.Sprint(text, " ", id, ok) != want || ok && !tokenizer.IsSpecial(id) {
			t.Errorf("%s is %q %d %v, want %s", role, text, id, ok, want)
		}
	}
	if got := tokenizer.Decode([]int32{264, 265, 'a', 9999, -100}, true); got != "<think>a" || tokenizer.Size() != 268 {
		t.Errorf("decoded %q, with %d tokens", got, tokenizer.Size())
	}
}

func TestRefusals(t *testing.T) {
	with := func(part string) string { return `{"model": {"vocab": {"a": 0}, "merges": []}, ` + part + `}` }
	for _, c := range [][2]string{
		{with(`"normalizer": {"type": "Sequence", "normalizers": [{"type": "Nmt"}]}`), `the normalizer "Nmt"`},
		{with(`"normalizer": {"type": "Precompiled", "precompiled_charsmap": "////AAAAAAAA"}`), "cut short"},
		{with(`"pre_tokenizer": {"type": "UnicodeScripts"}`), `the pre-tokenizer "UnicodeScripts"`},
		{with(`"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[a-z&&[^b]]"}}`), "intersects"},
		{with(`"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}}`), `the regular expression "("`},
		{with(`"post_processor": {"type": "Other"}`), `the post-processor "Other"`},
		{with(`"decoder": {"type": "CTC"}`), `the decoder "CTC"`},
		{`{"model": {"type": "Other", "vocab": {"a": 0}}}`, `the model "Other"`},
		{`{"model": {"vocab": {"a": 0}, "merges": [], "dropout": 0.1}}`, "BPE dropout"},
		{`{"model": {"vocab": {"a": 0}, "merges": ["a a"]}}`, `"aa" is not in its vocabulary`},
		{`{"model": {"vocab": [["a", 0]], "unk_id": 1}}`, "unk_id"},
		{`{}`, "no vocabulary"},
		{gpt2Style[:100], "is damaged"},
	} {
		if _, err := Load(folder(t, "tokenizer.json", c[0])); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("got %v, want bad input with %s", err, c[1])
		}
	}
	if _, err := Load(t.TempDir()); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), "has no tokenizer.json") {
		t.Errorf("got %v for an empty folder", err)
	}
}

func TestOffsetsAndStreamsOfRandomText(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	parts := []string{"a", "b", "he", " ", " ", "\n", "É", "e\u0301", "ﬁ", "你", "😀", "\ufffd", "\u200b", "<s>", "</s>", "<|end|>"}
	for _, spec := range []string{gpt2Style, llamaStyle, bertStyle, unigramStyle} {
		tokenizer := load(t, spec)
		for range 300 {
			text := ""
			for range random.IntN(12) {
				text += parts[random.IntN(len(parts))]
			}
			tokens, stream, streamed, previous := tokenizer.Encode(text), tokenizer.NewStream(), "", Token{}
			for _, token := range tokens {
				next := stream.Next(token.ID)
				if token.Start < previous.Start || token.End < max(previous.End, token.Start) || token.End > len(text) || !utf8.ValidString(next) {
					t.Fatalf("%q has %v after %v, which streams as %q", text, token, previous, next)
				}
				streamed, previous = streamed+next, token
			}
			if streamed += stream.Flush(); streamed != tokenizer.Decode(ids(tokens), false) || spec == gpt2Style && streamed != text {
				t.Fatalf("%q streams as %q", text, streamed)
			}
		}
	}
}

func TestStreamContinuesAPrompt(t *testing.T) {
	tokenizer := load(t, llamaStyle)
	all := ids(tokenizer.Encode("a abéé"))
	stream := tokenizer.NewStream(all[0])
	var got []string
	for _, id := range all[1 : len(all)-1] {
		got = append(got, stream.Next(id))
	}
	if got, want := append(got, stream.Flush()), []string{" ab", "", "é", "", "\ufffd"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// Quadratic time would take minutes over this.
func TestALongWord(t *testing.T) {
	const n = 1 << 18
	for spec, want := range map[string]int{gpt2Style: n / 4, llamaStyle: n, bertStyle: 1, unigramStyle: n} {
		if got := len(load(t, spec).Encode(strings.Repeat("a", n))); got != want {
			t.Errorf("got %d tokens, want %d", got, want)
		}
	}
}
