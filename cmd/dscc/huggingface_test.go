package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
)

const hubModels = testdata + "hub/models/"

func TestHuggingFaceCases(t *testing.T) {
	for name, flags := range map[string][]string{
		"llama":      nil,
		"llama-lora": {"--adapter", testdata + "hub/adapters/llama"},
		"gemma3":     {"--set", "pipeline.stages=2", "--set", "gradient_accumulation_steps=2"},
		"qwen3":      {"--auto", "--memory-limit", "1.3e6"},
		"mixtral":    nil,
		"bert":       nil,
	} {
		t.Run(name, func(t *testing.T) {
			c := loadCaseFrom(t, testdata+"hub/cases/"+name)
			c.Loss = "graph" // it follows from the architecture
			weights := filepath.Join(t.TempDir(), "weights.safetensors")
			train, log, _ := c.train(t, c.Model, append(flags, "--save", weights)...)
			expect(t, train, exitOK)
			c.compare(t, log, weights)
		})
	}
}

func TestAConfigAlonePlansAndDoesNotTrain(t *testing.T) {
	dir := filepath.Dir(tempFile(t, "config.json", string(readFile(t, hubModels+"llama/config.json"))))
	check(t, os.WriteFile(filepath.Join(dir, "pytorch_model.bin"), []byte("a pickle"), 0o666))
	expect(t, command(t, "plan", dir), exitOK, "256 tokens")
	expect(t, command(t, "train", dir, "--data", opticks), exitBadInput, "no model.safetensors", "pickle")
}

// DeepSpeed's configs for the Trainer often have no optimizer, and the rate for new weights would undo the pretraining.
func TestAConfigWithNoRateTakesThatForFineTuning(t *testing.T) {
	f := withLlama(t)
	f.write("whole.json", []byte(`{"train_batch_size": 1}`))
	f.write("lora.json", []byte(`{"train_batch_size": 1, "dscc": {"lora": {"r": 2}}}`))
	f.run("plan llama --dim sequence=2 --config whole.json", exitOK, "lr = 2e-05")
	f.run("compile llama --dim sequence=2 --config lora.json --target sm_90a -o compiled", exitOK, "lr = 0.0003")
	f.run("plan compiled --config lora.json", exitOK)
}

func TestANewHeadThatIsFrozenIsPointedOut(t *testing.T) {
	job := driver.Job{Classes: make([]string, 5), TrainOnly: []string{"*.pooler.*"}, Dims: map[string]int{"sequence": 2}}
	said := ""
	job.Warn = func(notice string) { said += notice }
	p, err := driver.Load(hubModels+"bert", job)
	check(t, err)
	defer p.Close()
	if check(t, p.CheckWeights()); !strings.Contains(said, `those in "classifier" are frozen`) {
		t.Errorf("the notices are %q", said)
	}
}
