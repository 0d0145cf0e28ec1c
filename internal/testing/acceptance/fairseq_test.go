package acceptance

import (
	"fmt"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

// The regression's gradients are ready in the order 2, 10, 5, 15, and declared in the order 15, 5, 10, 2.
func TestBucketsOfEachBackend(t *testing.T) {
	capOf := func(elements float64) string { return fmt.Sprint(" dscc.bucket_cap_mb=", elements*4/(1<<20)) }
	for name, c := range map[string]struct {
		settings string
		want     [][]int
	}{
		"pytorch_ddp closes on reaching the cap": {capOf(11), [][]int{{2, 10}, {5, 15}}},
		"legacy_ddp closes before overflowing":   {"dscc.ddp_backend=legacy_ddp" + capOf(16), [][]int{{2}, {5, 10}, {15}}},
		"legacy_ddp sends a large one alone":     {"dscc.ddp_backend=legacy_ddp" + capOf(12), [][]int{{10, 2}, {5}, {15}}},
		"legacy_ddp has one buffer by default":   {"dscc.ddp_backend=legacy_ddp", [][]int{{15, 5, 10, 2}}},
		"tpu overrides the backend":              {"dscc.tpu=true dscc.ddp_backend=legacy_ddp" + capOf(1), [][]int{{2, 10, 5, 15}}},
	} {
		subtest(t, name, func(t *testing.T) {
			runThrough(t, regression.with(c.settings).compile(t), keepLedger, func(r rank, l ledger) {
				wantSame(t, "before the boundary", l.during(func() { r.passAndStep(r.batch(0, 0)) }), nil)
				var buckets [][]int
				for _, e := range l.during(func() { r.pass(r.batch(0, 1)) }) {
					buckets = append(buckets, e.Sizes)
				}
				wantSame(t, "buckets", buckets, c.want)
			})
		})
	}
}

func TestHooksHalveTheGradientBytes(t *testing.T) {
	for hook, wire := range map[string]ir.DType{"none": ir.F32, "fp16": ir.F16, "bf16": ir.BF16} {
		subtest(t, hook, func(t *testing.T) {
			runThrough(t, regression.on(2, 1, 2).with("dscc.ddp_comm_hook="+hook).compile(t), keepLedger, func(r rank, l ledger) {
				want := []entry{{collective.AllReduce, 2, wire, []int{2, 10, 5, 15}}}
				wantSame(t, "collectives", l.during(func() { r.pass(r.batch(0, 0)) }), want)
				const tallies = 8 // the loss and the count
				bytes := must(r.Step(r.ctx)).Traffic["all_reduce"].Bytes - tallies
				wantSame(t, "bytes", bytes, map[string]int{"none": 128, "fp16": 64, "bf16": 64}[hook])
			})
		})
	}
}

// The first sum would overflow fp16 if it were not divided first. The second term loses its last bit.
func TestHooksDivideFirstAndRound(t *testing.T) {
	for hook, want := range map[string][]float64{"fp16": {49152, 1 + 0x1p-9}, "bf16": {49152, 1}} {
		subtest(t, hook, func(t *testing.T) {
			run(t, probe.on(2, 1, 1).with("dscc.ddp_comm_hook="+hook).compile(t), func(r rank) {
				r.pass(gradient(49152, 1+0x1p-9+0x1p-20))
				wantSame(t, "gradient", r.probeGradient(), want)
			})
		})
	}
}

func TestBroadcastBuffers(t *testing.T) {
	counting := job{define: func(b *nn.Builder, _ int) {
		x := b.Input("x", ir.F32, 1, 2)
		for _, dtype := range []ir.DType{ir.F32, ir.I64} {
			sum := b.Module.Declare(ir.Buffer, dtype.String(), ir.TypeOf(dtype, 1, 2))
			b.Store(sum, b.Add(b.Load(sum), b.Cast(x, dtype)))
		}
		b.Output("loss", b.Total(b.Mul(b.Param("w", nn.Constant(1), 2), x)))
	}}.on(2, 2, 1)
	// Rank 0 adds 1 and rank 1 adds 10. A step's second pass follows one that was not synchronised.
	for broadcast, want := range map[bool][]float64{false: {10, 20, 30, 40}, true: {10, 20, 12, 22}} {
		subtest(t, fmt.Sprint(broadcast), func(t *testing.T) {
			run(t, counting.with(fmt.Sprint("dscc.broadcast_buffers=", broadcast)).compile(t), func(r rank) {
				for pass := range 4 {
					r.passAndStep(gradient(float64(1+9*r.Rank()), 0))
					for _, name := range r.Names(ir.Buffer) {
						got := must(r.Tensor(r.ctx, ir.Buffer, name)).Float(0)
						wantSame(t, fmt.Sprint(name, " after pass ", pass), got, []float64{float64(pass + 1), want[pass]}[r.Rank()])
					}
				}
			})
		})
	}
}

func TestUnknownBackendIsRefused(t *testing.T) {
	wantError(t, errorOf(regression.with("dscc.ddp_backend=horovod").tryCompile()), dscc.ErrBadInput, "Unknown --ddp-backend: horovod")
}

// While the tallies are summed, the update has nothing to run but the kernels that clear the
// gradients. They must not run yet, or their zeros would need a second copy of every gradient.
func TestUpdateClearsGradientsInPlace(t *testing.T) {
	temporaries := func(ranks int) int {
		wide := nn.GPTConfig{Batch: 1, Context: 4, Vocab: 8, Width: 64, Heads: 1, Layers: 2}
		return memoryFor(compileGPT(t, wide, ranks), "activations and temporaries")
	}
	if one, two := temporaries(1), temporaries(2); two > 2*one {
		t.Errorf("temporaries take %d bytes on two ranks, and %d on one", two, one)
	}
}
