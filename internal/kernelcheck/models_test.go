package kernelcheck_test

import (
	"cmp"
	"errors"
	"flag"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/kernelcheck"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/ptxsim"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

var mutants = flag.Int("mutants", 0, "have TestMutatedKernelsAreCaught mutate every kernel of its model so many times")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func gpt() *ir.Module {
	return must(nn.GPT(nn.GPTConfig{Batch: 2, Context: 19, Vocab: 37, Width: 16, Heads: 1, Layers: 1, Dropout: 0.1}))
}

// medley has what a GPT lacks: windows, padding, pooling, experts, and a frozen layer.
func medley() *ir.Module {
	return must(nn.Build(1, func(b *nn.Builder) {
		x := b.Conv("conv", b.Input("x", ir.F32, 12, 2, 5, 5), 4, []int{3, 3}, nn.Padding(1), nn.Stride(2))
		x = b.Linear("frozen", b.Flatten(b.MaxPool(b.SiLU(b.BatchNorm("norm", x)), []int{2, 2}, nn.Stride(1))), 8)
		keys := b.Input("keys", ir.I32, 12)
		x = b.GroupedMatMul(ir.Rows, b.Permute(x, keys, 4), b.Param("experts", nn.Normal(1), 4, 8, 8), b.GroupEnds(keys, 4))
		b.Output("logits", b.Linear("head", b.GELU(b.Unpermute(x, keys, 4)), 5))
	}))
}

func compile(m *ir.Module, loss passes.Loss, settings string, frozen ...string) *driver.Program {
	return must(driver.Compile(m, driver.Job{Target: "sm_90a", Loss: loss, Set: strings.Fields(settings), Freeze: frozen}))
}

// The interpreter is the reference, so it must be within every bound, and the bounds must say something.
func TestTheInterpreterPasses(t *testing.T) {
	for _, p := range []*driver.Program{
		compile(gpt(), passes.CausalLM, "fp16.enabled=true gradient_clipping=1"),
		compile(must(nn.MLP(nn.MLPConfig{Batch: 5, Sizes: []int{16, 16, 16}})), passes.MSE, "msamp.enabled=true msamp.opt_level=O2"),
		compile(medley(), passes.CrossEntropy, "bf16.enabled=true dscc.frozen_dtype=nf4", "frozen.*"),
	} {
		for _, trial := range kernelcheck.Trials(p.Layout(), p.Final()) {
			coverage, err := trial.Check(t.Context(), kernelcheck.Interpreting(trial, p.Layout()))
			if err != nil || coverage.Vacuous != nil || coverage.Compared != coverage.Elements {
				t.Errorf("%v, with %+v, for\n%s", err, coverage, trial.IR())
			}
		}
	}
}

// mutations each turn a line of PTX into another that assembles.
var mutations = []struct {
	line *regexp.Regexp
	into string
}{
	{regexp.MustCompile(`(?s)\b(wgmma\.mma_async|mma\.sync)[^;]*;`), ""},                      // a dropped multiply
	{regexp.MustCompile(`\b(st\.\S+\s+\[[^;]*\{\s*)(%\w+), (%\w+)`), "${1}${3}, ${2}"},        // a swapped fragment
	{regexp.MustCompile(`\badd(\.rn\.f32)`), "sub$1"},                                         // a wrong sign
	{regexp.MustCompile(`\bmul(\.rn\.f32)`), "add$1"},                                         // a lost factor
	{regexp.MustCompile(`\bmax(\.(NaN\.)?f32)`), "min$1"},                                     // a wrong maximum
	{regexp.MustCompile(`\bst\.global[^;]*;`), "mov.u32 %r1, %r1;"},                           // a store left out
	{regexp.MustCompile(`\bselp(\.\w+\s+%\w+), ([^,;]+), ([^,;]+),`), "selp$1, $3, $2,"},      // a mask turned over
	{regexp.MustCompile(`\b(shfl\.sync\.bfly\.b32\s+[^,]+, [^,]+), (16|8|4|2),`), "${1}, 1,"}, // a wrong partner
	{regexp.MustCompile(`\b(xor\.b32\s+%\w+, %\w+), (16|32|48|64|80|96|112);`), "${1}, 0;"},   // a wrong swizzle
}

func mutate(ptx string, random *rand.Rand) string {
	for {
		m := mutations[random.IntN(len(mutations))]
		if places := m.line.FindAllStringSubmatchIndex(ptx, -1); places != nil {
			at := places[random.IntN(len(places))]
			return ptx[:at[0]] + string(m.line.ExpandString(nil, m.into, ptx, at)) + ptx[at[1]:]
		}
	}
}

// Each kernel passes as it is. A mutant that the interpreter runs must be caught if it moves an element by a tenth of the result's size.
func TestMutatedKernelsAreCaught(t *testing.T) {
	t.Setenv("DSCC_CACHE", t.TempDir())
	p := compile(gpt(), passes.CausalLM, "bf16.enabled=true")
	trials := kernelcheck.Trials(p.Layout(), p.Final())
	if *mutants == 0 { // the longest of each nest
		slices.SortStableFunc(trials, func(a, b *kernelcheck.Trial) int {
			return cmp.Or(cmp.Compare(a.Func.Nest, b.Func.Nest), len(b.Func.Values)-len(a.Func.Values))
		})
		trials = slices.CompactFunc(trials, func(a, b *kernelcheck.Trial) bool { return a.Func.Nest == b.Func.Nest })
	}
	only := &ir.Module{}
	for _, trial := range trials {
		if !slices.Contains(only.Kernels, trial.Func) {
			only.Kernels = append(only.Kernels, trial.Func)
		}
	}
	path := must(must(toolchain.Find(p.Target())).Build(t.Context(), p.Target(), must(codegen.Generate(only, p.Target())).Units))
	const entry = ".visible .entry "
	parts := strings.Split(string(must(os.ReadFile(path))), entry)

	random, caught, unseen := rand.New(rand.NewPCG(1, 2)), 0, 0
	for _, trial := range trials {
		run := func(ptx string) (results [][]float64, err error) {
			module, err := ptxsim.Parse(parts[0] + entry + ptx)
			if err != nil {
				return nil, err
			}
			_, err = trial.Check(t.Context(), kernelcheck.InMemory(p.Layout(), func(k program.Kernel, buffers [][]byte) error {
				err := module.LaunchKernel(k, buffers...)
				for i, result := range trial.Func.Results[len(results):] {
					results = append(results, (&ir.Tensor{Type: result.Type, Data: buffers[len(trial.Func.Args())+i]}).Floats())
				}
				return err
			}))
			return results, err
		}
		ptx := parts[1+slices.Index(only.Kernels, trial.Func)]
		right, err := run(ptx)
		if err != nil {
			t.Fatal(err)
		}
		for i := range cmp.Or(*mutants, 6) {
			got, err := run(mutate(ptx, random))
			if _, wrong := errors.AsType[*kernelcheck.Mismatch](err); wrong {
				caught++
			} else if err == nil {
				if unseen++; moved(got, right) > 0.1 {
					t.Errorf("mutant %d of %v passes, and is off by %.2g", i, trial, moved(got, right))
				}
			}
		}
	}
	if t.Logf("%d mutants were caught, and %d changed next to nothing", caught, unseen); caught <= unseen {
		t.Error("the inputs leave most of the code idle")
	}
}

// moved is the largest change of an element, over its result's largest.
func moved(got, want [][]float64) (most float64) {
	for i := range want {
		size := max(slices.Max(want[i]), -slices.Min(want[i]))
		for j, x := range want[i] {
			if x != got[i][j] {
				most = max(most, math.Abs(got[i][j]-x)/size)
			}
		}
	}
	return most
}
