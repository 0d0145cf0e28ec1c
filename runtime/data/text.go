package data

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/ir"
)

// This file decides whether a file may be read as a stream of bytes. Almost anything would train
// without complaint that way, and teach the model nothing that was meant.

const (
	byteOrderMark = "\ufeff"
	sniffBytes    = 64 << 10
	tokenize      = "tokenize the text with the model's tokenizer, and save the ids as safetensors or as a .npy stream"
)

func newText(file []byte, guessed bool) stream {
	text := bytes.TrimPrefix(file, []byte(byteOrderMark))
	return stream{array: newArray(element{kind: unsigned, size: 1}, ir.Shape{len(text)}, text), text: true, guessed: guessed}
}

// checkByteLevel refuses a model whose vocabulary is not the 256 bytes. Under any other, id 97 is not "a".
func checkByteLevel(feeds []feed) error {
	vocabulary := 0
	for _, f := range feeds {
		if !f.constant && f.in.Limit > 0 && (vocabulary == 0 || vocabulary == 256) {
			vocabulary = f.in.Limit
		}
	}
	fix := fmt.Sprintf("%s, or if its ids are bytes all the same, add %v text", tokenize, option.DataFormat)
	switch vocabulary {
	case 256:
		return nil
	case 0:
		return errors.New("text is read as bytes, and the model does not show a vocabulary of 256; " + fix)
	}
	return fmt.Errorf("text is read as bytes, which suit a vocabulary of 256, and the model's is %d; %s", vocabulary, fix)
}

var jsonExtensions = []string{".json", ".jsonl", ".ndjson"}

func checkPlainText(file []byte, extension string) error {
	head := bytes.TrimPrefix(file[:min(len(file), sniffBytes)], []byte(byteOrderMark))
	switch {
	case bytes.HasPrefix(file, []byte("\xff\xfe")) || bytes.HasPrefix(file, []byte("\xfe\xff")):
		return fmt.Errorf("this is UTF-16 text; save it as UTF-8, or if it is a table, add %v csv", option.DataFormat)
	case !isText(file):
		return fmt.Errorf("this is neither text nor an intact file of tensors; %s, or if it holds tokens, add %v uint16 or uint32", convert, option.DataFormat)
	case slices.Contains(jsonExtensions, extension) || isJSON(head):
		return fmt.Errorf("this is JSON or JSON Lines, which needs a tokenizer; give a Hugging Face model's folder with %v, or %s, "+
			"or to train on the file's bytes, keys and braces included, add %v text", option.Tokenizer, tokenize, option.DataFormat)
	case isTable(head):
		return fmt.Errorf("this looks like a table; add %v csv, or to train on the file's bytes, add %v text", option.DataFormat, option.DataFormat)
	}
	return nil
}

func isText(file []byte) bool {
	head, controls := file[:min(len(file), 8<<10)], 0
	for _, b := range head {
		if b < ' ' && !strings.ContainsRune("\t\n\v\f\r\x1b", rune(b)) {
			controls++
		}
	}
	// A tenth of random bytes are control characters.
	return controls <= 1+len(head)/32 && bytes.IndexByte(head, 0) < 0
}

// firstKey also matches records that are not quite JSON, as Python prints them.
var firstKey = regexp.MustCompile(`^[\s\[]*\{\s*("[^"\n]*"|'[^'\n]*')\s*:`)

// isJSON reports whether the start of a file is JSON values, of which the last may be cut short.
func isJSON(head []byte) bool {
	if head = bytes.TrimSpace(head); len(head) == 0 || !strings.ContainsRune(`{["`, rune(head[0])) {
		return false
	}
	decoder, err := json.NewDecoder(bytes.NewReader(head)), error(nil)
	for err == nil {
		err = decoder.Decode(new(json.RawMessage))
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || firstKey.Match(head)
}

// isTable reports whether most of the first lines are rows of numbers, or records of one width.
func isTable(head []byte) bool {
	text := scanText(head)
	for _, delimiter := range delimiters {
		var rows []row
		for r := range headOf(sheet{text, delimiter}.rows()) {
			rows = append(rows, r.clone())
		}
		numeric, widths := 0, map[int]int{}
		most := func(n int) bool { return n > 1 && 3*n >= 2*len(rows) }
		// Each line of prose may have as many commas, but a space follows them.
		prose := delimiter != '\t' && 2*bytes.Count(head, []byte{byte(delimiter), ' '}) > bytes.Count(head, []byte{byte(delimiter)})
		for _, r := range rows {
			numbers := r.count(isNumber)
			if numbers == r.filled() || numbers > 1 && numbers == r.filled()-1 {
				numeric++
			}
			if delimiter != ' ' && r.filled() > 1 && (numbers > 0 || !prose) {
				widths[len(r.cells)]++
			}
			if most(numeric) || most(widths[len(r.cells)]) {
				return true
			}
		}
	}
	return false
}
