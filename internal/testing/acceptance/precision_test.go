package acceptance

import (
	"math"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
)

func TestGradientsTravelInTheWireType(t *testing.T) {
	t.Parallel()
	const fine, coarse = 1 + 0x1p-12, 1 + 0x1p-9 // only float32 holds the first, and fp16 holds the second too
	for _, c := range []struct {
		setting string
		wire    ir.DType
		want    []float64
	}{
		{"", ir.F32, []float64{fine, coarse}},
		{"communication_data_type=fp16", ir.F16, []float64{1, coarse}},
		{"communication_data_type=bf16", ir.BF16, []float64{1, 1}},
		{"data_types.grad_accum_dtype=bf16", ir.BF16, []float64{1, 1}},
		{"data_types.grad_accum_dtype=fp16 communication_data_type=fp32", ir.F32, []float64{1, coarse}},
	} {
		for _, stage := range []int{0, 2} {
			runThrough(t, twoByTwo.with(zero(stage), c.setting).compile(t), tap, func(r rank, g *wiretap) {
				r.pass(gradient(fine, coarse))
				sent := g.during(func() { r.pass(gradient(fine, coarse)) })
				if len(sent) != 1 || sent[0].dtype != c.wire || sent[0].bytes != 2*c.wire.Size() {
					t.Errorf("with %q, stage %d sends %+v", c.setting, stage, sent)
				}
				wantSame(t, "the gradient with "+c.setting, r.probeGradient(), c.want)
			})
		}
	}
}

func TestPredividingKeepsASumWithinFP16(t *testing.T) {
	t.Parallel()
	const large = 49152 // two of these pass 65504
	for setting, want := range map[string]float64{
		"": math.Inf(1), "gradient_predivide_factor=4": large, "prescale_gradients=true": large, zero(1): large,
	} {
		run(t, twoByTwo.with("communication_data_type=fp16", setting).compile(t), func(r rank) {
			r.pass(gradient(large, 0))
			wantSame(t, "the norm with "+setting, r.passAndStep(gradient(large, 0)).GradNorm, want)
		})
	}
}

func TestTheLossScaleSavesSmallGradients(t *testing.T) {
	t.Parallel()
	const tiny = 0x1p-28 // fp16 ends at 2⁻²⁴
	for scale, want := range map[string]float64{"1": 0, "128": tiny} {
		run(t, twoByTwo.with(zero(2), "fp16.enabled=true fp16.loss_scale="+scale).compile(t), func(r rank) {
			wantSame(t, "the loss, which is not scaled", r.pass(gradient(tiny, 0)), tiny)
			wantSame(t, "the norm at a scale of "+scale, r.passAndStep(gradient(tiny, 0)).GradNorm, want)
		})
	}
}

func TestTheDynamicScaleFollowsZeROsRuleAtEveryStage(t *testing.T) {
	t.Parallel()
	eachStage(t, 3, func(t *testing.T, stage int) {
		run(t, twoByTwo.with(zero(stage), fp16, "fp16.loss_scale_window=2").compile(t), func(r rank) {
			var scales []float64
			for _, x := range []float64{1e6, 1e6, 1, 1, 1, 1} {
				r.passAndStep(r.uneven(x))
				r.passAndStep(r.uneven(x))
				scales = append(scales, r.Progress().Scaler.Scale)
			}
			wantSame(t, "the scale after each step", scales, []float64{256, 128, 128, 128, 256, 256})
			r.wantDescent(t, 4) // each step unscaled by the scale that it used
		})
	})
}

func TestShardingChangesNoBitInMixedPrecision(t *testing.T) {
	t.Parallel()
	const steps = 3
	exact := train(t, awkward.with(zero(0)).compile(t), steps, deepSpeedPattern)
	for name, precision := range map[string]string{"bf16": bf16, "fp16 at O1": fp16 + " dscc.amp_level=O1"} {
		subtest(t, name, func(t *testing.T) {
			// Clipping and accumulation would add in another order under each stage.
			j := awkward.on(3, 1, 4).with(precision, "gradient_clipping=0")
			replicated, sharded := train(t, j.compile(t), steps, deepSpeedPattern), train(t, j.with(zero(3)).compile(t), steps, deepSpeedPattern)
			wantSame(t, "stage 3's losses", sharded.Losses, replicated.Losses)
			wantSame(t, "stage 3's weights", sharded.Weights, replicated.Weights)
			wantWithin(t, "the first norm beside float32's", sharded.Norms[0], exact.Norms[0], 0x1p-6)
		})
	}
}

// listed has one op of each kind that the lists move.
var listed = job{define: func(b *nn.Builder, _ int) {
	x := b.Input("x", ir.F32, 1, 2)
	product := b.MatMul(x, b.Param("w", nn.Constant(1), 2, 2))
	b.Output("loss", b.Total(b.Op(ir.OpExp, b.ReLU(b.Add(product, b.Param("b", nn.Constant(0x1p-10), 2))))))
}}

func TestListsChooseEachOpsPrecision(t *testing.T) {
	t.Parallel()
	// The input, the sum and the exponential each lose something to bf16.
	const x, bias = 1 + 0x1p-9, 0x1p-10
	for name, c := range map[string]struct {
		settings string
		half     []string
		loss     float64
	}{
		"no level": {"", []string{"matmul"}, 2 * math.Exp(1+bias)},
		"O1":       {"dscc.amp_level=O1", []string{"matmul"}, 2 * math.Exp(1+bias)},
		"O2":       {"dscc.amp_level=O2", []string{"matmul", "add", "relu"}, 2 * math.E},
		"white":    {`dscc.amp_level=O1 dscc.custom_white_list=["elementwise_add","relu","exp"]`, []string{"matmul", "add", "relu", "exp"}, 2 * 2.71875},
		"black":    {`dscc.amp_level=O1 dscc.custom_black_list=["matmul_v2"]`, nil, 2 * math.Exp(x+bias)},
	} {
		subtest(t, name, func(t *testing.T) {
			want := ir.OpCounts{}
			for _, op := range []string{"matmul", "add", "relu", "exp", "reduce_sum"} {
				want[op] = map[ir.DType]int{ir.F32: 1}
			}
			for _, op := range c.half {
				want[op] = map[ir.DType]int{ir.BF16: 1}
			}
			p := listed.with(bf16, c.settings).compile(t)
			wantSame(t, "the plan's ops", must(p.Plan()).Ops, want)
			run(t, p, func(r rank) { wantNear(t, "the loss", must(r.Forward(r.ctx, gradient(x, 0))), c.loss) })
		})
	}
	for setting, phrase := range map[string]string{
		`dscc.custom_white_list=["matmul_v3"]`:                                "matmul_v2",
		`dscc.custom_white_list=["linear"] dscc.custom_black_list=["matmul"]`: "both mean matmul",
	} {
		wantError(t, errorOf(listed.with("dscc.amp_level=O1", setting).tryCompile()), dscc.ErrBadInput, phrase)
	}
}
