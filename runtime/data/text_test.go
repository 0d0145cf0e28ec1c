package data

import (
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

func texts() []file {
	const records = `{"text": "one"}` + "\n" + `{"text": "two"}` + "\n"
	byteLevel, asText := languageModel(256, 2), Options{Format: Text}
	abcd := [][]float64{{97, 98, 99, 100}, {97, 98, 99, 100}}
	files := []file{
		{name: "a.txt", content: "abcd", inputs: byteLevel, want: abcd},
		{name: "a.txt", content: "\ufeffabcd", inputs: byteLevel, want: abcd},
		{name: "a.txt", content: "abcd", options: asText, inputs: languageModel(50257, 2), want: abcd},
		{name: "a.jsonl", content: "[1]\n", options: asText, inputs: byteLevel, want: [][]float64{{91, 49, 93, 10}, {91, 49, 93, 10}}},
		{name: "a.txt", content: "abcd", inputs: languageModel(50257, 2), refusal: "the model's is 50257; tokenize"},
		{name: "a.bin", content: "abcd", inputs: languageModel(128, 2), refusal: "the model's is 128"},
		{name: "a.txt", content: "abcd", inputs: []program.Tensor{input("ids", ir.I64, 2, 2)}, refusal: "does not show a vocabulary"},
		{name: "a.txt", content: "ab\né!", options: asText, inputs: languageModel(128, 2), refusal: "line 2 (sample 1, position 1) is 195"},
		{name: "a.gz", content: "\x1f\x8b\x08abc", options: asText, inputs: byteLevel, refusal: "gzip"},
		{name: "a.JSONL", content: "broken", inputs: byteLevel, refusal: "JSON"},
	}
	for _, content := range []string{
		records, "\ufeff\r\n" + records, strings.Repeat(records, 5000), "[\n  {\n    \"a\": NaN\n  }\n]", "{'text': 'one'}\n",
		"[1, 2]\n[3, 4]\n", `"one"` + "\n" + `"two"`, `["` + strings.Repeat("long ", sniffBytes) + `"]`,
	} {
		files = append(files, file{name: "a.txt", content: content, inputs: byteLevel, refusal: "this is JSON"})
	}
	for _, content := range []string{
		"a,b,label\n1,2,cat\n3,4,dog\n", "Title\na;b\n1,5;2\n3;4\n5;6\n", "5.1, 3.5, big, cat\n4.9, 3, small, dog\n", "1 2 3\n4 5\n6 7 8 9\n", "7\r8\r9\r",
		"prompt,answer\n\"Hello, you\",Hi\nBye,See you\n", "Go.\tVa !\nHi.\tSalut !\n",
	} {
		files = append(files, file{name: "a.data", content: content, inputs: byteLevel, refusal: "looks like a table"})
	}
	return files
}

func TestProseIsText(t *testing.T) {
	for _, content := range []string{
		strings.Repeat("Hello, world\n", 100), `"Well," said he.`, "[1] A note.\n[2] Another.\n", "{\\rtf1 words}", "It was 1984.\nIt was 1985.\n",
		"func f() {\n\treturn 1\n\treturn 2\n\treturn 3\n\treturn 4\n}\n", "First Citizen:\nSpeak, speak.\n\nAll:\nResolved, resolved.\n",
	} {
		if _, err := bind(t, content, languageModel(256, 2)...); err != nil {
			t.Errorf("%.40q: %v", content, err)
		}
	}
}
