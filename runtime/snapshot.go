package runtime

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Snapshot is the state of training between two optimizer steps, in memory: masters, buffers and optimizer
// state, all whole, and the progress. It suits any mesh, sharding and precision.
// [Engine.SaveCheckpoint] is the way to store that state.
type Snapshot struct {
	State    State
	Progress Progress

	// Histories has a row of FP8's amaxes for each rank, or is nil. A job that they do not fit starts its own.
	Histories *ir.Tensor
}

// Snapshot returns a copy of the engine's state. Gradients are no part of it.
func (e *Engine) Snapshot(ctx context.Context) (*Snapshot, error) {
	histories, err := e.gatherHistories(ctx)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{State: State{}, Progress: e.progress, Histories: histories}
	for _, t := range e.catalogue {
		if persists(t.Role) {
			if s.State[Key{t.Role, t.Name}], err = e.Saved(ctx, t.Role, t.Name); err != nil {
				return nil, err
			}
		}
	}
	return s, nil
}

// Restore continues from a snapshot of the same model and optimizer, and drops any gradients.
func (e *Engine) Restore(ctx context.Context, s *Snapshot) error {
	if _, err := e.next(program.Clear); err != nil {
		return err
	}
	if p := s.Progress; min(p.Updates, p.Skips, p.Steps-p.Updates, p.Scaler.Clean) < 0 || !(p.LR >= 0 && p.Scaler.Scale > 0) {
		return badinput.Errorf("the snapshot's progress is impossible: %+v", p)
	}
	if err := e.checkState(s.State, persists); err != nil {
		return fmt.Errorf("the snapshot is of another model or optimizer: %w", err)
	}
	if err := e.Load(ctx, s.State); err != nil {
		return err
	}
	e.restoreHistories(s.Histories)
	return e.goOnFrom(ctx, s.Progress)
}

// goOnFrom sets the progress to go with state that has just been loaded, and drops any gradients.
func (e *Engine) goOnFrom(ctx context.Context, p Progress) error {
	e.progress, e.lineage = p, lineage{origin: p.Steps}
	// A scale that was never dynamic is the config's to say, and so is one that no longer is.
	if scaling := e.program.Settings.LossScale; !scaling.Dynamic || p.Scaler.Tolerance == 0 {
		e.progress.Scaler = scaling.Start()
	}
	e.restart()
	return e.call(ctx, program.Clear)
}
