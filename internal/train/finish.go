package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/runtime"
)

// This file ends a run. Whatever ended it, sound weights are stored, and only a run that went well replaces earlier ones.

// stalledSteps is how many steps with a gradient that is not finite may end a run, where no loss scale explains them.
const stalledSteps = 10

// finish takes what ended the steps: nil, or an error. Every rank calls it.
func (r *rankTrainer) finish(ctx context.Context, failure error) error {
	if failure != nil && !isShared(failure) {
		return failure
	}
	if !errors.Is(failure, driver.ErrInputChanged) {
		if err := r.checkWeights(ctx); isShared(err) {
			failure = errors.Join(failure, err)
		} else if err != nil {
			return err
		}
	}
	p := r.engine.Progress()
	stopped := failure == nil && p.Steps < r.last
	if failure == nil && !stopped {
		if failure = r.checkCollapse(ctx); failure != nil && !isShared(failure) {
			return failure
		}
	}
	if r.guard.Exploded > 0 && !r.outlivesDivergence(&failure) {
		return r.abandon(ctx, failure, stopped || errors.Is(failure, driver.ErrInputChanged))
	}
	if failure == nil && (p.Updates == 0 || r.overflows >= stalledSteps && !r.settings.LossScale.Dynamic && !r.AllowDivergence) {
		failure = runtime.NoProgress(p.Skips)
	}
	if !errors.Is(failure, runtime.ErrNotSaved) {
		if err := r.saveCheckpoint(ctx); errors.Is(err, runtime.ErrNotSaved) {
			failure = errors.Join(failure, err)
		} else if err != nil {
			return err
		}
	}
	if p.Updates == 0 {
		return failure
	}
	r.noteRise()
	s := Summary{Steps: p.Steps, Skipped: p.Steps - p.Updates, Stopped: stopped}
	if r.saved == p.Steps {
		s.Checkpoint = r.checkpoint
	}
	if err := r.conclude(ctx, &s); err != nil {
		return errors.Join(failure, err)
	}
	lost, err := r.engine.LostParameters(ctx)
	switch {
	case lost != nil && r.saver.NeedsFrozen():
		err = r.rescue(ctx, &s, err)
	case lost != nil || err == nil:
		err = r.store(ctx, &s, failure)
	}
	if err != nil {
		failure = errors.Join(failure, err)
	}
	if !r.DiscardWeights {
		if s.Weights, err = r.collectWeights(ctx, lost); err != nil {
			return errors.Join(failure, err)
		}
	}
	if where := whereStored(s); failure != nil && where != "" {
		failure = fmt.Errorf("%w\ntraining ended after step %d, and %s", failure, s.Steps, where)
	}
	return r.report(&s, failure)
}

func isShared(err error) bool {
	_, is := errors.AsType[shared](err)
	return is
}

// report leaves the outcome for Train to return. A rank that returned an error would cancel those that are still finishing.
func (r *rankTrainer) report(s *Summary, failure error) error {
	if r.engine.Rank() == launch.Rank() {
		r.summary, r.failure = s, failure
	}
	return nil
}

func whereStored(s Summary) string {
	switch {
	case s.Saved != "" && s.Checkpoint != "":
		return "its weights are in " + s.Saved + " and in the checkpoint " + s.Checkpoint
	case s.Saved != "":
		return "its weights are in " + s.Saved
	case s.Checkpoint != "":
		return "its checkpoint is " + s.Checkpoint
	}
	return ""
}

// store writes the weights to Save if it may. Otherwise, unless a checkpoint has them, they go beside it or to Fallback.
func (r *rankTrainer) store(ctx context.Context, s *Summary, failure error) (err error) {
	paths := []string{r.Fallback}
	if r.Save != "" {
		var spared bool
		if spared, err = r.engine.Any(ctx, r.leads() && !r.mayReplace(s.Stopped, failure)); err != nil {
			return err
		} else if spared {
			paths = []string{r.Save, r.Fallback}
		} else if s.SHA256, err = r.saver.Save(ctx, r.engine, r.Save); err == nil {
			s.Saved = r.Save
			return nil
		}
	}
	for _, path := range paths {
		if path != "" && s.Checkpoint == "" && s.Saved == "" {
			var own error
			s.Saved, s.SHA256, own = r.saver.SaveNew(ctx, r.engine, path)
			err = errors.Join(err, own)
		}
	}
	if err == nil && s.Saved == "" && r.hashes {
		s.SHA256, err = r.saver.Save(ctx, r.engine, "")
	}
	return err
}

// rescue is store for a run that has lost some frozen parameters, for the reason given. The other weights go beside
// Save and never to it, since they are not the whole model. It is no error if a checkpoint is all that was asked for.
func (r *rankTrainer) rescue(ctx context.Context, s *Summary, reason error) (err error) {
	if r.Save == "" && r.DiscardWeights && !r.hashes && (s.Checkpoint != "" || r.Fallback == "") {
		r.notify("%v", reason)
		return nil
	}
	for _, path := range []string{r.Save, r.Fallback} {
		if extension := filepath.Ext(path); path != "" && s.Saved == "" {
			var own error
			s.Saved, s.SHA256, own = r.saver.SaveNew(ctx, r.engine, strings.TrimSuffix(path, extension)+".partial"+extension)
			err = errors.Join(err, own)
		}
	}
	return cmp.Or(err, reason)
}

// mayReplace decides, on rank 0, whether the weights go to Save. What is there may be the result of a run that went further.
func (r *rankTrainer) mayReplace(stopped bool, failure error) bool {
	switch {
	case failure != nil:
		return !r.saver.HoldsData(r.Save)
	case stopped && !r.Checkpoints.Resume: // a resumed run made that file, or has already kept it
		return r.backUpSave() == nil
	case !r.guard.good(): // too little to call it divergence, but that file may be better
		return r.backUpSave() == nil
	}
	return true
}

// noteRise says that the last weights are worse than earlier ones, if that is plain or those are at hand.
func (r *rankTrainer) noteRise() {
	g, better := &r.guard, ""
	if g.Good > 0 {
		better = fmt.Sprintf("; the last good checkpoint is that of step %d", g.Good)
	}
	if r.leads() && !g.good() && (g.hasRisen() || better != "" || r.saver.HoldsData(r.Save)) {
		r.notify("the loss on a sample of the data has risen from %.3g to %.3g%s", g.Best, g.loss, better)
	}
}

// backUpSave keeps a copy of the weights at Save, if there are any.
func (r *rankTrainer) backUpSave() error {
	name, err := r.saver.Backup(r.Save)
	if name != "" {
		r.notify("the earlier %s is kept as %s", r.Save, name)
	}
	return err
}

// abandon ends a run that has diverged. The checkpoints since the last good one are renamed as abandoned, unless it was cut short and may yet recover.
func (r *rankTrainer) abandon(ctx context.Context, failure error, cutShort bool) error {
	kept := "no weights were saved"
	if dir := r.Checkpoints.Dir; dir != "" {
		var err error
		if cutShort {
			err = r.saveCheckpoint(ctx)
		} else if r.leads() {
			err = checkpoint.Abandon(dir, func(step int) bool { return step > r.guard.Good })
		}
		if err = errors.Join(err, r.engine.Barrier(ctx)); err != nil {
			return errors.Join(r.guard.divergence(), err)
		}
		if paths, _ := checkpoint.List(dir); len(paths) > 0 && checkpoint.StepOf(paths[0]) == r.guard.Good {
			kept += ", and the last good checkpoint is " + paths[0] + fmt.Sprintf(" (%v %v schedule goes on from it at another rate)", option.Resume, option.AllowChange)
		}
	}
	if !cutShort {
		failure = nil // steps that were skipped follow from it
	}
	return r.report(nil, errors.Join(failure, fmt.Errorf("%w; %s; lower the learning rate or clip the gradients, or keep such weights with %v",
		r.guard.divergence(), kept, option.AllowDivergence)))
}

// collectWeights has every rank help to gather the weights but for some lost ones, and one in each process keep them.
func (r *rankTrainer) collectWeights(ctx context.Context, lost []string) (driver.Weights, error) {
	weights := driver.Weights{}
	for _, role := range []ir.Role{ir.Param, ir.Buffer} {
		for _, name := range r.engine.Names(role) {
			if role == ir.Param && slices.Contains(lost, name) {
				continue
			}
			weight, err := r.engine.Saved(ctx, role, name)
			if err != nil {
				return nil, err
			}
			if r.engine.Rank() == launch.Rank() {
				weights[name] = weight
			}
		}
	}
	return weights, nil
}
