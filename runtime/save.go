package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
)

// ErrNotSaved means that a checkpoint could not be written, as on a full disk. The engine can go on, and the
// older checkpoints are as they were.
var ErrNotSaved = errors.New("no checkpoint was saved")

// DefaultKeep is the number of checkpoints that a folder keeps, unless it is told another.
const DefaultKeep = 3

// Position is where in the data the next step begins, in terms that no batch size changes.
type Position struct {
	Epoch   int // those finished
	Sample  int // those taken in this epoch
	Samples int // in the data
	Shuffle bool
	Digest  string // tells the data from other data of its size, and may be empty
}

// CheckpointOptions is what a checkpoint holds beside the engine's own state. Rank 0's count.
type CheckpointOptions struct {
	Keep  int               // how many of the newest to keep, this one included; 0 for DefaultKeep
	Spare int               // the step of one more to keep, however old it is; 0 for none
	Best  int               // likewise; the folder's link "best" then leads to it, where the file system has links
	Data  *Position         // the position in the data
	Notes map[string]string // anything else that the caller needs to go on
}

// SaveCheckpoint adds a checkpoint to a folder that all ranks can reach, and returns its path. Call it between
// two optimizer steps. Each rank writes its own part, and the checkpoint appears whole and synced, or not at all.
// It names a frozen parameter by its hash, and holds it only if its values came from memory, from another checkpoint,
// or from a file that no longer has them.
//
// Any checkpoint there that is later than the one this engine went on from, and that it did not save itself, belongs
// to a run that was given up. Those are renamed, so that [Engine.Resume] never takes one.
func (e *Engine) SaveCheckpoint(ctx context.Context, dir string, o CheckpointOptions) (string, error) {
	if _, err := e.next(program.Clear); err != nil {
		return "", err
	} else if e.passes() > 0 {
		return "", fmt.Errorf("%w: SaveCheckpoint in the middle of a step, whose gradients it would lose; call it after the update", ErrOrder)
	} else if o.Keep < 0 {
		return "", badinput.Errorf("the number of checkpoints to keep is %d; it must not be negative", o.Keep)
	}
	defer e.rest()()
	path, err := e.writeCheckpoint(ctx, dir, o)
	if err != nil && e.failure == nil {
		return "", fmt.Errorf("%w of step %d: %s", ErrNotSaved, e.progress.Steps, err.Error())
	}
	return path, err
}

func (e *Engine) writeCheckpoint(ctx context.Context, dir string, o CheckpointOptions) (string, error) {
	p := e.progress
	m := &checkpoint.Manifest{Mesh: e.program.Mesh, Seed: e.seed, Data: (*checkpoint.Position)(o.Data), Notes: o.Notes, Progress: checkpoint.Progress{
		Steps: p.Steps, Updates: p.Updates, Skips: p.Skips, LR: e.LR(), FixedLR: p.FixedLR,
		LossScale: p.Scaler.Scale, CleanSteps: p.Scaler.Clean, Hysteresis: p.Scaler.Tolerance,
	}}
	frozen, err := e.identifyFrozen(ctx)
	if err != nil {
		return "", err
	}
	own := map[string]view{}
	for _, t := range e.persistent() {
		if f := frozen[t.stored.Name]; t.stored.Role == ir.Param && f.named {
			m.Frozen = append(m.Frozen, f.Reference)
		} else {
			m.Tensors, own[t.stored.Key()] = append(m.Tensors, t.stored), t.view
		}
	}
	name, err := fromFirst(ctx, e, func() (string, error) {
		draft, err := checkpoint.Begin(dir)
		return filepath.Base(string(draft)), err
	})
	if err != nil {
		return "", err
	}
	draft := checkpoint.Draft(filepath.Join(dir, name)) // hosts may mount the folder in different places
	if e.Rank() == 0 {
		defer draft.Discard()
	}
	part, err := draft.WritePart(m, e.Rank(), func(t *checkpoint.Tensor) (ir.Source, error) { return e.unsharded(ctx, own[t.Key()]) })
	if m.Parts, err = share(ctx, e, part, err); err != nil {
		return "", err
	}
	name, err = fromFirst(ctx, e, func() (string, error) {
		if err := checkpoint.Abandon(dir, func(step int) bool { return step != p.Steps && !e.lineage.has(step) }); err != nil {
			return "", err
		}
		path, err := draft.Commit(m)
		if err == nil {
			e.lineage.saved = append(e.lineage.saved, p.Steps)
			if o.Best > 0 {
				_ = checkpoint.LinkBest(dir, o.Best) // it is kept under its own name all the same
			}
			checkpoint.Prune(path, cmp.Or(o.Keep, DefaultKeep), o.Spare, o.Best)
		}
		return filepath.Base(path), err
	})
	return filepath.Join(dir, name), err
}

// lineage is the steps whose checkpoints the engine's state descends from. Only rank 0 keeps it.
type lineage struct {
	origin int   // the step that it was last restored to
	saved  []int // the steps that it has saved since
}

func (l lineage) has(step int) bool { return step <= l.origin || slices.Contains(l.saved, step) }

// rest stops the heartbeat's clock, since a slow disk is no stuck job, and returns what starts it again.
func (e *Engine) rest() (wake func()) {
	if timer := e.monitor.timer; timer != nil && timer.Stop() {
		return e.beat
	}
	return func() {}
}
