package main

import (
	"bytes"
	"encoding/json"
	"math"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// referenceCase is a run recorded from DeepSpeed or PyTorch; see testdata/cases.
type referenceCase struct {
	dir, final        string
	SameAs            string `json:"same_as"` // the case whose recording this one repeats under another plan
	Model, Data, Loss string
	Adapter           string
	Ranks             int
	Freeze            []string
	Tolerance         map[string]float64
	Rounds            bool
	UpdateNorm        float64 `json:"update_norm"`
	Steps             []loggedStep
}

func loadCase(t *testing.T, name string) *referenceCase {
	return loadCaseFrom(t, filepath.Join(testdata, "cases", name))
}

func loadCaseFrom(t *testing.T, dir string) *referenceCase {
	c, text := &referenceCase{final: filepath.Join(dir, "final.safetensors")}, readFile(t, filepath.Join(dir, "case.json"))
	if check(t, json.Unmarshal(text, c)); c.SameAs == "" {
		c.Model, c.Data = filepath.Join(dir, c.Model), filepath.Join(dir, c.Data)
	} else {
		c = loadCaseFrom(t, filepath.Join(dir, c.SameAs))
		check(t, json.Unmarshal(text, c))
	}
	c.dir = dir
	return c
}

func (c *referenceCase) job() []string {
	flags := []string{"--config", filepath.Join(c.dir, "config.json"), "--ranks", strconv.Itoa(c.Ranks), "--data", c.Data}
	if c.Loss != "graph" { // that is, the model's first output
		flags = append(flags, "--loss", c.Loss)
	}
	if c.Adapter != "" {
		flags = append(flags, "--adapter", filepath.Join(c.dir, c.Adapter))
	}
	for _, glob := range c.Freeze {
		flags = append(flags, "--freeze", glob)
	}
	return flags
}

// train returns the command that trains the case from a model, and the log and weights that it will write.
func (c *referenceCase) train(t *testing.T, model string, more ...string) (_ *exec.Cmd, log, weights string) {
	log, weights = filepath.Join(t.TempDir(), "log"), filepath.Join(t.TempDir(), "weights.safetensors")
	return command(t, "train", model, c.job(), "--no-shuffle", "--steps", strconv.Itoa(len(c.Steps)), "--log", log, "--save", weights, more), log, weights
}

func (c *referenceCase) compare(t *testing.T, log, weights string) {
	t.Helper()
	steps := readLog(t, log)
	if len(steps) != len(c.Steps) {
		t.Fatalf("%d steps are logged, want %d", len(steps), len(c.Steps))
	}
	for i, got := range steps {
		if got.Step != i+1 || got.Skipped || got.LossScale != max(c.Steps[i].LossScale, 1) || got.Seconds <= 0 || got.Loss == nil || got.GradNorm == nil {
			t.Fatalf("step %d is logged as %+v", i+1, got)
		}
		near := func(what string, got, want, tolerance float64) {
			if !(math.Abs(got-want) <= tolerance*math.Abs(want)) {
				t.Errorf("step %d: %s is %v, want %v", i+1, what, got, want)
			}
		}
		near("loss", *got.Loss, *c.Steps[i].Loss, c.Tolerance["loss"])
		near("grad_norm", *got.GradNorm, *c.Steps[i].GradNorm, c.Tolerance["grad_norm"])
		near("lr", got.LR, c.Steps[i].LR, 1e-5)
	}
	saved, squares := readTensors(t, weights), 0.0
	for name, want := range readTensors(t, c.final) {
		if saved[name] == nil || !saved[name].Type.Equal(ir.TypeOf(ir.F32, want.Shape...)) {
			t.Fatalf("%q is not saved as %v", name, want.Type)
		}
		for i := range want.Size() {
			squares += math.Pow(saved[name].Float(i)-want.Float(i), 2)
		}
	}
	if off := math.Sqrt(squares) / c.UpdateNorm; !(off <= c.Tolerance["update"]) || c.Rounds && off < 2e-5 {
		t.Errorf("the weights are off by %.1e of the update; the limit is %v, and 16 bits must show their rounding", off, c.Tolerance["update"])
	}
}

func TestReferenceCases(t *testing.T) {
	for _, name := range []string{"mlp-ddp", "mlp-sgd", "gpt2-ddp", "gpt2-bf16"} {
		t.Run(name, func(t *testing.T) {
			c := loadCase(t, name)
			train, log, weights := c.train(t, c.Model, "--threads", "1")
			expect(t, train, exitOK, "step 12/12")
			c.compare(t, log, weights)

			sameBits := func(what string, train *exec.Cmd, again string) {
				expect(t, train, exitOK)
				if !bytes.Equal(readFile(t, again), readFile(t, weights)) {
					t.Errorf("%s changes the bits", what)
				}
			}
			for _, threads := range []string{"1", "3"} {
				train, _, again := c.train(t, c.Model, "--threads", threads)
				sameBits("running again on "+threads+" threads", train, again)
			}
			folder := filepath.Join(t.TempDir(), "my $ORIGIN 'model'")
			expect(t, command(t, "compile", c.Model, c.job(), "-o", folder), exitOK)
			train, _, again := c.train(t, folder)
			sameBits("a compiled folder without LLVM", withoutLLVM(t, train), again)

			var plan struct {
				Parameters, Kernels int
				PeakBytes           int `json:"peak_bytes"`
				Collectives         runtime.Traffic
				Config              map[string]any
			}
			check(t, json.Unmarshal([]byte(expect(t, withoutLLVM(t, command(t, "plan", c.Model, c.job(), "--json")), exitOK)), &plan))
			for _, step := range readLog(t, log) {
				if diff := cmp.Diff(plan.Collectives, step.Collectives); diff != "" {
					t.Errorf("step %d differs from the plan:\n%s", step.Step, diff)
				}
			}
			parameters := 0
			for _, w := range readTensors(t, c.final) {
				parameters += w.Size()
			}
			if plan.Parameters != parameters || plan.PeakBytes < 12*parameters || plan.Kernels == 0 || plan.Config["optimizer"] == nil {
				t.Errorf("for %d parameters, the plan is %+v", parameters, plan)
			}
		})
	}
}

func TestShardedAndUnevenCases(t *testing.T) {
	for _, name := range []string{"gpt2-zero1", "gpt2-zero2", "gpt2-zero3", "gpt2-fp16", "gpt2-ragged", "gpt2-frozen", "llama-zero3"} {
		t.Run(name, func(t *testing.T) {
			c := loadCase(t, name)
			train, log, weights := c.train(t, c.Model)
			expect(t, train, exitOK)
			c.compare(t, log, weights)
			if !strings.HasSuffix(name, "zero3") {
				return
			}

			// Every parameter of these models is small enough to persist, so the recorded job gathers only after an update.
			folder := t.TempDir()
			gathering := words("--set", "zero_optimization.stage3_param_persistence_threshold=0")
			expect(t, command(t, "compile", c.Model, c.job(), gathering, "-o", folder), exitOK)
			train, gathered, weights := c.train(t, folder, gathering...)
			expect(t, train, exitOK)
			c.compare(t, gathered, weights)
			if once, each := readLog(t, log)[0].Collectives["all_gather"], readLog(t, gathered)[0].Collectives["all_gather"]; each.Bytes < 3*once.Bytes {
				t.Errorf("gathering for each pass moves %+v, and once a step %+v", each, once)
			}
		})
	}
}

func TestMeshCases(t *testing.T) {
	for _, name := range []string{"llama-tp2", "gpt2-ragged-sp3", "mixtral-ep2"} {
		t.Run(name, func(t *testing.T) {
			c := loadCase(t, name)
			train, log, weights := c.train(t, c.Model)
			expect(t, train, exitOK)
			c.compare(t, log, weights)
		})
	}
}

func TestInterpreterStandsInForLLVMOnSmallModelsOnly(t *testing.T) {
	c := loadCase(t, "mlp-sgd")
	train, log, weights := c.train(t, c.Model)
	expect(t, withoutLLVM(t, train), exitOK, "RUNNING IN THE INTERPRETER", "install")
	c.compare(t, log, weights)

	large := command(t, "train", gpt2, "--data", opticks, "--loss", "causal_lm", "--set", "train_batch_size=256")
	expect(t, withoutLLVM(t, large), exitFailed, "too large to run without generated code", "install")
	expect(t, withoutLLVM(t, command(t, "compile", mlp, mlpJob, "-o", t.TempDir())), exitFailed, "LLVM", "install")
}
