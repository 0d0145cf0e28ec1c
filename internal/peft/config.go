package peft

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// Config is adapter_config.json, without the fields that change nothing once an adapter has been made.
type Config struct {
	Type     string   `json:"peft_type"`
	Task     *Task    `json:"task_type"`
	Base     *string  `json:"base_model_name_or_path"`
	Rank     int      `json:"r"`
	Alpha    float64  `json:"lora_alpha"`
	Dropout  float64  `json:"lora_dropout"`
	RSLoRA   bool     `json:"use_rslora"`
	FanIn    bool     `json:"fan_in_fan_out"` // the layers themselves show it, as they do to PEFT
	Targets  selector `json:"target_modules"`
	Excluded selector `json:"exclude_modules,omitzero"`
	Whole    []string `json:"modules_to_save"`

	Layers     oneOrMore[int]    `json:"layers_to_transform,omitempty"`
	LayerLists oneOrMore[string] `json:"layers_pattern,omitempty"`
	Ranks      patterns          `json:"rank_pattern,omitempty"`
	Alphas     patterns          `json:"alpha_pattern,omitempty"`
}

// Task is PEFT's task_type.
type Task string

// The tasks that change what an adapter holds, or that dscc writes.
const (
	CausalLM            Task = "CAUSAL_LM"
	Classification      Task = "SEQ_CLS"
	TokenClassification Task = "TOKEN_CLS"
	FeatureExtraction   Task = "FEATURE_EXTRACTION"
)

func (c *Config) is(task Task) bool { return c.Task != nil && *c.Task == task }

const (
	lora     = "LORA"
	maxRank  = 1 << 16
	mergeFix = "merge it into its model with PEFT's merge_and_unload, and use that model"
)

// unbuilt lists the fields that change the numbers, each with the values that do not, beside null and empty ones.
var unbuilt = map[string][]string{
	"use_dora": {"false"}, "bias": {`"none"`}, "lora_bias": {"false"}, "use_qalora": {"false"}, "ensure_weight_tying": {"false"},
	"target_parameters": nil, "trainable_token_indices": nil, "layer_replication": nil, "alora_invocation_tokens": nil, "megatron_config": nil,
	// The other ways to start, such as PiSSA's and LoftQ's, change the model's own weights too.
	"init_lora_weights": {"true", "false", `"gaussian"`, `"eva"`, `"orthogonal"`},
}

// idle lists the fields that change nothing. Any other that is set is refused, since each new variant of LoRA adds one.
var idle = strings.Fields(`auto_mapping revision inference_mode peft_version megatron_core qalora_group_size runtime_config
	loftq_config eva_config corda_config astra_config lora_ga_config merge_weights`)

// built lists the fields of [Config].
var built = strings.Fields(`peft_type task_type base_model_name_or_path r lora_alpha lora_dropout use_rslora fan_in_fan_out
	target_modules exclude_modules modules_to_save layers_to_transform layers_pattern rank_pattern alpha_pattern`)

func parseConfig(text []byte) (*Config, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return nil, fmt.Errorf("it is no JSON object: %w; copy it again", err)
	} else if kind := string(fields["peft_type"]); kind != `"`+lora+`"` {
		return nil, fmt.Errorf("peft_type is %.80s, and only LORA is built; %s", cmp.Or(kind, "absent"), mergeFix)
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		var value bytes.Buffer
		_ = json.Compact(&value, fields[name]) // it has just been parsed
		harmless, known := unbuilt[name]
		if !known {
			harmless = []string{"false"}
		}
		if !slices.Contains(built, name) && !slices.Contains(idle, name) && !slices.Contains(append([]string{"null", "{}", "[]"}, harmless...), value.String()) {
			return nil, fmt.Errorf("%.80s = %.80s is not built; %s", name, &value, mergeFix)
		}
	}
	c := &Config{Rank: 8, Alpha: 8}
	err := json.Unmarshal(text, c)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return nil, fmt.Errorf("%s cannot be %s; correct it", wrong.Field, wrong.Value)
	}
	return c, cmp.Or(err, c.check())
}

func (c *Config) check() error {
	for _, r := range append(patterns{{value: float64(c.Rank)}}, c.Ranks...) {
		if r.value < 1 || r.value > maxRank || r.value != math.Trunc(r.value) {
			return fmt.Errorf("r or rank_pattern has %v; a rank is a whole number from 1 to %d", r.value, maxRank)
		}
	}
	if c.Dropout < 0 || c.Dropout >= 1 {
		return fmt.Errorf("lora_dropout is %v; it must be at least 0 and below 1", c.Dropout)
	}
	return nil
}

// Text is the content of adapter_config.json.
func (c *Config) Text() []byte {
	text, _ := json.MarshalIndent(c, "", "  ") // its numbers are finite
	return append(text, '\n')
}

// selector names some modules by the ends of their paths, or by one regular expression for the whole path.
type selector struct {
	names   []string
	pattern string
}

func (s selector) IsZero() bool { return s.names == nil && s.pattern == "" }

func (s selector) MarshalJSON() ([]byte, error) {
	if s.pattern != "" {
		return json.Marshal(s.pattern)
	}
	return json.Marshal(s.names)
}

func (s *selector) UnmarshalJSON(text []byte) error {
	if text[0] == '"' {
		return json.Unmarshal(text, &s.pattern)
	}
	return json.Unmarshal(text, &s.names)
}

// oneOrMore is a list that needs no brackets around a lone item.
type oneOrMore[T any] []T

func (l *oneOrMore[T]) UnmarshalJSON(text []byte) error {
	if text[0] != '[' && string(text) != "null" {
		text = slices.Concat([]byte("["), text, []byte("]"))
	}
	return json.Unmarshal(text, (*[]T)(l))
}

// patterns is a JSON object of numbers, in its own order, since the first key that matches a module counts.
type patterns []pattern

type pattern struct {
	key   string
	value float64
}

func (p patterns) MarshalJSON() ([]byte, error) {
	var members [][]byte
	for _, member := range p {
		text, err := json.Marshal(map[string]float64{member.key: member.value})
		if err != nil {
			return nil, err
		}
		members = append(members, text[1:len(text)-1])
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(members, []byte(","))), nil
}

func (p *patterns) UnmarshalJSON(text []byte) error {
	var values map[string]float64
	if err := json.Unmarshal(text, &values); err != nil {
		return err
	}
	// The object is flat, so its only strings are its keys.
	for decoder := json.NewDecoder(bytes.NewReader(text)); len(*p) < len(values); {
		token, err := decoder.Token()
		if key, ok := token.(string); ok {
			*p = append(*p, pattern{key, values[key]})
		} else if err != nil {
			return err
		}
	}
	return nil
}
