package codegen

import (
	"debug/elf"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

// A kernel of each nest, for tensors of type T whose sums have type S. No extent fills whole vectors.
const (
	mapKernel = `kernel @map_T map[111] {
  %x = arg : T[3,37]
  %table = arg : T[37,5]
  %indices = arg : i64[3]
  %columns = transpose %table axes=[1,0]
  %y = gather %columns, %indices
  %same = eq %x, %y
  %wide = cast %x : f32[3,37]
  %curve = tanh %wide
  %narrow = cast %curve : T[3,37]
  %chosen = select %same, %narrow, %y
  yield %chosen, %same
}
`
	rowsKernel = `kernel @rows_T rows[3,37] {
  %x = arg : T[3,37]
  %wide = cast %x : S[3,37]
  %largest = reduce_max %wide axes=[1]
  %shifted = sub %wide, %largest
  %total = reduce_sum %shifted axes=[1]
  %share = div %shifted, %total
  %y = cast %share : T[3,37]
  yield %y, %total
}
`
	scatterKernel = `kernel @scatter_T scatter[185] {
  %table = arg : S[5,37]
  %indices = arg : i32[3]
  %x = arg : T[3,37]
  %updates = cast %x : S[3,37]
  %sum = scatter_add %table, %indices, %updates
  yield %sum
}
`
	matMulKernel = `kernel @matmul_T matmul[1,9,67] {
  %x = arg : T[9,19]
  %w = arg : T[67,19]
  %columns = transpose %w axes=[1,0]
  %product = matmul %x, %columns
  %y = cast %product : T[9,67]
  yield %y
}
`
)

func parse(t *testing.T, text string) *ir.Module {
	m, err := ir.Parse("dscc 1\n" + text)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func everyNestAndType(t *testing.T) *ir.Module {
	text := ""
	for _, dtype := range slices.DeleteFunc(ir.DTypes(), func(d ir.DType) bool { return d == ir.F64 }) {
		kernels, sum := mapKernel+rowsKernel+scatterKernel, dtype.Accumulator()
		if dtype == ir.Bool {
			sum = ir.I32
		} else if dtype.IsFloat() {
			kernels += matMulKernel
		}
		text += strings.NewReplacer("T", dtype.String(), "S", sum.String()).Replace(kernels)
	}
	return parse(t, text)
}

func generateFor(t *testing.T, m *ir.Module, targetName string) (target.Target, *Code) {
	to, err := target.Parse(targetName)
	if err != nil {
		t.Fatal(err)
	}
	code, err := Generate(m, to)
	if err != nil {
		t.Fatal(err)
	}
	return to, code
}

// Other tests run these targets' code only after translating it for the host. Here each llc selects
// their own instructions.
func TestEveryLLVMCompilesForOtherCPUs(t *testing.T) {
	t.Setenv("DSCC_CACHE", t.TempDir())
	m, installed := everyNestAndType(t), toolchain.All()
	if len(installed) == 0 {
		t.Fatal("run make test, which installs LLVM")
	}
	for name, machine := range map[string]elf.Machine{"avx2": elf.EM_X86_64, "avx512bf16": elf.EM_X86_64, "neon": elf.EM_AARCH64} {
		to, code := generateFor(t, m, name)
		if dots := strings.Contains(strings.Join(code.Units, ""), "dpbf16ps"); dots != to.Has("avx512bf16") {
			t.Errorf("%v: use of the bf16 dot product is %v", to, dots)
		}
		for _, llvm := range installed {
			t.Run(fmt.Sprint(name, "/", llvm.Release), func(t *testing.T) {
				if !llvm.Supports(to) {
					t.Skipf("%v cannot compile for %v", llvm, to)
				}
				objects, err := llvm.Objects(t.Context(), to, code.Units)
				if err != nil {
					t.Fatal(err)
				}
				want := []string{program.SumKernel(ir.F32), program.SumKernel(ir.BF16), program.SumKernel(ir.F16), program.SumKernel(ir.I64),
					program.PeakKernel(ir.F32), program.PeakKernel(ir.BF16), program.ListKernel}
				for _, k := range m.Kernels {
					want = append(want, k.Name)
				}
				slices.Sort(want)
				if got := globalSymbols(t, machine, objects); !slices.Equal(got, want) {
					t.Errorf("the objects define or need %q, want %q", got, want)
				}
			})
		}
	}
}

func TestNarrowFloatsUseTheTargetsInstructions(t *testing.T) {
	const halves, dots, narrows, widens, multiplies = "fptrunc", "dpbf16ps", "cvt.rn.satfinite.Tx2.f32", "cvt.rn.f16x2.Tx2", ".f32.T.T"
	for name, want := range map[string][]string{"sse4": nil, "avx2": {halves}, "avx512bf16": {halves, dots}, "neon": {halves},
		"sm_80": {halves}, "sm_89": {halves, narrows, widens, multiplies}, "sm_90a": {halves, narrows, widens, multiplies}} {
		for _, dtype := range []string{"e4m3", "e5m2"} {
			_, code := generateFor(t, parse(t, strings.ReplaceAll(matMulKernel+mapKernel, "T", dtype)), name)
			got := slices.DeleteFunc([]string{halves, dots, narrows, widens, multiplies}, func(instruction string) bool {
				return !strings.Contains(code.Units[0], strings.ReplaceAll(instruction, "T", dtype))
			})
			if !slices.Equal(got, want) {
				t.Errorf("the kernels of %s on %s use %q, want %q", dtype, name, got, want)
			}
		}
	}
}

func TestEveryTypeAssemblesForEveryGPU(t *testing.T) {
	t.Setenv("DSCC_CACHE", t.TempDir())
	ptxas, err := toolchain.FindPtxas()
	if err != nil {
		t.Skip(err)
	}
	for _, name := range []string{"sm_80", "sm_89", "sm_90a"} {
		t.Run(name, func(t *testing.T) {
			to, code := generateFor(t, everyNestAndType(t), name)
			llvm, err := toolchain.Find(to)
			if err != nil {
				t.Skip(err)
			}
			path, err := llvm.Build(t.Context(), to, code.Units)
			if err != nil {
				t.Fatal(err)
			}
			if err := ptxas.Assemble(t.Context(), name, path); err != nil {
				t.Error(err)
			}
		})
	}
}

// globalSymbols includes those that the objects need from a library, of which there should be none.
func globalSymbols(t *testing.T, machine elf.Machine, objects []string) (names []string) {
	for _, path := range objects {
		object, err := elf.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		symbols, err := object.Symbols()
		if err := errors.Join(err, object.Close()); err != nil || object.Machine != machine {
			t.Fatalf("got an object for %v, %v", object.Machine, err)
		}
		for _, s := range symbols {
			if elf.ST_BIND(s.Info) == elf.STB_GLOBAL {
				names = append(names, s.Name)
			}
		}
	}
	slices.Sort(names)
	return names
}

func TestGenerateGivesTheSameTextEachTime(t *testing.T) {
	for _, to := range []target.Target{target.AVX512BF16, {Arch: target.PTX, SM: "sm_80"}} {
		first, err := Generate(everyNestAndType(t), to)
		if err != nil {
			t.Fatal(err)
		}
		if second, err := Generate(everyNestAndType(t), to); err != nil || !slices.Equal(first.Units, second.Units) {
			t.Errorf("%v: a second run differs (%v)", to, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	const kernel = "kernel @%s map[%d] {\n%%x = arg : %v[%[2]d]\n%%y = neg %%x\nyield %%y\n}"
	for want, text := range map[string]string{
		"its name must be letters, digits and underscores": fmt.Sprintf(kernel, `"k() {"`, 4, ir.F32),
		"no target computes in f64; use f32":               fmt.Sprintf(kernel, "k", 4, ir.F64),
		"a GPU launches at most 2147483647":                strings.NewReplacer("3,37", "1099511627776,1", "T", "f32", "S", "f32").Replace(rowsKernel),
	} {
		_, err := Generate(parse(t, text), target.Target{Arch: target.PTX, SM: "sm_80"})
		if !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
