package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
	"github.com/dscc-dev/dscc/ir"
)

// eachGPU runs a test for GPUs of one processor, which small matrices fill with the largest tiles.
func eachGPU(t *testing.T, test func(t *testing.T, b gpuBench)) {
	for _, sm := range []string{"sm_80", "sm_89", "sm_90a"} {
		t.Run(sm, func(t *testing.T) {
			t.Parallel()
			test(t, newGPUBench(t, sm))
		})
	}
}

// gpuBench computes with small integers, whose sums are exact in any order.
type gpuBench struct {
	bench
	t       *testing.T
	to      target.Target
	numbers *rand.Rand
}

func newGPUBench(t *testing.T, sm string) gpuBench {
	return gpuBench{newBench(), t, target.Target{Arch: target.PTX, SM: sm, Processors: 1}, rand.New(rand.NewPCG(9, 10))}
}

func (b gpuBench) integers(dtype ir.DType, shape ...int) *ir.Value {
	x := ir.NewTensor(ir.TypeOf(dtype, shape...))
	for i := range x.Size() {
		x.SetInt(i, b.numbers.Int64N(9)-4)
	}
	return b.given(x)
}

func (b gpuBench) matrices(dtype ir.DType, transposed bool, batch, rows, columns int) *ir.Value {
	if transposed {
		return b.SwapAxes(b.integers(dtype, batch, columns, rows), 1, 2)
	}
	return b.integers(dtype, batch, rows, columns)
}

// check compares every result with the interpreter's.
func (b gpuBench) check(passes ...string) *machine {
	return b.run(b.t, b.to, func(name string, got, want *ir.Tensor) { agree(b.t, name, got, want, 0) }, passes...)
}

// assemble checks that the PTX has some patterns, and that ptxas accepts it.
func (x *machine) assemble(t *testing.T, sm string, patterns ...string) {
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(x.ptx) {
			t.Errorf("the PTX has no %s", pattern)
		}
	}
	ptxas, err := toolchain.FindPtxas()
	if err != nil {
		t.Fatalf("run make test, which installs ptxas: %v", err)
	}
	check(t, ptxas.Assemble(t.Context(), sm, x.path))
}

var transpositions = [][2]bool{{false, false}, {false, true}, {true, false}, {true, true}}

// deep is a k that fills the ring of stages and wraps around it, and ends in a k-tile of one piece.
func deep(dtype ir.DType) int { return (4*128 + 16) / dtype.Size() }

// Operands whose rows are whole pieces are copied; the others pass through registers.
// The shapes ask for the smallest tile or for one with unaligned rows, and then for the largest.
func TestGPUMatMulInEveryLayout(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		types := map[string][][2]ir.DType{
			"sm_80":  {{ir.BF16, ir.BF16}},
			"sm_89":  {{ir.E5M2, ir.E4M3}, {ir.F32, ir.F32}},
			"sm_90a": {{ir.F16, ir.F16}, {ir.E4M3, ir.E5M2}},
		}[b.to.SM]
		for _, dtypes := range types {
			for i, flips := range transpositions {
				k := deep(dtypes[0])
				other := [][4]int{{1, 112, 99, k}, {2, 80, 48, k}, {1, 97, 112, k - 3}, {1, 48, 80, k}}[i]
				shapes := [][4]int{other}
				if *thorough || flips[0] != flips[1] {
					shapes = append(shapes, [4]int{1, 112, 208, k})
				}
				for _, s := range shapes {
					product := b.MatMul(b.matrices(dtypes[0], flips[0], s[0], s[1], s[3]), b.matrices(dtypes[1], flips[1], s[0], s[3], s[2]))
					b.result(fmt.Sprint(dtypes, s, " transposed: ", flips), b.Cast(b.Add(product, b.integers(ir.F32, s[2])), ir.F16))
				}
			}
		}
		b.check().assemble(t, b.to.SM, map[string][]string{
			"sm_80":  {`m16n8k16\S*bf16`, `ldmatrix\S*trans`, `cp\.async\.cg`},
			"sm_89":  {`m16n8k32\S*e5m2\.e4m3`, `fma\.rn`},
			"sm_90a": {`m64n128k16`, `m64n64k16`, `k32\S*e4m3\.e5m2`, `cp\.async\.cg`, `cp\.async\.bulk`},
		}[b.to.SM]...)
	})
}

func TestGPUMatMulWithTrianglesAndViews(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype := map[string]ir.DType{"sm_80": ir.F16, "sm_89": ir.E4M3, "sm_90a": ir.BF16}[b.to.SM]
		k := deep(dtype)
		for _, triangle := range []ir.Triangle{ir.LowerResult, ir.LowerLeft, ir.UpperLeft} {
			for _, flip := range []bool{false, true} {
				n := map[ir.Triangle]int{ir.LowerResult: 96, ir.LowerLeft: 8, ir.UpperLeft: 8}[triangle]
				b.result(fmt.Sprint(triangle, flip), b.Triangular(triangle, b.matrices(dtype, flip, 1, k+72, k), b.matrices(dtype, flip, 1, k, n)))
			}
		}
		// Heads of a joint projection: aligned, and not.
		qkv := b.integers(dtype, 24, 3, 40)
		heads := func(start int) *ir.Value {
			return b.SwapAxes(b.Slice(qkv, []int{0, 0, start}, []int{1, 1, 1}, ir.Shape{24, 3, 16}), 0, 1)
		}
		b.result("heads", b.MatMul(heads(16), b.SwapAxes(heads(3), 1, 2)))
		repeated := b.Broadcast(b.integers(dtype, 16, 1), ir.Shape{16, k})
		b.result("computed", b.MatMul(repeated, b.Cast(b.Op(ir.OpAbs, b.integers(ir.F32, k, 24)), dtype)))
		b.check()
	})
}

// copied counts the matmuls that multiply on tensor cores and load nothing through registers.
func (x *machine) copied() (n int) {
	for kernel := range strings.SplitSeq(x.ptx, ".entry ") {
		if strings.HasPrefix(kernel, "matmul") && strings.Contains(kernel, "mma") && !strings.Contains(kernel, "ld.global") {
			n++
		}
	}
	return n
}

func TestGPUDeepMatMulIsCut(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		b.to.Processors = 3
		dtype := map[string]ir.DType{"sm_80": ir.BF16, "sm_89": ir.E4M3, "sm_90a": ir.F16}[b.to.SM]
		b.result("aligned", b.MatMul(b.matrices(dtype, false, 1, 8, 1552), b.matrices(dtype, true, 1, 1552, 16)))
		b.result("odd", b.Add(b.MatMul(b.matrices(dtype, true, 1, 16, 1031), b.matrices(dtype, true, 1, 1031, 5)), b.integers(ir.F32, 5)))
		x := b.check("split-k")
		if blocks := x.program.Kernels[0].Tasks; blocks != 3 || x.copied() != 1 {
			t.Errorf("the aligned product has %d blocks for 3 processors, and %d are copied", blocks, x.copied())
		}
	})
}

// Channels in whole pieces are copied, with zeros for the margin. Others pass through registers.
func TestGPUConvolutionIsAMatMul(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype := map[string]ir.DType{"sm_80": ir.BF16, "sm_89": ir.F16, "sm_90a": ir.BF16}[b.to.SM]
		in, step := map[string]int{"sm_80": 16, "sm_89": 3, "sm_90a": 8}[b.to.SM], map[string]int{"sm_80": 1, "sm_89": 2, "sm_90a": 2}[b.to.SM]
		x, w := b.integers(dtype, 2, 7, 6, in), b.integers(dtype, 8, in, 3, 3)
		y := b.Conv(x, w, []ir.Sweep{
			{Start: -1, Step: step, Dilation: 1, Positions: 6/step + 1, Taps: 3}, {Start: -2, Step: 1, Dilation: 2, Positions: 6, Taps: 3}})
		g := b.integers(dtype, y.Shape...)
		b.result("features", y)
		b.result("the image's gradient", b.ConvTranspose(g, w, y.Sweeps(), x.Shape))
		b.result("the weights' gradient", b.ConvWeightGradient(y, g))
		machine := b.check("decompose", "simplify")
		if machine.assemble(t, b.to.SM, `mma`); in%8 == 0 && machine.copied() != 3 {
			t.Errorf("only %d of the products are copied", machine.copied())
		}
	})
}

func TestGPULoopsAreWideAndShared(t *testing.T) {
	b := newGPUBench(t, "sm_80")
	for _, dtype := range []ir.DType{ir.BF16, ir.I64} {
		wide := func(shape ...int) *ir.Value { return b.Cast(b.integers(dtype, shape...), dtype.Accumulator()) }
		for _, s := range [][2]int{{9, 264}, {2, 4104}, {3, 4099}, {70, 72}, {1030, 24}, {65, 3}} {
			x := wide(s[0], s[1])
			b.result(fmt.Sprint(dtype, s, " rows"), b.Cast(b.Sub(b.Reduce(ir.OpReduceMax, x, 1), b.Mul(x, b.Sum(x, 1))), dtype))
			b.result(fmt.Sprint(dtype, s, " columns"), b.Add(b.Sum(wide(s[0], s[1]), 0), wide(1, s[1])))
		}
		b.result(fmt.Sprint(dtype, " with a tail"), b.Op(ir.OpNeg, b.integers(dtype, 2055)))
		rows := b.Op(ir.OpAbs, b.Mul(b.integers(ir.I32, 200), b.integers(ir.I32, 200)))
		b.result(fmt.Sprint(dtype, " scattered"), b.Op(ir.OpScatterAdd, wide(13, 40), rows, wide(200, 40)))
	}
	b.result("a long row and a short one", b.Mul(b.Sum(b.integers(ir.F32, 2, 4096), 1), b.Sum(b.integers(ir.F32, 2, 40), 1)))
	b.check().assemble(t, b.to.SM, `ld\.global\.v4\.[ub]32`, `st\.global\.v4\.[ub]32`, `shfl\.sync`)
}

// With updates of many sizes, any other order than that of the indices gives other bits.
func TestGPUScatterAddsInOrder(t *testing.T) {
	const rows, width, n = 9, 8, 300
	b := newGPUBench(t, "sm_80")
	indices, updates := ir.NewTensor(ir.TypeOf(ir.I32, n)), ir.NewTensor(ir.TypeOf(ir.F32, n, width))
	want := ir.NewTensor(ir.TypeOf(ir.F32, rows, width))
	for i := range n {
		indices.SetInt(i, b.numbers.Int64N(rows))
		for j := range width {
			at := int(indices.Int(i))*width + j
			updates.SetFloat(i*width+j, math.Ldexp(b.numbers.NormFloat64(), b.numbers.IntN(12)))
			want.SetFloat(at, want.Float(at)+updates.Float(i*width+j))
		}
	}
	b.result("table", b.Op(ir.OpScatterAdd, b.given(ir.NewTensor(want.Type)), b.given(indices), b.given(updates)))
	b.run(t, b.to, func(name string, got, _ *ir.Tensor) { agree(t, name, got, want, 0) })
}

// thrower turns a fatal error into one that [ir.Try] returns.
type thrower struct{ *testing.T }

func (thrower) Fatalf(format string, args ...any) { ir.Fail(format, args...) }

var (
	// The fence after mbarrier.init is CUTLASS's. Triton has none, so the interpreter cannot demand it.
	synchronises = regexp.MustCompile(`^\s*(bar\.|barrier\.|fence\.proxy)|\.(wait_group|commit_group|fence)\b|mbarrier\.(arrive|try_wait)`)
	phaseWait    = regexp.MustCompile(`mbarrier\.try_wait\S* (\w+),`)
	hazard       = regexp.MustCompile(`race on|not waited for|uninitialised|no \S*fence|deadlock|lapped`)
)

func TestRemovingAnyBarrierOrWaitTraps(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		dtype := map[string]ir.DType{"sm_80": ir.BF16, "sm_89": ir.F32, "sm_90a": ir.F16}[b.to.SM]
		b.result("product", b.MatMul(b.integers(dtype, 9, deep(dtype)), b.integers(dtype, deep(dtype), 7)))
		if dtype == ir.F32 {
			b.result("long row", b.Sum(b.integers(dtype, 4096), 0))
			b.result("columns", b.Sum(b.integers(dtype, 64, 8), 0))
		}
		b.check().removeEachSynchronisation(t, 7)
	})
}

func (x *machine) removeEachSynchronisation(t *testing.T, atLeast int) {
	lines, removed := strings.Split(x.ptx, "\n"), 0
	x.t = thrower{t}
	for i, line := range lines {
		if synchronises.MatchString(line) {
			removed++
			var instead []string
			if wait := phaseWait.FindStringSubmatch(line); wait != nil {
				instead = []string{"setp.eq.u32 " + wait[1] + ", 0, 0;"}
			}
			x.interpret(strings.Join(slices.Concat(lines[:i], instead, lines[i+1:]), "\n"))
			if err := ir.Try(func() { x.run(ir.Model) }); err == nil || !hazard.MatchString(err.Error()) {
				t.Errorf("without the last of these lines, the error is %v:\n%s", err, strings.Join(lines[max(i-12, 0):i+1], "\n"))
			}
		}
	}
	if removed < atLeast {
		t.Errorf("only %d lines synchronise", removed)
	}
}
