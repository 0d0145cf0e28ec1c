package chat

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ardanlabs/jinja"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/textfile"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

const (
	templateFile = "chat_template.jinja"
	configFile   = "tokenizer_config.json"
)

// ErrNoTemplate matches, under errors.Is, the error that Load gives for a model with no chat template.
var ErrNoTemplate = errors.New("the model has no chat template")

// Load reads the chat template of the model in a folder.
func Load(dir string, tok *tokenizer.Tokenizer) (*Template, error) {
	sources, err := readSources(dir)
	if err != nil {
		return nil, err
	}
	if sources["default"].text == "" {
		return nil, badinput.Errorf("%w: use one that was trained to chat, whose name often ends in -Instruct, or give this one plain text, "+
			"or put a %s in its folder, %s", ErrNoTemplate, templateFile, dir)
	}
	t := &Template{Now: time.Now(), tokenizer: tok, variables: map[string]jinja.Value{"documents": jinja.None()}}
	if t.plain, err = compile(sources["default"]); err != nil {
		return nil, err
	}
	if t.withTools = t.plain; sources["tool_use"].text != "" {
		if t.withTools, err = compile(sources["tool_use"]); err != nil {
			return nil, err
		}
	}
	for _, role := range []string{"bos", "eos", "unk", "sep", "pad", "cls", "mask"} {
		if text, _, ok := tok.Special(role); ok {
			t.variables[role+"_token"] = jinja.NewString(text)
		}
	}
	var specials []string
	for id := range int32(tok.Size()) {
		if tok.IsSpecial(id) {
			specials = append(specials, tok.Decode([]int32{id}, false))
		}
	}
	t.guard = newGuard(slices.DeleteFunc(specials, func(text string) bool { return text == "" }))
	if t.ends, err = EndTokens(dir, tok); err != nil {
		return nil, err
	}
	if id, ok := t.endOfTurn(); ok && !slices.Contains(t.ends, id) {
		t.ends = append(t.ends, id)
	}
	return t, nil
}

// A source is the text of a template, and the file that it is from.
type source struct{ file, text string }

// readSources returns a model's templates by name. As in transformers, files of their own replace all that the config has.
func readSources(dir string) (map[string]source, error) {
	sources := map[string]source{}
	for name, file := range map[string]string{"default": templateFile, "tool_use": "additional_chat_templates/tool_use.jinja"} {
		file = filepath.Join(dir, file)
		text, err := readIfPresent(file)
		if err != nil {
			return nil, err
		}
		if len(text) > 0 {
			sources[name] = source{file, string(text)}
		}
	}
	if len(sources) > 0 {
		return sources, nil
	}
	file := filepath.Join(dir, configFile)
	var config struct {
		Template json.RawMessage `json:"chat_template"`
	}
	if err := readJSON(file, &config); err != nil || config.Template == nil {
		return nil, err
	}
	var text string
	if json.Unmarshal(config.Template, &text) == nil {
		return map[string]source{"default": {file, text}}, nil
	}
	var named []struct{ Name, Template string }
	if json.Unmarshal(config.Template, &named) != nil {
		return nil, badinput.Errorf("%s: chat_template must be a string, or a list of objects with a name and a template", file)
	}
	for _, n := range named {
		sources[n.Name] = source{file, n.Template}
	}
	if _, ok := sources["default"]; !ok {
		return nil, badinput.Errorf("%s: none of the chat templates is named \"default\"; save the one to use as %s beside it", file, templateFile)
	}
	return sources, nil
}

// EndTokens returns the tokens that end a model's text: those that its generation_config.json, or else its config.json, lists, and the tokenizer's.
// The tokenizer may be nil.
func EndTokens(dir string, tok *tokenizer.Tokenizer) ([]int32, error) {
	var ends []int32
	for _, name := range []string{"generation_config.json", "config.json"} {
		var config struct {
			Ends json.RawMessage `json:"eos_token_id"`
		}
		if err := readJSON(filepath.Join(dir, name), &config); err != nil {
			return nil, err
		}
		if config.Ends == nil || string(config.Ends) == "null" {
			continue
		}
		if json.Unmarshal([]byte("["+strings.Trim(string(config.Ends), "[]")+"]"), &ends) != nil {
			return nil, badinput.Errorf("%s: eos_token_id must be a token's number, or a list of them", filepath.Join(dir, name))
		}
		break
	}
	if tok != nil {
		if _, id, ok := tok.Special("eos"); ok && !slices.Contains(ends, id) {
			ends = append(ends, id)
		}
	}
	return ends, nil
}

func readIfPresent(path string) ([]byte, error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, badinput.Errorf("%w", err)
	}
	defer f.Close()
	return io.ReadAll(textfile.NewReader(f))
}

func readJSON(path string, v any) error {
	data, err := readIfPresent(path)
	if err != nil || data == nil {
		return err
	}
	if err := json.Unmarshal(data, v); err != nil {
		return badinput.Errorf("%s: %w", path, err)
	}
	return nil
}

// A program is a compiled template.
type program struct {
	*jinja.Template
	source  string
	prompts bool // it knows add_generation_prompt
}

func compile(s source) (p program, err error) {
	defer func() {
		if err != nil {
			err = badinput.Errorf("%s: the chat template cannot be read: %s. Save a corrected one as %s in that folder", s.file, show.Printable(err.Error()), templateFile)
		}
	}()
	tags, err := lex(s.text)
	if err != nil {
		return p, err
	}
	text, err := rewrite(tags)
	if err != nil {
		return p, err
	}
	p.source = s.text
	p.prompts = slices.ContainsFunc(tags, func(t tag) bool { return slices.Contains(t.tokens, "add_generation_prompt") })
	p.Template, err = jinja.Compile(text)
	return p, err
}
