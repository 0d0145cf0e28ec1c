package crosscheck

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Each row of the left operand picks one row of the weight, so the product shows what packing made of every element, to the bit.
func TestMatMulsUnpackNF4(t *testing.T) {
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		b, numbers := newBench(), rand.New(rand.NewPCG(3, 4))
		for _, c := range []struct {
			shape      ir.Shape
			dtype      ir.DType
			transposed bool
		}{
			{ir.Shape{2, 32, 96}, ir.F32, false},
			{ir.Shape{2, 32, 96}, ir.BF16, true},
			{ir.Shape{1, 13, 7}, ir.F32, true}, // blocks straddle rows, and the last is short
		} {
			values := ir.NewTensor(ir.Type{DType: ir.F32, Shape: c.shape})
			for i := range values.Size() {
				values.SetFloat(i, numbers.NormFloat64())
			}
			stored := b.Module.Declare(ir.Param, fmt.Sprint(c), ir.Type{DType: ir.NF4, Shape: c.shape})
			stored.Frozen, stored.Init = true, values
			w := b.Cast(b.Load(stored), c.dtype)
			if c.transposed {
				w = b.SwapAxes(w, 1, 2)
			}
			k := w.Dim(1)
			identity := ir.NewTensor(ir.TypeOf(c.dtype, k, k))
			for i := range k {
				identity.SetFloat(i*k+i, 1)
			}
			b.result(fmt.Sprint(c), b.MatMul(b.given(identity), w))
		}
		b.run(t, to, func(name string, got, want *ir.Tensor) { agree(t, name, got, want, 0) })
	})
}
