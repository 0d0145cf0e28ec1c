package main

import (
	"bytes"
	"flag"
	"math"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var (
	standIn      = flag.String("stand-in", "", "the command that runs a CUDA build of dscc on the stand-in driver")
	standInCases = flag.String("cases", testdata+"cases", "the folders of cases that -stand-in runs, with commas between them")
)

// The stand-in takes a tenth of a second for each token, so a case keeps its model, mesh and config but
// takes one step on a few samples. No recording has that step, so the CPU's is the reference.
func TestCasesRunOnTheStandInDriver(t *testing.T) {
	if *standIn == "" {
		t.Skip(".ci/checks/cuda runs this")
	}
	for _, dir := range casesIn(t, *standInCases) {
		c := loadCaseFrom(t, dir)
		if c.SameAs == "" { // internal/device/cuda tests the strategies of the others
			continue
		}
		t.Run(filepath.Base(dir), func(t *testing.T) {
			t.Parallel()
			passes := "gradient_accumulation_steps=1"
			if bytes.Contains(readFile(t, filepath.Join(dir, "config.json")), []byte(`"pipeline"`)) { // so that its stages overlap
				passes = "gradient_accumulation_steps=2"
			}
			step := func(device string, through ...string) loggedStep {
				train, log, _ := c.train(t, c.Model, "--steps", "1", "--set", "train_micro_batch_size_per_gpu=1", "--set", passes, "--device", device)
				if through != nil {
					train = exec.CommandContext(t.Context(), through[0], words(through[1:], train.Args[1:])...)
				}
				expect(t, train, exitOK)
				return readLog(t, log)[0]
			}
			got, want := step("cuda", strings.Fields(*standIn)...), step("cpu")
			if !(math.Abs(*got.Loss / *want.Loss - 1) <= c.Tolerance["loss"] && math.Abs(*got.GradNorm / *want.GradNorm - 1) <= c.Tolerance["grad_norm"]) {
				t.Errorf("the loss is %v and the norm %v, and on the CPU %v and %v", *got.Loss, *got.GradNorm, *want.Loss, *want.GradNorm)
			}
			if diff := cmp.Diff(want.Collectives, got.Collectives); diff != "" {
				t.Errorf("the collectives differ from the CPU's:\n%s", diff)
			}
		})
	}
}
