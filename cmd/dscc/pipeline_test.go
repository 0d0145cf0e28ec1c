package main

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

// A pipeline must reproduce the runs that were recorded without one.
func TestRecordedCasesInAPipeline(t *testing.T) {
	const shared = "../../../shared/cases/"
	for dir, flags := range map[string][]string{
		testdata + "cases/gpt2-ragged": words("--ranks", "6", "--set", "pipeline.stages=3", "--set", "pipeline.partition=type:GPT2Block"),
		testdata + "cases/llama-zero3": words("--ranks", "8", "--set", "pipeline.stages=4", "--set", "zero_optimization.stage=1"),
		shared + "bert-ddp":            words("--ranks", "6", "--set", "pipeline.stages=3", "--set", "pipeline.partition=uniform"),
		shared + "encoder-ddp":         words("--ranks", "4", "--set", "pipeline.stages=2", "--set", "pipeline.partition=cost"),
	} {
		t.Run(filepath.Base(dir), func(t *testing.T) {
			if _, err := os.Stat(dir); err != nil {
				t.Skip(err)
			}
			c := loadCaseFrom(t, dir)
			train, log, weights := c.train(t, c.Model, flags...)
			expect(t, train, exitOK)
			c.compare(t, log, weights)
			if sent := readLog(t, log)[0].Collectives["send"]; sent.Calls == 0 {
				t.Error("the first stage sent nothing")
			}
		})
	}
}

func TestPlanShowsTheStages(t *testing.T) {
	table := expect(t, command(t, "plan", gpt2, "--loss", "causal_lm", "--data", opticks, "--ranks", "4", "--set", "gradient_accumulation_steps=4",
		"--set", "train_micro_batch_size_per_gpu=2", "--set", "pipeline.stages=2", "--set", "pipeline.partition=type:block"), exitOK)
	for _, line := range []string{
		`16 = 2 replicas × 4 micro-batches × 2 samples`,
		`Memory in the largest stage`, `Collectives in a step of stage 0`,
		`  0 .*B +\d+% +0\.\d{3} +2 +transformer.wte transformer.wpe transformer.h.0 transformer.h.1\n`,
		`  1 .*B +\d+% +0\.\d{3} +1 +transformer.h.2 transformer.h.3 transformer.ln_f lm_head\n`,
	} {
		if !regexp.MustCompile(line).MatchString(table) {
			t.Errorf("nothing matches %q in:\n%s", line, table)
		}
	}
}
