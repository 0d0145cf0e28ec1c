package main

import (
	"bytes"
	"crypto/sha256"
	"flag"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
)

var (
	everyPlan = flag.Bool("plans", false, "run TestOneResultUnderEveryPlan, which takes minutes")
	launchers = flag.String("mpirun", "", "the MPI launchers that it uses too, with commas between them")
)

var strategies = map[string]string{
	"zero0": "zero_optimization.stage=0",
	"zero1": "zero_optimization.stage=1",
	"zero2": "zero_optimization.stage=2 zero_optimization.reduce_bucket_size=5000",
	"zero3": "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=100",
	"fsdp":  "dscc.ddp_backend=fully_sharded dscc.wrap=transformer.h.*",

	"pipeline":       "pipeline.stages=2",
	"pipeline-zero1": "pipeline.stages=2 zero_optimization.stage=1 pipeline.partition=uniform",
	"hybrid":         "dscc.ddp_backend=fully_sharded dscc.sharding_strategy=HYBRID_SHARD dscc.nprocs_per_node=2",
	"recompute":      "dscc.recompute=true",
}

// setup is a way to train the GPT-2 case with micro-batch 2 and global batch 24.
type setup struct {
	ranks    int
	strategy string
	launcher string // empty for local ranks
}

func (p setup) String() string {
	return strings.TrimSuffix(fmt.Sprintf("%s on %d %s", p.strategy, p.ranks, p.launcher), " ")
}

// train returns the command. The threads vary with the ranks.
func (p setup) train(t *testing.T, settings string, flags ...string) *exec.Cmd {
	args := words("train", gpt2, "--loss", "causal_lm", "--data", opticks, "--config", testdata+"cases/gpt2-ddp/config.json",
		"--steps", "12", "--threads", strconv.Itoa(1+p.ranks%3), flags)
	replicas := p.ranks
	if strings.HasPrefix(p.strategy, "pipeline") {
		replicas /= 2
	}
	sizes := fmt.Sprint(" train_batch_size=24 train_micro_batch_size_per_gpu=2 gradient_accumulation_steps=", 12/replicas, " ")
	for _, setting := range strings.Fields(settings + sizes + strategies[p.strategy]) {
		args = append(args, "--set", setting)
	}
	if p.launcher == "" {
		return command(t, args, "--ranks", strconv.Itoa(p.ranks))
	}
	c := command(t, args)
	launched := exec.CommandContext(t.Context(), p.launcher, words("-n", strconv.Itoa(p.ranks), c.Args)...)
	launched.Env = append(c.Env, strings.Fields(`OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
		OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo HYDRA_IFACE=lo UCX_NET_DEVICES=lo`)...)
	return launched
}

type outcome struct {
	path    string
	weights []byte
	log     []loggedStep
}

// runSetups trains under each setup in turn, each for an equal share of the steps.
func runSetups(t *testing.T, settings string, setups ...setup) outcome {
	dir := t.TempDir()
	for i, p := range setups {
		expect(t, p.train(t, settings, "--steps", strconv.Itoa(12*(i+1)/len(setups)), "--checkpoint-dir", dir, "--resume", "--log", dir+"/log", "--save", dir+"/weights"), exitOK)
	}
	return outcome{dir + "/weights", readFile(t, dir+"/weights"), readLog(t, dir+"/log")}
}

func TestOneResultUnderEveryPlan(t *testing.T) {
	if !*everyPlan {
		t.Skip(".ci/checks/reproducible runs this; internal/testing/acceptance has a small part of it")
	}
	const on = "dscc.reproducible=true "
	runs := map[string][][]setup{
		on + "bf16.enabled=true": {{{3, "zero3", ""}}, {{4, "pipeline-zero1", ""}}},
		on + "fp16.enabled=true fp16.initial_scale_power=20 fp16.hysteresis=1": {{{6, "fsdp", ""}}, {{2, "pipeline", ""}}},
	}
	add := func(setups ...setup) { runs[on] = append(runs[on], setups) }
	add(setup{2, "recompute", ""})
	add(setup{6, "hybrid", ""}, setup{4, "hybrid", ""})
	for _, launcher := range append([]string{""}, strings.FieldsFunc(*launchers, func(r rune) bool { return r == ',' })...) {
		for _, ranks := range []int{1, 2, 3, 4, 6} {
			for _, strategy := range []string{"zero0", "zero1", "zero2", "zero3", "fsdp", "pipeline"} {
				if strategy != "pipeline" || ranks%2 == 0 {
					add(setup{ranks, strategy, launcher})
				}
			}
		}
		add(setup{4, "zero3", launcher}, setup{3, "zero1", launcher})
		add(setup{4, "pipeline", ""}, setup{3, "fsdp", launcher})
	}
	for settings, all := range runs {
		want := runSetups(t, settings, setup{1, "zero0", ""})
		t.Logf("%s: %d runs should save %x", settings, len(all), sha256.Sum256(want.weights))
		if settings == on {
			wantNearOrdinary(t, want, runSetups(t, "", setup{1, "zero0", ""}))
		}
		for _, setups := range all {
			t.Run(fmt.Sprint(setups, strings.TrimPrefix(settings, on)), func(t *testing.T) {
				t.Parallel()
				got := runSetups(t, settings, setups...)
				if !bytes.Equal(got.weights, want.weights) {
					t.Errorf("with %s the weights differ from one rank's", settings)
				}
				if !slices.EqualFunc(got.log, want.log, func(a, b loggedStep) bool { return *a.Loss == *b.Loss && a.Skipped == b.Skipped }) {
					t.Errorf("with %s the losses differ from one rank's", settings)
				}
			})
		}
	}
}

func wantNearOrdinary(t *testing.T, exact, ordinary outcome) {
	var loss, norm, squares, misses float64
	for i, want := range ordinary.log {
		loss, norm = max(loss, math.Abs(*exact.log[i].Loss / *want.Loss - 1)), max(norm, math.Abs(*exact.log[i].GradNorm / *want.GradNorm - 1))
	}
	got := readTensors(t, exact.path)
	for name, want := range readTensors(t, ordinary.path) {
		for i, x := range want.Floats() {
			squares, misses = squares+x*x, misses+(got[name].Float(i)-x)*(got[name].Float(i)-x)
		}
	}
	weights := math.Sqrt(misses / squares)
	t.Logf("beside the ordinary mode, losses differ by %.1e, norms by %.1e and weights by %.1e", loss, norm, weights)
	if !(max(loss, norm, weights) < 1e-5) {
		t.Error("that is more than float32's rounding explains")
	}
}
