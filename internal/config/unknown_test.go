package config

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
)

func parseNoted(text string, o Options) (c Config, notes string, err error) {
	o.Note = func(note string) { notes += note + "\n" }
	c, err = Parse("ds.json", []byte(text), o)
	return c, notes, err
}

func TestUnknownKeysAreNamedOnceAndIgnored(t *testing.T) {
	for more, name := range map[string]string{
		`"seed": 1`:                                          "seed",
		`"checkpoint_dir": "x"`:                              "checkpoint_dir",
		`"stage": "sft"`:                                     "stage",
		`"job_name": "x"`:                                    "job_name",
		`"gradient_accumulation_dtype": "fp32"`:              "gradient_accumulation_dtype",
		`"max_grad_norm": 0`:                                 "max_grad_norm",
		`"epochs": 3`:                                        "epochs",
		`"steps_per_epoch": 3`:                               "steps_per_epoch",
		`"gradient_checkpointing": true`:                     "gradient_checkpointing",
		`"fp8": {"enabled": true}`:                           "fp8",
		`"warmup_steps": 5`:                                  "warmup_steps",
		`"overlap_comm": true`:                               "overlap_comm",
		`"\u001b[2J": 1`:                                     `\x1b[2J`,
		`"zero_optimization": {"enabled": true}`:             "zero_optimization.enabled",
		`"gradient_cliping": 1, "gradient_clipping": 0`:      "gradient_cliping",
		`"max_grad_norm": 1, "gradient_clipping": 0`:         "max_grad_norm",
		`"optimiser": {"type": "SGD"}`:                       "optimiser",
		`"batch_size": 64, "gradient_accumulation_steps": 1`: "batch_size",
	} {
		c, notes, err := parseNoted(with(more), Options{Ranks: 2})
		if err != nil || !cmp.Equal(c, defaults()) || strings.Count(notes, name) != 1 || !strings.Contains(notes, "unknown, and ignored: "+name+"\n") {
			t.Errorf("%s: got %+v, %v, with the notes\n%s", more, c, err, notes)
		}
	}
}

func TestNearMissesOfKeysThatAreNotGivenAreRefused(t *testing.T) {
	for more, meant := range map[string]string{
		`"gradient_clip": 1`:         "gradient_clipping",
		`"gradient_cliping": "auto"`: "gradient_clipping",
		`"stage": 2`:                 "zero_optimization.stage",
		`"gradientClipping": 1`:      "gradient_clipping",
		`"gradient_cliping": 1, "gradient_clipping": null`:                   "gradient_clipping",
		`"gradient_accumulation": 2`:                                         "gradient_accumulation_steps",
		`"bf16": {"enable": true}`:                                           "bf16.enabled",
		`"BF16": {"enabled": true}`:                                          "bf16",
		`"zero_optimization": {"gradient_clipping": 1}`:                      "gradient_clipping",
		`"offload_optimizer": {"device": "cpu"}`:                             "zero_optimization.offload_optimizer",
		`"tensor_parallel": {"autotp_sise": 2}`:                              "tensor_parallel.autotp_size",
		`"scheduler": {"type": "StepLR", "step_size": 2}`:                    "scheduler.params.step_size",
		`"scheduler": {"type": "CosineAnnealingLR", "params": {"t_max": 2}}`: "scheduler.params.T_max",
		`"use_data_before_expert_parallel_": false`:                          "use_data_before_expert_parallelism",
	} {
		if _, _, err := parseNoted(with(more), Options{}); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), `did you mean "`+meant+`"?`) {
			t.Errorf("%s: got %v, want a refusal that names %s", more, err, meant)
		}
	}
	const misspelt = `{"train_batch_size": 8, "optimiser": {"type": "SGD"}}`
	if _, _, err := parseNoted(misspelt, Options{Set: []string{keyLR + "=0.1"}}); !errors.Is(err, badinput.Err) {
		t.Errorf("--lr hides a misspelt optimizer: %v", err)
	}
}

func TestValuesThatAskForNothing(t *testing.T) {
	for _, more := range []string{
		`"tensor_parallel": {"autotp_size": 0}`,
		`"tensor_parallel": {"autotp_size": 1, "tp_overlap_comm": true, "tp": {"tp_size": 1}}`,
		`"tensor_parallel": {"enabled": false, "autotp_size": 4}`,
		`"expert_parallel": {"enabled": false, "autoep_size": 4}`,
		`"zero_optimization": {"zero_hpz_partition_size": 0, "mics_shard_size": 0, "zenflow": {"enabled": false}}`,
		`"zero_optimization": {"stage3_prefetch_bucket_size": 15099494.4, "stage3_max_live_parameters": 9223372036854775807}`,
		`"sparse_attention": {"enabled": false, "mode": "fixed"}`,
		`"compression_training": {"row_pruning": {"shared_parameters": {"enabled": false}, "different_groups": {"a": {"modules": ["b"]}}}}`,
		`"activation_checkpointing": {"enabled": false, "partition_activations": true}`,
		`"fp16": {"enabled": false, "loss_scale": "dynamic", "fp16_master_weights_and_grads": true, "loss_scale_windw": 5}`,
		`"fp16": false, "bf16": {"enabled": 0}`,
		`"steps_per_print": Infinity, "dump_state": true`,
		`"steps_per_print": -1`,
		`"steps_per_print": "inf", "gradient_clipping": 1e999`,
		`"log_level": "WARNING", "managed_gradient_accumulation": true, "gradient_allreduce_op": "mean", "use_data_before_expert_parallelism": true`,
		`"data_types": {"param_dtype": "fp32", "buffer_dtype": "bf16", "keep_in_fp32_modules": "auto"}`,
		`"compile": {"deepcompile": true}, "pipeline": {"schedule": "1f1b"}`,
	} {
		if c, notes, err := parseNoted(with(more), Options{Ranks: 2}); err != nil || !cmp.Equal(c, defaults()) || strings.Contains(notes, "unknown") {
			t.Errorf("%s: got %+v, %v, with the notes\n%s", more, c, err, notes)
		}
	}
	c, _, err := parseNoted(with(`"fp16": {"enabled": true, "min_loss_scale": 0}`), Options{})
	if err != nil || c.LossScale.Min != program.MinLossScale {
		t.Fatalf("with no floor the scale is %+v, %v", c.LossScale, err)
	}
	checkResolved(t, c)
}

func TestValuesThatAskForWhatIsNotBuiltAreRefusedByName(t *testing.T) {
	for more, want := range map[string]string{
		`"zero_optimization": {"zero_hpz_partition_size": 2}`:                       "zero_hpz_partition_size = 2",
		`"gradient_allreduce_op": "sum"`:                                            `gradient_allreduce_op = "sum"`,
		`"managed_gradient_accumulation": false`:                                    "managed_gradient_accumulation = false",
		`"data_types": {"param_dtype": "bf16"}`:                                     `param_dtype = "bf16", but the precision is fp32`,
		`"compression_training": {"a": {"enabled": false}, "b": {"enabled": true}}`: "compression_training",
	} {
		if _, _, err := parseNoted(with(more), Options{}); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want a refusal with %s", more, err, want)
		}
	}
}

func TestDefaultsThatDifferFromDeepSpeedsArePrinted(t *testing.T) {
	const rest = `"gradient_clipping": 0, `
	for _, test := range []struct {
		text, set string
		want      []string
	}{
		{with(rest), "", nil},
		{with(""), "", []string{"gradient_clipping = 0 ("}},
		{with(rest + `"scheduler": {"type": "WarmupDecayLR"}`), keyLR + "=0.5", []string{"warmup_max_lr = 0.5 (0.001)"}},
		{with(rest + `"scheduler": {"type": "WarmupLR"}`), keyLR + "=0.5", []string{"warmup_max_lr = 0.5 ("}},
		{with(rest + `"fp16": {"enabled": true}`), "", []string{"initial_scale_power = 16 (", "grad_accum_dtype = fp32 (", "communication_data_type = fp32 ("}},
		{with(rest), "optimizer=null", []string{"lr = 0.001 ("}},
	} {
		_, notes, err := parseNoted(test.text, Options{Ranks: 2, TotalSteps: 2000, Set: strings.Fields(test.set)})
		_, note, _ := strings.Cut(notes, defaultsNote)
		if err != nil || strings.Count(note, " = ") != len(test.want) {
			t.Errorf("%s: got %v, with the notes\n%s", test.text, err, notes)
		}
		for _, want := range test.want {
			if !strings.Contains(note, want) {
				t.Errorf("%s: the notes lack %q:\n%s", test.text, want, notes)
			}
		}
	}
}

func TestARateInSetThatWouldHaveNoEffectIsRefused(t *testing.T) {
	for scheduler, key := range map[string]string{
		`"WarmupLR", "params": {"warmup_max_lr": 0.1}`:      "warmup_max_lr",
		`"WarmupDecayLR", "params": {"warmup_max_lr": 0.1}`: "warmup_max_lr",
		`"LRRangeTest"`: "lr_range_test_min_lr",
		`"OneCycle", "params": {"cycle_min_lr": 0, "cycle_max_lr": 0.1}`: "cycle_max_lr",
		`"OneCycleLR", "params": {"max_lr": 0.1}`:                        "max_lr",
		`"WarmupLR", "params": {"warmup_max_lr": 0.5}`:                   "",
		`"WarmupLR", "params": {"warmup_max_lr": "auto"}`:                "",
		`"WarmupCosineLR"`:                     "",
		`"StepLR", "params": {"step_size": 2}`: "",
	} {
		text, o := with(`"scheduler": {"type": `+scheduler+`}`), Options{TotalSteps: 9, Set: []string{keyLR + "=0.5"}}
		c, _, err := parseNoted(text, o)
		if key == "" {
			if err != nil || c.Schedule.MaxLR != 0.5 {
				t.Errorf("%s: got a rate of %v, %v", scheduler, c.Schedule.MaxLR, err)
			}
			continue
		}
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), schedulerParams+key+"; set that instead") {
			t.Errorf("%s: got %v, want a refusal that names %s", scheduler, err, key)
		}
		o.Set = append(o.Set, schedulerParams+key+"=0.25")
		if _, _, err := parseNoted(text, o); err != nil {
			t.Errorf("%s, with both in --set: %v", scheduler, err)
		}
	}
}
