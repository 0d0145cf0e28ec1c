package driver

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/internal/safetensors"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

// frozenProgram is two layers on two ZeRO-3 ranks, of which the first has a frozen weight.
func frozenProgram(t *testing.T, stored ir.DType, set ...string) *Program {
	t.Helper()
	m, err := nn.Build(1, func(b *nn.Builder) {
		b.Output("y", b.Linear("head", b.Linear("base", b.Input("x", ir.F32, 2, 3), 5, nn.Frozen(stored)), 3))
	})
	check(t, err)
	p, err := Compile(m, Job{Ranks: 2, Loss: passes.MSE, Set: append(set, "zero_optimization.stage=3", "zero_optimization.stage3_param_persistence_threshold=0")})
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

// stepAndCheckpoint returns the weights after a step, and whether a checkpoint then names the frozen one.
func stepAndCheckpoint(t *testing.T, p *Program, before func(context.Context, *runtime.Engine) error) (trained Weights, named bool) {
	t.Helper()
	dir := t.TempDir()
	check(t, p.Run(t.Context(), RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		err := errors.Join(before(ctx, e), stepTiny(ctx, e))
		_, saved := e.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{})
		w, read := e.Weights(ctx)
		if e.Rank() == 0 {
			trained = w
		}
		return errors.Join(err, saved, read)
	}))
	r, err := checkpoint.Open(filepath.Join(dir, "step-00000001"))
	check(t, err)
	return trained, len(r.Frozen) > 0
}

func TestACheckpointHoldsTheFrozenValuesThatOnlyMemoryHas(t *testing.T) {
	p := frozenProgram(t, ir.F32, "bf16.enabled=true")
	first := weightsOf(p)["base.weight"]
	restore := func(ctx context.Context, e *runtime.Engine) error {
		snapshot, err := e.Snapshot(ctx)
		if err != nil {
			return err
		}
		return e.Restore(ctx, snapshot)
	}
	for run, before := range []func(context.Context, *runtime.Engine) error{doNothing, restore} {
		if got, named := stepAndCheckpoint(t, p, before); !named || !got["base.weight"].Equal(first) {
			t.Errorf("run %d: the seed's values must be given back unrounded, and named (%v)", run, named)
		}
	}

	own := ir.TensorOf(first.Type, 1.001, 2.001, 3.001)
	load := func(ctx context.Context, e *runtime.Engine) error {
		return e.Load(ctx, runtime.State{{Role: ir.Param, Name: "base.weight"}: own})
	}
	for run, before := range []func(context.Context, *runtime.Engine) error{load, doNothing} { // the second starts from what the first left
		if got, named := stepAndCheckpoint(t, p, before); named || !got["base.weight"].Equal(own) {
			t.Errorf("run %d: values from Engine.Load must be given back unrounded, and not merely named (%v)", run, named)
		}
	}
	w := weightsOf(p)
	w["base.weight"] = first
	check(t, p.SetWeights(w))
	if _, named := stepAndCheckpoint(t, p, doNothing); named {
		t.Error("values from SetWeights were merely named")
	}
}

func TestADeclaredStorageTypeTrainsAsItsRoundedValuesDo(t *testing.T) {
	narrow, wide := frozenProgram(t, ir.BF16), frozenProgram(t, ir.F32)
	if got := narrow.layout.Tensor(ir.Param, "base.weight").Type; !got.Equal(ir.TypeOf(ir.BF16, 8)) {
		t.Errorf("a rank stores %v of the frozen weight", got)
	}
	check(t, wide.SetWeights(weightsOf(narrow)))
	got, _ := stepAndCheckpoint(t, narrow, doNothing)
	want, _ := stepAndCheckpoint(t, wide, doNothing)
	for name := range want {
		if !got[name].Equal(want[name]) {
			t.Errorf("%s is %v, want %v", name, got[name].Floats(), want[name].Floats())
		}
	}
}

func TestTrainingIsNotLostWhenTheFrozenParametersFileChanges(t *testing.T) {
	p, dir := frozenProgram(t, ir.F32, "bf16.enabled=true"), t.TempDir()
	base, save := filepath.Join(dir, "base"), filepath.Join(dir, "save")
	check(t, errors.Join(weightsOf(p).Save(base), p.LoadWeights(base)))
	check(t, p.Run(t.Context(), RunOptions{}, func(ctx context.Context, e *runtime.Engine) error {
		if e.Rank() == 0 {
			if err := os.Truncate(base, 0); err != nil {
				return err
			}
		}
		if err := stepTiny(ctx, e); err != nil {
			return err
		}
		if _, err := e.SaveWeights(ctx, save, nil); !errors.Is(err, ErrInputChanged) {
			t.Errorf("SaveWeights gave %v", err)
		}
		if path, _, err := e.SaveNewWeights(ctx, save, nil); path != save || !errors.Is(err, ErrInputChanged) {
			t.Errorf("SaveNewWeights gave %q and %v", path, err)
		}
		_, err := e.SaveCheckpoint(ctx, dir, runtime.CheckpointOptions{})
		return err
	}))
	file, err := safetensors.Open(save)
	check(t, err)
	defer file.Close()
	if file.Tensors["base.weight"] != nil || !file.Tensors["head.weight"].Equal(weightsOf(p)["head.weight"]) {
		t.Error("the file must have the trained weights, and no rounded copy of the frozen one")
	}
	if err := p.Run(t.Context(), RunOptions{}, doNothing); !errors.Is(err, ErrInputChanged) {
		t.Errorf("the next run gave %v", err)
	}
}
