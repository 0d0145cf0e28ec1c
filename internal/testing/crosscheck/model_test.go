package crosscheck

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

// compileGPT runs every pass on a GPT. Each setting is a dotted config key and its value, as KEY=VALUE.
func compileGPT(t *testing.T, c nn.GPTConfig, targetName string, ranks int, settings string) (*ir.Module, *program.Program, target.Target) {
	to, err := target.Parse(targetName)
	check(t, err)
	m, err := nn.GPT(c)
	check(t, err)
	cfg, err := config.Parse("config", []byte(`{"optimizer": {"type": "AdamW"}, "gradient_clipping": 1}`),
		config.Options{Ranks: ranks, Set: append(strings.Fields(settings), fmt.Sprint("train_micro_batch_size_per_gpu=", c.Batch))})
	check(t, err)
	p, err := passes.Run(m, passes.Job{Target: to, Strategy: cfg.Strategy(), Loss: "causal_lm"})
	check(t, err)
	return m, p, to
}

// With as many tokens in a micro-batch, longer samples cost only their position embeddings.
func TestMemoryIsLinearInTheSequence(t *testing.T) {
	const tokens = 1 << 16
	for settings, ranks := range map[string]int{"": 1, "bf16.enabled=true": 1, "fp16.enabled=true dscc.recompute=true": 1,
		"bf16.enabled=true msamp.enabled=true msamp.opt_level=O2": 1, "pipeline.stages=2 gradient_accumulation_steps=4": 2} {
		growth := func(targetName string) float64 {
			arena := func(length int) int {
				c := nn.GPTConfig{Batch: tokens / length, Context: length, Vocab: 8, Width: 16, Heads: 2, Layers: 2, Dropout: 0.1}
				_, p, _ := compileGPT(t, c, targetName, ranks, settings)
				return p.ArenaBytes
			}
			return float64(arena(4096)) / float64(arena(256))
		}
		if gpu, cpu := growth("sm_80"), growth("avx2"); gpu > 1.05 || cpu > 1.05 {
			t.Errorf("with %q, samples 16 times as long take %.2f times the memory on a GPU, and %.2f on a CPU", settings, gpu, cpu)
		}
	}
}

var cuobjdump = flag.String("cuobjdump", "", "NVIDIA's program of that name, for TestGPUMachineCode")

var spills = regexp.MustCompile(`for (\w+)\n.* [1-9]\d* bytes spill`)

// machineCode assembles the kernels, and returns the SASS of each. None may spill, and ptxas may neither serialise
// multiplies (C7510 and on) nor ignore setmaxnreg (C7508). Whatever feeds wgmma by cp.async needs a proxy fence.
func machineCode(t *testing.T, to target.Target, code *codegen.Code) map[string]string {
	ptxas, err := toolchain.FindPtxas()
	check(t, err)
	cubin := filepath.Join(t.TempDir(), "kernels.cubin")
	report := output(t, ptxas.Path, "-v", "-arch="+to.SM, "-o", cubin, build(t, to, code.Units))
	if strings.Count(report, "bytes spill stores") != len(code.Kernels) || spills.MatchString(report) || strings.Contains(report, "(C75") {
		t.Errorf("ptxas spills registers in %q, or warns:\n%s", spills.FindAllString(report, -1), report)
	}
	sass := map[string]string{}
	for function := range strings.SplitSeq(output(t, *cuobjdump, "-sass", cubin), "Function : ") {
		name := strings.Fields(function)[0]
		if sass[name] = function; strings.Contains(function, "GMMA.") && strings.Contains(function, "LDGSTS") {
			wantInstructions(t, sass, name, "FENCE.VIEW.ASYNC")
		}
	}
	return sass
}

func wantInstructions(t *testing.T, sass map[string]string, kernel string, instructions ...string) {
	for _, instruction := range instructions {
		if !strings.Contains(sass[kernel], instruction) {
			t.Errorf("%s has no %s", kernel, instruction)
		}
	}
}

func TestGPUMachineCode(t *testing.T) {
	if *cuobjdump == "" {
		t.Skip(".ci/checks/ptx runs this")
	}
	gpt2 := nn.GPTConfig{Batch: 32, Context: 1024, Vocab: 50257, Width: 768, Heads: 12, Layers: 12}
	wideHeads := nn.GPTConfig{Batch: 1, Context: 512, Vocab: 256, Width: 256, Heads: 2, Layers: 1, Dropout: 0.1}
	for _, sm := range []string{"sm_80", "sm_89", "sm_90a"} {
		for _, c := range []nn.GPTConfig{gpt2, wideHeads} {
			t.Run(fmt.Sprint(sm, "/heads_of_", c.Width/c.Heads), func(t *testing.T) {
				m, _, to := compileGPT(t, c, sm, 1, "bf16.enabled=true")
				code, err := codegen.Generate(m, to)
				check(t, err)
				sass, multiply := machineCode(t, to, code), map[bool]string{false: " HMMA.", true: " HGMMA."}[sm == "sm_90a"]
				for _, k := range m.Kernels {
					if multiplies := strings.Contains(sass[k.Name], multiply); multiplies != (k.Nest == ir.NestMatMul || k.Nest == ir.NestChain) {
						t.Errorf("%s has%s: %v", k.Name, multiply, multiplies)
					}
				}
				if c == gpt2 && sm == "sm_90a" {
					checkMatMulsWithAndWithoutTMA(t, m, to, code, sass)
				}
			})
		}
	}
}

// checkMatMulsWithAndWithoutTMA wants every matmul to be warp-specialised, and then assembles the schedules that it could fall back on.
func checkMatMulsWithAndWithoutTMA(t *testing.T, m *ir.Module, to target.Target, code *codegen.Code, sass map[string]string) {
	matMuls, fallbacks := &ir.Module{}, codegen.Schedules{}
	for i, k := range m.Kernels {
		if k.Nest == ir.NestMatMul {
			wantInstructions(t, sass, k.Name, "UTMALDG", "SYNCS.PHASECHK", "SYNCS.ARRIVE", "USETMAXREG")
			near := codegen.Neighbours(k, to, code.Kernels[i].Schedule)
			fallbacks[k.Name] = near[slices.IndexFunc(near, func(s program.KernelSchedule) bool { return !s.Persistent })]
			matMuls.Kernels = append(matMuls.Kernels, k)
		}
	}
	code, err := codegen.GenerateWith(matMuls, to, fallbacks)
	check(t, err)
	sass = machineCode(t, to, code)
	for _, k := range matMuls.Kernels {
		wantInstructions(t, sass, k.Name, "LDGSTS", "HGMMA")
	}
}

func output(t *testing.T, name string, args ...string) string {
	text, err := exec.CommandContext(t.Context(), name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, text)
	}
	return string(text)
}
