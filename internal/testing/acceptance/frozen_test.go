package acceptance

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// overBase trains only its gains, through frozen layers whose sizes are no multiple of a block.
// It gives each frozen parameter the first value that start makes of its own.
func overBase(start func(name string, own *ir.Tensor) *ir.Tensor) job {
	return job{
		Job: dscc.Job{Loss: passes.CrossEntropy, Freeze: []string{"*.weight"}},
		define: func(b *nn.Builder, batch int) {
			x := b.Embedding("embed", b.Input("tokens", ir.I64, batch), 11, 13)
			for i := range 2 {
				b.In(fmt.Sprint("layers.", i), func() {
					x = b.Op(ir.OpTanh, b.Linear("fc", b.Mul(x, b.Param("gain", nn.Constant(1.5), 13)), 13, nn.NoBias()))
				})
			}
			b.Output("logits", b.Linear("head", x, 11, nn.NoBias()))
			for _, p := range b.Module.WithRole(ir.Param) {
				if p.Rank() == 2 {
					p.Init = start(p.Name, must(ir.ReadAll(p.Init)))
				}
			}
		},
	}.on(2, 1, 2).with(sgd)
}

func asBuilt(_ string, own *ir.Tensor) *ir.Tensor { return own }

func roundedTo(types ...ir.DType) func(string, *ir.Tensor) *ir.Tensor {
	return func(_ string, t *ir.Tensor) *ir.Tensor {
		for _, dtype := range types {
			t = t.Convert(dtype)
		}
		return t
	}
}

func dequantized(name string, own *ir.Tensor) *ir.Tensor {
	if name == "embed.weight" || name == "head.weight" {
		return own.Convert(ir.BF16).Convert(ir.F32)
	}
	return own.Convert(ir.NF4).Convert(ir.F32)
}

func parameterBytes(p *dscc.Program) int { return must(p.Plan()).Memory[0].Bytes }

const nf4 = "dscc.frozen_dtype=nf4"

func TestAnNF4BaseTrainsAsItsDequantizedValuesDo(t *testing.T) {
	for name, set := range map[string]string{
		"DDP": "", "ZeRO 2 in bf16": zero(2) + " " + bf16, "ZeRO 3": zero(3) + " dscc.recompute=true",
		"FSDP": `dscc.sharding_strategy=FULL_SHARD dscc.wrap=["layers.*"]`, "a pipeline": "pipeline.stages=2",
	} {
		subtest(t, name, func(t *testing.T) {
			got := train(t, overBase(asBuilt).with(set, nf4).compile(t), 2, batchPattern)
			want := train(t, overBase(dequantized).with(set).compile(t), 2, batchPattern)
			wantSame(t, "the losses", got.Losses, want.Losses)
			wantSame(t, "a trained parameter", got.Weights["layers.0.gain"], want.Weights["layers.0.gain"])
			own := must(ir.ReadAll(overBase(asBuilt).model().Global(ir.Param, "layers.0.fc.weight").Init))
			wantSame(t, "a frozen parameter, as it is saved", got.Weights["layers.0.fc.weight"], own)
		})
	}
}

func TestAnNF4BaseResumesFromACompiledFolder(t *testing.T) {
	p, dir := overBase(asBuilt).with(nf4, zero(3)).compile(t), t.TempDir()
	check(p.Save(t.Context(), filepath.Join(dir, "compiled")))
	want := agreed(t, p, func(r rank) history {
		r.train(1, batchPattern)
		must(r.SaveCheckpoint(r.ctx, filepath.Join(dir, "checkpoints"), runtime.CheckpointOptions{}))
		return r.train(1, batchPattern)
	})
	loaded := must(dscc.Load(filepath.Join(dir, "compiled"), dscc.Job{}))
	defer loaded.Close()
	wantSame(t, "the second step", agreed(t, loaded, func(r rank) history {
		must(r.Resume(r.ctx, filepath.Join(dir, "checkpoints")))
		return r.train(1, batchPattern)
	}), want)
}

func TestFrozenParametersTakeTheBytesThatTheirTypeSays(t *testing.T) {
	const gains, tables, layers = 4 * 2 * 13, 2 * 11 * 13, 2 * 13 * 13
	evaluated := overBase(asBuilt).with(nf4) // whose gains were trained, and so stay float32
	evaluated.Inference = true
	for name, c := range map[string]struct {
		job
		bytes int
	}{
		"float32":      {overBase(asBuilt), 4 * (tables + layers)},
		"a half file":  {overBase(roundedTo(ir.F16)), 2 * (tables + layers)},
		"kept in fp32": {overBase(roundedTo(ir.F16)).with("dscc.frozen_dtype=fp32"), 4 * (tables + layers)},
		"bf16":         {overBase(asBuilt).with("dscc.frozen_dtype=bf16"), 2 * (tables + layers)},
		"evaluated":    {evaluated, 2*tables + 2*3*34},
		"nf4":          {overBase(asBuilt).with(nf4), 2*tables + 2*3*34},
	} {
		wantSame(t, name, parameterBytes(c.compile(t)), gains+c.bytes)
	}
}

func TestSixteenBitStorageRoundsNothingUnasked(t *testing.T) {
	p := overBase(roundedTo(ir.BF16)).compile(t)
	wantSame(t, "from a file in bf16", train(t, p, 2, batchPattern), train(t, overBase(roundedTo(ir.BF16, ir.F32)).compile(t), 2, batchPattern))

	dir, wide := filepath.Join(t.TempDir(), "compiled"), overBase(asBuilt).compile(t)
	check(p.Save(t.Context(), dir))
	finer := train(t, wide, 0, batchPattern).Weights
	run(t, p, func(r rank) {
		wantError(t, r.Load(r.ctx, runtime.State{{Role: ir.Param, Name: "head.weight"}: finer["head.weight"]}), badinput.Err, "head.weight", "fp32")
	})
	loaded := must(dscc.Load(dir, dscc.Job{}))
	defer loaded.Close()
	wantError(t, loaded.SetWeights(finer), badinput.Err, "dscc.frozen_dtype")

	check(p.SetWeights(finer))
	wantSame(t, "with weights that need float32", train(t, p, 2, batchPattern), train(t, wide, 2, batchPattern))
}

// gated is a stack of residual blocks, each a gated unit, under a new adapter.
func gated(layers, rows int) job {
	return job{
		Job: dscc.Job{Loss: passes.MSE},
		define: func(b *nn.Builder, batch int) {
			x := b.Input("x", ir.F32, batch, gatedWidth)
			for i := range layers {
				b.In(fmt.Sprint("layers.", i), func() {
					h := b.RMSNorm("norm", x)
					inner := b.Mul(b.SiLU(b.Linear("gate", h, 2*gatedWidth, nn.NoBias())), b.Linear("up", h, 2*gatedWidth, nn.NoBias()))
					x = b.Add(x, b.Linear("down", inner, gatedWidth, nn.NoBias()))
				})
			}
			b.Output("y", x)
		},
	}.on(1, 1, rows).with(sgd, "dscc.lora.r=1")
}

const gatedWidth = 32

func TestWhatALayerKeepsForItsAdapter(t *testing.T) {
	const rows, stream = 4096, 4096 * gatedWidth * 4
	perLayer := func(settings string) float64 {
		peak := func(layers int) int { return must(gated(layers, rows).with(settings).compile(t).Plan()).PeakBytes }
		return float64(peak(24)-peak(12)) / 12 / stream
	}
	// It keeps its input, and the two products of twice that width. The inputs of its three adapters would be 3 more, or 4 with dropout.
	for _, settings := range []string{"", "dscc.lora.lora_dropout=0.1"} {
		if got := perLayer(settings); got > 5.25 {
			t.Errorf("with %q, a layer keeps %.2f times its input, want 5", settings, got)
		}
	}
	if got := perLayer("dscc.recompute=true"); got > 0.6 {
		t.Errorf("a recomputed layer keeps %.2f times its input; of early ones, only every other should keep it", got)
	}
}

func TestRecomputingLayersInPairsChangesNoBit(t *testing.T) {
	t.Parallel()
	j := gated(12, 16).with(bf16, nf4, "dscc.lora.lora_dropout=0.1")
	wantSame(t, "training", train(t, j.with("dscc.recompute=true").compile(t), 3, batchPattern), train(t, j.compile(t), 3, batchPattern))
}
