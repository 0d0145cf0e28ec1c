package train

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/runtime"
)

// Checkpoints says where and when training saves all of its state. Its zero value saves none.
type Checkpoints struct {
	Dir   string // a folder that every host can reach; a checkpoint goes there after the last step, even if Stop made it the last
	Every int    // and after every so many steps
	Keep  int    // how many of the newest to keep; 0 for [runtime.DefaultKeep]

	// Resume goes on from the newest sound checkpoint, if there is one, with its seed and its position in the data.
	// Without Resume, a folder that holds checkpoints is refused.
	Resume bool
	// AllowChange is the ways in which the job may differ from that checkpoint's. Its strategy, ranks and length may always differ.
	AllowChange []Change
}

// claim checks the options and locks the folder, so that two runs cannot mix their checkpoints.
func (c Checkpoints) claim() (release func(), err error) {
	switch {
	case c.Every < 0 || c.Keep < 0:
		return nil, badinput.Errorf("%v is %d and %v is %d; neither may be negative", option.CheckpointEvery, c.Every, option.CheckpointKeep, c.Keep)
	case slices.ContainsFunc(c.AllowChange, func(kind Change) bool { return !slices.Contains(Changes(), kind) }):
		return nil, badinput.Errorf("%v is %q; choose among %q", option.AllowChange, c.AllowChange, Changes())
	case len(c.AllowChange) > 0 && !c.Resume:
		return nil, badinput.Errorf("%v is for a run that goes on from a checkpoint; add %v, or leave it out", option.AllowChange, option.Resume)
	case c.Dir == "" && (c.Every > 0 || c.Keep > 0 || c.Resume):
		return nil, badinput.Errorf("%v, %v and %v need a folder; name it with %v",
			option.Resume, option.CheckpointEvery, option.CheckpointKeep, option.CheckpointDir.Taking("DIR"))
	case c.Dir == "" || launch.Rank() != 0:
		return func() {}, nil
	}
	if release, err = checkpoint.Claim(c.Dir); err != nil {
		return nil, err
	}
	paths, err := checkpoint.List(c.Dir)
	if err == nil && len(paths) > 0 && !c.Resume {
		err = badinput.Errorf("%s is there from an earlier run; add %v to go on from it, or choose another %v", paths[0], option.Resume, option.CheckpointDir)
	}
	if err != nil {
		release()
		return nil, err
	}
	return release, nil
}

// checkShared checks before step 1 that all hosts share the folder. Hosts may each have
// a folder of the same name, so the others look for a draft that rank 0 has just begun.
func (r *rankTrainer) checkShared(ctx context.Context) error {
	dir := r.Checkpoints.Dir
	if dir == "" || !launch.Several() {
		return nil
	}
	if r.leads() {
		draft, err := checkpoint.Begin(dir)
		if err != nil {
			return err
		}
		defer draft.Discard()
	}
	if err := r.engine.Barrier(ctx); err != nil {
		return err
	}
	hidden, err := r.engine.Any(ctx, !checkpoint.HasDraft(dir))
	if err == nil && hidden {
		return badinput.Errorf("some ranks cannot see what rank 0 writes to %s; choose a %v on a file system that all hosts share", dir, option.CheckpointDir)
	}
	return err
}

// saveCheckpoint saves the step that has just ended, unless that has been done or the weights have exploded.
// The newest checkpoint with good weights is kept, however many follow it, and so is the best. The caller has checked the weights.
func (r *rankTrainer) saveCheckpoint(ctx context.Context) error {
	step := r.engine.Progress().Steps
	if r.Checkpoints.Dir == "" || step == r.saved || r.guard.high {
		return nil
	}
	record, health, held := r.record, r.guard.health, r.standing
	if r.guard.good() {
		health.Good, health.Stored = step, min(health.Stored, r.guard.loss)
	}
	if r.guard.batches != nil {
		record.Health = &health
	}
	if held.isBest(step) {
		held.Kept = step
	}
	notes := map[string]string{}
	for key, value := range map[string]any{recordKey: record, standingKey: held} {
		if text, err := json.Marshal(value); err != nil {
			return err
		} else if string(text) != "{}" {
			notes[key] = string(text)
		}
	}
	maps.Copy(notes, r.saver.Metadata)
	path, err := r.engine.SaveCheckpoint(ctx, r.Checkpoints.Dir,
		runtime.CheckpointOptions{Keep: r.Checkpoints.Keep, Spare: health.Good, Best: held.Kept, Data: new(r.position()), Notes: notes})
	if err == nil {
		r.saved, r.checkpoint, r.guard.health, r.standing = step, path, health, held
	} else if errors.Is(err, runtime.ErrNotSaved) && r.checkpoint != "" {
		err = fmt.Errorf("%w; the newest is still %s", err, r.checkpoint)
	}
	return err
}

// saveIfDue goes on without one checkpoint that cannot be written, since the disk may have room for the next. Two in a row end the run.
func (r *rankTrainer) saveIfDue(ctx context.Context, step int) error {
	if c := &r.Checkpoints; c.Dir == "" || (c.Every == 0 || step%c.Every != 0) && !r.standing.isBest(step) {
		return nil
	}
	if err := r.checkWeights(ctx); err != nil {
		return err
	} else if r.guard.high {
		r.notify("step %d gets no checkpoint: the loss has exploded, and the run fails unless it recovers", step)
		return nil
	}
	err := r.saveCheckpoint(ctx)
	failedBefore := r.unsaved
	switch r.unsaved = errors.Is(err, runtime.ErrNotSaved); {
	case !r.unsaved:
		return err
	case failedBefore:
		return shared{err}
	}
	r.notify("%v; training goes on, and stops if the next one fails too", err)
	return nil
}
