package acceptance

// Checkpoints, through the engine.

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func (r rank) save(dir string) string {
	return must(r.SaveCheckpoint(r.ctx, dir, runtime.CheckpointOptions{}))
}

// saved trains, and returns a folder with the checkpoint.
func saved(t *testing.T, p *dscc.Program, training func(r rank)) string {
	t.Helper()
	dir := t.TempDir()
	run(t, p, func(r rank) {
		training(r)
		r.save(dir)
	})
	return dir
}

// resumed goes on from a checkpoint, with an engine that has been used.
func resumed(t *testing.T, p *dscc.Program, dir string, steps int) history {
	t.Helper()
	return agreed(t, p, func(r rank) history {
		batchPattern(r)
		r.SetBackwardAllReduce(false)
		batchPattern(r) // leaves gradients, for Resume to drop
		r.SetBackwardAllReduce(true)
		must(r.Resume(r.ctx, dir))
		return r.train(steps, batchPattern)
	})
}

// unbroken saves a checkpoint on its way, and returns what came after it.
func unbroken(t *testing.T, p *dscc.Program, before, after int) (dir string, rest history) {
	t.Helper()
	dir = t.TempDir()
	run(t, p, func(r rank) {
		r.train(before, batchPattern)
		r.save(dir)
		if h := r.train(after, batchPattern); r.Rank() == 0 {
			rest = h
		}
	})
	return dir, rest
}

func TestP13ACheckpointSuitsANewWorldSize(t *testing.T) {
	t.Parallel()
	warming := awkward.with("scheduler.type=WarmupLR scheduler.params.warmup_num_steps=4 scheduler.params.warmup_min_lr=0.001")
	first := warming.on(4, 3, 1).with(zero(3)).compile(t)
	dir, want := unbroken(t, first, 2, 5)
	wantSame(t, "the same job", resumed(t, first, dir, 5), want)
	wantNear(t, "stage 1 on three ranks", resumed(t, warming.on(3, 2, 2).with(zero(1)).compile(t), dir, 5), want)
	wantNear(t, "one rank", resumed(t, warming.on(1, 1, 12).compile(t), dir, 5), want)
}

// wide has a weight that is large enough for ranks to share out the writing, and buffers that differ between them.
var wide = job{Job: dscc.Job{Loss: passes.MSE}, define: func(b *nn.Builder, batch int) {
	b.Output("y", b.BatchNorm("norm", b.Linear("wide", b.Input("x", ir.F32, batch, 257), 199)))
}}.on(3, 1, 4)

func TestEachRankWritesItsOwnPart(t *testing.T) {
	t.Parallel()
	p, dir, own := wide.compile(t), t.TempDir(), make([]*runtime.Snapshot, 3)
	run(t, p, func(r rank) {
		r.train(2, batchPattern)
		own[r.Rank()] = must(r.Snapshot(r.ctx))
		must(r.SaveCheckpoint(r.ctx, dir, runtime.CheckpointOptions{Notes: map[string]string{"best": "0.5"}}))
	})
	const state = 3 * 257 * 199 * 4 // the weight and its moments
	for _, part := range must(checkpoint.Open(must(checkpoint.List(dir))[0])).Parts {
		wantWithin(t, "a part's share", float64(part.Bytes)/state, 1.0/3, 0.02)
	}
	mean := runtime.Key{Role: ir.Buffer, Name: "norm.running_mean"}
	wantSame(t, "whether ranks have the same statistics", own[0].State[mean].Equal(own[1].State[mean]), false)
	run(t, p, func(r rank) {
		wantSame(t, "the notes", must(r.Resume(r.ctx, dir)).Notes["best"], "0.5")
		wantSame(t, "a rank's own state", must(r.Snapshot(r.ctx)), own[r.Rank()])
	})
	run(t, wide.on(2, 1, 4).with(zero(2)).compile(t), func(r rank) {
		must(r.Resume(r.ctx, dir))
		wantSame(t, "the state on fewer ranks", must(r.Snapshot(r.ctx)), own[0])
	})
}

func TestCheckpointsKeepEachNodeOfSlowMo(t *testing.T) {
	t.Parallel()
	slow := bowl.with("dscc.slowmo_momentum=0.5 dscc.slowmo_frequency=4 dscc.localsgd_frequency=3")
	p, single := slow.on(4, 1, 1).with("dscc.nprocs_per_node=2").compile(t), slow.with("dscc.nprocs_per_node=1").compile(t)
	dir, before, want := t.TempDir(), make([]dscc.Weights, 4), make([]history, 4)
	run(t, p, func(r rank) {
		before[r.Rank()] = r.train(5, batchPattern).Weights // the nodes have drifted since the slow step
		r.save(dir)
		want[r.Rank()] = r.train(4, batchPattern)
	})
	run(t, p, func(r rank) {
		must(r.Resume(r.ctx, dir))
		wantSame(t, "the same job", r.train(4, batchPattern), want[r.Rank()])
	})
	merged := saved(t, single, func(r rank) {
		must(r.Resume(r.ctx, dir))
		wantNear(t, "the weights of one node", must(r.Weights(r.ctx)), before[0])
	})
	run(t, p, func(r rank) {
		must(r.Resume(r.ctx, merged))
		state := must(r.OptimizerState(r.ctx, "w"))
		wantSame(t, "the slow weights after one node", state["slow_weight"].Floats(), r.probeWeights())
		wantSame(t, "their momentum", state["slow_momentum"].Floats(), make([]float64, bowlSize))
	})
}

func TestCheckpointsKeepTheLossScaleAndRate(t *testing.T) {
	t.Parallel()
	dynamic, unscaled := twoByTwo.with(zero(1), fp16), twoByTwo.with(zero(1), bf16).compile(t)
	restored := func(p *dscc.Program, dir string) runtime.Progress {
		return agreed(t, p, func(r rank) runtime.Progress {
			must(r.Resume(r.ctx, dir))
			return r.Progress()
		})
	}
	for _, hysteresis := range []string{"fp16.hysteresis=0", "fp16.hysteresis=1", "fp16.hysteresis=2"} {
		p, dir := dynamic.with(hysteresis).compile(t), t.TempDir()
		want := agreed(t, p, func(r rank) runtime.Progress {
			check(r.SetLR(0.5))
			for r.Progress().Scaler.Scale > 64 {
				r.passAndStep(gradient(1e9, 0))
			}
			r.save(dir)
			return r.Progress()
		})
		wantSame(t, hysteresis, restored(p, dir), want)
		wantSame(t, "the scale in bf16", restored(unscaled, dir).Scaler.Scale, 1)
	}
	wantSame(t, "the scale after bf16", restored(dynamic.compile(t), saved(t, unscaled, func(rank) {})).Scaler.Scale, 256)
}

func TestARefusalLeavesTheEngineAsItWas(t *testing.T) {
	t.Parallel()
	foreign := saved(t, twoByTwo.with(zero(1)).compile(t), func(rank) {})
	noMoments := saved(t, regression.with(zero(1), sgd).compile(t), func(rank) {})
	p := regression.with(zero(1)).compile(t)
	damaged, file := saved(t, p, func(rank) {}), filepath.Join(t.TempDir(), "file")
	check(os.Truncate(filepath.Join(damaged, "step-00000000", "part-00001.safetensors"), 9)) // only rank 1 checks it
	check(os.WriteFile(file, nil, 0o666))
	run(t, p, func(r rank) {
		deepSpeedPattern(r)
		before := must(r.Snapshot(r.ctx))
		wantError(t, errorOf(r.Resume(r.ctx, foreign)), dscc.ErrBadInput, "another model", `"w" is only in the checkpoint`, `"first.weight" is not in`)
		wantError(t, errorOf(r.Resume(r.ctx, noMoments)), dscc.ErrBadInput, "another optimizer", "exp_avg/first.weight")
		wantError(t, errorOf(r.Resume(r.ctx, damaged)), runtime.ErrDamaged, "part-00001.safetensors has 9 bytes", "no checkpoint in")
		wantError(t, errorOf(r.SaveCheckpoint(r.ctx, file, runtime.CheckpointOptions{})), runtime.ErrNotSaved, "step 1", file)
		wantError(t, errorOf(r.SaveWeights(r.ctx, filepath.Join(file, "weights"), nil)), dscc.ErrBadInput, file)
		wantSame(t, "an empty folder", must(r.Resume(r.ctx, t.TempDir())), nil)
		wantSame(t, "the state after the refusals", must(r.Snapshot(r.ctx)), before)
		r.pass(r.batch(1, 0))
		wantError(t, errorOf(r.SaveCheckpoint(r.ctx, foreign, runtime.CheckpointOptions{})), runtime.ErrOrder, "middle of a step")
	})
}

func TestRanksThatShareNoFolderAreTold(t *testing.T) {
	t.Parallel()
	run(t, regression.with(zero(1)).compile(t), func(r rank) {
		own := t.TempDir()
		wantError(t, errorOf(r.SaveCheckpoint(r.ctx, own, runtime.CheckpointOptions{})), runtime.ErrNotSaved, "all hosts share")
		wantSame(t, "the files left behind", len(must(os.ReadDir(own))), 0)
	})
}

func TestSaveWeightsWritesTheFileThatWeightsWould(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "weights")
	run(t, awkward.with(zero(3)).compile(t), func(r rank) {
		var want bytes.Buffer
		check(safetensors.Write(&want, r.train(1, batchPattern).Weights))
		for _, path := range []string{"", path} {
			wantSame(t, "the hash", must(r.SaveWeights(r.ctx, path, nil)), fmt.Sprintf("%x", sha256.Sum256(want.Bytes())))
		}
		wantSame(t, "the file", must(os.ReadFile(path)), want.Bytes())
		if _, err := os.Stat("/dev/full"); !errors.Is(err, os.ErrNotExist) {
			wantSame(t, "whether every rank hears of a full disk", errorOf(r.SaveWeights(r.ctx, "/dev/full", nil)) != nil, true)
			batchPattern(r)
		}
	})
}
