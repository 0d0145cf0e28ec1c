package crosscheck

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Recomputing a value in another kernel must give the same bits. Each sum here is done alone, and
// then fused with additions of zero that cut the kernel's domain into short runs.
func TestSumsDoNotDependOnWhatIsFused(t *testing.T) {
	eachWideTarget(t, func(t *testing.T, to target.Target) {
		b, numbers := newBench(), rand.New(rand.NewPCG(7, 8))
		noise := func(shape ...int) *ir.Tensor {
			x := ir.NewTensor(ir.TypeOf(ir.F32, shape...))
			for i := range x.Size() {
				x.SetFloat(i, math.Ldexp(numbers.NormFloat64(), numbers.IntN(12))) // so that order shows
			}
			return x
		}
		inRuns := func(x *ir.Value, run int) *ir.Value {
			return b.Reshape(b.Add(b.Reshape(x, x.Size()/run, run), b.given(ir.NewTensor(ir.TypeOf(ir.F32, run)))), x.Shape...)
		}
		pair := func(name string, alone, fused *ir.Value) {
			b.result(name, alone)
			b.result(name+", fused", fused)
		}
		for _, s := range [][2]int{{12, 4}, {60, 4}, {120, 8}, {100, 20}, {144, 48}} {
			x := noise(9, s[0])
			pair(fmt.Sprint("rows ", s), b.Sum(b.given(x), 1), b.Sum(inRuns(b.given(x), s[1]), 1))
		}
		// Alone, the last of 129 columns has a vector to itself.
		x := noise(500, 129)
		pair("columns", b.Sum(b.given(x), 0), inRuns(b.Sum(b.given(x), 0), 43))

		sums := map[string]*ir.Tensor{}
		b.run(t, to, func(name string, got, want *ir.Tensor) {
			agree(t, name, got, want, 1e-5)
			sums[name] = got
		})
		for name, alone := range sums {
			if fused := sums[name+", fused"]; fused != nil {
				agree(t, name, fused, alone, 0)
			}
		}
	})
}
