package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/mapfile"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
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

// LoadCheckpoint goes on from one checkpoint of the same model and optimizer, whatever ranks, strategy and
// precision wrote it. The engine takes its seed too, and drops any gradients. If it is refused, nothing has changed.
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
	if err := mapfile.Guard(func() error { e.fillAll(fills); return r.Close() }); err != nil {
		return nil, e.fail(err)
	}
	if err := e.Load(ctx, nil); err != nil {
		return nil, err
	}
	p := r.Progress
	progress := Progress{Steps: p.Steps, Updates: p.Updates, Skips: p.Skips, Scaler: program.Scaler{Scale: p.LossScale, Clean: p.CleanSteps, Tolerance: p.Hysteresis}}
	if e.seed = r.Seed; p.FixedLR {
		progress.FixedLR, progress.LR = true, p.LR
	}
	return &Resumed{Path: path, Steps: p.Steps, LR: p.LR, Seed: r.Seed, Data: (*Position)(r.Data), Notes: r.Notes}, e.goOnFrom(ctx, progress)
}

// fill is what one of this rank's tensors is to become: the mean of some copies, each in pieces.
type fill struct {
	view   view
	copies [][][]byte
}

func (e *Engine) fillAll(fills []fill) {
	var buffer []byte
	for _, f := range fills {
		if value := f.value(&buffer); f.view.layout.Scaled {
			e.writeScaled(f.view, value)
		} else {
			e.store(f.view, value.Data)
		}
	}
}

func (f fill) value(buffer *[]byte) *ir.Tensor {
	value := resized(buffer, ir.Type{DType: f.view.layout.WholeType().DType, Shape: f.view.Shape})
	clear(value.Data)
	checkpoint.Merge(value, f.copies)
	return value
}

// findState checks this rank's share of the parts, and finds what it holds in them.
func (e *Engine) findState(ctx context.Context, path string, r *checkpoint.Reader) (fills []fill, err error) {
	own, stored, saved := e.persistent(), r.Tensors, map[Key]*checkpoint.Tensor{}
	if r.Revision == 0 {
		own, stored = reconcile(own, stored, e.Names(ir.Grad))
	}
	for i, t := range stored {
		saved[Key{t.Role, t.Name}] = &stored[i]
	}
	if err := checkFit(path, own, stored); err != nil {
		return nil, err
	}
	for part := e.Rank(); part < len(r.Parts); part += e.group.Size() {
		if err := cmp.Or(context.Cause(ctx), r.Verify(part)); err != nil {
			return nil, err
		}
	}
	for _, t := range own {
		if t.view.layout == nil {
			continue
		}
		f := fill{view: t.view}
		first, end := e.held(t.view)
		if source := cmp.Or(saved[Key{t.stored.Role, t.stored.Name}], saved[Key{ir.Param, t.view.layout.Default}]); source != nil {
			for _, c := range e.sourceCopies(&t.stored, source) {
				pieces, err := r.Elements(source, c, first, end)
				if err != nil {
					return nil, err
				}
				f.copies = append(f.copies, pieces)
			}
		}
		fills = append(fills, f)
	}
	return fills, nil
}

// reconcile fits a job to a checkpoint of revision 0. A buffer that the checkpoint lacks was a constant then, so it keeps the
// model's value. One that it has as a parameter is read from there. What is no longer trained loses its optimizer state.
func reconcile(own []persistent, stored []checkpoint.Tensor, trained []string) ([]persistent, []checkpoint.Tensor) {
	roles, demoted := map[string]ir.Role{}, map[string]bool{}
	for _, t := range stored {
		if t.Role == ir.Param || t.Role == ir.Buffer {
			roles[t.Name], demoted[t.Name] = t.Role, true
		}
	}
	for _, name := range trained {
		delete(demoted, name)
	}
	var needed []persistent
	for _, t := range own {
		role, saved := roles[t.stored.Name]
		if t.stored.Role == ir.Buffer && role == ir.Param {
			t.stored.Role = ir.Param
		}
		if saved || t.stored.Role != ir.Buffer {
			needed = append(needed, t)
		}
	}
	return needed, slices.DeleteFunc(slices.Clone(stored), func(t checkpoint.Tensor) bool {
		_, weight, _ := strings.Cut(t.Name, "/")
		return t.Role == ir.Optimizer && demoted[weight]
	})
}

// checkFit refuses a checkpoint of another model, or else of another optimizer, with the difference.
func checkFit(path string, own []persistent, saved []checkpoint.Tensor) error {
	var model, optimizer []string
	differ := func(t *checkpoint.Tensor, format string, args ...any) {
		difference := fmt.Sprint(Key{t.Role, t.Name}, " ", fmt.Sprintf(format, args...))
		if t.Role == ir.Optimizer {
			optimizer = append(optimizer, difference)
		} else {
			model = append(model, difference)
		}
	}
	unmatched := map[string]*checkpoint.Tensor{}
	for i, t := range saved {
		unmatched[t.Key()] = &saved[i]
	}
	for _, t := range own {
		if there := unmatched[t.stored.Key()]; there == nil && !t.stored.Optional {
			differ(&t.stored, "is not in the checkpoint")
		} else if there != nil && !there.Type.Equal(t.stored.Type) {
			differ(there, "is %v in the checkpoint and %v here", there.Type, t.stored.Type)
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
		return badinput.Errorf("%s is a checkpoint of another model: %s; resume with its model, or choose another folder", path, fewOf(model))
	case len(optimizer) > 0:
		return badinput.Errorf("%s is a checkpoint of another optimizer, or of other frozen parameters: %s; "+
			"resume with the same ones, or start a new run from its weights, with --weights", path, fewOf(optimizer))
	}
	return nil
}

// fewOf shows both ends of a long list, since like differences come together.
func fewOf(differences []string) string {
	const each = 3
	if n := len(differences); n > 2*each {
		return fmt.Sprintf("%s, %s, and %d more", strings.Join(differences[:each], ", "), strings.Join(differences[n-each:], ", "), n-2*each)
	}
	return strings.Join(differences, ", ")
}
