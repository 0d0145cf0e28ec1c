package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

const (
	testdata = "../../testdata/"
	mlp      = testdata + "models/mlp.onnx"
	gpt2     = testdata + "models/gpt2.onnx"
	digits   = testdata + "data/digits.safetensors"
	opticks  = testdata + "data/opticks.safetensors"
)

// mlpJob is the job flags of the mlp-ddp case, which most tests share so that its code is in the cache.
var mlpJob = []string{"--config", testdata + "cases/mlp-ddp/config.json", "--ranks", "2", "--loss", "cross_entropy"}

// The tests run this binary as the command, so that they see real exit statuses and signals.
func TestMain(m *testing.M) {
	if os.Getenv("DSCC_TEST_AS_COMMAND") != "" {
		main()
	}
	os.Exit(m.Run())
}

// words joins strings and lists of them.
func words(args ...any) (all []string) {
	for _, arg := range args {
		if list, ok := arg.([]string); ok {
			all = append(all, list...)
		} else {
			all = append(all, arg.(string))
		}
	}
	return all
}

func command(t *testing.T, args ...any) *exec.Cmd {
	t.Helper()
	if _, err := toolchain.Find(target.Host()); err != nil {
		t.Fatalf("run make test, which installs LLVM: %v", err)
	}
	self, err := os.Executable()
	check(t, err)
	all := words(args...)
	if len(all) > 0 && all[0] == "train" && !slices.Contains(all, "--save") {
		all = slices.Insert(all, 1, "--no-save") // so that nothing is written among the sources
	}
	c := exec.CommandContext(t.Context(), self, all...)
	c.Env = append(os.Environ(), "DSCC_TEST_AS_COMMAND=1")
	return c
}

func withoutLLVM(t *testing.T, c *exec.Cmd) *exec.Cmd {
	c.Env = append(c.Env, "PATH="+t.TempDir(), "DSCC_LLC=", "DSCC_CACHE="+t.TempDir())
	return c
}

// expect runs a command, checks its exit status and that standard error has each phrase, and returns standard output.
func expect(t *testing.T, c *exec.Cmd, status int, phrases ...string) string {
	t.Helper()
	var stdout, stderr strings.Builder
	c.Stdout, c.Stderr = &stdout, &stderr
	err := c.Run()
	said := stderr.String()
	lacks := func(phrase string) bool { return !strings.Contains(said, phrase) }
	if c.ProcessState.ExitCode() != status || slices.ContainsFunc(phrases, lacks) || !lacks("goroutine ") || strings.ContainsAny(said, "\x1b\a\r") {
		t.Fatalf("dscc %q: %v; want status %d and %q in:\n%s", c.Args[1:], err, status, phrases, said)
	}
	return stdout.String()
}

type loggedStep struct {
	Step        int
	Loss        *float64
	GradNorm    *float64 `json:"grad_norm"`
	LR          float64
	LossScale   float64 `json:"loss_scale"`
	Skipped     bool
	Seconds     float64
	Collectives runtime.Traffic
}

func readLog(t *testing.T, path string) (steps []loggedStep) {
	t.Helper()
	for line := range bytes.Lines(readFile(t, path)) {
		var step loggedStep
		check(t, json.Unmarshal(line, &step))
		steps = append(steps, step)
	}
	return steps
}

func readTensors(t *testing.T, path string) map[string]*ir.Tensor {
	t.Helper()
	tensors, err := safetensors.Parse(path, readFile(t, path))
	check(t, err)
	return tensors
}

// edited writes a changed copy of a safetensors file.
func edited(t *testing.T, path string, edit func(map[string]*ir.Tensor)) string {
	t.Helper()
	tensors := readTensors(t, path)
	edit(tensors)
	var content bytes.Buffer
	check(t, safetensors.Write(&content, tensors))
	return tempFile(t, "edited.safetensors", content.String())
}

func tempFile(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	check(t, os.WriteFile(path, []byte(content), 0o666))
	return path
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	check(t, err)
	return content
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
