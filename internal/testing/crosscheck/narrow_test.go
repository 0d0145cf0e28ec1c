package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

var fp8s = slices.DeleteFunc(ir.DTypes(), func(d ir.DType) bool { return !d.IsFP8() })

// identical tells the zeros apart, but not the NaNs.
func identical(t *testing.T) func(name string, got, want *ir.Tensor) {
	return func(name string, got, want *ir.Tensor) {
		for i, y := range want.Floats() {
			if x := got.Float(i); !same(x, y) || y == 0 && math.Signbit(x) != math.Signbit(y) {
				t.Errorf("%s, element %d: got %v, want %v", name, i, x, y)
				return
			}
		}
	}
}

func everyCode(dtype ir.DType) *ir.Tensor {
	codes := ir.NewTensor(ir.TypeOf(dtype, 1<<(8*dtype.Size())))
	for i := range codes.Size() {
		copy(codes.Element(i), []byte{byte(i), byte(i >> 8)})
	}
	return codes
}

// nearTies is every tie between two values of a type, the one past the largest included, with the
// float32s on both sides of it.
func nearTies(dtype ir.DType) *ir.Tensor {
	numbers, codes := append([]float64{-1e-40, -math.MaxFloat32}, awkward...), everyCode(dtype).Floats()
	for i := 0; codes[i] < dtype.Max(); i++ {
		step := codes[i+1] - codes[i]
		ties := []float32{float32(codes[i] + step/2)}
		if codes[i+1] == dtype.Max() {
			ties = append(ties, float32(dtype.Max()+step/2))
		}
		for _, tie := range ties {
			for _, x := range []float32{math.Nextafter32(tie, 0), tie, math.Nextafter32(tie, 2*tie)} {
				numbers = append(numbers, float64(x), float64(-x))
			}
		}
	}
	x := ir.TensorOf(ir.TypeOf(ir.F32, len(numbers)+2), numbers...)
	copy(x.Data[4*len(numbers):], "\x01\x00\x80\x7f\xff\xff\xff\xff") // NaNs with the least and the most bits set
	return x
}

func TestNarrowFloatsConvertExactly(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b, narrow := newBench(), append(slices.Clone(fp8s), ir.F16)
		for _, dtype := range narrow {
			codes := b.given(everyCode(dtype))
			for _, other := range append(narrow, ir.BF16, ir.F32) {
				b.result(fmt.Sprint(dtype, " to ", other), b.Cast(codes, other))
			}
			// What comes out of a select is widened and narrowed again, and not rounded.
			keep := b.given(ir.NewTensor(ir.TypeOf(ir.Bool)))
			b.result(fmt.Sprint(dtype, " passed on"), b.Op(ir.OpSelect, keep, b.Full(ir.TypeOf(dtype), 1), codes))
			b.result(fmt.Sprint(dtype, " stored"), b.Cast(b.given(nearTies(dtype)), dtype))
			b.result(fmt.Sprint(dtype, " in a register"), b.Cast(b.Cast(b.given(nearTies(dtype)), dtype), ir.F32))
		}
		b.run(t, to, identical(t))
	})
}

func TestFP8ArithmeticSaturates(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b := newBench()
		for _, dtype := range fp8s {
			x := b.given(everyCode(dtype))
			y := b.given(ir.TensorOf(ir.TypeOf(dtype, 4, 1), 0.3, -3, dtype.Max(), math.NaN()))
			b.result(fmt.Sprint(ir.OpNeg, dtype), b.Op(ir.OpNeg, x))
			for _, op := range []ir.Op{ir.OpAdd, ir.OpMul, ir.OpDiv, ir.OpMax, ir.OpMin, ir.OpLt} {
				b.result(fmt.Sprint(op, dtype), b.Op(op, y, x))
			}
		}
		b.run(t, to, identical(t))
	})
}

// The operands are 3-bit integers times each type's least value or a large one, so every sum is exact.
func TestFP8MatMulInEveryTransposition(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b, numbers := newBench(), rand.New(rand.NewPCG(5, 6))
		matrix := func(dtype ir.DType, transposed bool, rows, columns int) *ir.Value {
			x, unit := ir.NewTensor(ir.TypeOf(dtype, rows, columns)), everyCode(dtype).Float(1)
			if numbers.IntN(2) == 0 {
				unit = dtype.Max() / 7
			}
			for i := range x.Size() {
				x.SetFloat(i, unit*float64(numbers.IntN(15)-7))
			}
			if transposed {
				x.Shape = ir.Shape{columns, rows}
				return b.SwapAxes(b.given(x), 0, 1)
			}
			return b.given(x)
		}
		const m, n, k = 13, 35, 37
		for i, types := range [][2]ir.DType{{ir.E4M3, ir.E4M3}, {ir.E4M3, ir.E5M2}, {ir.E5M2, ir.E4M3}} {
			for j, flips := range transpositions {
				if !*thorough && j%3 != i {
					continue
				}
				b.result(fmt.Sprint(types, " transposed: ", flips), b.MatMul(matrix(types[0], flips[0], m, k), matrix(types[1], flips[1], k, n)))
			}
		}
		scaled := func(x *ir.Value, dtype ir.DType) *ir.Value { return b.Cast(b.Scale(b.Cast(x, ir.F32), 0.5), dtype) }
		b.result("rounded while packed", b.MatMul(scaled(matrix(ir.E4M3, true, m, k), ir.E5M2), scaled(matrix(ir.E4M3, false, k, n), ir.E4M3)))
		b.run(t, to, func(name string, got, want *ir.Tensor) { agree(t, name, got, want, 0) })
	})
}
