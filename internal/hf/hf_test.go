package hf

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

const (
	tinyModels = "../../testdata/hub/models/"
	tinySizes  = `"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": null`
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func folderWithConfig(t *testing.T, config string) string {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, ConfigFile), []byte(config), 0o666))
	return dir
}

// editedModel copies one of the tiny models, with changed tensors.
func editedModel(t *testing.T, name string, edit func(map[string]*ir.Tensor)) string {
	config, err := os.ReadFile(tinyModels + name + "/config.json")
	must(t, err)
	content, err := os.ReadFile(tinyModels + name + "/model.safetensors")
	must(t, err)
	stored, err := safetensors.Parse(name, content)
	must(t, err)
	edit(stored)
	dir, edited := folderWithConfig(t, string(config)), new(bytes.Buffer)
	must(t, safetensors.Write(edited, stored))
	must(t, os.WriteFile(filepath.Join(dir, "model.safetensors"), edited.Bytes(), 0o666))
	return dir
}

func buildFolder(dir string, o Options) (*ir.Module, error) {
	m, err := Open(dir)
	if err != nil {
		return nil, err
	}
	return m.Build(o)
}

// logitsOf runs a model on one row.
func logitsOf(t *testing.T, dir string, row map[string][]int64) []float64 {
	t.Helper()
	o := Options{Batch: 1, Length: len(row[InputIDs])}
	for name := range row {
		o.Supplied = append(o.Supplied, name)
	}
	m, err := buildFolder(dir, o)
	must(t, err)
	state := interp.State{}
	for _, in := range m.WithRole(ir.Input) {
		state[in] = ir.TensorOf(in.Type, row[in.Name]...)
	}
	must(t, state.Run(m, ir.Model))
	return state[m.Global(ir.Output, "logits")].Floats()
}

func wantClose(t *testing.T, got, want []float64, tolerance float64) {
	t.Helper()
	if !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) <= tolerance }) {
		t.Errorf("got %.6g..., want %.6g...", got[:min(len(got), 6)], want[:min(len(want), 6)])
	}
}

func wantRefusal(t *testing.T, err error, phrase string) {
	t.Helper()
	if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want a refusal that says %q", err, phrase)
	}
}

func TestConfigsAreRefusedByName(t *testing.T) {
	for fields, phrase := range map[string]string{
		`"model_type": "falcon"`:                                                      `model_type "falcon" is not built`,
		`"model_type": null`:                                                          `model_type "" is not built`,
		`"quantization_config": {"bits": 4}`:                                          "quantization_config",
		`"rope_scaling": {"type": "mrope"}`:                                           `rope_type "mrope"`,
		`"rope_scaling": {"type": "longrope"}`:                                        "short_factor",
		`"rope_scaling": {"rope_type": "llama3", "factor": 8}`:                        "rope_scaling",
		`"hidden_act": "xielu"`:                                                       `hidden_act "xielu"`,
		`"hidden_size": "large"`:                                                      `hidden_size cannot be "large"`,
		`"num_hidden_layers": 1000000000`:                                             "num_hidden_layers",
		`"num_attention_heads": 4, "num_key_value_heads": 3`:                          "num_key_value_heads",
		`"head_dim": 3`:                                                               "head_dim",
		`"pad_token_id": 16`:                                                          "pad_token_id",
		`"architectures": ["LlamaForQuestionAnswering"]`:                              "LlamaForQuestionAnswering",
		`"id2label": {"1": "spam"}`:                                                   "id2label",
		`"model_type": "gpt2", "n_inner": -1`:                                         "n_inner is -1",
		`"model_type": "bert", "is_decoder": true`:                                    "is_decoder",
		`"model_type": "bert", "position_embedding_type": "rope"`:                     "position_embedding_type",
		`"model_type": "qwen2", "num_key_value_heads": 1, "layer_types": ["chunked"]`: "layer_types",
	} {
		_, err := Open(folderWithConfig(t, `{"model_type": "llama", `+tinySizes+", "+fields+"}"))
		wantRefusal(t, err, phrase)
	}
}

// Each family's defaults describe one published model, whose size is known.
func TestParameterCounts(t *testing.T) {
	for config, want := range map[string]int{
		`"llama"`: 6_738_415_616, `"mistral"`: 7_241_732_096, `"mixtral"`: 46_702_792_704, `"phi3"`: 3_821_079_552,
		`"gemma"`: 8_537_680_896, `"gemma2"`: 2_614_341_888, `"gpt2"`: 124_439_808, `"gpt_neox"`: 20_554_567_680,
		`"smollm3"`: 3_075_098_624, `"bert"`: 109_514_298, `"roberta", "max_position_embeddings": 514, "type_vocab_size": 1`: 124_697_433,
		`"distilbert"`: 66_985_530,
	} {
		m, err := buildFolder(folderWithConfig(t, "\ufeff{\"model_type\": "+config+"}\r\n"), Options{Batch: 1, Length: 4})
		must(t, err)
		got := 0
		for _, p := range m.WithRole(ir.Param) {
			got += p.Size()
		}
		if got != want {
			t.Errorf("%s has %d parameters, want %d", config, got, want)
		}
	}
}

// The expected values are transformers'.
func TestRopeFrequencies(t *testing.T) {
	const longrope = `"rope_type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]`
	for _, c := range []struct {
		scaling string
		length  int
		want    []float64 // the gain, and then the frequencies
	}{
		{`"type": "linear", "factor": 4`, 8, []float64{1, 0.25, 0.05286856, 0.01118034, 0.002364354}},
		{`"rope_type": "dynamic", "factor": 2`, 256, []float64{1, 1, 0.1466281, 0.02149979, 0.003152472}},
		{`"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4`, 8, []float64{1, 1, 0.03118546, 0.00559017, 0.001182177}},
		{`"rope_type": "yarn", "factor": 4`, 8, []float64{1.138629, 1, 0.1321714, 0.01118034, 0.002364354}},
		{longrope, 32, []float64{1.183216, 1, 0.1057371, 0.01490712, 0.002364354}},
		{longrope, 33, []float64{1.183216, 0.2, 0.03524571, 0.006388766, 0.001182177}},
	} {
		for _, form := range []string{`"rope_theta": 500, "rope_scaling": {%s`, `"rope_parameters": {"rope_theta": 500, %s`} {
			fields := fmt.Sprintf(form, c.scaling) + `, "original_max_position_embeddings": 32}`
			m, err := Open(folderWithConfig(t, `{"model_type": "llama", "max_position_embeddings": 128, `+tinySizes+", "+fields+"}"))
			must(t, err)
			angles, gain, err := m.config.rope(m.family, fullAttention).frequencies(c.length)
			must(t, err)
			wantClose(t, append([]float64{gain}, angles...), c.want, 1e-6)
		}
	}
}

func TestPackedSamplesAndPaddingAreUnseen(t *testing.T) {
	first, second := []int64{5, 9, 200}, []int64{7, 3, 3, 80, 41, 6, 6, 9, 1, 4, 77, 13, 2, 8} // longer than Gemma's window
	for _, name := range []string{"llama", "gemma3", "mixtral"} {
		dir := tinyModels + name
		alone := logitsOf(t, dir, map[string][]int64{InputIDs: second})
		positions, mask := []int64{0, 1, 2}, []int64{0, 0, 0}
		for i := range second {
			positions, mask = append(positions, int64(i)), append(mask, 1)
		}
		for input, values := range map[string][]int64{PositionIDs: positions, AttentionMask: mask} {
			together := logitsOf(t, dir, map[string][]int64{InputIDs: slices.Concat(first, second), input: values})
			wantClose(t, together[len(together)-len(alone):], alone, 1e-4)
		}
	}
}

func TestEarlierNamesLoadAndOtherHeadsAreIgnored(t *testing.T) {
	dir := editedModel(t, "bert", func(stored map[string]*ir.Tensor) {
		renamed := map[string]*ir.Tensor{"cls.seq_relationship.bias": ir.NewTensor(ir.TypeOf(ir.F32, 2))}
		for name, tensor := range stored {
			renamed[tensorFlowNames.Replace(strings.TrimPrefix(name, "bert."))] = tensor
		}
		clear(stored)
		for name, tensor := range renamed {
			stored[name] = tensor
		}
	})
	row := map[string][]int64{InputIDs: {4, 8, 15}}
	wantClose(t, logitsOf(t, dir, row), logitsOf(t, tinyModels+"bert", row), 0)
}

func TestWeightsMustSuitTheConfig(t *testing.T) {
	const norm = "model.norm.weight"
	for phrase, edit := range map[string]func(map[string]*ir.Tensor){
		`lack "model.norm.weight"`: func(stored map[string]*ir.Tensor) { delete(stored, norm) },
		"should be [48]":           func(stored map[string]*ir.Tensor) { stored[norm] = ir.NewTensor(ir.TypeOf(ir.F32, 4)) },
		"q_proj.bias":              func(stored map[string]*ir.Tensor) { stored["model.layers.0.self_attn.q_proj.bias"] = stored[norm] },
	} {
		_, err := buildFolder(editedModel(t, "llama", edit), Options{Batch: 1, Length: 2})
		wantRefusal(t, err, phrase)
	}
}

func TestAStoredHeadThatDiffersIsNotTied(t *testing.T) {
	dir := editedModel(t, "llama", func(stored map[string]*ir.Tensor) {
		stored["lm_head.weight"] = ir.NewTensor(ir.TypeOf(ir.F32, 256, 48))
	})
	wantClose(t, logitsOf(t, dir, map[string][]int64{InputIDs: {4}}), make([]float64, 256), 0)
}

func TestOtherClassesGetANewHead(t *testing.T) {
	for classes, isNew := range map[int]bool{3: false, 5: true} {
		m, err := buildFolder(tinyModels+"bert", Options{Batch: 1, Length: 2, Classes: make([]string, classes)})
		must(t, err)
		drawn := weights.OriginOf(m.Global(ir.Param, "classifier.weight").Init) == weights.Model
		if got := m.Global(ir.Output, "logits").Shape[1]; got != classes || drawn != isNew {
			t.Errorf("for %d classes there are %d logits, and that the head is new is %v", classes, got, drawn)
		}
	}
}

// No shape shows the number of heads, so to miss its other name would be to compute something else in silence.
func TestAFieldsOtherNameCounts(t *testing.T) {
	for _, fields := range []string{`"gpt2", "n_head": 12`, `"distilbert"`} {
		m, err := Open(folderWithConfig(t, `{"num_attention_heads": 4, "model_type": `+fields+"}"))
		must(t, err)
		if m.config.Heads != 4 {
			t.Errorf("%s has %d heads", fields, m.config.Heads)
		}
	}
}

func TestAnUntiedMaskedModelTakesItsDecodersBias(t *testing.T) {
	m, err := buildFolder(folderWithConfig(t, `{"model_type": "bert", "tie_word_embeddings": false, `+tinySizes+"}"), Options{Batch: 1, Length: 2})
	must(t, err)
	if m.Global(ir.Param, "cls.predictions.decoder.bias") == nil {
		t.Error("the bias is read and saved under the name that transformers ignores")
	}
}
