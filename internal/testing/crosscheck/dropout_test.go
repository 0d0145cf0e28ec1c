package crosscheck

import (
	"fmt"
	"testing"

	"github.com/dscc-dev/dscc/internal/interp"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// Kernels compare a rate with the hash, and not with the number that is made of it. Here each rate is one of the draws, or just beside it.
func TestADrawThatEqualsTheRateIsKept(t *testing.T) {
	const n = 8
	draws := func(b bench) *ir.Value {
		return b.Op(ir.OpRandom, b.given(ir.TensorOf(ir.TypeOf(ir.I64), 5<<40+77)), b.Iota(ir.TypeOf(ir.I64, n), 0))
	}
	plain := newBench()
	plain.result("draws", draws(plain))
	drawn := interpret(t, plain.Module, interp.State{}, ir.Model).Get(plain.Module.Global(ir.Output, "draws"))
	eachOf(t, []string{"avx2", "sm_80"}, func(t *testing.T, to target.Target) {
		b := benchFor(t, to)
		rates := []float64{0, 1}
		for _, draw := range drawn.Floats() {
			rates = append(rates, draw, draw+0x1p-24)
		}
		for _, rate := range rates {
			b.result(fmt.Sprint(rate), b.Op(ir.OpLe, b.Scalar(ir.F32, rate), draws(b.bench)))
		}
		b.check()
	})
}
