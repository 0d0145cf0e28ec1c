package tokenizer

import (
	"cmp"
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// A config is what transformers reads beside tokenizer.json: which tokens have which roles, more added tokens,
// and settings that override the file's.
type config struct {
	Class          string             `json:"tokenizer_class"`
	AddedTokens    map[int]addedToken `json:"added_tokens_decoder"`
	AddPrefixSpace *bool              `json:"add_prefix_space"`
	Legacy         bool
	Lowercase      *bool `json:"do_lower_case"`
	Chinese        *bool `json:"tokenize_chinese_chars"`
	StripAccents   *bool `json:"strip_accents"`

	class class
	roles map[string]addedToken // by "bos", "eos" and so on. A role that is turned off has no content.
	extra []addedToken          // special tokens with no role
}

// A class is what one of transformers' tokenizer classes assumes. Old models rely on it, and say nothing themselves.
type class struct {
	roles     map[string]string
	override  func(*config, *spec)
	processor func(cls, sep int32) processor
}

const endOfText = "<|endoftext|>"

var (
	bertClass = class{
		map[string]string{"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}, overrideBert, bertProcessor,
	}
	robertaClass = class{
		map[string]string{"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"},
		overridePrefixSpace, robertaProcessor,
	}
	classes = map[string]class{
		"Bert": bertClass, "DistilBert": bertClass, "Roberta": robertaClass, "XLMRoberta": robertaClass,
		"GPT2":    {roles: map[string]string{"bos": endOfText, "eos": endOfText, "unk": endOfText}, override: overridePrefixSpace},
		"GPTNeoX": {roles: map[string]string{"bos": endOfText, "eos": endOfText, "unk": endOfText, "pad": "<|padding|>"}, override: overridePrefixSpace},
		"Qwen2":   {roles: map[string]string{"eos": endOfText, "unk": endOfText, "pad": endOfText}, override: overridePrefixSpace},
		"Llama":   {roles: map[string]string{"bos": "<s>", "eos": "</s>", "unk": "<unk>"}, override: overrideLlama},
		"Gemma":   {roles: map[string]string{"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}},
		"T5":      {roles: map[string]string{"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}},
	}

	// modelClasses has the class of a model_type whose files name none.
	modelClasses = map[string]string{
		"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "gpt2": "GPT2", "gpt_neox": "GPTNeoX",
		"qwen2": "Qwen2", "qwen3": "Qwen2", "qwen3_moe": "Qwen2", "gemma2": "Gemma", "gemma3": "Gemma", "gemma3_text": "Gemma", "t5": "T5",
	}

	// For these model types, transformers takes tokenizer.json as it is, whichever class is named.
	verbatimModels = []string{"mistral", "mixtral", "phi3"}
)

func readConfig(dir string) (*config, error) {
	c := &config{roles: map[string]addedToken{}}
	var model struct {
		Type  string `json:"model_type"`
		Class string `json:"tokenizer_class"`
	}
	path := filepath.Join(dir, "tokenizer_config.json")
	_, err := readJSON(path, c)
	_, modelErr := readJSON(filepath.Join(dir, "config.json"), &model)
	if err := cmp.Or(err, modelErr, c.readRoles(path)); err != nil {
		return nil, err
	}
	if c.AddedTokens == nil { // An older config has no list of added tokens, and leaves the roles to another file.
		if err := c.readRoles(filepath.Join(dir, "special_tokens_map.json")); err != nil {
			return nil, err
		}
	}
	name := cmp.Or(c.Class, model.Class, modelClasses[model.Type])
	c.class = classes[strings.TrimSuffix(strings.TrimSuffix(name, "Fast"), "Tokenizer")]
	if slices.Contains(verbatimModels, model.Type) {
		c.class.override = nil
	}
	return c, nil
}

func (c *config) readRoles(path string) error {
	var fields map[string]json.RawMessage
	if _, err := readJSON(path, &fields); err != nil {
		return err
	}
	for _, key := range []string{"additional_special_tokens", "extra_special_tokens"} {
		var err error
		var extra []addedToken
		if value := fields[key]; len(value) > 0 && value[0] == '{' {
			err = json.Unmarshal(value, &fields) // These have roles.
		} else if len(value) > 0 {
			err = json.Unmarshal(value, &extra)
		}
		if err != nil {
			return badinput.Errorf("%s is damaged: %s: %w. Get the file again", path, key, err)
		}
		c.extra = append(c.extra, extra...)
	}
	for key, value := range fields {
		var token addedToken // A flag such as add_bos_token is no token.
		if role, ok := strings.CutSuffix(key, "_token"); ok && json.Unmarshal(value, &token) == nil {
			c.roles[role] = token
		}
	}
	return nil
}

// roleOrder is the order in which transformers gives ids to special tokens that have none.
var roleOrder = []string{"bos", "eos", "unk", "sep", "pad", "cls", "mask"}

// apply overrides a tokenizer.json, and leaves each added token in it once.
func (c *config) apply(s *spec) {
	if c.class.override != nil {
		c.class.override(c, s)
	}
	var tokens []addedToken
	index := map[string]int{}
	put := func(token addedToken) {
		if i, ok := index[token.Content]; ok {
			tokens[i] = token
		} else if token.Content != "" {
			index[token.Content] = len(tokens)
			tokens = append(tokens, token)
		}
	}
	for _, token := range s.AddedTokens {
		put(token)
	}
	for _, id := range slices.Sorted(maps.Keys(c.AddedTokens)) {
		put(c.AddedTokens[id])
	}
	for role, text := range c.class.roles {
		_, named := c.roles[role]
		_, added := index[text]
		// A default that the vocabulary lacks would get an id that the model has no embedding for.
		if _, known := s.Model.Vocab.ids[text]; !named && (known || added) {
			c.roles[role] = addedToken{Content: text}
		}
	}
	var special []addedToken
	for _, role := range slices.Concat(roleOrder, slices.Sorted(maps.Keys(c.roles))) {
		special = append(special, c.roles[role])
	}
	for _, token := range append(special, c.extra...) {
		if i, ok := index[token.Content]; ok {
			token = tokens[i]
		}
		token.Special = true
		put(token)
	}
	s.AddedTokens = tokens
}

// steps lists the pre-tokenizers of one type, however they are nested.
func (s *preTokenizerSpec) steps(kind string) (found []*preTokenizerSpec) {
	if s == nil {
		return nil
	}
	if s.Type == kind {
		found = append(found, s)
	}
	for _, step := range s.PreTokenizers {
		found = append(found, step.steps(kind)...)
	}
	return found
}

func overridePrefixSpace(c *config, s *spec) {
	for _, step := range s.PreTokenizer.steps("ByteLevel") {
		step.AddPrefixSpace = cmp.Or(c.AddPrefixSpace, new(false))
	}
	for _, step := range s.PreTokenizer.steps("Metaspace") {
		step.AddPrefixSpace = cmp.Or(c.AddPrefixSpace, step.AddPrefixSpace)
	}
}

func overrideBert(c *config, s *spec) {
	s.Normalizer = &normalizerSpec{
		Type: "BertNormalizer", CleanText: true,
		Chinese: unlessFalse(c.Chinese), StripAccents: c.StripAccents, Lowercase: unlessFalse(c.Lowercase),
	}
}

// overrideLlama decides where a space goes before the text. Llama 2's file puts one after every special token too,
// which SentencePiece did not do when the model was trained.
func overrideLlama(c *config, s *spec) {
	if s.Model.kind() != "BPE" || s.PreTokenizer.steps("ByteLevel") != nil {
		return
	}
	const space = "▁"
	metaspace := metaspaceSpec{Replacement: space, AddPrefixSpace: c.AddPrefixSpace, PrependScheme: "first", Split: new(false)}
	if c.Legacy {
		metaspace.PrependScheme = "always"
	}
	decoders := []*decoderSpec{{Type: "Replace", Pattern: patternSpec{String: space}, Content: " "}, {Type: "ByteFallback"}, {Type: "Fuse"}}
	if unlessFalse(c.AddPrefixSpace) {
		decoders = append(decoders, &decoderSpec{Type: "Strip", Content: " ", Start: 1})
	}
	s.Normalizer = nil
	s.PreTokenizer = &preTokenizerSpec{Type: "Metaspace", metaspaceSpec: metaspace}
	s.Decoder = &decoderSpec{Type: "Sequence", Decoders: decoders}
}
