package generate

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/ir"
)

const (
	models = "../../testdata/hub/models/"
	sizes  = `"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "max_position_embeddings": 24, "pad_token_id": 0`
)

// open takes the name of a tiny model, or a config to give random weights.
func open(t *testing.T, name string) *hf.Model {
	t.Helper()
	dir := models + name
	if name[0] == '{' {
		dir = t.TempDir()
		fixture.Check(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(name), 0o644))
		empty, err := hf.Open(dir)
		fixture.Check(t, err)
		m, err := empty.Build(hf.Options{Batch: 1, Length: 1})
		fixture.Check(t, err)
		weights, random := driver.Weights{}, rand.New(rand.NewPCG(1, 2))
		for _, p := range m.WithRole(ir.Param) {
			weights[p.Name] = ir.NewTensor(p.Type)
			for i := range p.Size() {
				weights[p.Name].SetFloat(i, random.NormFloat64()/2)
			}
		}
		fixture.Check(t, weights.Save(filepath.Join(dir, "model.safetensors")))
	}
	model, err := Open(dir)
	fixture.Check(t, err)
	return model
}

// wholePass interprets the model that is trained, which has no cache, and returns the logits after each token.
func wholePass(t *testing.T, model *hf.Model, sequence []int32) (rows [][]float64) {
	t.Helper()
	m, err := model.Build(hf.Options{Batch: 1, Length: len(sequence)})
	fixture.Check(t, err)
	input := m.Global(ir.Input, hf.InputIDs)
	state := interp.State{input: ir.NewTensor(input.Type)}
	for i, id := range sequence {
		state[input].SetInt(i, int64(id))
	}
	fixture.Check(t, state.Run(m, ir.Model))
	logits := state.Get(m.Global(ir.Output, hf.Logits))
	all := make([]float64, logits.Size())
	for i := range all {
		all[i] = logits.Float(i)
	}
	return slices.Collect(slices.Chunk(all, len(all)/len(sequence)))
}

func TestCachedDecodingEqualsTheWholePass(t *testing.T) {
	// The prompt ends inside a chunk, and the sequence outgrows a span and every window.
	sequence := []int32{3, 9, 27, 1, 0, 39, 5, 5, 12, 30, 7, 21, 2, 18, 33, 4, 11, 25, 8, 16}
	const prompt = 7
	steps := []hf.Step{{Tokens: 4, Span: 8}, {Entry: "short", Tokens: 1, Span: 8}, {Entry: "long", Tokens: 1, Span: 24}}
	for family, name := range map[string]string{
		"windows": "gemma3",
		"experts": "mixtral",
		"learned positions": `{"model_type": "gpt2", "vocab_size": 40, "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 24,
			"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}`,
		"soft caps": `{"model_type": "gemma2", ` + sizes + `, "num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3,
			"query_pre_attn_scalar": 2, "attn_logit_softcapping": 2, "final_logit_softcapping": 3}`,
	} {
		t.Run(family, func(t *testing.T) {
			model := open(t, name)
			want := wholePass(t, model, sequence)
			fixture.Check(t, withDecoder(t.Context(), model, steps, Options{}, func(ctx context.Context, d *decoder) error {
				for n := prompt; n <= len(sequence); n++ {
					got, err := d.advance(ctx, sequence[:n])
					if err != nil {
						return err
					}
					if !slices.EqualFunc(got, want[n-1], func(a, b float64) bool { return math.Abs(a-b) < 2e-5 }) {
						return fmt.Errorf("after %d tokens the logits start with %v, not %v", n, got[:4], want[n-1][:4])
					}
				}
				return nil
			}))
		})
	}
}

func TestTheCacheIsNeverCopied(t *testing.T) {
	p, err := compile(open(t, "qwen3"), planSteps(5, 200, 256), driver.Job{})
	fixture.Check(t, err)
	defer p.Close()
	layout := p.Layout()
	cache := layout.Tensor(ir.Cache, "keys.0")
	for _, r := range layout.Routines {
		for _, in := range r.Instrs {
			for _, b := range in.Buffers {
				if in.Op == ir.OpCopy && b.Bytes >= cache.Bytes() || r.Entry != "" && b.Bytes == cache.Bytes() && b.Offset > layout.Tensor(ir.Cache, "values.1").Offset {
					t.Errorf("%v in %q of entry point %q has a buffer as large as the cache", in.Op, r.Name, r.Entry)
				}
			}
		}
	}
}

// Under longrope, every key changes once the sequence passes the trained length.
func TestRunChoosesWhatTheWholePassWould(t *testing.T) {
	model := open(t, `{"model_type": "phi3", `+sizes+`, "num_hidden_layers": 2, "original_max_position_embeddings": 8,
		"rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [5, 6, 7, 8]}}`)
	prompt := []int32{3, 9, 27, 1}
	want := slices.Clone(prompt)
	for len(want) < model.MaxLength() {
		logits := wholePass(t, model, want)[len(want)-1]
		want = append(want, int32(slices.Index(logits, slices.Max(logits))))
	}
	want = want[len(prompt):]
	if got, err := Run(t.Context(), model, prompt, Options{}); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	if got, err := Run(t.Context(), model, prompt, Options{Ends: want[2:3]}); err != nil || !slices.Equal(got, want[:slices.Index(want, want[2])+1]) {
		t.Errorf("with the end token %d, got %v, %v", want[2], got, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	if got, err := Run(ctx, model, prompt, Options{OnToken: func(int32) error { cancel(); return nil }}); !errors.Is(err, context.Canceled) || len(got) != 1 {
		t.Errorf("cancelled after a token, got %v, %v", got, err)
	}
}

func TestRefusals(t *testing.T) {
	model := open(t, "llama")
	for want, test := range map[string]struct {
		prompt int
		Settings
	}{
		"no tokens":          {},
		"shorten the prompt": {prompt: 256},
		"7 more do not fit":  {250, Settings{MaxNewTokens: new(7)}},
		"temperature":        {1, Settings{Temperature: new(math.NaN())}},
		"top-p":              {1, Settings{TopP: new(1.5)}},
		"penalty":            {1, Settings{RepetitionPenalty: new(0.0)}},
	} {
		if _, err := Run(t.Context(), model, make([]int32, test.prompt), Options{Settings: test.Settings}); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want %q", err, want)
		}
	}
	for _, path := range []string{models + "bert", "../../testdata/models/gpt2.onnx"} {
		if _, err := Open(path); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), "generate") {
			t.Errorf("%s gives %v", path, err)
		}
	}
}

func TestPlanSteps(t *testing.T) {
	for _, test := range []struct {
		prompt, length, limit int
		spans                 []int
	}{{5, 5, 8192, []int{512}}, {5, 300, 8192, []int{512, 512}}, {512, 9000, 10000, []int{512, 1024, 4096, 10000}}, {5, 9, 24, []int{24, 24}}} {
		var spans []int
		for _, step := range planSteps(test.prompt, test.length, test.limit) {
			spans = append(spans, step.Span)
		}
		if !slices.Equal(spans, test.spans) {
			t.Errorf("%+v gives %v", test, spans)
		}
	}
}

func TestSampling(t *testing.T) {
	for config, test := range map[string]struct {
		Settings
		want   []float64
		warned bool
	}{
		`{"temperature": 0.6, "num_beams": 1}`:    {want: []float64{0, 1, 0, 0}},
		`{"num_beams": 4, "do_sample": true}`:     {want: []float64{0.1, 0.4, 0.2, 0.3}, warned: true},
		`{"do_sample": true, "temperature": 0.5}`: {want: []float64{1. / 30, 16. / 30, 4. / 30, 9. / 30}},
		`{"do_sample": true, "top_k": 2}`:         {Settings: Settings{Temperature: new(0.0)}, want: []float64{0, 1, 0, 0}},
		`{"top_k": 2}`:                            {Settings: Settings{Temperature: new(1.0)}, want: []float64{0, 4. / 7, 0, 3. / 7}},
		`{}`:                                      {Settings: Settings{TopP: new(0.75)}, want: []float64{0, 4. / 9, 2. / 9, 3. / 9}},
		`{"do_sample": true, "min_p": 0.6}`:       {want: []float64{0, 4. / 7, 0, 3. / 7}},
		`{"repetition_penalty": 1.4}`:             {want: []float64{0, 0, 0, 1}},
		`{"repetition_penalty": 1.3}`:             {want: []float64{0, 1, 0, 0}}, // it applies once, however often the token came
	} {
		dir, warned := t.TempDir(), false
		fixture.Check(t, os.WriteFile(filepath.Join(dir, "generation_config.json"), []byte(config), 0o644))
		own, err := readSettings(dir, func(string) { warned = true })
		fixture.Check(t, err)
		const draws = 10000
		s, shares := newSampler(test.Settings, own, 1), make([]float64, 4)
		for range draws {
			id, err := s.next([]float64{math.Log(0.1), math.Log(0.4), math.Log(0.2), math.Log(0.3)}, []int32{1, 0, 1})
			fixture.Check(t, err)
			shares[id] += 1. / draws
		}
		if warned != test.warned || !slices.EqualFunc(shares, test.want, func(a, b float64) bool { return math.Abs(a-b) <= min(0.015, b) }) {
			t.Errorf("%s draws %.3f, not %.3f; it warned: %v", config, shares, test.want, warned)
		}
	}
	if _, err := new(sampler).next([]float64{1, math.NaN()}, nil); err == nil {
		t.Error("a token was chosen from a NaN")
	}
}

func TestKthLargest(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	values := make([]float64, 200)
	for i := range values {
		values[i] = float64(random.IntN(60))
	}
	for k, sorted := 1, slices.Sorted(slices.Values(values)); k < len(values); k++ {
		if got := kthLargest(values, k); got != sorted[len(values)-k] {
			t.Errorf("number %d is %v, not %v", k, sorted[len(values)-k], got)
		}
	}
}
