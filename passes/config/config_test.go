package config

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/program"
)

// with is a config that has a batch size and an optimizer, and then more.
func with(more string) string {
	return `{"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "AdamW"}, ` + more + "}"
}

func defaults() Config {
	return Config{
		Ranks: 2, MicroBatch: 4, Accumulation: 1, Precision: ir.F32, BucketBytes: 25 << 20,
		Optimizer: Optimizer{Algorithm: AdamW, Betas: [2]float64{0.9, 0.999}, Epsilon: 1e-8, BiasCorrection: true},
		Schedule:  program.Schedule{MaxLR: 1e-3},
	}
}

var accepted = []struct {
	name, text, set string
	change          func(*Config)
	notes           []string
}{
	{name: "defaults", text: with("")},
	{name: "hjson", text: "# a remark\ntrain_batch_size: 8 // another\noptimizer: {\ntype: adamw\n},\n_comment: more"},
	{name: "off", text: with(`"zero_optimization": {"stage": 0, "offload_param": {"device": "none"}}, "fp16": {"enabled": false},
		"dscc": {"ddp_backend": "pytorch_ddp", "wrap": []}, "communication_data_type": "fp32", "scheduler": null`)},
	{name: "legacy", text: with(`"bfloat16": {"enabled": true}, "zero_optimization": false`), change: func(c *Config) { c.Precision = ir.BF16 }},
	{name: "set over legacy", text: with(`"bfloat16": {"enabled": true}`), set: "bf16.enabled=False"},
	{name: "idle", text: with(`"steps_per_print": 10, "fp16": {"enabled": false, "loss_scale": 0, "hysteresis": 2}, "wandb": {"team": "x"}`),
		notes: []string{"steps_per_print, fp16.{loss_scale, hysteresis}, wandb"}},
	{name: "no optimizer", text: `{"train_batch_size": 8}`, notes: []string{"the optimizer is AdamW"}},
	{name: "Adam decouples decay", text: with(""), set: "optimizer.type=Adam optimizer.params.weight_decay=.1",
		change: func(c *Config) { c.Optimizer.WeightDecay = 0.1 }},
	{name: "plain Adam", text: with(""), set: "optimizer.type=Adam optimizer.params={adam_w_mode:false,betas:[0.5,0.75],eps:1e-6,bias_correction:false}",
		change: func(c *Config) { c.Optimizer = Optimizer{Algorithm: Adam, Betas: [2]float64{0.5, 0.75}, Epsilon: 1e-6} }},
	{name: "AdamW stays AdamW", text: with(""), set: "optimizer.params.adam_w_mode=false", notes: []string{"adam_w_mode has no effect"}},
	{name: "SGD", text: `{"train_batch_size": 8, "optimizer": {"params": {"lr": 0.1, "momentum": 0.9, "nesterov": true}, "type": "SGD"}}`,
		change: func(c *Config) {
			c.Optimizer, c.Schedule.MaxLR = Optimizer{Algorithm: SGD, Momentum: 0.9, Nesterov: true}, 0.1
		}},
	{name: "warm-up to the optimizer's rate", text: with(`"scheduler": {"type": "WarmupLR"}`), set: "optimizer.params.lr=0.5",
		change: func(c *Config) { c.Schedule = program.Schedule{Kind: program.WarmupLR, MaxLR: 0.5, WarmupSteps: 1000} },
		notes:  []string{"ends at step 100, still warming up"}},
	{name: "warm-up to its own rate", set: "optimizer.params.lr=0.5",
		text: with(`"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.1, "warmup_max_lr": 0.2, "warmup_num_steps": 5e1, "warmup_type": "linear"}}`),
		change: func(c *Config) {
			c.Schedule = program.Schedule{Kind: program.WarmupLR, MinLR: 0.1, MaxLR: 0.2, WarmupSteps: 50, LinearWarmup: true}
		},
		notes: []string{"lr = 0.5 has no effect"}},
	{name: "removed by null", text: with(`"scheduler": {"type": "OneCycle"}, "mine": 1`), set: "scheduler=null mine=null"},
	{name: "bucket in elements", text: with(`"zero_optimization": {"reduce_bucket_size": 5e8}`), change: func(c *Config) { c.BucketBytes = 2e9 }},
	{name: "bucket cap wins", text: with(`"zero_optimization": {"reduce_bucket_size": 5e8}, "dscc": {"bucket_cap_mb": 0.1}`),
		change: func(c *Config) { c.BucketBytes = 104858 }, notes: []string{"reduce_bucket_size has no effect"}},
	{name: "auto", set: "train_micro_batch_size_per_gpu=4",
		text: `{"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto",
			"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}`,
		change: func(c *Config) { c.Clip, c.Schedule = 1, program.Schedule{Kind: program.WarmupLR, MaxLR: 5e-5} },
		notes:  []string{"train_batch_size = 8, gradient_clipping = 1, optimizer.params.lr = 0.00005, scheduler.params.warmup_max_lr = 0.00005"}},
}

func TestAccepted(t *testing.T) {
	for _, test := range accepted {
		t.Run(test.name, func(t *testing.T) {
			var notes []string
			got, err := Parse("ds.json", []byte(test.text), Options{
				Ranks: 2, Set: strings.Fields(test.set), TotalSteps: 100, Note: func(s string) { notes = append(notes, s) },
			})
			if err != nil {
				t.Fatal(err)
			}
			want := defaults()
			if test.change != nil {
				test.change(&want)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
			if len(notes) != len(test.notes) || len(notes) > 0 && !strings.Contains(notes[0], test.notes[0]) {
				t.Errorf("notes are %q, want %q", notes, test.notes)
			}
			checkRoundTrip(t, got)
		})
	}
}

func checkRoundTrip(t *testing.T, c Config) {
	t.Helper()
	text, err := json.Marshal(c)
	if err != nil {
		t.Fatal(err)
	}
	if again, err := Parse("resolved", text, Options{Ranks: c.Ranks}); err != nil || again != c {
		t.Errorf("%s reads back as %+v, %v", text, again, err)
	}
}

func TestBatchTriple(t *testing.T) {
	const absent, auto = "null", `"auto"`
	for _, test := range []struct {
		batch, micro, accumulation string
		fixed                      int
		want                       [2]int
	}{
		{"24", "4", "3", 0, [2]int{4, 3}},
		{"24", "4", absent, 0, [2]int{4, 3}},
		{"24", absent, "3", 0, [2]int{4, 3}},
		{absent, "4", "3", 0, [2]int{4, 3}},
		{"24", absent, absent, 0, [2]int{12, 1}},
		{absent, "4", absent, 6, [2]int{4, 1}},
		{auto, auto, auto, 0, [2]int{8, 1}},
		{auto, auto, "3", 6, [2]int{6, 3}},
		{"24", auto, auto, 6, [2]int{6, 2}},
		{"24", auto, auto, 0, [2]int{12, 1}},
	} {
		text := `{"train_batch_size": ` + test.batch + `, "train_micro_batch_size_per_gpu": ` + test.micro +
			`, "gradient_accumulation_steps": ` + test.accumulation + "}"
		c, err := Parse("ds.json", []byte(text), Options{Ranks: 2, DefaultMicroBatch: test.fixed})
		if got := [2]int{c.MicroBatch, c.Accumulation}; err != nil || got != test.want {
			t.Errorf("%s: got %v, %v, want %v", text, got, err, test.want)
		}
	}
}

func TestLoad(t *testing.T) {
	o := Options{Ranks: 2, DefaultMicroBatch: 4, Note: func(s string) { t.Errorf("note: %s", s) }}
	if c, err := Load("", o); err != nil || c != defaults() {
		t.Errorf("with no file: %+v, %v", c, err)
	}
	if c, err := Load("", Options{Set: []string{"gradient_accumulation_steps=3"}}); err != nil || c.MicroBatch != 8 || c.Accumulation != 3 {
		t.Errorf("with --set alone: %+v, %v", c, err)
	}
	for _, ranks := range []int{-1, 65537} {
		if _, err := Load("", Options{Ranks: ranks}); !errors.Is(err, badinput.Err) {
			t.Errorf("%d ranks: %v", ranks, err)
		}
	}
	text := "// größe\n" + with("\n")
	wide := func(order binary.ByteOrder, text string) string {
		data, _ := binary.Append(nil, order, utf16.Encode([]rune(text)))
		return string(data)
	}
	for name, content := range map[string]string{
		"bom": "\ufeff" + text, "crlf": strings.ReplaceAll(text, "\n", "\r\n"), "cr": strings.ReplaceAll(text, "\n", "\r"),
		"le": wide(binary.LittleEndian, "\ufeff"+text), "be": wide(binary.BigEndian, "\ufeff"+text), "bare": wide(binary.LittleEndian, text),
	} {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte(content), 0o666); err != nil {
			t.Fatal(err)
		}
		if c, err := Load(path, o); err != nil || c != defaults() {
			t.Errorf("%s: %+v, %v", name, c, err)
		}
	}
}

var refused = []struct{ text, set, want string }{
	{"", "", "ds.json: it is empty"},
	{"[1]", "", "not a JSON object"},
	{with("") + "\x00\x00junk", "", "not text"},
	{strings.Repeat(" ", maxFileBytes+1), "", "over the limit"},
	{"{\n\"a\": 1\n\"b\" 2\n}", "", "at line 3"},
	{with(`"bf16": {"enabled": true, "enabled": false}`), "", `key "enabled" appears twice`},
	{with(`"bf16": {"enabled": true}, "bfloat16": {"enabled": false}`), "", "bf16.enabled is given twice"},
	{with(`"gradient_cliping": 1`), "", `ds.json: unknown key "gradient_cliping"; did you mean "gradient_clipping"?`},
	{with(`"zero_optimisation": {"stage": 0}`), "", `did you mean "zero_optimization"?`},
	{with(`"bucket_cap_mb": 1`), "", `did you mean "dscc.bucket_cap_mb"?`},
	{with(`"\u001b[2J": 1`), "", `unknown key "\x1b[2J"; remove it`},
	{with(""), "optimiser.params.lr=1", `in --set, unknown key "optimiser.params.lr"; did you mean "optimizer.params.lr"?`},
	{with(""), "optimizer.params.max_grad_norm=1", `did you mean "gradient_clipping"?`},
	{with(""), "gradient_clipping", "--set gradient_clipping: write KEY=VALUE"},
	{with(""), "optimizer.params.betas=[0.9", "not valid JSON"},
	{with(`"bf16": true`), "", "it must be an object, with keys such as bf16.enabled"},
	{with(`"bf16": {"enabled": 1}`), "", "must be true or false"},
	{with(`"gradient_clipping": -1`), "", "gradient_clipping is -1; it must be a number from 0"},
	{with(""), "gradient_clipping=NaN", "must be a number"},
	{with(`"gradient_accumulation_steps": 1.5`), "", "must be a whole number"},
	{with(`"gradient_accumulation_steps": 0`), "", "must be a whole number from 1"},
	{with(`"gradient_accumulation_steps": 2e9`), "", "= 16000000000 samples a step, and the limit"},
	{with(""), "optimizer.params.betas=[0.9,1]", "below 1"},
	{with(""), "optimizer.type=AdmaW", `did you mean "AdamW"?`},
	{with(""), "optimizer.type=Homemade", "does not know; use Adam or AdamW or SGD"},
	{with(""), "gradient_cliping=null", `did you mean "gradient_clipping"?`},
	{with(""), "optimizer.params.momentum=0.9", "momentum is for SGD, not AdamW"},
	{with(""), "optimizer.type=SGD optimizer.params.nesterov=true", "needs momentum"},
	{with(`"scheduler": {"params": {"warmup_max_lr": "auto"}}`), "", "no type"},
	{with(`"zero_optimization": {"stage": "auto"}`), "", "nothing supplies it; add --set zero_optimization.stage=N"},
	{with(`"train_batch_size": 30`), "", "30 is not a multiple of train_micro_batch_size_per_gpu 4 × 2 ranks = 8; make it 24 or 32"},
	{`{"train_batch_size": 1}`, "", "× 2 ranks = 2; make it 2"},
	{with(`"train_batch_size": 32, "gradient_accumulation_steps": 2`), "", "is 32, but train_micro_batch_size_per_gpu 4 × gradient_accumulation_steps 2 × 2 ranks = 16"},
	{`{"gradient_accumulation_steps": 2}`, "", "there is no batch size"},
	{with(`"zero_optimization": true, "fp16": {"enabled": true}, "dscc": {"wrap": ["h.*"]}`), "optimizer.type=lamb optimizer.params.max_coeff=1",
		`ds.json: not built yet: zero_optimization.stage = 1 (use 0), fp16.enabled = true (use false), dscc.wrap = ["h.*"] (remove it), ` +
			`optimizer.type = "Lamb" (use Adam or AdamW or SGD)`},
}

func TestRefused(t *testing.T) {
	for _, test := range refused {
		_, err := Parse("ds.json", []byte(test.text), Options{Ranks: 2, Set: strings.Fields(test.set)})
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v\nwant bad input with %s", err, test.want)
		}
	}
}

// A key marked as built that nothing reads would be ignored in silence.
func TestEveryBuiltKeyMatters(t *testing.T) {
	for _, k := range keys {
		if k.status != statusBuilt {
			continue
		}
		base := []string{"scheduler.type=WarmupLR", "optimizer.type=Adam"}
		if len(k.owners) == 1 {
			base = append(base, "optimizer.type="+k.owners[0], "optimizer.params.momentum=0.25")
		}
		results := map[Config]bool{}
		for _, value := range []string{"null", "0.5", "16", "true", "false", "linear", "[0.1,0.2]"} {
			if c, err := Load("", Options{Set: append(base, k.path+"="+value)}); err == nil {
				results[c] = true
			}
		}
		if len(results) < 2 {
			t.Errorf("no value of %s changes the config", k.path)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, test := range accepted {
		f.Add(test.text, test.set)
	}
	for _, test := range refused {
		f.Add(test.text[:min(len(test.text), 1000)], test.set)
	}
	f.Fuzz(func(t *testing.T, text, set string) {
		c, err := Parse("ds.json", []byte(text), Options{Ranks: 2, Set: strings.Fields(set), Note: func(string) {}})
		if err == nil {
			checkRoundTrip(t, c)
		} else if !errors.Is(err, badinput.Err) || strings.ContainsRune(err.Error(), '\x1b') {
			t.Errorf("bad error %q", err)
		}
	})
}
