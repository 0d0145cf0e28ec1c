package main

import (
	"math"
	"path/filepath"
	"strings"
	"testing"
)

// The folder of public test data beside the repository holds configs from real projects, unedited.
func TestPublicConfigsTrainGPT2(t *testing.T) {
	paths, err := filepath.Glob("../../../shared/configs/*.json")
	check(t, err)
	if len(paths) == 0 {
		t.Skip("there is no ../shared/configs")
	}
	refusals := map[string]string{
		"dsexamples-bert-lamb-sparse-attention.json": "sparse_attention",
		"dsexamples-zero3-nvme-misspelt-key.json":    `did you mean "zero_optimization.stage3_param_persistence_threshold"?`,
	}
	// The gpt2-zero1 case's sizes, so that most kernels are in the cache.
	batch := words("--set", "train_batch_size=16", "--set", "train_micro_batch_size_per_gpu=4", "--set", "gradient_accumulation_steps=2")
	firstLoss := *loadCase(t, "gpt2-zero1").Steps[0].Loss
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			log := filepath.Join(t.TempDir(), "log")
			train := command(t, "train", gpt2, "--config", path, batch, "--ranks", "2", "--loss", "causal_lm",
				"--data", opticks, "--no-shuffle", "--steps", "4", "--log", log)
			if phrase, refused := refusals[filepath.Base(path)]; refused {
				expect(t, train, exitBadInput, phrase)
				return
			}
			expect(t, train, exitOK)
			steps := readLog(t, log)
			if first, last := steps[0], steps[3]; math.Abs(*first.Loss/firstLoss-1) > 2e-3 || last.Skipped || last.LR == 0 {
				t.Errorf("want a first loss of %v and a last step that updates; the log is:\n%s", firstLoss, readFile(t, log))
			}
		})
	}
}

func TestOnlyTrainingNeedsTheLengthOfTheRun(t *testing.T) {
	config := tempFile(t, "ds.json", `{"train_batch_size": 16, "optimizer": {"type": "Adam"},
		"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}}`)
	job, folder := words("--config", config, "--loss", "cross_entropy"), filepath.Join(t.TempDir(), "folder")

	for _, flag := range []string{"--json", "--suggest"} {
		if out := expect(t, command(t, "plan", mlp, job, flag), exitOK); !strings.Contains(out, `"total_num_steps": "auto"`) {
			t.Errorf("plan %s settles the length:\n%s", flag, out)
		}
	}
	expect(t, command(t, "compile", mlp, job, "-o", folder), exitBadInput, "add --set scheduler.params.total_num_steps=N")
	expect(t, command(t, "compile", mlp, job, "--set", "scheduler.params.total_num_steps=9", "-o", folder), exitOK)
	for _, model := range []string{mlp, folder} {
		if said, err := command(t, "eval", model, job, "--data", digits).CombinedOutput(); err != nil || strings.Contains(string(said), "scheduler") {
			t.Errorf("eval %s: %v\n%s", model, err, said)
		}
	}
}

func TestARunNamesAnUnknownKeyAndItsDefaultsOnce(t *testing.T) {
	config := tempFile(t, "ds.json", `{"train_batch_size": 16, "my_seed": 1, "steps_per_print": Infinity,
		"optimizer": {"type": "Adam", "params": {"lr": 0.02}}, "scheduler": {"type": "WarmupDecayLR"}}`)
	said, err := command(t, "train", mlp, "--config", config, "--loss", "cross_entropy", "--data", digits, "--ranks", "2", "--steps", "2",
		"--save", filepath.Join(t.TempDir(), "weights.safetensors")).CombinedOutput()
	for _, phrase := range []string{"my_seed", "gradient_clipping = 0 ", "warmup_max_lr = 0.02 "} {
		if err != nil || strings.Count(string(said), phrase) != 1 {
			t.Errorf("want a success that says %q once, got %v:\n%s", phrase, err, said)
		}
	}
}
