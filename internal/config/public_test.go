package config

import (
	"encoding/json"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// shared finds files in the folder of public test data beside the repository.
func shared(t *testing.T, glob string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join("../../../shared", glob))
	if err != nil {
		t.Fatal(err)
	}
	if len(paths) == 0 {
		t.Skipf("there is no ../shared/%s", glob)
	}
	return paths
}

func TestPublicConfigs(t *testing.T) {
	refusals := map[string]string{
		"dsexamples-bert-lamb-sparse-attention.json": "not built yet: sparse_attention = {...} (remove it)",
		"dsexamples-zero3-nvme-misspelt-key.json":    `did you mean "zero_optimization.stage3_param_persistence_threshold"?`,
	}
	options := Options{Ranks: 2, TotalSteps: 12, Set: []string{keyBatch + "=16", keyMicroBatch + "=4", keyAccumulation + "=2"}}
	for _, path := range shared(t, "configs/*.json") {
		t.Run(filepath.Base(path), func(t *testing.T) {
			options.Note = func(note string) { t.Log(note) }
			c, err := Load(path, options)
			switch want := refusals[filepath.Base(path)]; {
			case want == "" && err != nil:
				t.Error(err)
			case want == "":
				checkResolved(t, c)
			case !errors.Is(err, badinput.Err) || !strings.HasSuffix(err.Error(), want) || strings.Contains(err.Error(), "\n"):
				t.Errorf("got %v\nwant only %s", err, want)
			}
		})
	}
}

// Each case records the rate and the loss scale of every step of a DeepSpeed run that never overflowed.
func TestRecordedRatesAndScales(t *testing.T) {
	for _, name := range []string{"gpt2-zero1", "gpt2-zero2", "gpt2-fp16"} {
		dir := shared(t, "cases/"+name)[0]
		text, err := os.ReadFile(filepath.Join(dir, "case.json"))
		if err != nil {
			t.Fatal(err)
		}
		var run struct {
			Steps []struct {
				LR    float64 `json:"lr"`
				Scale float64 `json:"loss_scale"`
			}
		}
		if err := json.Unmarshal(text, &run); err != nil || len(run.Steps) == 0 {
			t.Fatalf("%s has %d steps: %v", name, len(run.Steps), err)
		}
		c, err := Load(filepath.Join(dir, "config.json"), Options{})
		if err != nil {
			t.Fatal(err)
		}
		scaler := c.LossScale.Start()
		for i, want := range run.Steps {
			if lr := c.Schedule.LR(i + 1); math.Abs(lr-want.LR) > 1e-12*want.LR || scaler.Scale != max(want.Scale, 1) {
				t.Errorf("%s, step %d: lr %g and scale %g, want %+v", name, i+1, lr, scaler.Scale, want)
			}
			scaler, _ = c.LossScale.Next(scaler, false)
		}
	}
}
