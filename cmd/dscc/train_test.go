package main

import (
	"bufio"
	"bytes"
	"io"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

const mlpWeights = testdata + "cases/mlp-ddp/final.safetensors"

// lookupIR has its loss inside, and indexes a table of 4 with twice its input. Its names are hostile to terminals.
const lookupIR = `dscc 1
input @id : i64[2]
param @"table\x1b[2J" : f32[4] = [1, 2, 3, 4]
output @loss : f32[]
func @model {
  %id = load input @id
  %twice = add %id, %id
  %table = load param @"table\x1b[2J"
  %rows = gather %table, %twice in "embed\x1b]0;title\a"
  %squares = mul %rows, %rows
  %sum = reduce_sum %squares axes=[0]
  %loss = reshape %sum : f32[]
  store output @loss %loss
}
`

func ids(t *testing.T, values ...int) string {
	return edited(t, digits, func(tensors map[string]*ir.Tensor) {
		clear(tensors)
		tensors["id"] = ir.TensorOf(ir.TypeOf(ir.I64, len(values)), values...)
	})
}

func firstRows(n int) func(map[string]*ir.Tensor) {
	return func(tensors map[string]*ir.Tensor) {
		for _, t := range tensors {
			t.Shape = t.Shape.With(0, n)
			t.Data = t.Data[:t.Bytes()]
		}
	}
}

func TestBadInput(t *testing.T) {
	lookup := tempFile(t, "lookup.ir", lookupIR)
	trainMLP := func(more ...string) []string { return words("train", mlp, mlpJob, "--data", digits, more) }
	withData := func(edit func(map[string]*ir.Tensor)) []string { return trainMLP("--data", edited(t, digits, edit)) }
	withWeights := func(edit func(map[string]*ir.Tensor)) []string {
		return trainMLP("--weights", edited(t, mlpWeights, edit))
	}
	precious := tempFile(t, "digits", string(readFile(t, digits)))
	for name, c := range map[string]struct {
		args []string
		says []string
	}{
		"no command":      {words("tarin"), words("tarin", "train")},
		"no model":        {words("train", "--data", digits), words("one MODEL")},
		"no data":         {words("train", mlp), words("--data")},
		"no output":       {words("compile", mlp), words("--output")},
		"unknown flag":    {trainMLP("--stepz", "3"), words("--stepz", "--help")},
		"zero steps":      {trainMLP("--steps", "0"), words("--steps", "1 or more")},
		"unknown loss":    {trainMLP("--loss", "hinge"), words("hinge", "cross_entropy, causal_lm, mse")},
		"device":          {trainMLP("--device", "cuda"), words("without CUDA", "make cuda")},
		"backend":         {trainMLP("--backend", "mpi"), words("--backend mpi needs a launcher", "mpirun")},
		"threads":         {trainMLP("--threads", "99999999"), words("--threads", "1024")},
		"target":          {words("plan", mlp, mlpJob, "--target", "sm_1"), words("sm_1", "sm_80")},
		"dim":             {trainMLP("--dim", "7"), words("NAME=N")},
		"memory limit":    {trainMLP("--memory-limit", "100KiB"), words("102400", "parameters", "gradients", "optimizer state", "activations")},
		"memory":          {trainMLP("--ranks", "60000"), words("not enough memory", "fewer ranks")},
		"freeze":          {trainMLP("--freeze", "nothing*"), words(`"nothing*" matches no parameter`)},
		"loss not scalar": {words("train", mlp, "--data", digits), words("mlp.onnx", "--loss")},

		"missing model":   {words("plan", "absent\x1b[2J.onnx"), words(`absent\x1b[2J.onnx`, "no such file")},
		"truncated model": {words("plan", tempFile(t, "cut.onnx", string(readFile(t, mlp)[:5000]))), words("cut.onnx")},
		"empty model":     {words("plan", tempFile(t, "empty.onnx", "")), words("empty.onnx")},
		"data as model":   {words("plan", digits), words("digits.safetensors")},
		"folder as model": {words("plan", t.TempDir()), words("no manifest.json")},
		"bad IR":          {words("plan", tempFile(t, "bad.ir", "dscc 1\nnonsense")), words("bad.ir", "line 2")},
		"optimized model": {words("plan", testdata+"models/gpt2-optimized.onnx", "--loss", "causal_lm", "--data", opticks), words("optimize=False")},

		"misspelt key":   {trainMLP("--config", tempFile(t, "ds.json", `{"gradient_cliping": 1}`)), words("ds.json", "gradient_cliping", "gradient_clipping")},
		"batch triple":   {trainMLP("--set", "train_batch_size=30"), words("train_batch_size", "30")},
		"missing config": {trainMLP("--config", "absent.json"), words("absent.json")},

		"missing data":   {trainMLP("--data", "absent.safetensors"), words("absent.safetensors")},
		"truncated data": {trainMLP("--data", tempFile(t, "cut.safetensors", string(readFile(t, digits)[:5000]))), words("cut.safetensors")},
		"no labels":      {withData(func(d map[string]*ir.Tensor) { delete(d, "labels") }), words("edited.safetensors", "labels")},
		"data type": {withData(func(d map[string]*ir.Tensor) {
			d["labels"] = ir.TensorOf(ir.Type{DType: ir.F32, Shape: d["labels"].Shape}, 0.5)
		}), words("labels", "whole numbers")},
		"data shape":  {withData(func(d map[string]*ir.Tensor) { d["x"].Shape = ir.Shape{2 * d["x"].Shape[0], 32} }), words(`"x"`, "64")},
		"label range": {withData(func(d map[string]*ir.Tensor) { d["labels"].SetInt(77, 10) }), words("labels", "sample 77")},
		"token range": {
			words("train", gpt2, "--loss", "causal_lm", "--data", edited(t, opticks, func(d map[string]*ir.Tensor) { d["input_ids"].SetInt(0, 256) })),
			words("input_ids", "sample 0", "256"),
		},
		"computed index": {
			words("train", lookup, "--ranks", "2", "--no-shuffle", "--data", ids(t, 0, 1, 1, 0, 1, 1, 0, 2)),
			words("step 2, samples 6 to 7", `embed\x1b]0;title\a`, "[0, 4)"),
		},

		"no first value": {
			words("train", tempFile(t, "bare.ir", strings.Replace(lookupIR, " = [1, 2, 3, 4]", "", 1)), "--data", ids(t, 0, 1)),
			words(`table\x1b[2J`, "--weights"),
		},
		"missing weight": {withWeights(func(w map[string]*ir.Tensor) { w["first"] = w["layers.0.bias"]; delete(w, "layers.0.bias") }), words(`"layers.0.bias"`, `"first"`)},
		"weight shape":   {withWeights(func(w map[string]*ir.Tensor) { w["layers.0.bias"] = w["layers.0.weight"] }), words(`"layers.0.bias"`, "f32[128]")},

		"save nowhere":   {trainMLP("--save", filepath.Join(precious, "weights")), words("--save")},
		"log to folder":  {trainMLP("--log", t.TempDir()), words("--log")},
		"log over data":  {trainMLP("--data", precious, "--log", precious), words("would overwrite --data")},
		"log over save":  {trainMLP("--save", precious, "--log", precious), words("would overwrite --save")},
		"folder in use":  {words("compile", mlp, mlpJob, "-o", filepath.Dir(precious)), words("not empty")},
		"folder is file": {words("compile", mlp, mlpJob, "-o", precious), words("not a directory")},
		"log is spared":  {trainMLP("--log", precious, "--data", opticks), words("opticks.safetensors")},
	} {
		t.Run(name, func(t *testing.T) { expect(t, command(t, c.args), exitBadInput, c.says...) })
	}
	if !bytes.Equal(readFile(t, precious), readFile(t, digits)) {
		t.Error("a refused run changed a file")
	}
}

func TestWhereTrainingStops(t *testing.T) {
	data, log := edited(t, digits, firstRows(130)), filepath.Join(t.TempDir(), "log") // two batches of 64, and one of 2
	for flags, want := range map[string]int{
		"": 3, "--epochs 2": 6, "--steps 7": 7, "--steps 7 --epochs 2": 6, "--steps 2 --epochs 2": 2, "--drop-last": 2, "--drop-last --epochs 2": 4,
	} {
		expect(t, command(t, "train", mlp, mlpJob, "--data", data, "--log", log, strings.Fields(flags)), exitOK, "samples/s")
		if got := len(readLog(t, log)); got != want {
			t.Errorf("%q ran %d steps, want %d", flags, got, want)
		}
	}
	expect(t, command(t, "train", tempFile(t, "m.ir", lookupIR), "--data", ids(t, 0, 1, 1, 0, 1)), exitOK, "step 2/2", "drops 1 of")
}

// Ten samples on four ranks leave three of them with nothing real in the second step.
func TestShortLastBatchMatchesOneRank(t *testing.T) {
	data := edited(t, digits, firstRows(10))
	train := func(ranks, microBatch string) []loggedStep {
		log := filepath.Join(t.TempDir(), "log")
		expect(t, command(t, "train", mlp, "--loss", "cross_entropy", "--data", data, "--no-shuffle", "--epochs", "2", "--log", log,
			"--ranks", ranks, "--set", "train_micro_batch_size_per_gpu="+microBatch), exitOK)
		return readLog(t, log)
	}
	got, want := train("4", "2"), train("1", "8")
	for i := range 4 {
		if math.Abs(*got[i].Loss / *want[i].Loss - 1) > 1e-5 || math.Abs(*got[i].GradNorm / *want[i].GradNorm - 1) > 1e-5 {
			t.Errorf("step %d: loss %v and norm %v, want %v and %v", i+1, *got[i].Loss, *got[i].GradNorm, *want[i].Loss, *want[i].GradNorm)
		}
	}
}

func TestSeedDecidesTheOrder(t *testing.T) {
	train := func(seed string) string {
		return expect(t, command(t, "train", mlp, mlpJob, "--data", digits, "--steps", "2", "--seed", seed, "--save", "/dev/stdout"), exitOK, "trained 2 steps")
	}
	if first := train("1"); first != train("1") || first == train("2") {
		t.Error("the weights must depend on the seed, and on nothing else")
	}
}

func TestWeightsAreWidenedAndFrozenOnesSaved(t *testing.T) {
	start := edited(t, mlpWeights, func(w map[string]*ir.Tensor) {
		for name := range w {
			w[name] = w[name].Convert(ir.BF16)
		}
	})
	before := readTensors(t, start)
	expect(t, command(t, "train", mlp, mlpJob, "--data", digits, "--steps", "2", "--freeze", "layers.0.*", "--weights", start, "--save", start), exitOK)
	after := readTensors(t, start)
	for name, w := range before {
		if after[name] == nil || after[name].Equal(w.Convert(ir.F32)) != strings.HasPrefix(name, "layers.0.") {
			t.Errorf("%q must be saved in float32, and unchanged only if frozen", name)
		}
	}
}

func TestSkippedSteps(t *testing.T) {
	log, saved := filepath.Join(t.TempDir(), "log"), filepath.Join(t.TempDir(), "weights")
	data := edited(t, digits, func(d map[string]*ir.Tensor) { d["x"].SetFloat(0, 1e30) }) // its gradient overflows when squared
	train := words("train", mlp, mlpJob, "--data", data, "--no-shuffle", "--log", log, "--save", saved)

	expect(t, command(t, train, "--steps", "1"), exitFailed, "no progress")
	if _, err := os.Stat(saved); err == nil {
		t.Error("a failed run saved weights")
	}
	expect(t, command(t, train, "--steps", "2"), exitOK, "step 1 was skipped")
	if steps := readLog(t, log); !steps[0].Skipped || steps[0].GradNorm != nil || steps[1].Skipped || steps[1].Loss == nil {
		t.Errorf("the log is:\n%s", readFile(t, log))
	}
}

func TestInterruptSavesAWholeStep(t *testing.T) {
	dir := t.TempDir()
	train := words("train", mlp, mlpJob, "--data", digits, "--log", dir+"/log")
	c := command(t, train, "--steps", "1000000000", "--save", dir+"/stopped")
	pipe, err := c.StderrPipe()
	check(t, err)
	check(t, c.Start())
	stderr := bufio.NewReader(pipe)
	for line := ""; !strings.HasSuffix(line, " 1/"); { // until the first line of progress
		line, err = stderr.ReadString('/')
		check(t, err)
	}
	check(t, c.Process.Signal(os.Interrupt))
	said, _ := io.ReadAll(stderr)
	if _ = c.Wait(); c.ProcessState.ExitCode() != exitFailed || !bytes.Contains(said, []byte("interrupted: trained")) {
		t.Fatalf("%v:\n%s", c.ProcessState, said)
	}
	expect(t, command(t, train, "--steps", strconv.Itoa(len(readLog(t, dir+"/log"))), "--save", dir+"/planned"), exitOK)
	if !bytes.Equal(readFile(t, dir+"/stopped"), readFile(t, dir+"/planned")) {
		t.Error("the weights are not those of the last step in the log")
	}
}

func TestDoctor(t *testing.T) {
	if report := expect(t, command(t, "doctor"), exitOK); !strings.Contains(report, "Linker") || !strings.Contains(report, "can compile and train") {
		t.Errorf("with LLVM:\n%s", report)
	}
	if report := expect(t, withoutLLVM(t, command(t, "doctor")), exitFailed); !strings.Contains(report, "MISSING") || !strings.Contains(report, "install") {
		t.Errorf("without LLVM:\n%s", report)
	}
}
