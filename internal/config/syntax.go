package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/hjson/hjson-go/v4"

	"github.com/dscc-dev/dscc/internal/textfile"
)

const maxFileBytes = 1 << 20

// setting is one key and its value as the user wrote it, under the key's current name.
type setting struct {
	path      string
	value     any
	fromSet   bool
	isDefault bool // it is one of [Options.Defaults], so the user need not hear of it
}

// readFile returns the settings in a file, in order.
func readFile(text []byte) ([]setting, error) {
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("it has %d bytes, over the limit of %d for a config; check the path", len(text), maxFileBytes)
	}
	switch text = plainText(text); {
	case bytes.IndexByte(text, 0) >= 0:
		return nil, errors.New("it is not text; a config is DeepSpeed's JSON file, in UTF-8, or in UTF-16 with a byte order mark")
	case len(bytes.TrimSpace(text)) == 0:
		return nil, fmt.Errorf(`it is empty; the least config is {%q: 8}`, keyMicroBatch)
	}
	root, err := decode(text)
	if err != nil {
		return nil, err
	}
	settings, seen := flatten("", root), map[string]string{}
	for _, s := range settings {
		if earlier, ok := seen[s.path]; ok && earlier != show(s.value) {
			return nil, fmt.Errorf("%s is given twice, under two spellings; keep one", printable(s.path))
		}
		seen[s.path] = show(s.value)
	}
	return settings, nil
}

// plainText undoes what editors add: UTF-16, a byte order mark, other line ends, no-break spaces.
func plainText(text []byte) []byte {
	text, _ = io.ReadAll(textfile.NewReader(bytes.NewReader(text))) // decoding replaces what is invalid
	return []byte(strings.NewReplacer("\ufeff", "", "\r\n", "\n", "\r", "\n", "\u00a0", " ").Replace(string(text)))
}

// duplicate matches the library's message, which prints both values in Go's syntax.
var duplicate = regexp.MustCompile(`(?s)^Found duplicate values .* for key '(.*?)'(?: at line|$)`)

// escapes matches a surrogate pair, which the library takes for two broken characters, or else an escaped backslash.
var escapes = regexp.MustCompile(`\\\\|\\u(?i:d[89ab][[:xdigit:]]{2})\\u(?i:d[c-f][[:xdigit:]]{2})`)

func joinPair(escape []byte) []byte {
	var character string
	if len(escape) == 2 || json.Unmarshal(fmt.Appendf(nil, `"%s"`, escape), &character) != nil {
		return escape
	}
	return []byte(character)
}

// infinite matches a member whose value is infinity, as Python or a person writes it. Hjson would take
// that, and the rest of its line, for a string.
var infinite = regexp.MustCompile(`([^\\]"\s*:\s*)(?i:infinity|inf|1e\+?[4-9]\d\d)(\s*[,}])`)

func decode(text []byte) (*hjson.OrderedMap, error) {
	text = infinite.ReplaceAll(text, []byte(`$1"Infinity"$2`))
	var root hjson.OrderedMap
	err := hjson.UnmarshalWithOptions(escapes.ReplaceAllFunc(text, joinPair), &root, hjson.DecoderOptions{DisallowDuplicateKeys: true})
	if err == nil {
		return &root, nil
	}
	message, _, _ := strings.Cut(err.Error(), "\n")
	if match := duplicate.FindStringSubmatch(err.Error()); match != nil {
		return nil, fmt.Errorf(`key "%s" appears twice in one object; keep one`, printable(match[1]))
	}
	if strings.HasPrefix(message, "Cannot unmarshal") {
		return nil, errors.New(`it is not a JSON object; write {"key": value, ...}`)
	}
	return nil, fmt.Errorf("it is not valid JSON or Hjson: %s", printable(message))
}

// canonical gives a key's current name.
func canonical(path string) string {
	if rest, ok := strings.CutPrefix(path+".", "bfloat16."); ok {
		return strings.TrimSuffix("bf16."+rest, ".")
	}
	if name, ok := strings.CutPrefix(path, zero); ok && lookUp(stage3+name) != nil {
		return stage3 + name
	}
	return path
}

// flatten opens the objects that the table of keys knows. Any other value stays whole.
func flatten(path string, value any) []setting {
	path = canonical(path)
	if on, ok := boolean.convert(value); ok && path == "zero_optimization" {
		path, value = keyStage, 0.0
		if on == true {
			value = 1.0
		}
	}
	object, ok := value.(*hjson.OrderedMap)
	if !ok || path != "" && firstUnder(path) == nil {
		return []setting{{path: path, value: value}}
	}
	var settings []setting
	for _, name := range object.Keys {
		if !isComment(name) {
			settings = append(settings, flatten(strings.TrimPrefix(path+"."+name, "."), object.Map[name])...)
		}
	}
	return settings
}

// isComment knows the names under which people put remarks in strict JSON.
func isComment(name string) bool {
	return name == "" || name == "$schema" || strings.HasPrefix(strings.TrimLeft(name, "_"), "comment") ||
		strings.HasPrefix(name, "//") || strings.HasPrefix(name, "#")
}

// applySet lets one KEY=VALUE replace that key and all inside it.
func applySet(settings []setting, assignment string) ([]setting, error) {
	path, text, _ := strings.Cut(assignment, "=")
	path, text = strings.TrimSpace(path), strings.TrimSpace(text)
	if strings.Trim(path, ".") == "" || text == "" {
		return nil, fmt.Errorf("write KEY=VALUE, as in %s=3e-4", keyLR)
	}
	var value any = text
	if text == "null" || strings.ContainsAny(text[:1], `[{"'`) {
		object, err := decode([]byte("{value: " + text + "\n}"))
		if err != nil || object.Len() != 1 {
			return nil, errors.New("the value is not valid JSON; check its brackets, and quote it for the shell")
		}
		value = object.Map["value"]
	}
	replaced, added := flatten(path, nil)[0].path, flatten(path, value)
	inside := func(s setting) bool { return strings.HasPrefix(s.path+".", replaced+".") }
	if value == nil && lookUp(replaced) == nil && firstUnder(replaced) == nil && !slices.ContainsFunc(settings, inside) {
		return nil, errors.New(whyUnknown(added[0]))
	}
	settings = slices.DeleteFunc(settings, inside)
	for _, s := range added {
		s.fromSet = true
		settings = append(settings, s)
	}
	return settings, nil
}
