//go:build cuda

// These tests need three GPUs. .ci/checks/cuda runs them under internal/testing/cudasim.
package cuda_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

var small = nn.GPTConfig{Batch: 2, Context: 8, Vocab: 37, Width: 16, Heads: 2, Layers: 2, Seed: 1}

// Settings, as dotted keys.
const (
	zero3     = "zero_optimization.stage=3 zero_optimization.stage3_param_persistence_threshold=20 "
	bf16      = "bf16.enabled=true "
	fp8       = "msamp.enabled=true "
	optimizer = "zero_optimization.offload_optimizer.device=cpu "
	weights   = "zero_optimization.offload_param.device=cpu "
)

// adam has an epsilon that keeps it from magnifying the rounding of gradients that should be zero.
const adam = "optimizer.type=AdamW optimizer.params.lr=0.01 optimizer.params.eps=1e-3 gradient_clipping=1 gradient_accumulation_steps=2 "

// Tolerances.
const inFloat32, in16Bits, in8Bits = 1e-5, 2e-2, 1e-1

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func compile(t *testing.T, device dscc.Device, ranks int, settings string) *dscc.Program {
	p := must(dscc.Compile(must(nn.GPT(small)), dscc.Job{Device: device, Ranks: ranks, Loss: passes.CausalLM, Set: strings.Fields(adam + settings)}))
	t.Cleanup(func() { p.Close() })
	if plan, err := p.Plan(); err != nil {
		t.Fatal(err)
	} else if strings.HasPrefix(plan.Target, "sm_") != (device == dscc.CUDA) {
		t.Fatalf("the target for %s is %s", device, plan.Target)
	}
	return p
}

// batches gives the first step the shortest length that the program has.
func batches(e *runtime.Engine) runtime.Batches {
	length := e.SetLength(e.Progress().Steps * small.Context)
	if length == 0 {
		length = small.Context
	}
	return func(micro int) runtime.Batch {
		numbers := rand.New(rand.NewPCG(uint64(e.Progress().Steps), uint64(e.Replica()*100+micro)))
		tokens := ir.NewTensor(ir.TypeOf(ir.I64, small.Batch, length))
		for i := range tokens.Size() {
			tokens.SetInt(i, numbers.Int64N(int64(small.Vocab)))
		}
		return runtime.Tensors{"input_ids": tokens}
	}
}

// history is what rank 0 saw of a run.
type history struct {
	Losses, Norms []float64
	Traffic       string
	First, Last   map[string]*ir.Tensor
}

func train(ctx context.Context, p *dscc.Program, o dscc.RunOptions) (all history, err error) {
	o.KeepInitialWeights = true
	err = p.Run(ctx, o, func(ctx context.Context, e *runtime.Engine) (err error) {
		var h history
		if h.First, err = e.Weights(ctx); err != nil {
			return err
		}
		for range 2 {
			result, err := e.TrainBatch(ctx, batches(e))
			if err != nil {
				return err
			}
			h.Losses, h.Norms, h.Traffic = append(h.Losses, result.Loss), append(h.Norms, result.GradNorm), fmt.Sprint(result.Traffic)
		}
		if h.Last, err = e.Weights(ctx); e.Rank() == 0 {
			all = h
		}
		return err
	})
	return all, err
}

func trained(t *testing.T, p *dscc.Program, o dscc.RunOptions) history {
	t.Helper()
	h, err := train(t.Context(), p, o)
	if err != nil {
		t.Fatal(err)
	}
	return h
}

// wantNear compares losses and norms, relative to their size, and the weights, relative to how far they moved.
func wantNear(t *testing.T, got, want history, tolerance float64) {
	t.Helper()
	var figures, off, moved float64
	for i := range 2 {
		figures = max(figures, math.Abs(got.Losses[i]/want.Losses[i]-1), math.Abs(got.Norms[i]/want.Norms[i]-1))
	}
	for name, last := range want.Last {
		for i := range last.Size() {
			off += math.Pow(got.Last[name].Float(i)-last.Float(i), 2)
			moved += math.Pow(last.Float(i)-want.First[name].Float(i), 2)
		}
	}
	off = math.Sqrt(off / moved)
	if t.Logf("losses and norms are off by %.1e, and the weights by %.1e of the update", figures, off); !(max(figures, off) <= tolerance) {
		t.Errorf("the limit is %v", tolerance)
	}
	if got.Traffic != want.Traffic {
		t.Errorf("the collectives are %s, want %s", got.Traffic, want.Traffic)
	}
}

func wantSame(t *testing.T, what string, got, want history) {
	t.Helper()
	if !cmp.Equal(got, want) {
		t.Errorf("%s changes the bits: losses %v and %v", what, got.Losses, want.Losses)
	}
}

func TestTrainingMatchesTheCPU(t *testing.T) {
	for _, c := range []struct {
		name      string
		ranks     int
		settings  string
		tolerance float64
	}{
		{"DDP", 2, "dscc.bucket_cap_mb=0.004", inFloat32},
		{"ZeRO-3", 2, zero3, inFloat32},
		{"uneven_shards", 3, "zero_optimization.stage=2", inFloat32},
		{"pipeline", 2, "pipeline.stages=2", inFloat32},
		{"tensor_parallel", 2, "tensor_parallel.autotp_size=2", inFloat32},
		{"gossip", 3, "dscc.ddp_backend=slow_mo dscc.slowmo_algorithm=SGP dscc.nprocs_per_node=1", inFloat32},
		{"reproducible", 2, "dscc.reproducible=true", inFloat32},
		{"FP8", 2, fp8, in8Bits},
		{"offloaded_optimizer", 1, bf16 + optimizer + "zero_optimization.stage=1", in16Bits},
		{"offloaded_weights", 1, zero3 + weights, inFloat32},
		{"offloaded_ZeRO-3", 2, zero3 + optimizer + weights, inFloat32},
		{"offloaded_FSDP", 2, `dscc.ddp_backend=fully_sharded dscc.wrap=["*.h.*"] dscc.cpu_offload=true`, inFloat32},
	} {
		t.Run(c.name, func(t *testing.T) {
			got := trained(t, compile(t, dscc.CUDA, c.ranks, c.settings), dscc.RunOptions{})
			wantNear(t, got, trained(t, compile(t, dscc.CPU, c.ranks, c.settings), dscc.RunOptions{}), c.tolerance)
		})
	}
}

func TestLengthsShareOffloadedState(t *testing.T) {
	model := func(length int) *ir.Module {
		return must(nn.Build(1, func(b *nn.Builder) {
			b.Output("logits", b.Linear("head", b.Embedding("table", b.Input("input_ids", ir.I64, small.Batch, length), small.Vocab, 8), small.Vocab))
		}))
	}
	on := func(device dscc.Device) history {
		job := dscc.Job{Device: device, Ranks: 2, Loss: passes.CausalLM, Set: strings.Fields(adam + zero3 + optimizer + weights)}
		p := must(dscc.Compile(model(small.Context), job, model(small.Context/2)))
		defer p.Close()
		return trained(t, p, dscc.RunOptions{})
	}
	wantNear(t, on(dscc.CUDA), on(dscc.CPU), inFloat32)
}

// The rows that experts trade are counted on the GPU. They go through NCCL, and through host memory.
func TestExpertsTradeRows(t *testing.T) {
	dir := t.TempDir()
	config := fmt.Sprintf(`{"model_type": "mixtral", "num_local_experts": 3, "vocab_size": %d, "hidden_size": 8, "intermediate_size": 6,
		"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}`, small.Vocab)
	if err := os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o666); err != nil {
		t.Fatal(err)
	}
	on := func(device dscc.Device) *dscc.Program {
		m, numbers := must(must(hf.Open(dir)).Build(hf.Options{Batch: small.Batch, Length: small.Context})), rand.New(rand.NewPCG(1, 2))
		for _, p := range m.WithRole(ir.Param) {
			w := ir.NewTensor(p.Type)
			for i := range w.Size() {
				w.SetFloat(i, numbers.NormFloat64()/2)
			}
			p.Init = w
		}
		settings := adam + "expert_parallel.enabled=true expert_parallel.autoep_size=3 dscc.bucket_cap_mb=0.001"
		p := must(dscc.Compile(m, dscc.Job{Device: device, Ranks: 3, Loss: passes.CausalLM, Set: strings.Fields(settings)}))
		t.Cleanup(func() { p.Close() })
		return p
	}
	p, want := on(dscc.CUDA), trained(t, on(dscc.CPU), dscc.RunOptions{})
	if !strings.Contains(want.Traffic, "all_to_all") {
		t.Errorf("the collectives are %s", want.Traffic)
	}
	wantNear(t, trained(t, p, dscc.RunOptions{Backend: dscc.NCCL}), want, inFloat32)
	wantNear(t, trained(t, p, dscc.RunOptions{GPUs: []int{1}}), want, inFloat32)
}

// Two ranks' sums have only one order, so how they meet cannot change a bit.
func TestNeitherTransportNorGraphsChangeTheBits(t *testing.T) {
	for name, settings := range map[string]string{"ZeRO-3": zero3, "pipeline": "pipeline.stages=2", "FP8": fp8} {
		t.Run(name, func(t *testing.T) {
			p := compile(t, dscc.CUDA, 2, settings)
			want := trained(t, p, dscc.RunOptions{Backend: dscc.NCCL})
			t.Setenv("DSCC_CUDA_GRAPHS", "0")
			wantSame(t, "sharing a GPU, without graphs,", trained(t, p, dscc.RunOptions{GPUs: []int{1}}), want)
		})
	}
}

func TestAFolderThatOffloadsResumesFromASnapshot(t *testing.T) {
	p, dir := compile(t, dscc.CUDA, 2, zero3+optimizer+weights), t.TempDir()
	if err := p.Save(t.Context(), dir); err != nil {
		t.Fatal(err)
	}
	t.Setenv("DSCC_LLC", "absent")
	folder := must(dscc.Load(dir, dscc.Job{Device: dscc.AnyDevice}))
	defer folder.Close()
	err := folder.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		must(e.TrainBatch(ctx, batches(e)))
		snapshot := must(e.Snapshot(ctx))
		must(e.TrainBatch(ctx, batches(e)))
		want := must(e.Weights(ctx))
		if err := e.Restore(ctx, snapshot); err != nil {
			return err
		}
		if must(e.TrainBatch(ctx, batches(e))); !cmp.Equal(must(e.Weights(ctx)), want) {
			t.Error("the step after Restore gives other weights")
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

// On compute capability 9.0 this attention takes tensor maps, which a graph's nodes and single launches must both carry.
func TestAWideHeadTrainsWithGraphsAndWithout(t *testing.T) {
	wide := nn.GPTConfig{Batch: 1, Context: 128, Vocab: 16, Width: 64, Heads: 1, Layers: 1, Seed: 1}
	tokens, numbers := ir.NewTensor(ir.TypeOf(ir.I64, wide.Batch, wide.Context)), rand.New(rand.NewPCG(3, 4))
	for i := range tokens.Size() {
		tokens.SetInt(i, numbers.Int64N(int64(wide.Vocab)))
	}
	on := func(device dscc.Device) (h history) {
		p := must(dscc.Compile(must(nn.GPT(wide)), dscc.Job{Device: device, Loss: passes.CausalLM, Set: strings.Fields(adam + bf16 + "gradient_accumulation_steps=1")}))
		defer p.Close()
		err := p.Run(t.Context(), dscc.RunOptions{}, func(ctx context.Context, e *runtime.Engine) (err error) {
			h.First = must(e.Weights(ctx))
			for range 2 {
				result := must(e.TrainBatch(ctx, func(int) runtime.Batch { return runtime.Tensors{"input_ids": tokens} }))
				h.Losses, h.Norms = append(h.Losses, result.Loss), append(h.Norms, result.GradNorm)
			}
			h.Last, err = e.Weights(ctx)
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
		return h
	}
	got := on(dscc.CUDA)
	wantNear(t, got, on(dscc.CPU), in16Bits)
	t.Setenv("DSCC_CUDA_GRAPHS", "0")
	wantSame(t, "launching each kernel by itself", on(dscc.CUDA), got)
}
