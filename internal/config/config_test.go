package config

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// with is a config that has a batch size and an optimizer, and then more.
func with(more string) string {
	return `{"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "AdamW"}, ` + more + "}"
}

func withRate(more string) string {
	return strings.Replace(with(more), `"AdamW"`, `"AdamW", "params": {"lr": 0.5}`, 1)
}

const defaultsNote = "defaults in use"

// besideDefaults passes on every note but the one that lists defaults, which nearly every file gets.
func besideDefaults(hear func(string)) func(string) {
	return func(note string) {
		if !strings.Contains(note, defaultsNote) {
			hear(note)
		}
	}
}

func defaults() Config {
	return Config{
		Ranks: 2, MicroBatch: 4, Accumulation: 1, Precision: ir.F32, GradType: ir.F32, Timeout: 600,
		Reduction: strategy.Reduction{Wire: ir.F32, Predivide: 1, BucketBytes: 25 << 20},
		Pipeline:  strategy.Pipeline{Stages: 1, Partition: strategy.ByParameters},
		Optimizer: strategy.Optimizer{Algorithm: strategy.AdamW, Betas: [2]float64{0.9, 0.999}, Epsilon: 1e-8, BiasCorrection: true},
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
		change: func(c *Config) {
			c.Optimizer = strategy.Optimizer{Algorithm: strategy.Adam, Betas: [2]float64{0.5, 0.75}, Epsilon: 1e-6}
		}},
	{name: "AdamW stays AdamW", text: with(""), set: "optimizer.params.adam_w_mode=false", notes: []string{"adam_w_mode = false has no effect"}},
	{name: "SGD", text: `{"train_batch_size": 8, "optimizer": {"params": {"lr": 0.1, "momentum": 0.9, "nesterov": true}, "type": "SGD"}}`,
		change: func(c *Config) {
			c.Optimizer, c.Schedule.MaxLR = strategy.Optimizer{Algorithm: strategy.SGD, Momentum: 0.9, Nesterov: true}, 0.1
		}},
	{name: "warm-up to the optimizer's rate", text: with(`"scheduler": {"type": "WarmupLR"}`), set: "optimizer.params.lr=0.5",
		change: func(c *Config) { c.Schedule = program.Schedule{Kind: program.WarmupLR, MaxLR: 0.5, WarmupSteps: 1000} },
		notes:  []string{"ends at step 100, still warming up"}},
	{name: "warm-up to its own rate",
		text: withRate(`"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.1, "warmup_max_lr": 0.2, "warmup_num_steps": 5e1, "warmup_type": "linear"}}`),
		change: func(c *Config) {
			c.Schedule = program.Schedule{Kind: program.WarmupLR, MinLR: 0.1, MaxLR: 0.2, WarmupSteps: 50, LinearWarmup: true}
		},
		notes: []string{"lr = 0.5 has no effect"}},
	{name: "removed by null", text: with(`"scheduler": {"type": "OneCycle"}, "mine": 1`), set: "scheduler=null mine=null"},
	{name: "bucket in elements", text: with(`"zero_optimization": {"reduce_bucket_size": 5e8}`), change: func(c *Config) { c.Reduction.BucketBytes = 2e9 }},
	{name: "bucket cap wins", text: with(`"zero_optimization": {"reduce_bucket_size": 5e8}, "dscc": {"bucket_cap_mb": 0.1}`),
		change: func(c *Config) { c.Reduction.BucketBytes = 104858 }, notes: []string{"reduce_bucket_size = 500000000 has no effect"}},
	{name: "auto", set: "train_micro_batch_size_per_gpu=4",
		text: `{"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto",
			"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}`,
		change: func(c *Config) { c.Clip, c.Schedule = 1, program.Schedule{Kind: program.WarmupLR, MaxLR: 5e-5} },
		notes:  []string{"train_batch_size = 8, gradient_clipping = 1, optimizer.params.lr = 0.00005, scheduler.params.warmup_max_lr = 0.00005"}},

	{name: "fp16", text: with(`"fp16": {"enabled": true}`), change: func(c *Config) {
		c.Precision, c.LossScale = ir.F16, program.LossScale{Initial: 65536, Dynamic: true, Window: 1000, Hysteresis: 2, Min: 1}
	}},
	{name: "dynamic scale", text: with(`"fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 8, "loss_scale_window": 4,
		"hysteresis": 3, "consecutive_hysteresis": true, "min_loss_scale": 0.5}`), change: func(c *Config) {
		c.Precision, c.LossScale = ir.F16, program.LossScale{Initial: 256, Dynamic: true, Window: 4, Hysteresis: 3, Consecutive: true, Min: 0.5}
	}},
	{name: "static scale", text: with(`"fp16": {"enabled": true, "loss_scale": 100, "loss_scale_window": 0, "hysteresis": "auto"}`),
		change: func(c *Config) { c.Precision, c.LossScale = ir.F16, program.LossScale{Initial: 100} },
		notes:  []string{"does not have: fp16.{loss_scale_window, hysteresis}"}},
	{name: "the wire follows the accumulators", text: with(`"data_types": {"grad_accum_dtype": "bfloat16"}, "zero_optimization": {"reduce_bucket_size": 100}`),
		change: func(c *Config) {
			c.GradType, c.Reduction = ir.BF16, strategy.Reduction{Wire: ir.BF16, Predivide: 1, BucketBytes: 200}
		}},
	{name: "ZeRO divides first in 16 bits", text: with(`"communication_data_type": "fp16", "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}`),
		change: func(c *Config) {
			c.Reduction.Wire, c.Reduction.Predivide, c.Sharding = ir.F16, 2, Sharding{Stage: 2, GatherBucket: 5e8}
		},
		notes: []string{"reduce_bucket_size = 13107200"}},
	{name: "predivide", text: with(`"gradient_predivide_factor": 8, "communication_data_type": "bfp16", "zero_optimization": true`),
		change: func(c *Config) {
			c.Reduction.Wire, c.Reduction.Predivide, c.Sharding = ir.BF16, 8, Sharding{Stage: 1, GatherBucket: 5e8}
		}},
	{name: "prescale", text: with(`"gradient_predivide_factor": 8, "prescale_gradients": true`),
		change: func(c *Config) { c.Reduction.Predivide = 2 }, notes: []string{"gradient_predivide_factor = 8 has no effect"}},

	{name: "O1", text: with(`"dscc": {"amp_level": "o1", "custom_white_list": ["relu", "matmul_v2"], "main_grad": false}`), set: "dscc.custom_black_list=exp",
		change: func(c *Config) {
			c.Precision, c.AMP = ir.BF16, strategy.AMP{Level: strategy.O1, White: []string{"relu", "matmul_v2"}, Black: []string{"exp"}}
		},
		notes: []string{"so the precision is bf16", "main_grad = false has no effect"}},
	{name: "O2", text: with(`"bf16": {"enabled": true}, "dscc": {"amp_level": "O2", "custom_white_list": []}`),
		change: func(c *Config) { c.Precision, c.AMP.Level = ir.BF16, strategy.O2 }},
	{name: "O2 without main_grad", text: with(`"fp16": {"enabled": true, "loss_scale": 1}, "dscc": {"amp_level": "O2", "main_grad": false}`),
		change: func(c *Config) {
			c.Precision, c.AMP.Level, c.LossScale.Initial, c.GradType, c.Reduction.Wire = ir.F16, strategy.O2, 1, ir.F16, ir.F16
		}},

	{name: "stage 1", text: with(`"zero_optimization": {"stage": 1, "allgather_bucket_size": 2e8, "stage3_max_live_parameters": 5, "stage3_prefetch_bucket_size": "auto"}`),
		change: func(c *Config) { c.Sharding = Sharding{Stage: 1, GatherBucket: 2e8} },
		notes:  []string{"does not have: zero_optimization.{stage3_max_live_parameters, stage3_prefetch_bucket_size}"}},
	{name: "stage 3", text: with(`"zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": "auto", "allgather_bucket_size": 7}`),
		change: func(c *Config) { c.Sharding = Sharding{Stage: 3, PrefetchBucket: 5e7, MaxLive: 1e9, Persist: 1e5} },
		notes:  []string{"stage3_prefetch_bucket_size = 50000000", "does not have: zero_optimization.allgather_bucket_size"}},
	{name: "either spelling", set: "zero_optimization.param_persistence_threshold=3",
		text:   with(`"zero_optimization": {"stage": 3, "prefetch_bucket_size": 2, "max_live_parameters": 0, "stage3_param_persistence_threshold": 9}`),
		change: func(c *Config) { c.Sharding = Sharding{Stage: 3, PrefetchBucket: 2, Persist: 3} }},
	{name: "offload", text: with(`"zero_optimization": {"stage": 3, "cpu_offload": true, "offload_param": {"device": "nvme", "pin_memory": true}}`),
		change: func(c *Config) {
			c.Sharding, c.Offload = Sharding{Stage: 3, PrefetchBucket: 5e7, MaxLive: 1e9, Persist: 1e5}, Offload{Optimizer: true, Param: true}
		},
		notes: []string{`"nvme" is taken as cpu`, "offload_param.pin_memory"}},
	{name: "offload without ZeRO", text: with(`"zero_optimization": {"cpu_offload": true, "offload_param": {"device": "cpu"}}`),
		notes: []string{"ZeRO is off", "only ZeRO stage 3"}},

	{name: "torch_adam decays", text: with(""), set: "optimizer.type=Adam optimizer.params.torch_adam=true",
		change: func(c *Config) { c.Optimizer.WeightDecay = 0.01 }, notes: []string{"weight_decay, so it is 0.01"}},
	{name: "torch_adam with its own decay", text: with(""), set: "optimizer.params={torch_adam:true,weight_decay:0}"},
	{name: "torch_adam with the Trainer's decay", text: with(""), set: "optimizer.params={torch_adam:true,weight_decay:'auto'}", notes: []string{"weight_decay = 0"}},
	{name: "torch's plain Adam", text: with(""), set: "optimizer.type=Adam optimizer.params={torch_adam:true,adam_w_mode:false}",
		change: func(c *Config) { c.Optimizer.Algorithm = strategy.Adam }},
	{name: "legacy Adam", text: with(""), set: "optimizer.type=DeepSpeed_Adam"},
	{name: "Lion", text: with(""), set: "optimizer.type=lion",
		change: func(c *Config) {
			c.Optimizer = strategy.Optimizer{Algorithm: strategy.Lion, Betas: [2]float64{0.9, 0.999}}
		}},
	{name: "Lamb under ZeRO", text: with(`"zero_optimization": true`), set: "optimizer.type=LAMB", change: func(c *Config) {
		c.Optimizer.Algorithm, c.Optimizer.MinTrust, c.Optimizer.MaxTrust = strategy.Lamb, 0.01, 10
		c.Sharding = Sharding{Stage: 1, GatherBucket: 5e8}
	}},
	{name: "Adagrad", text: with(""), set: "optimizer.type=Adagrad optimizer.params.lr_decay=0",
		change: func(c *Config) {
			c.Optimizer, c.Schedule.MaxLR = strategy.Optimizer{Algorithm: strategy.Adagrad, Epsilon: 1e-10}, 0.01
		}},
	{name: "groups", text: with(`"dscc": {"no_decay": true}`),
		set: `dscc.param_groups=[{"params":["*.wte.*","*.wpe.*"],"weight_decay":0},{"params":"head.*","lr_scale":10,"//":"new"}]`,
		change: func(c *Config) {
			c.Optimizer.NoDecay = true
			c.Optimizer.Groups = []strategy.Group{{Params: []string{"*.wte.*", "*.wpe.*"}, WeightDecay: new(0.0), LRScale: 1}, {Params: []string{"head.*"}, LRScale: 10}}
		}},

	{name: "decay over the run", set: "optimizer.params.lr=0.5",
		text: with(`"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": "auto", "total_num_steps": "auto"}}`),
		change: func(c *Config) {
			c.Schedule = program.Schedule{Kind: program.WarmupDecayLR, MaxLR: 0.5, WarmupSteps: 9, TotalSteps: 100}
		},
		notes: []string{"total_num_steps = 100"}},
	{name: "decay starts from the optimizer's rate", set: "optimizer.params.lr=0.5",
		text: with(`"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 9, "total_num_steps": 50}}`),
		change: func(c *Config) {
			c.Schedule = program.Schedule{Kind: program.WarmupDecayLR, MaxLR: 0.5, WarmupSteps: 9, TotalSteps: 50}
		},
		notes: []string{"past the end of the schedule"}},
	{name: "cosine", text: with(`"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 9, "warmup_min_ratio": 0.25}}`),
		change: func(c *Config) {
			c.Schedule = program.Schedule{Kind: program.WarmupCosineLR, MaxLR: 1e-3, WarmupSteps: 9, TotalSteps: 100, StartRatio: 0.25, EndRatio: 1e-4}
		},
		notes: []string{"the length of the run, 100"}},
	{name: "range test", text: withRate(`"scheduler": {"type": "LRRangeTest"}`),
		change: func(c *Config) {
			c.Schedule = program.Schedule{Kind: program.LRRangeTest, MinLR: 1e-3, Ramp: program.Ramp{Steps: 2000, Rate: 1}}
		},
		notes: []string{"lr = 0.5 has no effect"}},
	{name: "cycle", set: "optimizer.params.betas=[0.9,0.999]",
		text: with(`"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 1, "cycle_max_lr": 2, "cycle_first_stair_count": 4, "decay_lr_rate": 1}}`),
		change: func(c *Config) {
			slope := program.Slope{Steps: 2000, Stairs: 4}
			c.Schedule = program.Schedule{Kind: program.OneCycle, MinLR: 1, MaxLR: 2, Cycle: program.Cycle{Up: slope, Down: slope, Momentum: true, MinBeta: 0.8, MaxBeta: 0.9}}
		},
		notes: []string{"betas = [0.9,0.999] has no effect", "does not have: scheduler.params.decay_lr_rate"}},
	{name: "cycle without betas", set: "optimizer.type=SGD",
		text: with(`"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 1, "cycle_max_lr": 2, "cycle_first_step_size": 3,
			"cycle_second_step_size": 5, "decay_step_size": 7, "decay_lr_rate": 0.5, "cycle_min_mom": 0.5}}`),
		change: func(c *Config) {
			c.Optimizer = strategy.Optimizer{Algorithm: strategy.SGD}
			c.Schedule = program.Schedule{Kind: program.OneCycle, MinLR: 1, MaxLR: 2, Cycle: program.Cycle{
				Up: program.Slope{Steps: 3}, Down: program.Slope{Steps: 5}, DecaySteps: 7, LRDecay: 0.5,
			}}
		},
		notes: []string{"does not have: scheduler.params.cycle_min_mom"}},
}

func TestAccepted(t *testing.T) {
	for _, test := range accepted {
		t.Run(test.name, func(t *testing.T) {
			var notes []string
			got, err := Parse("ds.json", []byte(test.text), Options{
				Ranks: 2, Set: strings.Fields(test.set), TotalSteps: 100, Note: besideDefaults(func(s string) { notes = append(notes, s) }),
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
			if !slices.EqualFunc(notes, test.notes, strings.Contains) {
				t.Errorf("notes are %q, want %q", notes, test.notes)
			}
			checkResolved(t, got)
		})
	}
}

// checkResolved holds c to what every resolved config promises: it reads back, and the runtime takes it.
func checkResolved(t *testing.T, c Config) {
	t.Helper()
	text, err := json.Marshal(c)
	if err != nil {
		t.Fatal(err)
	}
	if again, err := Parse("resolved", text, Options{Ranks: c.Ranks}); err != nil || !cmp.Equal(again, c) {
		t.Errorf("%s reads back as %+v, %v", text, again, err)
	}
	s := program.Settings{
		Ranks: c.Ranks, MicroBatch: c.MicroBatch, Accumulation: c.Accumulation, Schedule: c.Schedule, Betas: c.Optimizer.Betas, LossScale: c.LossScale,
	}
	if err := s.Check(); err != nil {
		t.Errorf("%s: %v", text, err)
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
	o := Options{Ranks: 2, DefaultMicroBatch: 4, Note: besideDefaults(func(s string) { t.Errorf("note: %s", s) })}
	if c, err := Load("", o); err != nil || !cmp.Equal(c, defaults()) {
		t.Errorf("with no file: %+v, %v", c, err)
	}
	if c, err := Load("", Options{Set: []string{"gradient_accumulation_steps=3"}}); err != nil || c.MicroBatch != 8 || c.Accumulation != 3 {
		t.Errorf("with Job.Set alone: %+v, %v", c, err)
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
		"le": wide(binary.LittleEndian, "\ufeff"+text), "be": wide(binary.BigEndian, "\ufeff"+text),
	} {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte(content), 0o666); err != nil {
			t.Fatal(err)
		}
		if c, err := Load(path, o); err != nil || !cmp.Equal(c, defaults()) {
			t.Errorf("%s: %+v, %v", name, c, err)
		}
	}
}

var refused = []struct{ text, set, want string }{
	{"", "", "ds.json: it is empty"},
	{"[1]", "", "not a JSON object"},
	{"{\x00}\x00", "", "UTF-16 with a byte order mark"},
	{with("") + "\x00\x00junk", "", "not text"},
	{strings.Repeat(" ", maxFileBytes+1), "", "over the limit"},
	{"{\n\"a\": 1\n\"b\" 2\n}", "", "at line 3"},
	{with(`"bf16": {"enabled": true, "enabled": false}`), "", `key "enabled" appears twice`},
	{with(`"bf16": {"enabled": true}, "bfloat16": {"enabled": false}`), "", "bf16.enabled is given twice"},
	{with(`"gradient_cliping": 1`), "", `ds.json: unknown key "gradient_cliping"; did you mean "gradient_clipping"?`},
	{with(`"zero_optimisation": {"stage": 0}`), "", `did you mean "zero_optimization"?`},
	{with(`"bucket_cap_mb": 1`), "", `did you mean "dscc.bucket_cap_mb"?`},
	{with(""), "\x1b[2J=1", `unknown key "\x1b[2J"; remove it`},
	{with(""), "optimiser.params.lr=1", `in Job.Set, unknown key "optimiser.params.lr"; did you mean "optimizer.params.lr"?`},
	{with(""), "optimizer.params.max_grad_norm=1", `did you mean "gradient_clipping"?`},
	{with(""), "gradient_clipping", "Job.Set gradient_clipping: write KEY=VALUE"},
	{with(""), "optimizer.params.betas=[0.9", "not valid JSON"},
	{with(`"bf16": true`), "", "it must be an object, with keys such as bf16.enabled"},
	{with(`"bf16": {"enabled": 2}`), "", "must be true or false"},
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
	{with(`"zero_optimization": {"stage": "auto"}`), "", "nothing supplies it; add Job.Set zero_optimization.stage=N"},
	{with(`"train_batch_size": 30`), "", "30 is not a multiple of train_micro_batch_size_per_gpu 4 × 2 ranks = 8; make it 24 or 32"},
	{`{"train_batch_size": 1}`, "", "× 2 ranks = 2; make it 2"},
	{with(`"train_batch_size": 32, "gradient_accumulation_steps": 2`), "", "is 32, but train_micro_batch_size_per_gpu 4 × gradient_accumulation_steps 2 × 2 ranks = 16"},
	{`{"gradient_accumulation_steps": 2}`, "", "there is no batch size"},
	{with(`"sparse_gradients": true`), "optimizer.type=onebitlamb optimizer.params.freeze_step=1",
		`ds.json: not built yet: sparse_gradients = true (use false), optimizer.type = "OneBitLamb" (use Adam or`},
	{with(`"amp": {"enabled": true, "opt_level": "O1"}`), "", "amp.enabled = true (this is Apex; set dscc.amp_level"},

	{with(""), "fp16.enabled=true bf16.enabled=true", "both true"},
	{with(""), "fp16.enabled=true fp16.loss_scale_window=0", "window is 0"},
	{with(""), "fp16.enabled=true fp16.loss_scale=1e-50", "or 0 for a dynamic scale"},
	{with(""), "fp16.enabled=true fp16.min_loss_scale=-1", "must be a number from 0"},
	{with(""), "fp16.enabled=true fp16.min_loss_scale=512 fp16.initial_scale_power=8", "above the first scale, 2^8"},
	{with(""), "fp16.enabled=true fp16.fp16_master_weights_and_grads=true", "not built yet"},
	{with(""), "communication_data_type=int8", "one of fp32, fp16, bf16"},
	{with(""), "gradient_predivide_factor=0", "must be a number from 1e-09"},
	{with(""), "dscc.custom_black_list=relu", "set dscc.amp_level"},
	{with(""), "dscc.amp_level=O1 dscc.custom_black_list=[1]", "a list of names"},
	{with(""), "dscc.amp_level=O1 dscc.custom_black_list=relu dscc.custom_white_list=relu", `"relu" is in both`},
	{with(""), "dscc.main_grad=true data_types.grad_accum_dtype=bf16", "in fp32, but data_types.grad_accum_dtype is bf16"},
	{with(""), "dscc.amp_level=O2 dscc.main_grad=false data_types.grad_accum_dtype=fp32", "in bf16, but data_types.grad_accum_dtype is fp32"},

	{with(`"zero_optimization": {"max_live_parameters": 1, "stage3_max_live_parameters": 2}`), "", "given twice"},
	{with(`"zero_optimization": {"max_live_parameter": 1}`), "", `did you mean "zero_optimization.max_live_parameters"?`},
	{with(""), "zero_optimization.offload_param.device=disk", "one of none, cpu, nvme"},

	{with(""), "optimizer.type=Lion optimizer.params.eps=1e-8", "not Lion"},
	{with(""), "optimizer.type=Lamb optimizer.params.min_coeff=11", "above max_coeff, 10"},
	{with(""), "optimizer.type=Adagrad optimizer.params.lr_decay=0.1", "not built yet: optimizer.params.lr_decay = 0.1 (use 0)"},
	{with(""), `dscc.param_groups={"params":"a"}`, "must be a list"},
	{with(""), `dscc.param_groups=["a"]`, `dscc.param_groups[0] is "a"; it must be an object`},
	{with(""), `dscc.param_groups=[{"params":"a"},{"lr_scale":2}]`, "dscc.param_groups[1] names no parameters"},
	{with(""), `dscc.param_groups=[{"params":"a","lr_scale":-1}]`, "dscc.param_groups[0].lr_scale is -1"},
	{with(""), `dscc.param_groups=[{"params":"a","weight_decy":0}]`, `did you mean "weight_decay"?`},
	{with(""), `dscc.param_groups=[{"params":"a","lr":1}]`, "a group has lr_scale, params, weight_decay"},

	{with(""), "scheduler.type=WarmupDecayLR scheduler.params.total_num_steps=auto", `"auto", and nothing supplies it; add Job.Set scheduler.params.total_num_steps=N`},
	{with(""), "scheduler.type=WarmupCosineLR", "total_num_steps, which is missing"},
	{with(""), "scheduler.type=WarmupLR scheduler.params.total_num_steps=9", "not WarmupLR"},
	{with(""), "scheduler.type=OneCycle scheduler.params.cycle_min_lr=0", "OneCycle needs scheduler.params.cycle_max_lr"},
	{with(""), "scheduler.type=StepLR", "StepLR needs scheduler.params.step_size; add Job.Set scheduler.params.step_size=N"},
	{with(""), "scheduler.type=CosineAnnealingLR", "needs scheduler.params.T_max, which is missing"},
	{with(""), "scheduler={type:'OneCycleLR',params:{max_lr:1,epochs:3}}", "needs both scheduler.params.epochs and"},
	{with(""), "scheduler={type:'OneCycleLR',params:{max_lr:[1,2]}}", "give dscc.param_groups an lr_scale"},
	{with(""), "scheduler={type:'MultiStepLR',params:{milestones:[1,'x']}}", "a list of whole numbers"},
	{with(""), "scheduler={type:'StepLR',params:{step_size:1,last_epoch:5}}", "last_epoch = 5 (use -1)"},
	{with(""), "scheduler={type:'ReduceLROnPlateau',params:{patience:1}}", `not built yet: scheduler.type = "ReduceLROnPlateau" (use WarmupLR or`},
	{with(""), "scheduler.type=SequentialLR", `not built yet: scheduler.type = "SequentialLR"`},
	{with(""), "dscc.ddp_backend=slow_mo dscc.slowmo_algorithm=local_sgd", `did you mean "LocalSGD"?`},
	{with(""), "scheduler.type=WarmupCosine scheduler.params.cos_min_ratio=0", `did you mean "WarmupCosineLR"?`},
}

func TestRefused(t *testing.T) {
	for _, test := range refused {
		_, err := Parse("ds.json", []byte(test.text), Options{Ranks: 2, Set: strings.Fields(test.set)})
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v\nwant bad input with %s", err, test.want)
		}
	}
}

// Each built key must change the config in a setting that gives it a meaning, and survive being written out.
func TestEveryBuiltKeyMatters(t *testing.T) {
	needs := map[string]string{
		"Adam":     "optimizer.type=Adam",
		"SGD":      "optimizer.type=SGD optimizer.params.momentum=0.25",
		"Lamb":     "optimizer.type=Lamb",
		"Adagrad":  "optimizer.type=Adagrad",
		"OneCycle": "scheduler={type:'OneCycle',params:{cycle_min_lr:1,cycle_max_lr:2,decay_step_size:3}}",
	}
	for _, kind := range append(warmups, "LRRangeTest", "ConstantLR", "LinearLR", "PolynomialLR", "CosineAnnealingLR") {
		needs[kind] = "scheduler.type=" + kind
	}
	for kind, params := range map[string]string{
		"StepLR": "step_size:9", "MultiStepLR": "milestones:[9]", "CosineAnnealingWarmRestarts": "T_0:9",
		"CyclicLR": "base_lr:1,max_lr:9", "OneCycleLR": "max_lr:9,epochs:9,steps_per_epoch:9",
	} {
		needs[kind] = "scheduler={type:'" + kind + "',params:{" + params + "}}"
	}
	for base, paths := range map[string]string{
		"":                         "bf16.enabled msamp.enabled pipeline.stages dscc.ddp_backend dscc.tpu dscc.sharding_strategy dscc.wrap",
		"dscc.lora.r=4":            "dscc.lora.lora_alpha dscc.lora.lora_dropout dscc.lora.target_modules dscc.lora.modules_to_save dscc.lora.use_rslora",
		"msamp.enabled=true":       "msamp.opt_level",
		"tensorboard.enabled=true": "tensorboard.output_path tensorboard.job_name",
		"optimizer={type:'Adam',params:{torch_adam:true,adam_w_mode:false}}": "optimizer.params.decoupled_weight_decay",
		"pipeline.stages=2": "pipeline.partition pipeline.schedule",
		"pipeline.stages=2 pipeline.schedule=interleaved": "pipeline.chunks",

		"tensor_parallel.autotp_size=2": "tensor_parallel.enabled",
		"expert_parallel.enabled=true":  "expert_parallel.autoep_size",
		"expert_parallel.autoep_size=2": "expert_parallel.enabled",

		"dscc.reproducible=true":    "dscc.reproducible_limit",
		"zero_optimization.stage=3": "zero_optimization.offload_param.device zero_optimization.cpu_offload_param zero_optimization.cpu_offload_params",
		"dscc.ddp_backend=slow_mo": `dscc.nprocs_per_node dscc.slowmo_momentum dscc.slowmo_algorithm dscc.localsgd_frequency
			dscc.slowmo_frequency dscc.slowmo_lr`,
		"dscc.ddp_backend=fully_sharded dscc.memory_efficient_fp16=true": `dscc.ignored_modules dscc.no_reshard_after_forward
			dscc.fp32_reduce_scatter dscc.check_order dscc.no_sync dscc.cpu_offload`,
	} {
		for path := range strings.FieldsSeq(paths) {
			needs[path] = base
		}
	}
	values := strings.Fields(`null 0.5 2 3 32 true false linear bf16 O1 O2 WarmupLR slowmo NO_SHARD uniform cpu exp_range interleaved 1f1b [3] [4] [0.1,0.2] [{"params":"a"}]`)
	for _, k := range keys {
		if k.status != statusBuilt {
			continue
		}
		base, listed := needs[k.path]
		switch {
		case listed:
		case k.owners != nil:
			base = needs[k.owners[0]]
		case strings.HasPrefix(k.path, stage3):
			base = "zero_optimization.stage=3"
		default:
			base = "fp16.enabled=true dscc.amp_level=O2 zero_optimization.stage=1"
		}
		var results []Config
		for _, value := range values {
			if c, err := Load("", Options{Ranks: 2, TotalSteps: 100, Set: append(strings.Fields(base), k.path+"="+value)}); err == nil {
				checkResolved(t, c)
				results = append(results, c)
			}
		}
		if !slices.ContainsFunc(results, func(c Config) bool { return !cmp.Equal(c, results[0]) }) {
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
			checkResolved(t, c)
		} else if !errors.Is(err, badinput.Err) || strings.ContainsRune(err.Error(), '\x1b') {
			t.Errorf("bad error %q", err)
		}
	})
}
