package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/internal/store/migrate"
	"github.com/dscc-dev/dscc/internal/weights"
	"github.com/dscc-dev/dscc/ir"
)

// ErrDamaged means that a checkpoint is not as it was written.
var ErrDamaged = checkpoint.ErrDamaged

// Resumed describes the checkpoint that an engine goes on from.
type Resumed struct {
	Path    string
	Steps   int     // optimizer steps, from the start of training
	LR      float64 // of the next update, by the schedule of the job that saved it
	Seed    uint64
	Data    *Position         // as in [CheckpointOptions]
	Notes   map[string]string // likewise
	Damaged []error           // what was wrong with each newer one
}

// Resume goes on from the newest sound checkpoint in a folder, or returns nil if it has no checkpoints.
// Newer ones that are damaged are renamed. It is an error if all are damaged.
func (e *Engine) Resume(ctx context.Context, dir string) (*Resumed, error) {
	names, err := fromFirst(ctx, e, func() ([]string, error) {
		paths, err := checkpoint.List(dir)
		for i, path := range paths {
			paths[i] = filepath.Base(path)
		}
		return paths, err
	})
	if err != nil || len(names) == 0 {
		return nil, err
	}
	var damaged []error
	for _, name := range names {
		resumed, err := e.LoadCheckpoint(ctx, filepath.Join(dir, name))
		if errors.Is(err, checkpoint.ErrDamaged) {
			damaged = append(damaged, err)
			continue
		} else if err != nil {
			return nil, err
		}
		for i := range damaged {
			if aside, err := fromFirst(ctx, e, func() (string, error) { return checkpoint.SetAside(filepath.Join(dir, names[i])) }); err == nil {
				damaged[i] = fmt.Errorf("%w; it is now %s", damaged[i], aside)
			}
		}
		resumed.Damaged = damaged
		return resumed, e.failure
	}
	return nil, badinput.Errorf("%w\nno checkpoint in %s can be used; copy one again, or choose another folder to start anew", errors.Join(damaged...), dir)
}

// LoadCheckpoint goes on from one checkpoint of the same model and optimizer, whatever mesh, strategy and
// precision wrote it. A frozen parameter that it names comes from the engine, the model or the recorded file, whichever has that hash.
// It takes the seed too, and drops any gradients. If the checkpoint is refused, nothing has changed.
// Later checkpoints stay until this engine saves one beside them; see [Engine.SaveCheckpoint].
func (e *Engine) LoadCheckpoint(ctx context.Context, path string) (*Resumed, error) {
	if _, err := e.next(program.Clear); err != nil {
		return nil, err
	}
	defer e.rest()()
	var fills []fill
	r, err := checkpoint.Open(path)
	if err == nil {
		defer r.Close()
		fills, err = e.findState(ctx, path, r)
	}
	if _, err := share(ctx, e, true, err); err != nil {
		return nil, err
	}
	bases, err := e.findFrozen(ctx, path, r.Frozen)
	if err != nil {
		return nil, err
	}
	for _, t := range e.catalogue {
		err = cmp.Or(err, checkExact(t.Tensor, bases[t.key()]))
	}
	for _, f := range fills {
		err = cmp.Or(err, checkExact(f.tensor.Tensor, f.shard))
	}
	if _, err := share(ctx, e, true, err); err != nil {
		return nil, err
	}
	for _, t := range e.catalogue {
		if base := bases[t.key()]; base != nil {
			if err := e.loadTensor(ctx, t, base, Sources{}); err != nil {
				return nil, e.fail(err)
			}
		}
	}
	for _, f := range fills {
		if err := e.setShard(ctx, f.tensor, f.shard, nil, true); err != nil {
			return nil, e.fail(err)
		}
	}
	if err := e.finishLoad(ctx); err != nil {
		return nil, err
	}
	p := r.Progress
	progress := Progress{Steps: p.Steps, Updates: p.Updates, Skips: p.Skips, Scaler: program.Scaler{Scale: p.LossScale, Clean: p.CleanSteps, Tolerance: p.Hysteresis}}
	if e.seed = r.Seed; p.FixedLR {
		progress.FixedLR, progress.LR = true, p.LR
	}
	return &Resumed{Path: path, Steps: p.Steps, LR: p.LR, Seed: r.Seed, Data: (*Position)(r.Data), Notes: r.Notes}, e.goOnFrom(ctx, progress)
}

// fill is what this rank's shard of a tensor is to become. The shard is nil if the tensor is another stage's.
type fill struct {
	tensor namedTensor
	shard  ir.Source
}

// findState checks this rank's share of the parts, and finds what it holds in them.
func (e *Engine) findState(ctx context.Context, path string, r *checkpoint.Reader) (fills []fill, err error) {
	own, stored, saved := e.persistent(), r.Tensors, map[Key]*checkpoint.Tensor{}
	if r.Early {
		own, stored = e.fitEarly(own, stored)
	}
	for i, t := range stored {
		saved[Key{t.Role, t.Name}] = &stored[i]
	}
	if err := checkFit(path, own, stored, r.Frozen); err != nil {
		return nil, err
	}
	for part := e.Rank(); part < len(r.Parts); part += e.group.Size() {
		if err := cmp.Or(context.Cause(ctx), r.Verify(part)); err != nil {
			return nil, err
		}
	}
	for _, t := range own {
		source := saved[Key{t.stored.Role, t.stored.Name}]
		if t.tensor.Tensor == nil || source == nil && !t.stored.Optional { // the latter is frozen, and keeps its values
			continue
		}
		f := fill{tensor: t.tensor}
		if t.view.layout != nil {
			f.shard = weights.Join(ir.Type{DType: t.stored.DType, Shape: t.view.Shape}, nil)
			if source = cmp.Or(source, saved[Key{ir.Param, t.view.layout.Default}]); source != nil {
				if copies := e.sourceCopies(&t.stored, source); copies != nil {
					if f.shard, err = r.Mean(source, copies, t.view.Shape, e.slices(t.view)); err != nil {
						return nil, err
					}
				}
			}
		}
		fills = append(fills, f)
	}
	return fills, nil
}

// fitEarly applies [migrate.Early] to the job's tensors and a checkpoint's.
func (e *Engine) fitEarly(own []persistent, stored []checkpoint.Tensor) (needed []persistent, _ []checkpoint.Tensor) {
	early := migrate.Early{Saved: map[string]ir.Role{}, Trained: map[string]bool{}}
	for _, t := range stored {
		if t.Role == ir.Param || t.Role == ir.Buffer {
			early.Saved[t.Name] = t.Role
		}
	}
	for _, name := range e.Names(ir.Grad) {
		early.Trained[name] = true
	}
	for _, t := range own {
		var ok bool
		if t.stored.Role, ok = early.Find(t.stored.Role, t.stored.Name); ok {
			needed = append(needed, t)
		}
	}
	return needed, slices.DeleteFunc(slices.Clone(stored), func(t checkpoint.Tensor) bool { return t.Role == ir.Optimizer && early.Obsolete(t.Of) })
}

// checkFit refuses a checkpoint of another model, or else of another optimizer, with the difference.
func checkFit(path string, own []persistent, saved []checkpoint.Tensor, frozen []weights.Reference) error {
	model, optimizer := differences{}, differences{}
	differ := func(t *checkpoint.Tensor, format string, args ...any) {
		if t.Role == ir.Optimizer {
			optimizer.add(t, format, args...)
		} else {
			model.add(t, format, args...)
		}
	}
	saved, named := slices.Clip(saved), map[string]bool{}
	for _, f := range frozen {
		t := checkpoint.Tensor{Role: ir.Param, Name: f.Name, Type: ir.Type{DType: ir.F32, Shape: f.Shape}}
		saved, named[t.Key()] = append(saved, t), true
	}
	unmatched := map[string]*checkpoint.Tensor{}
	for i, t := range saved {
		unmatched[t.Key()] = &saved[i]
	}
	for _, t := range own {
		switch there := unmatched[t.stored.Key()]; {
		case there == nil && !t.stored.Optional:
			differ(&t.stored, "is not in the checkpoint")
		case there != nil && !there.Type.Equal(t.stored.Type):
			differ(there, "is %v in the checkpoint and %v here", there.Type, t.stored.Type)
		case named[t.stored.Key()] && !t.tensor.Frozen:
			optimizer.add(there, "is frozen in the checkpoint")
		}
		delete(unmatched, t.stored.Key())
	}
	for _, t := range saved {
		if unmatched[t.Key()] != nil && !t.Optional {
			differ(&t, "is only in the checkpoint")
		}
	}
	switch {
	case len(model) > 0:
		return badinput.Errorf("%s is a checkpoint of another model: %s; resume with its model, or choose another folder", path, model)
	case len(optimizer) > 0:
		return badinput.Errorf("%s is a checkpoint of another optimizer, or of other frozen parameters: %s; "+
			"resume with the same ones, or start a new run from its weights, with %v", path, optimizer, option.Weights)
	}
	return nil
}

// differences describes tensors that differ, by the format of their description, so that a message shows some of each kind.
type differences map[string][]string

func (d differences) add(t *checkpoint.Tensor, format string, args ...any) {
	d[format] = append(d[format], fmt.Sprint(Key{t.Role, t.Name}, " ", fmt.Sprintf(format, args...)))
}

func (d differences) String() string {
	var lists []string
	for _, format := range slices.Sorted(maps.Keys(d)) {
		lists = append(lists, show.List(d[format]))
	}
	return strings.Join(lists, ", ")
}
