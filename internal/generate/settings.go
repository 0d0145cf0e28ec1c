package generate

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/textfile"
)

// Settings say how tokens are chosen. What is nil comes from the model's generation_config.json, or else is transformers' default.
type Settings struct {
	MaxNewTokens      *int     `json:"max_new_tokens"`
	Temperature       *float64 `json:"temperature"` // 0 is greedy
	TopK              *int     `json:"top_k"`       // 0 keeps every token
	TopP              *float64 `json:"top_p"`
	MinP              *float64 `json:"min_p"`
	RepetitionPenalty *float64 `json:"repetition_penalty"`
}

// DefaultNewTokens is the most tokens that are generated if neither the settings nor the model says.
const DefaultNewTokens = 256

// unbuilt has the keys of a generation config that would change the text, with the values at which they do not.
var unbuilt = map[string]string{
	"num_beams": "1", "no_repeat_ngram_size": "0", "min_length": "0", "min_new_tokens": "0", "typical_p": "1", "epsilon_cutoff": "0", "eta_cutoff": "0",
	"penalty_alpha": "0", "guidance_scale": "1", "suppress_tokens": "[]", "begin_suppress_tokens": "[]", "bad_words_ids": "[]", "sequence_bias": "[]",
	"stop_strings": "[]", "forced_bos_token_id": "", "forced_eos_token_id": "",
}

// modelSettings is what a model's generation_config.json says.
type modelSettings struct {
	Settings
	Sample bool `json:"do_sample"`
}

func readSettings(dir string, warn func(string)) (s modelSettings, err error) {
	path := filepath.Join(dir, "generation_config.json")
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	} else if err != nil {
		return s, badinput.Errorf("%w", err)
	}
	defer f.Close()
	var keys map[string]any
	data, err := io.ReadAll(textfile.NewReader(f))
	if err := cmp.Or(err, json.Unmarshal(data, &s), json.Unmarshal(data, &keys), s.check()); err != nil {
		return s, badinput.Errorf("%s: %w", path, err)
	}
	maps.DeleteFunc(keys, func(key string, value any) bool {
		harmless, matters := unbuilt[key]
		return !matters || value == nil || fmt.Sprint(value) == harmless
	})
	if len(keys) > 0 && warn != nil {
		warn(fmt.Sprintf("%s: dscc does not follow %s, so the text may differ from transformers'", path, show.Names(slices.Sorted(maps.Keys(keys)))))
	}
	return s, nil
}

func (s *Settings) check() error {
	within := func(x *float64, low, high float64) bool { return x == nil || low <= *x && *x <= high }
	switch {
	case s.MaxNewTokens != nil && *s.MaxNewTokens < 1:
		return errors.New("the number of new tokens must be 1 or more")
	case !within(s.Temperature, 0, math.MaxFloat32):
		return errors.New("the temperature must be 0 or more")
	case s.TopK != nil && *s.TopK < 0:
		return errors.New("top-k must be 0, which keeps every token, or more")
	case !within(s.TopP, 0, 1) || !within(s.MinP, 0, 1):
		return errors.New("top-p and min-p must be from 0 to 1")
	case !within(s.RepetitionPenalty, math.SmallestNonzeroFloat32, math.MaxFloat32):
		return errors.New("the repetition penalty must be above 0; 1 is none")
	}
	return nil
}

// newSampler follows the settings, and the model's where they are nil. A setting that only matters to sampling asks for sampling.
func newSampler(s Settings, model modelSettings, seed uint64) *sampler {
	if !model.Sample && s.TopK == nil && s.TopP == nil && s.MinP == nil {
		model.Temperature = new(0.0)
	}
	return &sampler{
		temperature: *cmp.Or(s.Temperature, model.Temperature, new(1.0)),
		topK:        *cmp.Or(s.TopK, model.TopK, new(50)),
		topP:        *cmp.Or(s.TopP, model.TopP, new(1.0)),
		minP:        *cmp.Or(s.MinP, model.MinP, new(0.0)),
		penalty:     *cmp.Or(s.RepetitionPenalty, model.RepetitionPenalty, new(1.0)),
		random:      rand.New(rand.NewPCG(seed, 0)),
	}
}
