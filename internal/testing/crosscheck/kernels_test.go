package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
)

// bench is a function of independent results, compiled with no pass that computes or rewrites ops but those asked for.
type bench struct{ *ir.Builder }

func newBench() bench { return bench{(&ir.Module{}).NewFunc(ir.Model)} }

func (b bench) given(t *ir.Tensor) *ir.Value {
	g := b.Module.Declare(ir.Buffer, fmt.Sprint(len(b.Module.Globals)), t.Type)
	g.Init = t
	return b.Load(g)
}

func (b bench) result(name string, v *ir.Value) {
	b.Store(b.Module.Declare(ir.Output, name, v.Type), v)
}

func (b bench) run(t *testing.T, to target.Target, compare func(name string, got, want *ir.Tensor), first ...string) *machine {
	want, m := interpret(t, b.Module, interp.State{}, ir.Model), b.Module.Clone()
	p, err := passes.RunOnly(m, passes.Job{Target: to}, append(first, "fuse", "memory")...)
	check(t, err)
	x := newMachine(t, m, p, to)
	x.run(ir.Model)
	for _, g := range b.Module.WithRole(ir.Output) {
		compare(g.Name, x.tensor(ir.Output, g.Name), want[g])
	}
	return x
}

// Sums of small integers are exact in any order, so these must match to the bit.
func TestMatMulAtEveryEdge(t *testing.T) {
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		shapes := [][4]int{{1, 1, 1, 1}, {2, 7, 1, 33}, {3, 5, 19, 2}, {1, 49, 67, 261}, {1, 96, 64, 32}}
		if !to.IsGPU() { // several blocks each way
			shapes = append(shapes, [4]int{1, 1100, 9, 515}, [4]int{2, 8, 1100, 530}, [4]int{1, 13, 70, 1038})
		}
		b, numbers := newBench(), rand.New(rand.NewPCG(1, 2))
		matrices := func(dtype ir.DType, transposed bool, batch, rows, columns int) *ir.Value {
			x := ir.NewTensor(ir.TypeOf(dtype, batch, rows, columns))
			for i := range x.Size() {
				x.SetInt(i, numbers.Int64N(9)-4)
			}
			if transposed {
				x.Shape = ir.Shape{batch, columns, rows}
				return b.SwapAxes(b.given(x), 1, 2)
			}
			return b.given(x)
		}
		for i, s := range shapes {
			for j, dtype := range []ir.DType{ir.F32, ir.BF16} {
				for n, flip := range []bool{false, true} {
					if !*thorough && (i+j+n)%2 == 0 {
						continue
					}
					product := b.MatMul(matrices(dtype, flip, s[0], s[1], s[3]), matrices(dtype, flip, s[0], s[3], s[2]))
					b.result(fmt.Sprint(s, dtype, " transposed: ", flip), b.Add(product, matrices(ir.F32, false, 1, 1, s[2])))
				}
			}
		}
		for _, s := range [][3]int{{7, 5, 3}, {50, 70, 66}, {300, 20, 519}} {
			for i, triangle := range []ir.Triangle{ir.LowerResult, ir.LowerLeft, ir.UpperLeft} {
				dtype := []ir.DType{ir.F32, ir.BF16}[(i+s[2])%2]
				b.result(fmt.Sprint(s, triangle), b.Triangular(triangle, matrices(dtype, i == 2, 1, s[0], s[2]), matrices(dtype, false, 1, s[2], s[1])))
			}
		}
		// A CPU reads a left operand in place, but only if its rows are unbroken runs.
		for name, left := range map[string]*ir.Value{
			"one number in each row": b.Broadcast(matrices(ir.F32, false, 1, 7, 1), ir.Shape{1, 7, 6}),
			"one row":                b.Broadcast(matrices(ir.F32, false, 1, 1, 6), ir.Shape{1, 7, 6}),
			"windows":                b.Reshape(b.Window(matrices(ir.F32, false, 1, 1, 18), 2, 6, 2, 1), 1, 7, 6),
		} {
			b.result(name, b.MatMul(left, matrices(ir.F32, false, 1, 6, 5)))
		}
		b.run(t, to, func(name string, got, want *ir.Tensor) { agree(t, name, got, want, 0) })
	})
}

func TestLimitedMatMulsStopAtEveryEdge(t *testing.T) {
	eachCPU(t, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		for i, axis := range []ir.MatMulAxis{ir.Rows, ir.Depth} {
			for j, dtype := range []ir.DType{ir.F32, ir.BF16} {
				flips := transpositions[2*i+j]
				x, y := b.matrices(dtype, flips[0], 1, 75, 1101), b.matrices(dtype, flips[1], 1, 1101, 19)
				for _, limit := range []int{-512, 0, 1, 33, 74, 369, 1100, 1 << 30} {
					product := b.LimitedMatMul(axis, x, y, b.given(ir.TensorOf(ir.TypeOf(ir.I32), limit)))
					b.result(fmt.Sprint(dtype, " ", axis, " ", limit), b.Add(product, b.integers(ir.F32, 19)))
				}
			}
		}
		b.run(t, to, func(name string, got, want *ir.Tensor) { agree(t, name, got, want, 0) })
	})
}

var awkward = []float64{0, math.Copysign(0, -1), 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2.5, 1e-40, 1e-20, 88.7, 89, -87, -104,
	65504, 65519, 65520, 0x1p-24, 0x1p-25, 0x3p-25, 1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 0x1p31, -0x1p31, 0x1p63, -0x1p63,
	math.MaxFloat32, math.Inf(1), math.Inf(-1), math.NaN()}

func same(x, y float64) bool { return x == y || math.IsNaN(x) && math.IsNaN(y) }

var (
	exactUnaryOps  = []ir.Op{ir.OpNeg, ir.OpAbs, ir.OpSqrt, ir.OpFloor, ir.OpRound, ir.OpNot}
	exactBinaryOps = []ir.Op{ir.OpAdd, ir.OpSub, ir.OpMul, ir.OpDiv, ir.OpRem, ir.OpMax, ir.OpMin,
		ir.OpAnd, ir.OpOr, ir.OpEq, ir.OpNe, ir.OpLt, ir.OpLe, ir.OpRandom}
)

// isExact includes the ops that only move or convert elements.
func isExact(op ir.Op) bool {
	return slices.Contains(slices.Concat(exactUnaryOps, exactBinaryOps, []ir.Op{ir.OpSelect, ir.OpCast, ir.OpCopy, ir.OpKeep}), op)
}

func TestExactOpsMatchOnAwkwardValues(t *testing.T) {
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		b, dtypes := newBench(), []ir.DType{ir.Bool, ir.I32, ir.I64, ir.BF16, ir.F16, ir.F32}
		for _, dtype := range dtypes {
			x := b.given(ir.TensorOf(ir.TypeOf(ir.F32, len(awkward)), awkward...).Convert(dtype))
			column := b.Reshape(x, len(awkward), 1)
			for _, other := range dtypes {
				b.result(fmt.Sprint(dtype, " to ", other), b.Cast(x, other))
			}
			for _, op := range exactUnaryOps {
				_ = ir.Try(func() { b.result(fmt.Sprint(op, dtype), b.Op(op, x)) }) // not every op takes every type
			}
			for _, op := range exactBinaryOps {
				_ = ir.Try(func() { b.result(fmt.Sprint(op, dtype), b.Op(op, column, x)) })
			}
			_ = ir.Try(func() { b.result(fmt.Sprint("largest ", dtype), b.Reduce(ir.OpReduceMax, x, 0)) })
			_ = ir.Try(func() { b.result(fmt.Sprint("clamped ", dtype), b.Gather(x, x)) })
		}
		if n := len(b.Module.WithRole(ir.Output)); n != 118 {
			t.Fatalf("%d ops were built", n)
		}
		b.run(t, to, func(name string, got, want *ir.Tensor) {
			for i := range want.Size() {
				if !same(got.Float(i), want.Float(i)) || got.Int(i) != want.Int(i) {
					t.Errorf("%s, element %d: got %v, want %v", name, i, got.Float(i), want.Float(i))
					break
				}
			}
		})
	})
}

// The bounds are those that docs/ir.md states.
func TestMathFunctionsAreAccurate(t *testing.T) {
	type bound struct{ relative, absolute float64 }
	const flushed = 0x1p-126
	bounds := map[string]bound{"exp": {3e-7, flushed}, "log": {3e-7, 0}, "tanh": {4e-7, flushed}, "logistic": {4e-7, flushed},
		"erf": {6e-7, flushed}, "sin": {0, 2e-7}, "cos": {0, 2e-7}, "pow": {2e-5, flushed}}
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		b, numbers := newBench(), rand.New(rand.NewPCG(3, 4))
		var wide, angles []float64
		for range 5000 {
			wide = append(wide, numbers.NormFloat64()*math.Exp2(float64(numbers.IntN(24)-16)))
			angles = append(angles, (2*numbers.Float64()-1)*math.Pow(10, float64(numbers.IntN(6))))
		}
		vector := func(x ...float64) *ir.Value { return b.given(ir.TensorOf(ir.TypeOf(ir.F32, len(x)), x...)) }
		x, turns := vector(append(wide, awkward...)...), vector(append(angles, 0, math.Inf(1), math.NaN())...)
		for _, op := range []ir.Op{ir.OpExp, ir.OpLog, ir.OpTanh, ir.OpLogistic, ir.OpErf} {
			b.result(op.String(), b.Op(op, x))
		}
		b.result("sin", b.Op(ir.OpSin, turns))
		b.result("cos", b.Op(ir.OpCos, turns))
		exponents := vector(0, 1, 2, 3, -1, -2, 0.5, -1.5, math.Inf(1), math.Inf(-1), math.NaN())
		bases := vector(append(wide[:300:300], 0, 1, -1, math.Inf(1), math.Inf(-1), math.NaN())...)
		b.result("pow", b.Op(ir.OpPow, b.Reshape(bases, bases.Size(), 1), exponents))
		for _, op := range ir.Ops() {
			if _, bounded := bounds[op.String()]; op.Class() == ir.Elementwise && !bounded && !isExact(op) {
				t.Errorf("%v is neither among the exact ops nor given a bound on its error", op)
			}
		}
		b.run(t, to, func(name string, got, want *ir.Tensor) {
			for i, y := range want.Floats() {
				limit := bounds[name].relative*math.Abs(y) + bounds[name].absolute
				if !same(got.Float(i), y) && (math.IsInf(y, 0) || !(math.Abs(got.Float(i)-y) <= limit)) {
					t.Errorf("%s, element %d: got %v, want %v", name, i, got.Float(i), y)
					break
				}
			}
		})
	})
}
