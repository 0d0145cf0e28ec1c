package tokenizer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/textfile"
)

// A spec is a tokenizer.json. Its padding and truncation are left to the caller, as transformers leaves them.
type spec struct {
	AddedTokens  []addedToken `json:"added_tokens"`
	Normalizer   *normalizerSpec
	PreTokenizer *preTokenizerSpec `json:"pre_tokenizer"`
	Model        modelSpec
	Processor    *processorSpec `json:"post_processor"`
	Decoder      *decoderSpec
}

// Load reads the tokenizer.json in a model's folder, and the settings in the files beside it.
func Load(dir string) (*Tokenizer, error) {
	path := filepath.Join(dir, "tokenizer.json")
	var s spec
	if found, err := readJSON(path, &s); err != nil {
		return nil, err
	} else if !found {
		return nil, badinput.Errorf("%s has no tokenizer.json. Copy in the one that the model was trained with, or have transformers write it: "+
			"AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)", dir)
	}
	c, err := readConfig(dir)
	if err != nil {
		return nil, err
	}
	c.apply(&s)
	t, err := s.build(c)
	if errors.As(err, new(notBuilt)) {
		return nil, badinput.Errorf("%s uses %w, which dscc does not have. Tokenize the data with another program, and train on its input_ids", path, err)
	} else if err != nil {
		return nil, badinput.Errorf("%s is damaged: %w. Get the file again", path, err)
	}
	return t, nil
}

// readJSON leaves v alone if there is no such file.
func readJSON(path string, v any) (found bool, err error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, badinput.Errorf("%w", err)
	}
	defer f.Close()
	data, err := io.ReadAll(textfile.NewReader(f))
	if err != nil {
		return false, badinput.Errorf("%w", err)
	}
	if err := json.Unmarshal(data, v); err != nil {
		return false, badinput.Errorf("%s is damaged: %w. Get the file again", path, err)
	}
	return true, nil
}

// notBuilt names a part of the format that this package lacks.
type notBuilt string

func (n notBuilt) Error() string { return string(n) }

func unknownPart(kind, name string) error { return notBuilt(fmt.Sprintf("the %s %q", kind, name)) }

func buildAll[S, T any](specs []S, build func(S) (T, error)) ([]T, error) {
	parts := make([]T, len(specs))
	for i, s := range specs {
		var err error
		if parts[i], err = build(s); err != nil {
			return nil, err
		}
	}
	return parts, nil
}

func (s *spec) build(c *config) (*Tokenizer, error) {
	t := &Tokenizer{texts: make(map[int32]string, len(s.Model.Vocab.ids)), special: map[int32]bool{}, roles: map[string]namedToken{}}
	var errs [5]error
	var added *processor
	t.normalizer, errs[0] = s.Normalizer.build()
	t.preTokenizer, errs[1] = s.PreTokenizer.build()
	t.model, errs[2] = s.Model.build()
	added, errs[3] = s.Processor.build()
	t.decoder, errs[4] = s.Decoder.build()
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, err
	}
	t.processor = *cmp.Or(added, &noSpecials)

	ids := s.Model.Vocab.ids
	for text, id := range ids {
		if id < 0 {
			return nil, fmt.Errorf("the id of %q is negative", text)
		}
		t.define(id, text)
	}
	for id, token := range s.Model.Vocab.scored { // A list may have a token twice.
		t.define(int32(id), token.text)
	}
	// Like the library, this numbers the added tokens in order, and ignores the ids that the file gives them.
	addedIDs := map[string]int32{}
	for _, token := range s.AddedTokens {
		id, ok := ids[token.Content]
		if !ok {
			id = int32(t.size)
		}
		addedIDs[token.Content] = id
		t.add(id, token)
	}
	for role, token := range c.roles {
		if id, ok := addedIDs[token.Content]; ok {
			t.roles[role] = namedToken{token.Content, id}
		}
	}
	if p := c.class.processor; p != nil {
		if cls, sep := t.roles["cls"], t.roles["sep"]; cls.text != "" && sep.text != "" {
			t.processor = p(cls.id, sep.id)
		}
	}
	return t, nil
}

func (t *Tokenizer) define(id int32, text string) {
	t.texts[id], t.size = text, max(t.size, int(id)+1)
}

func (t *Tokenizer) add(id int32, token addedToken) {
	text, among := token.Content, &t.verbatim
	if token.Normalized {
		text, among = t.normalizer(piece{text: text}).text, &t.normalized
	}
	among.add(text, id, token)
	t.define(id, text)
	if token.Special {
		t.special[id] = true
	}
}
