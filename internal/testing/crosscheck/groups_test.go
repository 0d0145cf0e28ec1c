package crosscheck

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// groupEnds has even groups, empty ones, one that takes all, rows that none takes, and ends that fall or are out of range.
func groupEnds(n int) [][]int {
	return [][]int{{n / 4, n / 2, n - 3, n}, {0, 1, 1, n}, {0, n, n, n}, {16, 32, 33, n / 2}, {n / 2, -7, 5, 1 << 30}}
}

// grouped adds a product for each way to cut one axis. They differ only in their data, so they share a kernel.
func (b gpuBench) grouped(axis ir.MatMulAxis, dtype ir.DType, flips [2]bool, m, n, k int) {
	const groups = 4
	x := b.Reshape(b.matrices(dtype, flips[0], 1, m, k), m, k)
	y, cut := b.Reshape(b.matrices(dtype, flips[1], 1, k, n), k, n), k
	if axis == ir.Rows {
		y, cut = b.matrices(dtype, flips[1], groups, k, n), m
	}
	for _, ends := range groupEnds(cut) {
		product := b.GroupedMatMul(axis, x, y, b.given(ir.TensorOf(ir.TypeOf(ir.I32, groups), ends...)))
		b.result(fmt.Sprint(axis, " ", dtype, flips, m, n, k, ends), b.Add(product, b.integers(ir.F32, n)))
	}
}

// Each target takes the layouts of a layer of experts, forward and backward, and with -thorough some others.
func TestGroupedMatMulsAtEveryEdge(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b, dtypes, long := benchFor(t, to), []ir.DType{ir.F32, ir.BF16}, 555
		if to.IsGPU() {
			long = 136
		}
		if to.SM == "sm_89" {
			dtypes = []ir.DType{ir.E4M3}
		}
		for i, dtype := range dtypes {
			b.grouped(ir.Rows, dtype, transpositions[i], 75, 24, long)
			b.grouped(ir.Depth, dtype, transpositions[2], 16, 24, long)
			if *thorough {
				b.grouped(ir.Rows, dtype, transpositions[3-i], 2*long, 19, 37)
				b.grouped(ir.Depth, dtype, transpositions[1], 21, 67, long+1)
			}
		}
		if x := b.check(); to.IsGPU() {
			x.assemble(t, to.SM, "cp.async")
		}
	})
}

func TestGroupsDoNotSeeEachOthersNaNs(t *testing.T) {
	eachOf(t, []string{"avx2", "sm_80"}, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		spoilt := func(shape ...int) *ir.Value { // the first slice is NaN
			x := ir.TensorOf(ir.TypeOf(ir.BF16, shape...), slices.Repeat([]int{1}, ir.Shape(shape).Size())...)
			for i := range x.Size() / shape[0] {
				x.SetFloat(i, math.NaN())
			}
			return b.given(x)
		}
		ends := b.given(ir.TensorOf(ir.TypeOf(ir.I32, 2), 1, 7))
		b.result("rows", b.GroupedMatMul(ir.Rows, spoilt(8, 8), spoilt(2, 8, 8), ends))
		b.result("depth", b.GroupedMatMul(ir.Depth, b.SwapAxes(spoilt(8, 8), 0, 1), spoilt(8, 8), ends))
		b.run(t, to, func(name string, got, want *ir.Tensor) {
			if !slices.EqualFunc(got.Floats(), want.Floats(), same) {
				t.Errorf("%s: got %v, want %v", name, got.Floats(), want.Floats())
			}
		})
	})
}

func TestPermuteIsAStableSort(t *testing.T) {
	eachOf(t, []string{"avx2", "sm_80"}, func(t *testing.T, to target.Target) {
		const n, groups = 330, 9 // the last run of keys is short, and their counts take several runs too
		b, keys := benchFor(t, to), make([]int, n)
		for i := range keys {
			keys[i] = b.numbers.IntN(groups) * b.numbers.IntN(2)
		}
		order := ir.AxisRange(0, n)
		slices.SortStableFunc(order, func(i, j int) int { return keys[i] - keys[j] })
		vector := func(x []int) *ir.Tensor { return ir.TensorOf(ir.TypeOf(ir.I32, n), x...) }
		given, rows := b.given(vector(keys)), b.given(vector(ir.AxisRange(0, n)))
		b.result("sorted", b.Permute(rows, given, groups))
		b.result("restored", b.Unpermute(b.given(vector(order)), given, groups))
		b.result("ends", b.GroupEnds(given, groups))
		x := b.check("decompose", "simplify")
		agree(t, "sorted", x.tensor(ir.Output, "sorted"), vector(order), 0)
		agree(t, "restored", x.tensor(ir.Output, "restored"), vector(ir.AxisRange(0, n)), 0)
	})
}

func TestADecodedTokenLooksUpItsOwnMatrices(t *testing.T) {
	eachOf(t, []string{"avx2", "sm_80"}, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		values := b.integers(ir.BF16, 5, 7, 40)
		w := b.Load(b.Module.Add(&ir.Global{Role: ir.Param, Name: "w", Type: values.Type, Init: values.Global.Init, Frozen: true}))
		b.Store(b.Module.Declare(ir.Cache, "keys", w.Type), w)
		ends := b.given(ir.TensorOf(ir.TypeOf(ir.I32, 5), 0, 1, 1, 3, 3))
		b.result("product", b.GroupedMatMul(ir.Rows, b.integers(ir.BF16, 4, 40), b.SwapAxes(w, 1, 2), ends))
		for _, k := range b.check("matvec").program.Kernels {
			if k.Schedule.TileRows > 0 {
				t.Errorf("%s packs the weights", k.Name)
			}
		}
	})
}

// A group may begin at any row, so a box of TMA's could cross from one run of rows to the next.
func TestGroupsOfRowsThatLieInRuns(t *testing.T) {
	const k = 1024 // deep enough for TMA to be worth its set-up
	b := newGPUBench(t, "sm_90a")
	runs := b.Reshape(b.Narrow(b.integers(ir.BF16, 2, 136, k), 1, 0, 128), 256, k)
	ends := b.given(ir.TensorOf(ir.TypeOf(ir.I32, 2), 100, 140))
	b.result("product", b.GroupedMatMul(ir.Rows, b.Frame(runs, 0, 0, 264), b.integers(ir.BF16, 2, k, 8), ends))
	b.check()
}
