package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// A CPU gives the masked tail of a row loops of its own. The limits here also lie outside the row.
func TestRowsWithAMaskedTail(t *testing.T) {
	eachTarget(t, func(t *testing.T, to target.Target) {
		b, numbers := newBench(), rand.New(rand.NewPCG(5, 6))
		limits := []int{math.MinInt32, -1, 0, 7, 8, 31, 32, 33, 95, 96, math.MaxInt32}
		for _, columns := range []int{96, 97} {
			x := ir.NewTensor(ir.TypeOf(ir.F32, 2, len(limits), columns))
			for i := range x.Size() {
				x.SetFloat(i, numbers.NormFloat64())
			}
			given := b.given(x)
			mask := b.Op(ir.OpLe, b.Iota(ir.TypeOf(ir.I32, columns), 0), b.given(ir.TensorOf(ir.TypeOf(ir.I32, len(limits), 1), limits...)))
			powers := b.Op(ir.OpExp, b.Select(mask, given, b.Like(given, -3)))
			unmasked := b.Op(ir.OpTanh, given)
			b.result(fmt.Sprint(columns), b.Add(b.Div(powers, b.Sum(b.Add(powers, b.Mul(unmasked, unmasked)), -1)), b.Where(mask, unmasked)))

			counted := b.given(x) // and a limit that the same kernel works out from the row
			count := b.Cast(b.Sum(b.Where(b.Op(ir.OpLe, counted, b.Like(counted, 0)), b.Like(counted, 1)), -1), ir.I32)
			b.result(fmt.Sprint(columns, " counted"), b.Where(b.Op(ir.OpLe, b.Iota(ir.TypeOf(ir.I32, columns), 0), count), counted))
		}
		b.run(t, to, func(name string, got, want *ir.Tensor) { agree(t, name, got, want, 1e-6) })
	})
}
