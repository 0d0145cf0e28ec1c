package main

import (
	"bytes"
	"encoding/binary"
	"maps"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/ir"
)

// scripts/oracle/verify_fixture.py has this model's source.
const (
	student       = testdata + "verify/student.onnx"
	studentRecord = student + ".record"
)

// patched copies a file to dir, with each of some bytes replaced by as many others.
func patched(t *testing.T, dir, path string, pairs ...string) string {
	t.Helper()
	content := readFile(t, path)
	for i := 0; i < len(pairs); i += 2 {
		if !bytes.Contains(content, []byte(pairs[i])) || len(pairs[i]) != len(pairs[i+1]) {
			t.Fatalf("cannot replace %q by %q in %s", pairs[i], pairs[i+1], path)
		}
		content = bytes.ReplaceAll(content, []byte(pairs[i]), []byte(pairs[i+1]))
	}
	path = filepath.Join(dir, filepath.Base(path))
	check(t, os.WriteFile(path, content, 0o666))
	return path
}

func bitsOf(x float32) string {
	return string(binary.LittleEndian.AppendUint32(nil, math.Float32bits(x)))
}

func TestVerifyAgrees(t *testing.T) {
	t.Parallel()
	for _, c := range []*exec.Cmd{
		command(t, "verify", student, "--against", studentRecord),
		withoutLLVM(t, command(t, "verify", student, "--against", studentRecord)),
	} {
		if out := expect(t, c, exitOK); !strings.Contains(out, "agrees with PyTorch: a loss of 1.24594, and 7 gradients") {
			t.Errorf("it printed %q", out)
		}
	}
}

func TestVerifyNamesWhatDiffers(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ from, to, want string }{
		"activation": {"Tanh", "Relu", `the first module whose result differs is "body.1"`},
		"dropout":    {bitsOf(0.3), bitsOf(0.2), `the first module whose result differs is "wide"`},
		"top module": {"Cos", "Sin", "every module inside the top one returns what it does in PyTorch\n  the loss is"},
		"no_grad":    {"detach.default](args = (%p_", "alias_.default](args = (%p_", `PyTorch gives no gradient to "teacher.`},
		"detach":     {"detach.default](args = (%mean", "alias_.default](args = (%mean", `3 of 7 gradients differ, and the first on the way back from the loss is that of "stem.1.`},
		"not frozen": {`["head.weight"`, `["head.weighs"`, `PyTorch gives no gradient to "head.weight" in module "head"`},
		"momentum":   {bitsOf(0.75), bitsOf(0.76), `the update of "stem.1.running_mean" in module "stem.1" differs by 4%`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			model := patched(t, t.TempDir(), student, c.from, c.to)
			expect(t, command(t, "verify", model, "--against", studentRecord), exitFailed, "would not train as it does in PyTorch", c.want)
		})
	}
	expect(t, command(t, "verify", student, "--against", studentRecord, "--freeze", "body.0.bias"), exitFailed, `dscc gives no gradient to "body.0.bias"`)
}

func TestVerifyRefusesABadRecord(t *testing.T) {
	t.Parallel()
	content := readFile(t, studentRecord)
	rewritten := func(edit func(map[string]*ir.Tensor)) string {
		tensors := readTensors(t, studentRecord)
		edit(tensors)
		var out bytes.Buffer
		check(t, safetensors.WriteWith(&out, tensors, safetensors.Metadata(content)))
		return tempFile(t, "record", out.String())
	}
	for record, want := range map[string]string{
		digits:                               "is no record",
		filepath.Join(t.TempDir(), "absent"): "no such file",
		tempFile(t, "short", string(content[:len(content)-8])):                                  "short",
		patched(t, t.TempDir(), studentRecord, `version\": 1`, `version\": 2`):                  "newer dscc",
		rewritten(func(all map[string]*ir.Tensor) { delete(all, "sketches") }):                  "is damaged",
		rewritten(func(all map[string]*ir.Tensor) { all["sketches"].SetFloat(0, math.Inf(1)) }): "is damaged",
		rewritten(func(all map[string]*ir.Tensor) { delete(all, "batch/x") }):                   `no tensor for input "x"`,
	} {
		expect(t, command(t, "verify", student, "--against", record), exitBadInput, want)
	}
	stale := rewritten(func(all map[string]*ir.Tensor) {
		for i, x := range all["sketches"].Floats() {
			all["sketches"].SetFloat(i, 1.1*x)
		}
	})
	expect(t, command(t, "verify", student, "--against", stale), exitFailed, "belongs to another export")
}

// studentData is the record's batch, and so four samples.
func studentData(t *testing.T) []string {
	return words("--loss", "cross_entropy", "--set", "train_batch_size=4", "--data", edited(t, studentRecord, func(all map[string]*ir.Tensor) {
		all["x"], all["labels"] = all["batch/x"], all["batch/labels"]
		maps.DeleteFunc(all, func(name string, _ *ir.Tensor) bool { return name != "x" && name != "labels" })
	}))
}

func TestAModelThatEvaluatesOtherwiseIsNotEvaluated(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	job, saved, output := studentData(t), filepath.Join(dir, "weights"), filepath.Join(dir, "output")
	expect(t, command(t, "eval", student, job), exitOK)
	quiet := patched(t, dir, student, `"evaluation_draws": [""]`, `"evaluation_draws": [  ]`)
	patched(t, dir, studentRecord)
	const differs = "does not evaluate as it does in PyTorch"
	expect(t, command(t, "train", quiet, job, "--save", saved), exitOK)
	expect(t, command(t, "verify", quiet, "--against", studentRecord), exitOK, differs)
	expect(t, command(t, "train", quiet, job, "--no-save", "--eval-data", job[len(job)-1]), exitFailed, differs)
	expect(t, command(t, "eval", quiet, job), exitFailed, differs, "model.eval()")
	expect(t, command(t, "predict", quiet, job[2:], "-o", output), exitFailed, differs)
	expect(t, command(t, "export", quiet, "--weights", saved, "-o", output), exitFailed, differs)
	expect(t, command(t, "eval", quiet, job, "--no-verify"), exitOK)
}

func TestTrainVerifiesFirst(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	job, saved, folder := studentData(t), filepath.Join(dir, "weights"), filepath.Join(dir, "folder")
	wrong := patched(t, dir, student, "Tanh", "Relu")
	expect(t, command(t, "train", wrong, job, "--no-save"), exitOK, "is not compared with PyTorch", "student.onnx.record is missing")

	record := patched(t, dir, studentRecord)
	expect(t, command(t, "train", wrong, job, "--save", saved), exitFailed, `"body.1"`, "--no-verify")
	expect(t, command(t, "compile", wrong, job, "-o", folder), exitFailed, `"body.1"`, "--no-verify")
	for _, path := range []string{saved, folder} {
		if _, err := os.Stat(path); err == nil {
			t.Errorf("%s was written", path)
		}
	}
	expect(t, command(t, "train", wrong, job, "--save", saved, "--no-verify"), exitOK)
	expect(t, command(t, "compile", wrong, job, "-o", folder, "--no-verify"), exitOK)
	expect(t, command(t, "train", wrong, job, "--save", record), exitBadInput, "would overwrite")

	// The comparison is of the model as it was exported, whatever the job.
	said, err := command(t, "train", student, job, "--no-save", "--ranks", "2", "--set", "bf16.enabled=true", "--freeze", "stem.*", "--weights", saved).CombinedOutput()
	if err != nil || strings.Count(string(said), "agrees with PyTorch") != 1 {
		t.Errorf("%v; want one comparison in:\n%s", err, said)
	}
}
