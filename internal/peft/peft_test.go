package peft

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/passes/strategy"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantRefusal(t *testing.T, err error, phrase string) {
	t.Helper()
	if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want a refusal with %q", err, phrase)
	}
}

func TestConfigsAreHonouredOrRefusedByName(t *testing.T) {
	for fields, want := range map[string]string{
		`"use_dora": false, "bias": "none", "loftq_config": {}, "init_lora_weights": "gaussian", "later": null`: "",

		`"use_dora": true`:                  "use_dora = true is not built",
		`"bias": "lora_only"`:               "bias",
		`"init_lora_weights": "pissa"`:      "init_lora_weights",
		`"target_parameters": ["a.b"]`:      "target_parameters",
		`"a_later_variant": {"rank": 2}`:    "a_later_variant",
		`"peft_type": "IA3"`:                `peft_type is "IA3"`,
		`"r": "8"`:                          "r cannot be string",
		`"rank_pattern": {"q_proj": 0}`:     "rank_pattern has 0",
		`"alpha_pattern": {"q_proj": "x"}`:  "cannot be string",
		`"layers_to_transform": ["first"]`:  "cannot be string",
		`"target_modules": {"q_proj": [1]}`: "cannot be object",
	} {
		_, err := parseConfig([]byte(`{"peft_type": "LORA", ` + fields + "}"))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", fields, err, want)
		}
	}
}

func TestModulesMatchAsInPEFT(t *testing.T) {
	paths := []string{"model.layers.0.attn.q", "model.layers.1.attn.q", "model.layers.1.attn.qq", "model.layers.1.mlp.3.q"}
	for fields, want := range map[string][]float64{ // each path's scale, or 0
		`"target_modules": ["q"]`:                                                         {2, 2, 0, 2},
		`"target_modules": "q"`:                                                           {0, 0, 0, 0},
		`"target_modules": "(?!.*mlp).*\\.q+"`:                                            {2, 2, 2, 0},
		`"target_modules": ["q"], "layers_to_transform": 1`:                               {0, 2, 0, 2},
		`"target_modules": ["q"], "layers_to_transform": [3], "layers_pattern": "mlp"`:    {0, 0, 0, 2},
		`"target_modules": ["q"], "exclude_modules": ".*0.*", "modules_to_save": ["mlp"]`: {0, 2, 0, 0},
		`"target_modules": ["q"], "use_rslora": true`:                                     {4, 4, 0, 4},
		`"target_modules": ["q"], "rank_pattern": {"q": 8, "0.attn.q": 1}`:                {1, 1, 0, 1},
		`"target_modules": ["q"], "alpha_pattern": {"1.attn.q": 2, "^model.*": 12}`:       {3, 0.5, 0, 3},
	} {
		c, err := parseConfig([]byte(`{"peft_type": "LORA", "r": 4, ` + fields + "}"))
		check(t, err)
		c, err = parseConfig(c.Text()) // what is saved must mean the same
		check(t, err)
		match, got := newMatcher(c), make([]float64, len(paths))
		for i, path := range paths {
			if match.targets(path) {
				_, got[i] = match.rankAndScale(path)
			}
		}
		if !slices.Equal(got, want) || match.err != nil {
			t.Errorf("%s: got %v and %v, want %v", fields, got, match.err, want)
		}
	}
}

// model has each kind of layer, and one whose weight it applies both ways round.
func model(t *testing.T, width int) *ir.Module {
	m, err := nn.Build(1, func(b *nn.Builder) {
		x := b.Linear("h.0.up", b.Embedding("embed", b.Input("ids", ir.I64, 2, 3), 7, 4), width)
		b.In("h.0.down", func() { x = b.MatMul(x, b.Param("weight", nn.Normal(1), width, 4)) })
		x = b.MatMul(b.Op(ir.OpTanh, x), b.Transpose(b.Shared("h.0.down.weight"), 1, 0))
		b.Output("logits", b.Linear("head", x, 7))
	})
	check(t, err)
	return m
}

func logits(t *testing.T, m *ir.Module) []float64 {
	ids := m.Global(ir.Input, "ids")
	state := interp.State{ids: ir.TensorOf(ids.Type, 0, 6, 3, 1, 1, 5)}
	for _, p := range m.WithRole(ir.Param) {
		var err error
		state[p], err = ir.ReadAll(p.Init)
		check(t, err)
	}
	check(t, state.Run(m, ir.Model))
	return state[m.Global(ir.Output, "logits")].Floats()
}

func distance(a, b []float64) (most float64) {
	for i := range a {
		most = max(most, math.Abs(a[i]-b[i]))
	}
	return most
}

func TestThePassAndMergingAgree(t *testing.T) {
	base := model(t, 5)
	a, err := New(strategy.LoRA{Rank: 2, Alpha: 3, Targets: []string{"embed", "up", "down", "head"}}, base, Base{})
	check(t, err)
	adapt := func() (*passes.Adapter, []float64) {
		m := base.Clone()
		fitted, _, err := a.Fit(m, nil)
		check(t, err)
		_, err = passes.RunOnly(m, passes.Job{Adapter: fitted}, "lora")
		check(t, err)
		return fitted, logits(t, m)
	}
	if _, got := adapt(); !slices.Equal(got, logits(t, base)) {
		t.Error("a new adapter changes the model")
	}
	for name, s := range a.Tensors {
		random, numbers := ir.NewTensor(s.Stored()), rand.New(rand.NewPCG(1, uint64(len(name))))
		for i := range random.Size() {
			random.SetFloat(i, numbers.NormFloat64()/2)
		}
		a.Tensors[name] = random
	}
	fitted, want := adapt()
	for _, u := range fitted.Updates {
		if distance(logits(t, base), want) < 0.01 {
			t.Errorf("the update of %s has no effect", u.Module)
		}
		p := base.Global(ir.Param, u.Weight)
		merged, err := Merged(p.Init, u, fitted.Values)
		check(t, err)
		whole := ir.NewTensor(p.Type)
		check(t, errors.Join(merged.ReadAt(whole.Data[:4*3], 0), merged.ReadAt(whole.Data[4*3:], 3))) // a read may end within a row
		p.Init = whole
	}
	if off := distance(logits(t, base), want); len(fitted.Updates) != 4 || !(off < 1e-5) {
		t.Errorf("with %d updates merged, the logits are off by %v", len(fitted.Updates), off)
	}
}

func TestAnAdapterForAnotherModelIsRefused(t *testing.T) {
	a, err := New(strategy.LoRA{Rank: 2, Alpha: 2}, model(t, 5), Base{Name: "owner/base"})
	check(t, err)
	if !slices.Equal(a.Config.Targets.names, []string{"down", "up"}) || a.Config.Whole != nil {
		t.Errorf("the config is %s", a.Config.Text())
	}
	_, _, err = a.Fit(model(t, 6), nil)
	wantRefusal(t, err, `should be [6,2]; use the model that it was trained on, which was "owner/base"`)

	a.Tensors["h.1.up.lora_A.weight"] = a.Tensors["h.0.up.lora_A.weight"]
	_, _, err = a.Fit(model(t, 5), nil)
	wantRefusal(t, err, `no place for "h.1.up.lora_A.weight"`)

	delete(a.Tensors, "h.1.up.lora_A.weight")
	delete(a.Tensors, "h.0.up.lora_B.weight")
	_, _, err = a.Fit(model(t, 5), nil)
	wantRefusal(t, err, `lacks "h.0.up.lora_B.weight"`)
}

func TestASampleAllowsOnlyForRounding(t *testing.T) {
	weight := ir.TensorOf(ir.TypeOf(ir.F32, 3), 0.123456, -3e-6, 77.7)
	sample := Sample{"w", firstValues(weight)}
	check(t, errors.Join(sample.Check(weight.Convert(ir.BF16), nil), sample.Check(weight.Convert(ir.F16), nil)))
	weight.SetFloat(0, 0.126)
	wantRefusal(t, sample.Check(weight, nil), "trained on other weights")
}

func TestAPickleIsNeverOpened(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{ConfigFile, "adapter_model.bin"} {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(`{"peft_type": "LORA"}`), 0o666))
	}
	_, err := Open(dir)
	wantRefusal(t, err, "opens no pickle")
}
