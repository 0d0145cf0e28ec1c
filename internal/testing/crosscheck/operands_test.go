package crosscheck

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// quantized is a frozen weight in NF4, whose blocks have scales of many sizes.
func (b gpuBench) quantized(dtype ir.DType, shape ...int) *ir.Value {
	values := ir.NewTensor(ir.TypeOf(ir.F32, shape...))
	for i := range values.Size() {
		values.SetFloat(i, b.numbers.NormFloat64()*float64(1+i/ir.NF4Block%13))
	}
	w := b.Module.Declare(ir.Param, fmt.Sprint(len(b.Module.Globals)), ir.TypeOf(ir.NF4, shape...))
	w.Frozen, w.Init = true, values
	return b.Cast(b.Load(w), dtype)
}

// picks has a one in each row, so a product with it shows rows of the other operand to the bit.
func (b gpuBench) picks(dtype ir.DType, rows, columns int) *ir.Value {
	x, order := ir.NewTensor(ir.TypeOf(dtype, rows, columns)), b.numbers.Perm(columns)
	for i := range rows {
		x.SetFloat(i*columns+order[i%columns], 1)
	}
	return b.given(x)
}

// kernelsWith counts the kernels of a nest whose PTX has some text.
func (x *machine) kernelsWith(nest ir.Nest, text string) (n int) {
	for kernel := range strings.SplitSeq(x.ptx, ".entry ") {
		if strings.HasPrefix(kernel, nest.String()) && strings.Contains(kernel, text) {
			n++
		}
	}
	return n
}

// Rows of 7 blocks begin at every offset in a window. Both ways, k wraps around the ring, and the last tile of n is ragged.
func TestGPUMatMulUnpacksWholeBlocks(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype, m := ir.BF16, 112
		if b.to.SM == "sm_89" {
			dtype, m = ir.F16, 24
		}
		b.result("forward", b.MatMul(b.picks(dtype, m, 448), b.SwapAxes(b.quantized(dtype, 104, 448), 0, 1)))
		b.result("the input's gradient", b.MatMul(b.picks(dtype, m, 328), b.quantized(dtype, 328, 192)))
		ends := b.given(ir.TensorOf(ir.TypeOf(ir.I32, 2), 5, 21))
		b.result("experts", b.GroupedMatMul(ir.Rows, b.picks(dtype, 24, 64), b.SwapAxes(b.quantized(dtype, 2, 16, 64), 1, 2), ends))
		b.result("on the left", b.MatMul(b.quantized(dtype, 16, 128), b.SwapAxes(b.picks(dtype, 8, 128), 0, 1)))
		x := b.check()
		if x.assemble(t, b.to.SM); x.kernelsWith(ir.NestMatMul, "prmt") != 4 || x.kernelsWith(ir.NestMatMul, "ld.global.u8") != 0 {
			t.Error("a matmul reads NF4 byte by byte")
		}
	})
}

// The rest of each row is NaN, as the margin of padded logits may be.
func TestGPUMatMulCopiesRowsThatEndInAShortPiece(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype := map[string]ir.DType{"sm_80": ir.BF16, "sm_89": ir.E4M3, "sm_90a": ir.F16}[b.to.SM]
		sliced := func(rows, length int) *ir.Value {
			x := b.integers(dtype, rows, 160)
			for i := range x.Size() {
				if i%160 >= length {
					x.Global.Init.(*ir.Tensor).SetFloat(i, math.NaN())
				}
			}
			return b.Narrow(x, 1, 0, length)
		}
		b.result("along k", b.MatMul(sliced(16, 145), b.SwapAxes(sliced(24, 145), 0, 1)))
		if dtype != ir.E4M3 {
			b.result("along x", b.MatMul(b.SwapAxes(sliced(24, 67), 0, 1), sliced(24, 13)))
		}
		if x := b.check(); x.copied() != len(x.program.Kernels) {
			t.Errorf("only %d of the products are copied", x.copied())
		}
	})
}

func TestGPUThinMatMulsStream(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype := map[string]ir.DType{"sm_80": ir.BF16, "sm_89": ir.F16, "sm_90a": ir.F32}[b.to.SM]
		b.to.Processors = map[string]int{"sm_80": 1, "sm_89": 4, "sm_90a": 16}[b.to.SM]
		for _, transposed := range []bool{false, true} {
			for _, s := range [][4]int{{1, 1, 40, 1096}, {2, 3, 21, 37}} {
				product := b.MatMul(b.integers(dtype, s[0], s[1], s[3]), b.matrices(dtype, transposed, s[0], s[3], s[2]))
				b.result(fmt.Sprint(s, transposed), b.Add(product, b.integers(ir.F32, s[2])))
			}
		}
		b.result("NF4 along k", b.MatMul(b.picks(dtype, 3, 192), b.SwapAxes(b.quantized(dtype, 11, 192), 0, 1)))
		b.result("NF4 along n", b.MatMul(b.picks(dtype, 2, 19), b.quantized(dtype, 19, 192)))
		x := b.check("split-k")
		if x.assemble(t, b.to.SM); x.kernelsWith(ir.NestMatMul, "mma") != 0 || x.kernelsWith(ir.NestMatMul, "shfl.sync.idx") != 2 {
			t.Error("a product is on tensor cores, or looks NF4 up by comparisons")
		}
	})
}

func TestGPUTransposesPassThroughSharedMemory(t *testing.T) {
	b := newGPUBench(t, "sm_80")
	b.result("whole vectors", b.SwapAxes(b.integers(ir.BF16, 72, 80), 0, 1))
	b.result("odd, and a batch", b.Add(b.Transpose(b.integers(ir.F32, 17, 2, 67), 1, 2, 0), b.integers(ir.F32, 2, 67, 17)))
	b.result("truths", b.SwapAxes(b.Op(ir.OpLt, b.integers(ir.I32, 20, 24), b.integers(ir.I32, 24)), 0, 1))
	x := b.check()
	if x.assemble(t, b.to.SM); x.kernelsWith(ir.NestMap, "ld.shared") != 3 {
		t.Errorf("only %d do", x.kernelsWith(ir.NestMap, "ld.shared"))
	}
	x.removeEachSynchronisation(t, 3)
}

// These are the three products of a layer. Each quantization also stores the transposed copy, and one more kernel copies the weight.
func TestFP8OperandsAllRunAlongK(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		input, gradient := b.Cast(b.Add(b.integers(ir.BF16, 80, 32), b.integers(ir.BF16, 80, 32)), ir.E4M3), b.Cast(b.Add(b.integers(ir.BF16, 80, 48), b.integers(ir.BF16, 80, 48)), ir.E5M2)
		w := b.integers(ir.E4M3, 48, 32)
		b.result("output", b.MatMul(input, b.SwapAxes(w, 0, 1)))
		b.result("the input's gradient", b.MatMul(gradient, w))
		b.result("the weight's gradient", b.MatMul(b.SwapAxes(gradient, 0, 1), input))
		x := b.check("fp8-layout")
		copies := map[bool]int{true: 3}[slices.Contains(b.to.GPU().NarrowFloats, ir.E4M3)]
		if got := x.kernelsWith(ir.NestMap, "ld.shared"); got != copies || copies > 0 && (x.copied() != 3 || len(x.program.Kernels) != 6) {
			t.Errorf("of %d kernels, %d transpose and %d are copied products", len(x.program.Kernels), got, x.copied())
		}
	})
}

// In each kind of block, groups begin and end inside tiles, strips and k-tiles. One is empty, and some rows are in none.
func TestMatMulInEveryTileOfExperts(t *testing.T) {
	schedules := []program.KernelSchedule{persistently(64, 64, 2, true), persistently(256, 128, 3, false), persistently(128, 256, 2, false)}
	if !*thorough {
		schedules = schedules[:2]
	}
	for _, s := range schedules {
		t.Run(fmt.Sprint(s.TileRows, "x", s.TileColumns), func(t *testing.T) {
			t.Parallel()
			b := newGPUBench(t, "sm_90a")
			b.to.Processors = 2
			ends := b.given(ir.TensorOf(ir.TypeOf(ir.I32, 3), 3, 3, 141))
			b.result("NF4", b.GroupedMatMul(ir.Rows, b.picks(ir.BF16, 152, 136), b.quantized(ir.BF16, 3, 136, 64), ends))
			b.result("terms", b.GroupedMatMul(ir.Depth, b.SwapAxes(b.integers(ir.BF16, 152, 16), 0, 1), b.integers(ir.BF16, 152, 24), ends))
			if s.PingPong || *thorough {
				b.result("rows along m", b.GroupedMatMul(ir.Rows, b.SwapAxes(b.integers(ir.F16, 16, 152), 0, 1), b.integers(ir.F16, 3, 16, 8), ends))
				b.result("terms along k", b.GroupedMatMul(ir.Depth, b.integers(ir.F16, 16, 152), b.SwapAxes(b.integers(ir.F16, 8, 152), 0, 1), ends))
			}
			b.checkWith(s).assemble(t, b.to.SM, "prmt", `cp\.async\.bulk\.tensor`)
		})
	}
}

// A warp's lanes share the search among so many groups. Some ends fall, and some rows are in none.
func TestTilesFindTheirGroupAmongMany(t *testing.T) {
	eachOf(t, []string{"sm_80", "sm_90a"}, func(t *testing.T, to target.Target) {
		const groups = 35
		b, ends := newGPUBench(t, to.SM), make([]int, groups)
		for i := range ends {
			ends[i] = i/5*3 - b.numbers.IntN(2)*9 + i/20*150
		}
		x := b.Reshape(b.matrices(ir.BF16, to.SM == "sm_80", 1, 176, 8), 176, 8)
		b.result("rows", b.GroupedMatMul(ir.Rows, x, b.integers(ir.BF16, groups, 8, 8), b.given(ir.TensorOf(ir.TypeOf(ir.I32, groups), ends...))))
		b.check()
	})
}

func TestGroupsOfFP8TermsAreCopied(t *testing.T) {
	eachOf(t, []string{"sm_89", "sm_90a"}, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		ends := b.given(ir.TensorOf(ir.TypeOf(ir.I32, 3), 5, 7, 131))
		b.result("terms", b.GroupedMatMul(ir.Depth, b.SwapAxes(b.integers(ir.E5M2, 139, 16), 0, 1), b.integers(ir.E4M3, 139, 24), ends))
		if x := b.check("fp8-layout"); x.kernelsWith(ir.NestMatMul, "ld.global.u8") > 0 {
			t.Error("the product gathers bytes")
		}
	})
}

func TestAProducerOfNF4NeedsItsFenceAndArrivals(t *testing.T) {
	b := newGPUBench(t, "sm_90a")
	b.result("product", b.MatMul(b.picks(ir.BF16, 16, 192), b.SwapAxes(b.quantized(ir.BF16, 8, 192), 0, 1)))
	x := b.checkWith(persistently(128, 64, 2, false))
	x.t = thrower{t}
	for _, needed := range []string{`fence\.proxy\.async[^;]*;`, `\n\tmbarrier\.arrive\.shared[^;]*;`} {
		x.interpret(regexp.MustCompile(needed).ReplaceAllString(x.ptx, "\n"))
		if ir.Try(func() { x.run(ir.Model) }) == nil {
			t.Errorf("it runs without %s", needed)
		}
	}
}

func TestOtherSchedulesOfOperands(t *testing.T) {
	eachOf(t, []string{"sm_80", "sm_90a"}, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		b.result("NF4", b.MatMul(b.picks(ir.BF16, 24, 320), b.SwapAxes(b.quantized(ir.BF16, 72, 320), 0, 1)))
		b.result("thin, along k", b.MatMul(b.integers(ir.BF16, 2, 200), b.SwapAxes(b.integers(ir.BF16, 9, 200), 0, 1)))
		b.result("thin NF4, along n", b.MatMul(b.picks(ir.F32, 1, 21), b.quantized(ir.F32, 21, 128)))
		b.result("transposed", b.SwapAxes(b.integers(ir.BF16, 72, 24), 0, 1))
		b.checkOtherSchedules()
	})
}
