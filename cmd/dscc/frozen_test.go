package main

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
)

// frozenSample is a run of the first release that froze w at the values of its base.safetensors, which are not the model's.
const frozenSample = formats + "frozen-1/"

var frozenRun = words("train", tinyModel, formatsJob, "--data", tinyData, "--freeze", "w", "--set", "bf16.enabled=true", "--seed", "3", "--ranks", "2")

// namesFrozen reports whether the newest checkpoint in a folder names a frozen parameter, and so does not hold it.
func namesFrozen(t *testing.T, dir string) bool {
	t.Helper()
	paths, err := checkpoint.List(dir)
	check(t, err)
	r, err := checkpoint.Open(paths[0])
	check(t, err)
	defer r.Close()
	held, err := r.Weights()
	check(t, err)
	if len(r.Frozen) > 0 && held[r.Frozen[0].Name] != nil {
		t.Errorf("%s both names and holds %q", paths[0], r.Frozen[0].Name)
	}
	return len(r.Frozen) > 0
}

func TestTheFirstReleasesCheckpointKeepsItsFrozenParameter(t *testing.T) {
	t.Parallel()
	want := readTensors(t, frozenSample+"after-14.safetensors")
	for _, base := range [][]string{nil, {"--weights", frozenSample + "base.safetensors"}} {
		dir := t.TempDir()
		check(t, os.CopyFS(dir, os.DirFS(frozenSample)))
		resume := words(frozenRun, base, "--checkpoint-dir", dir, "--checkpoint-keep", "1", "--resume", "--steps")
		expect(t, command(t, resume, "10"), exitOK, "after step 7")
		if named := namesFrozen(t, dir); named != (base != nil) {
			t.Errorf("with the flags %q, the next checkpoint names w: %v; it must hold w unless a file has the same values", base, named)
		}
		expect(t, command(t, resume, "14", "--save", dir+"/got"), exitOK, "after step 10")
		got := readTensors(t, dir+"/got")
		for i, x := range want["b"].Floats() {
			if !got["w"].Equal(want["w"]) || math.Abs(got["b"].Float(i)-x) > 1e-5 {
				t.Fatalf("with the flags %q, w is %v and b is %v; want %v and %v", base, got["w"].Floats(), got["b"].Floats(), want["w"].Floats(), want["b"].Floats())
			}
		}
	}
}

func TestACheckpointNamesTheFrozenParametersOfAFile(t *testing.T) {
	t.Parallel()
	dir, base := t.TempDir(), tempFile(t, "base.safetensors", string(readFile(t, frozenSample+"base.safetensors")))
	run, whole := filepath.Join(dir, "run"), filepath.Join(dir, "whole")
	resume := words(frozenRun, "--checkpoint-dir", run, "--resume", "--steps", "4")
	if expect(t, command(t, resume, "--weights", base, "--save", whole), exitOK); !namesFrozen(t, run) {
		t.Error("the checkpoint holds the frozen parameter")
	}
	if !readTensors(t, whole)["w"].Equal(readTensors(t, base)["w"]) {
		t.Error("the saved frozen parameter is not the file's, bit for bit")
	}

	nudged := edited(t, base, func(w map[string]*ir.Tensor) { w["w"].Data[0] ^= 1 }) // the same in bf16
	for _, other := range [][]string{nil, {"--weights", nudged}} {                   // the recorded file wins
		again := filepath.Join(t.TempDir(), "again")
		if expect(t, command(t, resume, other, "--save", again), exitOK, "after step 4"); !bytes.Equal(readFile(t, again), readFile(t, whole)) {
			t.Errorf("resuming with the flags %q changed the weights", other)
		}
	}

	eval := words("eval", tinyModel, formatsJob, "--data", tinyData, "--ranks", "2", "--weights")
	if got, want := expect(t, command(t, eval, run), exitOK, "are those of "+base), expect(t, command(t, eval, whole), exitOK); got != want {
		t.Errorf("the checkpoint evaluates to %s, and the whole weights to %s", got, want)
	}
	moved := filepath.Join(dir, "moved")
	check(t, os.Rename(base, moved))
	expect(t, command(t, eval, run), exitBadInput, `does not hold the frozen parameters "w"`, base, "--save")
	expect(t, command(t, resume), exitBadInput, `frozen parameters "w"`, base, "--weights")
	expect(t, command(t, resume, "--weights", nudged), exitBadInput, `frozen parameters "w"`, base)
	check(t, os.Rename(nudged, base))
	expect(t, command(t, resume), exitBadInput, "no longer has them")
	expect(t, command(t, eval, run), exitBadInput, "no longer has them")

	// Any copy will do, under another plan, and saving over it is safe.
	expect(t, command(t, resume, "--weights", moved, "--save", moved, "--ranks", "1", "--set", "bf16.enabled=false", "--set", "zero_optimization.stage=0"), exitOK, "after step 4")
	if !bytes.Equal(readFile(t, moved), readFile(t, whole)) {
		t.Error("resuming under another plan changed the weights")
	}
}

func TestACheckpointTakesFrozenParametersFromTheModel(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	expect(t, command(t, "train", mlp, mlpJob, "--data", digits, "--freeze", "layers.0.*", "--steps", "2", "--checkpoint-dir", at("run"), "--save", at("whole")), exitOK)
	if !namesFrozen(t, at("run")) {
		t.Error("the checkpoint holds the frozen parameters")
	}
	for _, weights := range []string{"run", "whole"} {
		expect(t, command(t, "export", mlp, "--weights", at(weights), "-o", at(weights+".onnx")), exitOK)
		expect(t, command(t, "predict", mlp, "--data", digits, "--weights", at(weights), "-o", at(weights+".safetensors")), exitOK)
	}
	for _, extension := range []string{".onnx", ".safetensors"} {
		if !bytes.Equal(readFile(t, at("run"+extension)), readFile(t, at("whole"+extension))) {
			t.Errorf("the checkpoint and the whole weights give different %s files", extension)
		}
	}
	other := edited(t, at("whole"), func(w map[string]*ir.Tensor) { w["layers.0.bias"].SetFloat(0, 7) })
	expect(t, command(t, "export", mlp, "--weights", other, "-o", at("other.onnx")), exitOK)
	expect(t, command(t, "export", at("other.onnx"), "--weights", at("run"), "-o", at("mixed.onnx")), exitBadInput, `frozen parameters "layers.0.bias",`, "the model that the run began with")
}

func TestACheckpointOfAFolderRecordsItsFileOfWeights(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	expect(t, command(t, "compile", tinyModel, formatsJob, "--ranks", "2", "--freeze", "w", "--weights", frozenSample+"base.safetensors", "-o", at("folder")), exitOK)
	if expect(t, command(t, "train", at("folder"), "--data", tinyData, "--steps", "2", "--checkpoint-dir", at("run"), "--save", at("whole")), exitOK); !namesFrozen(t, at("run")) {
		t.Error("the checkpoint holds the frozen parameter")
	}
	eval := words("eval", tinyModel, formatsJob, "--data", tinyData, "--ranks", "2", "--weights")
	if got, want := expect(t, command(t, eval, at("run")), exitOK), expect(t, command(t, eval, at("whole")), exitOK); got != want {
		t.Errorf("the checkpoint evaluates to %s, and the whole weights to %s", got, want)
	}
}
