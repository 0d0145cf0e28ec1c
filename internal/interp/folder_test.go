package interp

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc/ir"
)

// randomConstantOp adds an op of the kinds that masks and indices are made of. A choice that does not fit fails.
func randomConstantOp(b *ir.Builder, r *rand.Rand) *ir.Value {
	pick := func() *ir.Value { return b.Func.Values[len(b.Func.Values)-1-r.IntN(min(len(b.Func.Values), 6))] }
	shape := func() (s ir.Shape) {
		for range r.IntN(4) {
			s = append(s, []int{1, 1, 2, 3, 4, 6}[r.IntN(6)])
		}
		return s
	}
	x := pick()
	axis := r.IntN(max(x.Rank(), 1))
	switch r.IntN(16) {
	case 0, 1:
		s := append(shape(), 1+r.IntN(4))
		return b.Iota(ir.Type{DType: ir.I64, Shape: s}, r.IntN(len(s)))
	case 2:
		t := ir.NewTensor(ir.Type{DType: ir.I64, Shape: shape()})
		for i := range t.Size() {
			t.SetInt(i, r.Int64N(7)-2)
		}
		return b.Const(t)
	case 3:
		return b.Broadcast(x, slices.Concat(shape(), x.Shape))
	case 4:
		return b.Op([]ir.Op{ir.OpAdd, ir.OpSub, ir.OpMul, ir.OpMax}[r.IntN(4)], x, pick())
	case 5:
		return b.Scale(x, []float64{-2, 2, 3, 4, 6, 1 << 30, 1 << 60}[r.IntN(7)])
	case 6:
		return b.Cast(b.Cast(x, []ir.DType{ir.I32, ir.F32, ir.Bool}[r.IntN(3)]), ir.I64)
	case 7:
		return b.Transpose(x, r.Perm(x.Rank())...)
	case 8, 9:
		s := shape()
		return b.Reshape(x, slices.Insert(s, r.IntN(len(s)+1), x.Size()/s.Size())...)
	case 10:
		return b.Narrow(x, axis, r.IntN(3), r.IntN(3))
	case 11:
		return b.Frame(x, axis, r.IntN(2), x.Dim(axis)+r.IntN(3))
	case 12:
		return b.Concat(axis, x, pick())
	case 13:
		return b.Reduce([]ir.Op{ir.OpReduceSum, ir.OpReduceMax}[r.IntN(2)], x, axis)
	}
	return b.Gather(x, pick())
}

func TestFoldingAgreesWithTheInterpreter(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 6))
	for range 1500 {
		b, folder := &ir.Builder{Func: &ir.Func{}}, Folder{}
		b.Iota(ir.TypeOf(ir.I64, 4, 3), 0)
		for range 40 {
			n := len(b.Func.Values)
			var v *ir.Value
			if err := ir.Try(func() { v = randomConstantOp(b, r) }); err != nil || v.Size() > 600 || v.Rank() > 5 {
				b.Func.Values = b.Func.Values[:n]
			}
		}
		want := evaluate(b.Func, nil, nil)
		for i, v := range b.Func.Values {
			if got, err := folder.Value(v); err != nil || !got.Equal(want[v][0]) {
				t.Fatalf("%%%d is %v (%v), want %v, in\n%v", i, got, err, want[v][0], b.Func)
			}
			low, high := folder.Fold(v).Bounds()
			if slices.ContainsFunc(want[v][0].Floats(), func(x float64) bool { return x < low || x > high }) {
				t.Fatalf("%%%d is not within [%g, %g], in\n%v", i, low, high, b.Func)
			}
		}
	}
}

// This is how transformers asks whether two positions of one sample are in the same sequence.
func TestFoldingDoesNotWriteOutTheBatch(t *testing.T) {
	const batch, length = 1 << 30, 5
	b := &ir.Builder{Func: &ir.Func{}}
	positions := b.Broadcast(b.Iota(ir.TypeOf(ir.I64, length), 0), ir.Shape{batch, length})
	table := b.Concat(1, b.Narrow(positions, 1, 2, length-2), b.Narrow(positions, 1, 0, 2))
	indices := b.Add(b.Scale(b.Iota(ir.TypeOf(ir.I64, batch, 1), 0), length), positions)
	c := new(Folder).Fold(b.Gather(b.Reshape(table, batch*length), indices))
	if want := ir.TensorOf(ir.TypeOf(ir.I64, 1, length), 2, 3, 4, 0, 1); c == nil || !c.Compact().Equal(want) {
		t.Errorf("got %+v", c)
	}
}
