package hf

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/textfile"
)

// config is config.json under Llama's names for its fields. A field that a family does not read is zero.
type config struct {
	Architectures []string       `json:"architectures"`
	DType         string         `json:"dtype"`
	TorchDType    string         `json:"torch_dtype"`
	Labels        map[int]string `json:"id2label"`
	LabelCount    int            `json:"num_labels"`
	ProblemType   string         `json:"problem_type"`
	InitRange     float64        `json:"initializer_range"`

	Vocabulary   int     `json:"vocab_size"`
	Width        int     `json:"hidden_size"`
	InnerWidth   int     `json:"intermediate_size"`
	Layers       int     `json:"num_hidden_layers"`
	MaxPositions int     `json:"max_position_embeddings"`
	TokenTypes   int     `json:"type_vocab_size"`
	PadToken     *int    `json:"pad_token_id"`
	Tied         bool    `json:"tie_word_embeddings"`
	Activation   string  `json:"hidden_act"`
	Epsilon      float64 `json:"rms_norm_eps"`
	MLPBias      bool    `json:"mlp_bias"`
	Parallel     bool    `json:"use_parallel_residual"`
	LogitCap     float64 `json:"final_logit_softcapping"`

	Heads         int     `json:"num_attention_heads"`
	KeyHeads      int     `json:"num_key_value_heads"`
	HeadWidth     int     `json:"head_dim"`
	AttentionBias bool    `json:"attention_bias"`
	ScaleBase     float64 `json:"query_pre_attn_scalar"` // scores are divided by its square root
	Scaled        *bool   `json:"scale_attn_weights"`
	ScaledByDepth bool    `json:"scale_attn_by_inverse_layer_idx"`
	ScoreCap      float64 `json:"attn_logit_softcapping"`

	Window        int         `json:"sliding_window"`
	UsesWindow    *bool       `json:"use_sliding_window"`
	LayerTypes    []layerType `json:"layer_types"`
	WindowPattern int         `json:"sliding_window_pattern"` // every n-th layer has no window
	FullLayers    int         `json:"max_window_layers"`      // the first n layers have none

	ropeFields

	Experts          int     `json:"num_local_experts"`
	ExpertsPerToken  int     `json:"num_experts_per_tok"`
	ExpertWidth      int     `json:"moe_intermediate_size"`
	NormalisesTopK   bool    `json:"norm_topk_prob"`
	SparseStep       int     `json:"decoder_sparse_step"`
	DenseLayers      []int   `json:"mlp_only_layers"`
	BalancesExperts  bool    `json:"output_router_logits"`
	BalanceWeight    float64 `json:"router_aux_loss_coef"`
	RouterJitterSize float64 `json:"router_jitter_noise"`

	EmbeddingDropout  float64  `json:"embd_pdrop"`
	ResidualDropout   float64  `json:"resid_pdrop"`
	AttentionDropout  float64  `json:"attention_dropout"`
	ClassifierDropout *float64 `json:"classifier_dropout"`
}

// layerType says how far back a layer's attention sees.
type layerType string

const (
	fullAttention    layerType = "full_attention"
	slidingAttention layerType = "sliding_attention"
)

// fields is a config as it is stored.
type fields map[string]json.RawMessage

// unbuilt lists the fields that would change the numbers, with the values that do not, and the way around each.
var unbuilt = []struct{ name, harmless, fix string }{
	{"quantization_config", "", "use the model's unquantized release; dscc.frozen_dtype=nf4 quantizes it as it loads"},
	{"add_cross_attention", "false", "dscc has no encoder-decoder models, so export this one to ONNX"},
	{"position_embedding_type", `"absolute"`, exportIt},
	{"use_bidirectional_attention", "false", exportIt},
	{"pruned_heads", "{}", exportIt},
	{"per_layer_config", "{}", exportIt},
}

const exportIt = "export the model to ONNX, as docs/export.md shows"

func readConfig(path string) (*family, *config, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, errors.Unwrap(err)
	}
	defer file.Close()
	var stored fields
	if err := json.NewDecoder(textfile.NewReader(file)).Decode(&stored); err != nil {
		return nil, nil, fmt.Errorf("this is no JSON object: %w; copy it again", err)
	}
	f, err := familyOf(stored)
	if err != nil {
		return nil, nil, err
	}
	for _, u := range unbuilt {
		if value := string(stored[u.name]); value != "" && value != "null" && value != u.harmless {
			return nil, nil, fmt.Errorf("its %s is not built; %s", u.name, u.fix)
		}
	}
	if f.encoder && string(stored["is_decoder"]) == "true" {
		return nil, nil, fmt.Errorf("is_decoder is not built for an encoder; %s", exportIt)
	}
	c, err := f.decode(stored)
	if err != nil {
		return nil, nil, err
	}
	c.derive(f)
	return f, c, c.check(f)
}

func familyOf(stored fields) (*family, error) {
	var name string
	if json.Unmarshal(stored["model_type"], &name) != nil {
		return nil, errors.New("it has no model_type, so it is not a Hugging Face model's; name the folder that save_pretrained wrote")
	} else if f := families[name]; f != nil {
		return f, nil
	} else if name == "gemma3" {
		return nil, errors.New(`model_type "gemma3" has a vision tower, which is not built; save its language model alone, as a Gemma3ForCausalLM`)
	}
	return nil, fmt.Errorf("model_type %.80q is not built, and dscc runs no code that comes with a model; %s, or use one of %s",
		name, exportIt, strings.Join(slices.Sorted(maps.Keys(families)), ", "))
}

// decode takes from a stored config the fields that the family reads, and ignores the others, as transformers does.
func (f *family) decode(stored fields) (*config, error) {
	var defaults fields
	if err := json.Unmarshal([]byte("{"+commonFields+","+f.fields+"}"), &defaults); err != nil {
		return nil, err
	}
	for alias, name := range f.aliases {
		if value, given := stored[alias]; given && string(value) != "null" {
			stored[name] = value
		}
	}
	c := new(config)
	for _, name := range slices.Sorted(maps.Keys(defaults)) {
		value, given := stored[name]
		if !given {
			value = defaults[name]
		}
		for _, canonical := range strings.Fields(cmp.Or(synonyms[name], name)) {
			if json.Unmarshal(fmt.Appendf(nil, "{%q:%s}", canonical, value), c) != nil {
				return nil, fmt.Errorf("%s cannot be %.80s; correct it", name, value)
			}
		}
	}
	return c, json.Unmarshal([]byte("{"+f.fixed+"}"), c)
}

// derive fills in the fields that default to others.
func (c *config) derive(f *family) {
	c.KeyHeads = cmp.Or(c.KeyHeads, c.Heads)
	c.HeadWidth = cmp.Or(c.HeadWidth, c.Width/max(c.Heads, 1))
	c.InnerWidth = cmp.Or(c.InnerWidth, 4*c.Width)
	c.ExpertWidth = cmp.Or(c.ExpertWidth, c.InnerWidth)
	c.ScaleBase = cmp.Or(c.ScaleBase, float64(c.HeadWidth))
	if c.UsesWindow != nil && !*c.UsesWindow {
		c.Window = 0
	}
	if f.adjust != nil {
		f.adjust(c)
	}
}

// The limits keep a mistyped config from taking all the memory before a shape is checked.
const (
	maxLayers  = 1 << 10
	maxClasses = 1 << 20
	maxSize    = 1 << 24
)

func (c *config) check(f *family) error {
	for _, size := range []struct {
		name           string
		n, least, most int
	}{
		{"vocab_size", c.Vocabulary, 1, maxSize}, {"hidden_size", c.Width, 1, maxSize}, {"intermediate_size", c.InnerWidth, 1, maxSize},
		{"num_hidden_layers", c.Layers, 1, maxLayers}, {"num_attention_heads", c.Heads, 1, maxSize}, {"num_key_value_heads", c.KeyHeads, 1, c.Heads},
		{"head_dim", c.HeadWidth, 1, maxSize}, {"max_position_embeddings", c.MaxPositions, 1, 1 << 30}, {"sliding_window", c.Window, 0, 1 << 30},
		{"num_labels", c.LabelCount, 0, maxClasses}, {"num_local_experts", c.Experts, 0, maxLayers},
		{"num_experts_per_tok", c.ExpertsPerToken, min(c.Experts, 1), cmp.Or(c.Experts, maxLayers)},
	} {
		if size.n < size.least || size.n > size.most {
			return fmt.Errorf("%s is %d; it must be from %d to %d", f.spelling(size.name), size.n, size.least, size.most)
		}
	}
	switch {
	case c.Heads%c.KeyHeads != 0:
		return fmt.Errorf("num_key_value_heads is %d, which does not divide the %d heads; correct it", c.KeyHeads, c.Heads)
	case activations[c.Activation] == nil:
		return fmt.Errorf("%s %.80q is not built; %s, or use one of %s", f.spelling("hidden_act"), c.Activation, exportIt,
			strings.Join(slices.Sorted(maps.Keys(activations)), ", "))
	case c.PadToken != nil && (*c.PadToken < -c.Vocabulary || *c.PadToken >= c.Vocabulary):
		return fmt.Errorf("pad_token_id is %d, and the vocabulary has %d tokens; correct it", *c.PadToken, c.Vocabulary)
	case c.LayerTypes != nil && len(c.LayerTypes) != c.Layers, c.RopeLayers != nil && len(c.RopeLayers) < c.Layers:
		return fmt.Errorf("layer_types and no_rope_layers need an entry for each of the %d layers; correct them", c.Layers)
	case !slices.Contains([]string{"", Regression, MultiLabel, SingleLabel}, c.ProblemType):
		return fmt.Errorf("problem_type %.80q is unknown; use %s", c.ProblemType, show.Names([]string{SingleLabel, MultiLabel, Regression}))
	}
	for _, t := range c.LayerTypes {
		if t != fullAttention && t != slidingAttention {
			return fmt.Errorf("layer_types has %.80q, which is not built; %s", t, exportIt)
		}
	}
	for i := range len(c.Labels) {
		if _, ok := c.Labels[i]; !ok {
			return fmt.Errorf("id2label has no class %d; number the classes from 0", i)
		}
	}
	if f.names.positions != "" {
		return nil
	}
	for i := range c.Layers {
		if _, _, err := c.rope(f, c.layerType(i)).frequencies(0); err != nil {
			return err
		}
	}
	return nil
}

func (c *config) layerType(i int) layerType {
	switch {
	case c.LayerTypes != nil:
		return c.LayerTypes[i]
	case c.Window == 0, i < c.FullLayers, c.WindowPattern > 0 && (i+1)%c.WindowPattern == 0, c.RopeInterval > 0 && c.rotates(i):
		return fullAttention
	}
	return slidingAttention
}

// window is how many keys a query of layer i sees, its own included, or 0 for all.
func (c *config) window(i int) int {
	if c.layerType(i) == fullAttention {
		return 0
	}
	return c.Window
}

// isSparse reports whether layer i has experts.
func (c *config) isSparse(i int) bool {
	return c.Experts > 0 && (i+1)%max(c.SparseStep, 1) == 0 && !slices.Contains(c.DenseLayers, i)
}

func (c *config) classes() []string {
	names := make([]string, cmp.Or(len(c.Labels), c.LabelCount, 2))
	for i := range names {
		names[i] = cmp.Or(c.Labels[i], fmt.Sprint("LABEL_", i))
	}
	return names
}
