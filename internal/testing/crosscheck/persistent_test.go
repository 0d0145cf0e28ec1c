package crosscheck

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// persistently is the schedule of a persistent matmul, but for its lanes.
func persistently(rows, columns, stages int, pingPong bool) program.KernelSchedule {
	return program.KernelSchedule{Persistent: true, PingPong: pingPong, Warps: 8, TileRows: rows, TileColumns: columns, BlockRows: rows, Stages: stages}
}

// checkWith is [gpuBench.check] with one schedule for every matmul.
func (b gpuBench) checkWith(s program.KernelSchedule, first ...string) *machine {
	t, want, m := b.t, interpret(b.t, b.Module, interp.State{}, ir.Model), b.Module.Clone()
	p, err := passes.RunOnly(m, passes.Job{Target: b.to}, append(first, "fuse", "memory")...)
	check(t, err)
	own, err := codegen.Generate(m, b.to)
	check(t, err)
	schedules := codegen.Schedules{}
	for i, kernel := range m.Kernels {
		if s.Lanes = own.Kernels[i].Schedule.Lanes; kernel.Nest == ir.NestMatMul {
			schedules[kernel.Name] = s
		}
	}
	x := newScheduledMachine(t, m, p, b.to, schedules)
	x.run(ir.Model)
	for _, g := range b.Module.WithRole(ir.Output) {
		agree(t, g.Name, x.tensor(ir.Output, g.Name), want[g], 0)
	}
	return x
}

// Two blocks share an odd number of tiles, of three k-tiles each. So every ring wraps, at another place in each tile,
// and both warpgroups get to have the last turn. Every edge is ragged, and n may be odd.
func TestPersistentMatMulInEveryLayout(t *testing.T) {
	bf16, f16, fp8 := [2]ir.DType{ir.BF16, ir.BF16}, [2]ir.DType{ir.F16, ir.F16}, [2]ir.DType{ir.E4M3, ir.E5M2}
	for i, c := range []struct {
		schedule    program.KernelSchedule
		dtypes      [2]ir.DType
		flips       [2]bool
		batch, m, n int
		result      ir.DType
	}{
		{persistently(64, 64, 2, true), bf16, [2]bool{false, false}, 7, 24, 8, ir.BF16},
		{persistently(128, 128, 4, true), f16, [2]bool{true, true}, 3, 88, 67, ir.F32},
		{persistently(128, 192, 4, false), bf16, [2]bool{true, false}, 1, 72, 400, ir.F16},
		{persistently(128, 64, 2, false), fp8, [2]bool{false, true}, 3, 70, 64, ir.F32},
		// The rest are slower to interpret.
		{persistently(128, 256, 4, false), f16, [2]bool{false, true}, 3, 130, 258, ir.F16},
		{persistently(256, 128, 2, false), bf16, [2]bool{true, false}, 3, 264, 136, ir.BF16},
		{persistently(64, 256, 4, true), bf16, [2]bool{false, false}, 1, 288, 256, ir.F32},
		{persistently(64, 192, 5, true), f16, [2]bool{true, true}, 5, 64, 196, ir.F16},
		{persistently(64, 128, 4, true), fp8, [2]bool{false, true}, 5, 50, 130, ir.BF16},
		{persistently(128, 128, 6, false), fp8, [2]bool{false, true}, 5, 128, 128, ir.BF16},
	} {
		if i >= 4 && !*thorough {
			break
		}
		t.Run(fmt.Sprint(c.dtypes[0], "_", c.schedule.TileRows, "x", c.schedule.TileColumns), func(t *testing.T) {
			t.Parallel()
			b, k := newGPUBench(t, "sm_90a"), (2*128+16)/c.dtypes[0].Size()
			b.to.Processors = 3 // one more than the card has
			product := b.MatMul(b.matrices(c.dtypes[0], c.flips[0], c.batch, c.m, k), b.matrices(c.dtypes[1], c.flips[1], c.batch, k, c.n))
			biased := b.Cast(b.Add(product, b.integers(ir.F32, c.n)), c.result)
			b.result("with a bias and a residual", b.Add(biased, b.integers(c.result, c.batch, c.m, c.n)))
			b.checkWith(c.schedule).assemble(t, b.to.SM, `cp\.async\.bulk\.tensor`, `setmaxnreg`, `prefetch\.global`)
		})
	}
}

// junkPast is a matrix with NaNs outside its first rows and columns.
func (b gpuBench) junkPast(dtype ir.DType, rows, columns int, shape ...int) *ir.Value {
	x := ir.NewTensor(ir.TypeOf(dtype, shape...))
	for i := range x.Size() {
		if x.SetInt(i, b.numbers.Int64N(9)-4); i/shape[1] >= rows || i%shape[1] >= columns {
			x.SetFloat(i, math.NaN())
		}
	}
	return b.given(x)
}

func TestTensorMapsFollowViews(t *testing.T) {
	b := newGPUBench(t, "sm_90a")
	of := func(shape ...int) *ir.Value { return b.integers(ir.BF16, shape...) }
	heads := func(qkv *ir.Value, i int) *ir.Value {
		return b.SwapAxes(b.Reshape(b.Narrow(qkv, 2, 32*i, 32), 2, 8, 2, 16), 1, 2)
	}
	qkv := of(2, 8, 96)
	b.result("heads of a joint projection", b.MatMul(heads(qkv, 1), b.SwapAxes(heads(qkv, 2), 2, 3)))
	b.result("grouped heads", b.MatMul(of(4, 8, 16), b.Reshape(b.Broadcast(of(2, 1, 16, 8), ir.Shape{2, 2, 16, 8}), 4, 16, 8)))
	b.result("heads side by side", b.MatMul(b.Reshape(b.Transpose(of(2, 2, 2, 64, 64), 1, 3, 0, 2, 4), 128, 256), of(256, 8)))
	b.result("every other row", b.MatMul(b.Slice(of(18, 24), []int{1, 8}, []int{2, 1}, ir.Shape{8, 16}), of(16, 8)))
	b.result("a margin of junk", b.MatMul(b.Narrow(b.junkPast(ir.BF16, 8, 67, 8, 72), 1, 0, 67), of(67, 8)))
	b.result("padded columns", b.MatMul(of(8, 16), b.Frame(b.SwapAxes(of(11, 16), 0, 1), 1, 0, 72)))
	b.result("padded parts of k", b.MatMul(b.SwapAxes(b.Reshape(b.Frame(of(8, 136), 1, 0, 192), 8, 3, 64), 0, 1), b.Reshape(b.Frame(of(150, 8), 0, 0, 192), 3, 64, 8)))
	sideBySide := b.Frame(b.Reshape(b.SwapAxes(of(3, 8, 128), 0, 1), 8, 384), 1, 0, 576)
	b.result("parts of k across heads", b.MatMul(b.SwapAxes(b.Reshape(sideBySide, 8, 3, 192), 0, 1), of(3, 192, 8)))
	b.result("parts that do not divide", b.MatMul(b.SwapAxes(b.Reshape(b.SwapAxes(of(3, 8, 128), 0, 1), 8, 2, 192), 0, 1), of(2, 192, 8)))
	b.result("a slice across heads", b.MatMul(b.Narrow(sideBySide, 1, 192, 256), of(256, 8)))
	b.result("a triangle", b.Triangular(ir.LowerResult, of(72, 16), of(16, 136)))
	b.checkWith(persistently(64, 64, 2, true))
}

// Each of these products is deep enough for TMA to be worth its set-up.
func TestWhatTMACannotFetchIsNotPersistent(t *testing.T) {
	const k = 4096
	b := newGPUBench(t, "sm_90a")
	of := func(shape ...int) *ir.Value { return b.given(ir.NewTensor(ir.TypeOf(ir.BF16, shape...))) }
	lefts := []struct {
		name string
		x    *ir.Value
	}{
		{"plain", of(128, k)},
		{"computed", b.Op(ir.OpAbs, of(128, k))},
		{"unaligned rows", b.Narrow(of(128, k+4), 1, 0, k)},
		{"an unaligned start", b.Narrow(of(128, k+8), 1, 4, k)},
		{"every other element", b.Slice(of(128, 2*k), []int{0, 0}, []int{1, 2}, ir.Shape{128, k})},
		{"reversed", b.Reverse(of(128, k), 0)},
		{"a leading pad", b.Frame(of(120, k), 0, -8, 128)},
		{"repeated rows", b.Broadcast(of(1, k), ir.Shape{128, k})},
		{"heads narrower than a box", b.Reshape(b.SwapAxes(of(k/32, 128, 32), 0, 1), 128, k)},
		{"a slice that is out of step with its heads", b.Narrow(b.Reshape(b.SwapAxes(of(k/64+1, 128, 64), 0, 1), 128, k+64), 1, 32, k)},
		{"six axes", b.Reshape(b.Transpose(of(2, 2, 2, 8, 128, 64), 4, 3, 2, 1, 0, 5), 128, k)},
	}
	for _, left := range lefts {
		b.result(left.name, b.MatMul(left.x, of(k, 64)))
	}
	_, err := passes.RunOnly(b.Module, passes.Job{Target: b.to}, "fuse")
	check(t, err)
	code, err := codegen.Generate(b.Module, b.to)
	check(t, err)
	kernels := slices.DeleteFunc(code.Kernels, func(k program.Kernel) bool { return k.Schedule.TileRows == 0 })
	if len(kernels) != len(lefts) {
		t.Fatalf("%d products have %d kernels", len(lefts), len(kernels))
	}
	for i, kernel := range kernels {
		if kernel.Schedule.Persistent != (i == 0) {
			t.Errorf("%s: persistent is %v", lefts[i].name, kernel.Schedule.Persistent)
		}
	}
}

// limited adds products that stop at some rows and terms. Their operands hold NaNs from there on.
func (b gpuBench) limited(dtype ir.DType, m, n, k int, rows, terms []int) {
	limit := func(n int) *ir.Value { return b.given(ir.TensorOf(ir.TypeOf(ir.I32), float64(n))) }
	for _, r := range rows {
		product := b.LimitedMatMul(ir.Rows, b.junkPast(dtype, r, k, m, k), b.SwapAxes(b.integers(dtype, n, k), 0, 1), limit(r))
		b.result(fmt.Sprint(r, " rows"), b.Add(product, b.integers(ir.F32, n)))
	}
	for _, d := range terms {
		b.result(fmt.Sprint(d, " terms along rows"), b.LimitedMatMul(ir.Depth, b.junkPast(dtype, m, d, m, k), b.SwapAxes(b.junkPast(dtype, n, d, n, k), 0, 1), limit(d)))
		b.result(fmt.Sprint(d, " terms down columns"), b.LimitedMatMul(ir.Depth, b.SwapAxes(b.junkPast(dtype, d, m, k, m), 0, 1), b.junkPast(dtype, d, n, k, n), limit(d)))
	}
}

func TestGPUMatMulStopsAtItsLimit(t *testing.T) {
	rows, terms := []int{-1, 65, 500}, []int{0, 67, 500}
	for name, s := range map[string]program.KernelSchedule{"ping-pong": persistently(64, 64, 2, true), "shared": persistently(128, 64, 2, false)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newGPUBench(t, "sm_90a")
			b.limited(ir.BF16, 136, 8, 136, rows, terms)
			b.checkWith(s)
		})
	}
	eachGPU(t, func(t *testing.T, b gpuBench) {
		b.limited(map[string]ir.DType{"sm_80": ir.F16, "sm_89": ir.F32, "sm_90a": ir.BF16}[b.to.SM], 72, 8, 136, []int{63}, []int{-1, 67})
		b.checkWith(program.KernelSchedule{Warps: 4, TileRows: 64, TileColumns: 64, BlockRows: 64, Stages: 3})
	})
}

func TestRemovingAnyWaitFromAPersistentMatMulTraps(t *testing.T) {
	for name, c := range map[string]struct {
		schedule program.KernelSchedule
		dtype    ir.DType
		batch    int
	}{"ping-pong": {persistently(64, 128, 2, true), ir.BF16, 3}, "shared": {persistently(128, 128, 2, false), ir.E4M3, 2}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, k := newGPUBench(t, "sm_90a"), (128+16)/c.dtype.Size()
			x, y := b.matrices(c.dtype, false, c.batch, 8, k), b.matrices(c.dtype, true, c.batch, k, 72)
			b.result("product", b.LimitedMatMul(ir.Depth, x, y, b.given(ir.TensorOf(ir.TypeOf(ir.I32), float64(k-1)))))
			b.checkWith(c.schedule).removeEachSynchronisation(t, 12)
		})
	}
}

// randomView is a matrix, or a batch of them, at the end of a chain of views. Most keep whole boxes together.
func (b gpuBench) randomView() *ir.Value {
	pick := func(choices ...int) int { return choices[b.numbers.IntN(len(choices))] }
	x := b.integers(ir.BF16, pick(1, 2, 3), pick(2, 3, 64), pick(64, 72, 128, 192))
	for range 1 + b.numbers.IntN(5) {
		axis := b.numbers.IntN(x.Rank())
		n, unit := x.Dim(axis), pick(1, 8, 64, 64)
		if n < unit {
			unit = 1
		}
		switch start := b.numbers.IntN(max(n/unit, 1)) * unit; b.numbers.IntN(6) {
		case 0:
			x = b.SwapAxes(x, axis, b.numbers.IntN(x.Rank()))
		case 1:
			x = b.Narrow(x, axis, start, min(n-start, unit*pick(1, 2, 3)))
		case 2:
			x = b.Frame(x, axis, 0, (n/unit+1)*unit)
		case 3:
			if parts := pick(2, 3); n%parts == 0 {
				x = b.Reshape(x, slices.Replace(slices.Clone(x.Shape), axis, axis+1, parts, n/parts)...)
			}
		case 4:
			if axis > 0 && x.Rank() > 2 {
				x = b.Reshape(x, slices.Replace(slices.Clone(x.Shape), axis-1, axis+1, x.Dim(axis-1)*n)...)
			}
		case 5:
			x = b.Broadcast(b.Reshape(x, slices.Insert(slices.Clone(x.Shape), axis, 1)...), slices.Insert(slices.Clone(x.Shape), axis, 2))
		}
	}
	return x
}

// This knows nothing of which views TMA can follow, so a rule that is too lax shows as a wrong result.
func TestMatMulInEveryViewThatTMAFollows(t *testing.T) {
	const maxTiles = 8
	s, wanted := persistently(64, 64, 2, true), map[bool]int{false: 4, true: 150}[*thorough]
	s.Lanes = 1
	for seed := uint64(0); wanted > 0; seed++ {
		if seed > 10000 {
			t.Fatal("TMA follows too few of the views")
		}
		b := newGPUBench(t, "sm_90a")
		b.numbers = rand.New(rand.NewPCG(seed, 17))
		x := b.randomView()
		if x.Size()/x.Dim(-1)/x.Dim(-2)*((x.Dim(-2)+63)/64) > maxTiles {
			continue
		}
		b.result(fmt.Sprint("view ", seed), b.MatMul(x, b.integers(ir.BF16, x.Shape.With(x.Rank()-2, x.Dim(-1)).With(x.Rank()-1, 8)...)))
		m := b.Module.Clone()
		_, err := passes.RunOnly(m, passes.Job{Target: b.to}, "fuse")
		check(t, err)
		if len(m.Kernels) == 1 {
			if _, err := codegen.GenerateWith(m, b.to, codegen.Schedules{m.Kernels[0].Name: s}); err == nil {
				b.checkWith(s)
				wanted--
			}
		}
	}
}

// These are the tiles that fetch by cp.async and that small products are not given.
func TestMatMulInEveryTile(t *testing.T) {
	eachGPU(t, func(t *testing.T, b gpuBench) {
		tiles := [][3]int{{192, 128, 8}, {128, 256, 8}, {256, 128, 8}, {128, 64, 4}, {64, 128, 4}}
		if b.to.SM == "sm_90a" {
			tiles = [][3]int{{128, 192, 8}, {128, 256, 8}}
		}
		if !*thorough {
			tiles = tiles[:1]
		}
		for _, tile := range tiles {
			b := newGPUBench(t, b.to.SM)
			for i, flips := range transpositions {
				if *thorough && b.to.SM != "sm_89" || i == map[string]int{"sm_80": 2, "sm_89": 1}[b.to.SM] {
					b.result(fmt.Sprint(tile, flips), b.MatMul(b.matrices(ir.BF16, flips[0], 1, tile[0]-8, 72), b.matrices(ir.BF16, flips[1], 1, 72, tile[1]-8)))
				}
			}
			b.checkWith(program.KernelSchedule{TileRows: tile[0], TileColumns: tile[1], Warps: tile[2], BlockRows: tile[0], Stages: 2})
		}
	})
}

// The terms are of many sizes, so that any other order of a sum would give other bits.
func TestMatMulInEveryNeighbourKeepsItsBits(t *testing.T) {
	b := newGPUBench(t, "sm_90a")
	uneven := func(shape ...int) *ir.Value {
		x := ir.NewTensor(ir.TypeOf(ir.BF16, shape...))
		for i := range x.Size() {
			x.SetFloat(i, math.Ldexp(b.numbers.NormFloat64(), b.numbers.IntN(12)))
		}
		return b.given(x)
	}
	b.result("product", b.MatMul(uneven(72, 136), uneven(136, 72)))
	p, err := passes.RunOnly(b.Module, passes.Job{Target: b.to}, "fuse", "memory")
	check(t, err)
	kernel, start := b.Module.Kernels[0], persistently(64, 64, 2, true)
	start.Lanes = 4
	bitsOf := func(s program.KernelSchedule) []byte {
		x := newScheduledMachine(t, b.Module, p, b.to, codegen.Schedules{kernel.Name: s})
		x.run(ir.Model)
		return x.tensor(ir.Output, "product").Data
	}
	near := codegen.Neighbours(kernel, b.to, start)
	fallback := slices.IndexFunc(near, func(s program.KernelSchedule) bool { return !s.Persistent })
	if fallback < 0 {
		t.Fatalf("all of %+v need TMA", near)
	} else if !*thorough {
		near = near[fallback:][:1]
	}
	want := bitsOf(start)
	for _, s := range near {
		if !bytes.Equal(bitsOf(s), want) {
			t.Errorf("%+v gives other bits", s)
		}
	}
}

func TestSplitKKeepsALimitOnRows(t *testing.T) {
	b := newGPUBench(t, "sm_90a")
	b.to.Processors = 3
	b.limited(ir.BF16, 16, 8, 3080, []int{9}, nil)
	if kernels := b.check("split-k").program.Kernels; len(kernels) != 2 || kernels[0].Tasks != 3 {
		t.Errorf("the product is not cut for 3 processors: %+v", kernels)
	}
}
