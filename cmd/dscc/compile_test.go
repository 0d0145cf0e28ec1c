package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

func compileMLP(t *testing.T, more ...string) string {
	folder := filepath.Join(t.TempDir(), "new", "mlp")
	expect(t, command(t, "compile", mlp, mlpJob, "-o", folder, more), exitOK)
	return folder
}

func TestFolderRefusesAnotherJob(t *testing.T) {
	folder := compileMLP(t)
	train := words("train", folder, "--data", digits, "--steps", "1")
	expect(t, command(t, train), exitOK)
	expect(t, command(t, train, "--dim", "batch=16", "--set", "optimizer.params.lr=2e-3"), exitOK)
	for phrase, flags := range map[string][]string{
		"--ranks is 2 there and 3 here":                    words("--ranks", "3"),
		"--loss is cross_entropy there and mse here":       words("--loss", "mse"),
		"--freeze is []":                                   words("--freeze", "layers.0.*"),
		"--dim batch is 16 there and 8 here":               words("--dim", "batch=8"),
		"optimizer.params.lr is 0.002 there and 0.01 here": words("--set", "optimizer.params.lr=0.01"),
		`"SGD" here`:             words("--config", testdata+"cases/mlp-sgd/config.json"),
		"--memory-limit is 1000": words("--memory-limit", "1e3"),
		"would overwrite MODEL":  words("--save", filepath.Join(folder, "weights.safetensors")),
	} {
		expect(t, command(t, train, flags), exitBadInput, phrase)
	}
}

func TestFolderRefusesDamage(t *testing.T) {
	folder := compileMLP(t)
	train := words("train", folder, "--data", digits)
	files, err := os.ReadDir(folder)
	check(t, err)
	for _, file := range files {
		path := filepath.Join(folder, file.Name())
		intact := readFile(t, path)
		check(t, os.WriteFile(path, intact[:len(intact)/2], 0o666))
		expect(t, command(t, train), exitBadInput, "is damaged", file.Name())
		check(t, os.Remove(path))
		expect(t, command(t, train), exitBadInput, file.Name())
		check(t, os.WriteFile(path, intact, 0o666))
	}
	manifest := filepath.Join(folder, "manifest.json")
	intact := readFile(t, manifest)
	for phrase, change := range map[string][2]string{
		"use a newer dscc":            {`"version": `, `"version": 9`},
		"does not match its checksum": {`"tasks": `, `"tasks": 1`},
	} {
		check(t, os.WriteFile(manifest, bytes.Replace(intact, []byte(change[0]), []byte(change[1]), 1), 0o666))
		expect(t, command(t, train), exitBadInput, phrase)
	}
}

func TestOutputReplacesOnlyACompiledFolder(t *testing.T) {
	folder := compileMLP(t)
	again := words("compile", mlp, mlpJob, "--ranks", "1", "-o", folder)
	expect(t, command(t, again), exitOK)
	if table := expect(t, command(t, "plan", folder), exitOK); !strings.Contains(table, "32 = 1 replica × 2 micro-batches × 16 samples") {
		t.Errorf("the folder was not replaced:\n%s", table)
	}
	notes := filepath.Join(folder, "notes.txt")
	check(t, os.WriteFile(notes, []byte("mine"), 0o666))
	expect(t, command(t, again), exitBadInput, `holds "notes.txt"`)
	readFile(t, notes)
}

func TestDumpedPassesParse(t *testing.T) {
	dump := filepath.Join(t.TempDir(), "passes")
	folder := compileMLP(t, "--dump-passes", dump)
	files, err := os.ReadDir(dump)
	check(t, err)
	if len(files) != len(passes.Names()) {
		t.Fatalf("%d files for %d passes", len(files), len(passes.Names()))
	}
	var text []byte
	for _, file := range files {
		text = readFile(t, filepath.Join(dump, file.Name()))
		_, err := ir.Parse(string(text))
		check(t, err)
	}
	if !bytes.Equal(text, readFile(t, filepath.Join(folder, "final.ir"))) {
		t.Error("the last dump is not the final IR")
	}
}

func TestALossOnlyFolderFitsWhatThePlanSays(t *testing.T) {
	m, err := nn.GPT(nn.GPTConfig{Batch: 32, Context: 64, Vocab: 4096, Width: 8, Heads: 1, Layers: 1})
	model, folder := filepath.Join(t.TempDir(), "gpt.ir"), filepath.Join(t.TempDir(), "gpt")
	if err == nil {
		err = os.WriteFile(model, []byte(m.String()), 0o666)
	}
	if err != nil {
		t.Fatal(err)
	}
	job := words(model, "--loss", "causal_lm", "--memory-limit", "24MiB") // the logits alone are 32
	expect(t, command(t, "plan", job), exitOK)
	expect(t, command(t, "compile", job, "-o", folder), exitBadInput, "--memory-limit")
	expect(t, command(t, "compile", job, "-o", folder, "--loss-only"), exitOK)
	data := testdata + "data/opticks.safetensors"
	expect(t, command(t, "predict", folder, "--data", data, "-o", folder+".safetensors"), exitBadInput, "compile the model without --loss-only")
}
