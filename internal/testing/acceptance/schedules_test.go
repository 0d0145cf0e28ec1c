package acceptance

// The interleaved and zero-bubble schedules change when passes run, and not what they compute.

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

const zeroBubble = "pipeline.schedule=zero_bubble"

func interleaved(chunks int) string {
	return fmt.Sprint("pipeline.schedule=interleaved pipeline.chunks=", chunks)
}

// tiedGPT is a GPT whose embedding is tied to its head.
func tiedGPT(t *testing.T, c nn.GPTConfig, stages, accumulation int, settings ...string) *dscc.Program {
	t.Helper()
	j := job{Job: dscc.Job{Loss: passes.CausalLM}}.inStages(stages).with(settings...).with(
		fmt.Sprint("train_micro_batch_size_per_gpu=", c.Batch), fmt.Sprint("gradient_accumulation_steps=", accumulation))
	p := must(dscc.Compile(must(nn.GPT(c)), j.Job))
	t.Cleanup(func() { p.Close() })
	return p
}

func liveMicroBatches(p *dscc.Program) (live []int) {
	for _, stage := range must(p.Plan()).Stages {
		live = append(live, stage.Slots)
	}
	return live
}

func TestAnyScheduleMatchesOneRank(t *testing.T) {
	t.Parallel()
	const steps, micro = 2, 2
	type seen struct {
		Training history
		Loss     float64
	}
	body := func(r rank) seen { return seen{r.train(steps, batchPattern), must(r.EvalBatch(r.ctx, r.batches()))} }
	for seed := range *draws / 2 {
		random := rand.New(rand.NewPCG(uint64(seed), 2))
		stages, schedule := 2+random.IntN(4), zeroBubble
		if seed%4 > 0 {
			stages = 2 + seed%2
			schedule = interleaved(2 + random.IntN(7/stages-1)) // the model has seven layers
		}
		replicas, accumulation := 1+random.IntN(2), 1+random.IntN(9)
		whole := relay.on(replicas, accumulation, micro)
		j := whole.inStages(stages).with(schedule, zero(seed%3), fmt.Sprint("dscc.recompute=", random.IntN(3) == 0))
		subtest(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			want := agreed(t, whole.on(1, replicas*accumulation, micro).compile(t), body)
			wantNear(t, fmt.Sprintf("%d replicas × %d passes with %q", replicas, accumulation, j.Set), agreed(t, j.compile(t), body), want)
		})
	}
}

// Compiling ends with the verifier's proof.
func TestNoScheduleDeadlocks(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 3))
	for range 5 * *draws {
		stages, chunks, accumulation, schedule := 2+random.IntN(6), 1+random.IntN(3), 1+random.IntN(20), zeroBubble
		if chunks > 1 {
			schedule = interleaved(chunks)
		}
		j := stack(slices.Repeat([]int{2}, stages*chunks+1)...).on(1, accumulation, 1).inStages(stages).with(schedule)
		if frozen := random.IntN(2 * stages * chunks); frozen < stages*chunks { // so that some gradients are never sent
			j.TrainOnly = []string{fmt.Sprintf("layers.%d.*", frozen)}
		}
		if _, err := j.tryCompile(); err != nil {
			t.Errorf("%d passes with %q, training %q: %v", accumulation, j.Set, j.TrainOnly, err)
		}
	}
}

func TestZeroBubbleGivesTheBitsOf1F1B(t *testing.T) {
	t.Parallel()
	small := nn.GPTConfig{Batch: 1, Context: 8, Vocab: 11, Width: 8, Heads: 2, Layers: 3}
	for name, c := range map[string]struct {
		stages   int
		settings []string
	}{
		"FP8":          {3, []string{"pipeline.partition=cost", bf16, zero(1), fp8(3)}},
		"reproducible": {2, []string{"pipeline.partition=uniform", reproducible, fp16, zero(2)}},
		"LoRA":         {2, []string{"pipeline.partition=uniform", "dscc.lora.r=2 dscc.lora.lora_dropout=0.1"}},
	} {
		subtest(t, name, func(t *testing.T) {
			p := tiedGPT(t, small, c.stages, 7, append(c.settings, zeroBubble)...)
			wantSame(t, "the micro-batches that wait for a weight pass", liveMicroBatches(p), slices.Repeat([]int{c.stages}, c.stages))
			wantSame(t, "training", train(t, p, 2, batchPattern), train(t, tiedGPT(t, small, c.stages, 7, c.settings...), 2, batchPattern))
		})
	}
}

func TestZeroBubbleHoldsNoMoreActivations(t *testing.T) {
	t.Parallel()
	c := nn.GPTConfig{Batch: 2, Context: 256, Vocab: 512, Width: 256, Heads: 4, Layers: 8}
	for _, settings := range []string{bf16, "dscc.recompute=true"} {
		peak := func(schedule string) int {
			return must(tiedGPT(t, c, 4, 8, settings, "pipeline.partition=cost", schedule).Plan()).PeakBytes
		}
		if own, usual := peak(zeroBubble), peak("pipeline.schedule=1f1b"); own > usual {
			t.Errorf("with %s zero bubble plans %d bytes, and 1F1B %d", settings, own, usual)
		}
	}
}

func TestZeroBubbleIdlesAtMostTwoFifthsAsLong(t *testing.T) {
	t.Parallel()
	c := nn.GPTConfig{Batch: 1, Context: 32, Vocab: 16, Width: 256, Heads: 4, Layers: 8}
	usual := must(tiedGPT(t, c, 4, 8, bf16, "pipeline.partition=cost").Plan()).Stages
	wantWithin(t, "1F1B's idle time over its work", usual[1].Idle, 3.0/8, 0.01)
	for i, own := range must(tiedGPT(t, c, 4, 8, bf16, "pipeline.partition=cost", zeroBubble).Plan()).Stages {
		if own.Idle > 0.4*usual[i].Idle || own.Activations > usual[0].Activations {
			t.Errorf("stage %d idles for %.3f of its work and holds %d bytes, against 1F1B's %.3f and %d", i, own.Idle, own.Activations, usual[i].Idle, usual[0].Activations)
		}
	}
}

func TestAShortModelIsInterleavedInFewerChunks(t *testing.T) {
	t.Parallel()
	for _, layers := range []int{3, 5} {
		j := stack(slices.Repeat([]int{3}, layers+1)...).on(1, 3, 2)
		got := train(t, j.inStages(2).with(interleaved(3)).compile(t), 2, batchPattern)
		wantNear(t, fmt.Sprint(layers, " layers in two stages beside one rank"), got, train(t, j.compile(t), 2, batchPattern))
	}
}

func TestInterleavingIsReproducible(t *testing.T) {
	t.Parallel()
	j := relay.with(reproducible, bf16)
	got := train(t, j.on(1, 5, 2).inStages(3).with(interleaved(2), zero(1)).compile(t), 2, batchPattern)
	wantSame(t, "three stages of two chunks beside one rank", got, train(t, j.on(1, 5, 2).compile(t), 2, batchPattern))
}

// wovenRelay computes its output "early" in its first chunk.
var wovenRelay = relay.on(2, 3, 2).inStages(2).with(zero(1), interleaved(3), "pipeline.partition=uniform")

func TestInterleavedStagesPredictEveryOutput(t *testing.T) {
	t.Parallel()
	predict := func(j job) map[string][]float64 {
		return agreed(t, j.compile(t), func(r rank) map[string][]float64 {
			outputs, all := []runtime.Output{{Name: "logits", Type: ir.TypeOf(ir.F32, j.micro, 11)}, {Name: "early", Type: ir.TypeOf(ir.F32, j.micro, 5)}}, map[string][]float64{}
			for i := range outputs {
				outputs[i].Stage = max(r.Settings().Stages-1, 0)
			}
			check(r.PredictBatch(r.ctx, r.batches(), outputs, func(_ int, rows []*ir.Tensor) error {
				for i, out := range outputs {
					all[out.Name] = append(all[out.Name], rows[i].Floats()...)
				}
				return nil
			}))
			return all
		})
	}
	wantNear(t, "interleaved beside one rank", predict(wovenRelay), predict(relay.on(1, 1, 12)))
}

func TestCheckpointsAndFoldersMoveBetweenSchedules(t *testing.T) {
	t.Parallel()
	woven, deferring, begin := wovenRelay.compile(t), cutRelay.with(zeroBubble).compile(t), func(r rank) { r.train(2, batchPattern) }
	want := resumed(t, woven, saved(t, woven, begin), 2)
	for _, move := range [][2]*dscc.Program{{woven, deferring}, {deferring, woven}} {
		dir := t.TempDir()
		check(move[1].Save(t.Context(), dir))
		folder := must(dscc.Load(dir, dscc.Job{}))
		defer folder.Close()
		wantNear(t, "a folder that resumes from the other schedule", resumed(t, folder, saved(t, move[0], begin), 2), want)
	}
}
