package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/dscc-dev/dscc/internal/store/checkpoint"
)

// This file keeps the weights that did best on held-out data, and goes back to them at the end of a run that has a patience.

// stashIfBest copies the best weights to memory, if the run may end with them and no checkpoint has them.
func (r *rankTrainer) stashIfBest(ctx context.Context, step int) error {
	if r.Patience == 0 || !r.standing.isBest(step) || r.standing.Kept == step {
		return nil
	}
	r.stashed = step
	return r.engine.StashWeights(ctx)
}

// endsWithBest reports whether the run's result is the best weights and not the last, which have done worse.
func (r *rankTrainer) endsWithBest() bool {
	s := &r.standing
	return r.Patience > 0 && s.Best != nil && (s.Stale > 0 || r.guard.Exploded > s.Best.Step)
}

// outlivesDivergence reports whether a run that has diverged still has a result: its best weights, if they beat the first.
// It takes the divergence out of what ended the steps.
func (r *rankTrainer) outlivesDivergence(failure *error) bool {
	s := &r.standing
	if !r.endsWithBest() || s.Before == nil || s.Best.Loss > s.Before.Loss {
		return false
	}
	if r.notify("%v", r.guard.divergence()); errors.Is(*failure, ErrDiverged) {
		*failure, r.early = nil, true
	}
	return true
}

// conclude completes a summary, and leaves the engine with the weights to store. The last step's checkpoint has been saved.
func (r *rankTrainer) conclude(ctx context.Context, s *Summary) error {
	s.Course, s.WeightsStep = r.course.summary(r.engine), s.Steps
	if r.heldOut == nil {
		return nil
	}
	at := &r.standing
	s.HeldOut = &HeldOut{Before: at.Before, Best: at.Best, Last: r.latest, EndedEarly: r.early}
	if at.isBest(at.Kept) {
		s.HeldOut.Checkpoint = checkpoint.PathOf(r.Checkpoints.Dir, at.Kept)
	}
	if !r.endsWithBest() {
		return nil
	}
	switch err := r.restoreBest(ctx, s.HeldOut.Checkpoint); {
	case err == nil:
		s.WeightsStep = at.Best.Step
	case r.guard.Exploded > 0:
		return errors.Join(r.guard.divergence(), err)
	default:
		s.HeldOut.Checkpoint = ""
		r.notify("%v; the run ends with the last weights, not the best", err)
	}
	return nil
}

func (r *rankTrainer) restoreBest(ctx context.Context, path string) (err error) {
	switch step := r.standing.Best.Step; {
	case r.stashed == step:
		err = r.engine.UnstashWeights(ctx)
	case path == "":
		err = fmt.Errorf("step %d has no checkpoint", step)
	default:
		_, err = r.engine.LoadCheckpoint(ctx, path)
	}
	return err
}

// stored is the file or the checkpoint that has the weights which the run ended with, or "".
func (s *Summary) stored() string {
	path := s.Checkpoint
	if s.HeldOut != nil && s.WeightsStep != s.Steps {
		path = s.HeldOut.Checkpoint
	}
	return cmp.Or(path, s.Saved)
}
