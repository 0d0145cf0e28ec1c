package toolchain

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

var (
	blockStart  = regexp.MustCompile(`(?m)^(\.LBB|(#|//) %bb)`)
	multiplyAdd = regexp.MustCompile(`vfmadd|vdpbf16ps|fmla`)
	vectorSpill = regexp.MustCompile(`(16|32|64)-byte (Folded )?(Spill|Reload)`)
)

// One sum on the stack costs a matmul a quarter of its speed, and whether LLVM puts it there depends on the code around the loop.
func TestMicrokernelsKeepTheirSumsInRegisters(t *testing.T) {
	llvm := must(Find(target.Host()))(t)
	for _, to := range []target.Target{target.AVX2, target.AVX512, target.AVX512BF16, target.NEON} {
		if !llvm.Supports(to) {
			continue
		}
		b, dtype := (&ir.Module{}).NewFunc(ir.Model), map[bool]ir.DType{false: ir.F32, true: ir.BF16}[to.Has("avx512bf16")]
		load := func(name string, shape ...int) *ir.Value {
			return b.Load(b.Module.Declare(ir.Input, name, ir.TypeOf(dtype, shape...)))
		}
		x, w := load("x", 100, 1000), load("w", 1000, 1000)
		for i, y := range []*ir.Value{b.MatMul(x, b.SwapAxes(w, 0, 1)), b.MatMul(x, w), b.MatMul(b.SwapAxes(x, 0, 1), x)} {
			b.Store(b.Module.Declare(ir.Output, strconv.Itoa(i), y.Type), y)
		}
		must(passes.RunOnly(b.Module, passes.Job{Target: to}, "fuse"))(t)
		args, loops := slices.DeleteFunc(flags(to), func(f string) bool { return f == "-filetype=obj" }), 0
		for _, unit := range must(codegen.Generate(b.Module, to))(t).Units {
			asm, _, err := run(t.Context(), unit, llvm.Path, args...)
			for _, block := range blockStart.Split(string(must(asm, err)(t)), -1) {
				if len(multiplyAdd.FindAllString(block, -1)) < 48 || !strings.Contains(block, "Inner Loop Header") {
					continue
				}
				if loops++; vectorSpill.MatchString(block) {
					t.Errorf("%v: a microkernel has %d spills and reloads", to, len(vectorSpill.FindAllString(block, -1)))
				}
			}
		}
		if loops < len(b.Module.Kernels) {
			t.Errorf("%v: %d kernels have %d microkernels", to, len(b.Module.Kernels), loops)
		}
	}
}
