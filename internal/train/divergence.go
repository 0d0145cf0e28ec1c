package train

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/runtime"
)

// This file tells a run that has diverged from one that has met hard data. A step's loss cannot: it depends on the batch,
// and it comes before the update. So the weights are scored on a few fixed batches, the probe, and a step's loss
// only prompts a check. Every rank sees the same numbers, and so takes the same branches. docs/checkpoints.md states the rule.

// ErrDiverged means that training ended with weights far worse than it had had. They are not saved.
var ErrDiverged = errors.New("training diverged")

const (
	probeSamples = 16 // the probe has at least this many samples,
	probeBatches = 3  // in at least this many batches, so that their median ignores a bad one

	// These are rises in the probe's loss, in units of [health.scale].
	goodRise      = 0.25 // over the best so far; weights within it are good
	recoveredRise = 0.5  // over the best so far
	highRise      = 10   // over the start
	explodedRise  = 100  // over the start

	// These are multiples of an earlier loss, since the first one says little about a model that has learnt much.
	goodRatio      = 1.25 // of the lowest that is stored
	collapsedRatio = 4    // of the best so far

	settlingSteps = 10  // in which an optimizer may overshoot by highRise
	recoverySteps = 100 // that exploded weights get to come back
	firstCheck    = 32  // weights are checked at this step and each doubling of it, to learn how good they have been
	longestPause  = 64  // steps between two checks that losses prompt
)

// health is what a run knows of its weights. A checkpoint carries it on.
type health struct {
	Start    float64 `json:"start"`              // the probe's loss under the first weights
	Best     float64 `json:"best"`               // and the lowest since
	Stored   float64 `json:"stored"`             // the lowest under the first weights or a checkpoint's
	Exploded int     `json:"exploded,omitempty"` // the step at which the weights exploded, until they recover
	Good     int     `json:"good,omitempty"`     // the step of the newest checkpoint with good weights
}

// scale is the size of an ordinary loss. It is at least 1, since a loss near zero may grow many times over and be none the worse.
func (h *health) scale() float64 { return max(math.Abs(h.Start), -h.Best, 1) }

func (h *health) isHigh(loss float64) bool { return !(loss <= h.Start+highRise*h.scale()) }

// isSound reports whether a loss is near the best, or well below the first.
func (h *health) isSound(loss float64) bool {
	return loss <= h.Best+recoveredRise*h.scale() || loss < h.Start-goodRise*h.scale()
}

// guard is one rank's watch for divergence. With no batches, it finds nothing.
type guard struct {
	health
	batches []int   // of the probe
	loss    float64 // the probe's, at the last check; +Inf if it was not finite
	updates int     // that the weights had had by then
	high    bool    // they were then too bad to save

	// Evaluation uses running statistics, which may lag far behind sound weights. A model with
	// any is not failed unless its training loss agrees.
	lagging   bool
	trainLoss float64 // of the last step that had one

	pause, resumeAt int // a loss prompts no check before this step
}

// hasRisen reports whether the weights are plainly worse than they have been.
func (g *guard) hasRisen() bool { return g.batches != nil && g.loss > g.Best+goodRise*g.scale() }

// good reports whether the weights may take the place of any that were stored before them.
func (g *guard) good() bool {
	return g.batches == nil || !g.hasRisen() && g.loss <= g.Stored+(goodRatio-1)*math.Abs(g.Stored)
}

// judged is the loss that can fail a run.
func (g *guard) judged() float64 {
	if g.lagging && !math.IsInf(g.loss, 1) {
		return min(g.loss, g.trainLoss)
	}
	return g.loss
}

// startGuard chooses the probe's batches, evenly over an epoch, and scores the first weights. earlier is a checkpoint's, or nil.
func (r *rankTrainer) startGuard(ctx context.Context, earlier *health) error {
	if r.AllowDivergence {
		return nil
	}
	g, size := &r.guard, r.settings.GlobalBatch()
	n := min(max(probeBatches, (probeSamples+size-1)/size)|1, r.perEpoch)
	var losses []float64
	for i := range n {
		batch := (2*i + 1) * r.perEpoch / (2 * n)
		loss, err := r.score(ctx, batch)
		if err != nil {
			return err
		} else if !math.IsInf(loss, 1) {
			g.batches, losses = append(g.batches, batch), append(losses, loss)
		}
	}
	if g.batches == nil {
		return nil
	}
	g.loss, g.updates, g.lagging, g.trainLoss = median(losses), r.engine.Progress().Updates, r.lagging, math.Inf(1)
	if g.health = (health{Start: g.loss, Best: g.loss, Stored: g.loss, Good: r.saved}); earlier != nil {
		g.health = *earlier
	}
	return nil
}

// score is the weights' loss on one batch of the data, or +Inf if that has no finite value.
func (r *rankTrainer) score(ctx context.Context, batch int) (float64, error) {
	defer r.Profile.Omit(r.engine.Rank())()
	if err := r.prefetch.agree(ctx, r.engine, r.read(batch)); err != nil {
		return 0, err
	}
	tallies, err := r.engine.EvalTallies(ctx, r.prefetch.batches)
	var sum, count float64
	for _, t := range tallies {
		sum, count = sum+t.Sum, count+t.Count
	}
	if loss := sum / count; driver.IsFinite(loss) {
		return loss, nil
	}
	return math.Inf(1), r.locate(err, batch+1)
}

func median(xs []float64) float64 { return slices.Sorted(slices.Values(xs))[(len(xs)-1)/2] }

// watch follows a step. It checks the weights if that is due, and ends a run that has had its time to recover.
func (r *rankTrainer) watch(ctx context.Context, s runtime.StepResult) error {
	g := &r.guard
	if g.batches == nil || s.Skipped && !s.Overflow { // a step with no labels has no loss
		return nil
	}
	if !math.IsNaN(s.Loss) {
		if g.trainLoss = s.Loss; g.lagging && s.Step == 1 && !s.Skipped {
			g.Start = min(g.Start, s.Loss)
		}
	}
	prompted := g.isHigh(s.Loss) && s.Step >= g.resumeAt
	if prompted && g.updates != r.engine.Progress().Updates {
		g.pause = min(2*g.pause+1, longestPause)
		g.resumeAt = s.Step + g.pause
	}
	overdue := g.Exploded > 0 && s.Step == g.Exploded+recoverySteps
	if doubling := s.Step >= firstCheck && s.Step&(s.Step-1) == 0; !prompted && !doubling && !overdue {
		return nil
	}
	if err := r.checkWeights(ctx); err != nil {
		return err
	} else if g.high && s.Step >= g.Exploded+recoverySteps {
		return shared{ErrDiverged}
	}
	return nil
}

// checkWeights scores the weights on the probe, unless no update has changed them since it last did.
func (r *rankTrainer) checkWeights(ctx context.Context) error {
	g, p := &r.guard, r.engine.Progress()
	if g.batches == nil || g.updates == p.Updates {
		return nil
	}
	losses := make([]float64, len(g.batches))
	for i, batch := range g.batches {
		var err error
		if losses[i], err = r.score(ctx, batch); err != nil {
			return err
		}
	}
	g.loss, g.updates = median(losses), p.Updates
	loss := g.judged()
	exploded := loss > g.Start+explodedRise*g.scale()
	if !exploded && g.Exploded == 0 && g.isHigh(loss) && p.Steps >= settlingSteps {
		// Sorted data makes a model forget what it saw first, but not what it has just seen.
		latest, err := r.score(ctx, r.next-1)
		if err != nil {
			return err
		}
		exploded = g.isHigh(latest)
	}
	switch {
	case exploded && g.Exploded == 0:
		g.Exploded = p.Steps
	case g.isSound(loss):
		g.Exploded = 0
	}
	g.Best, g.high = min(g.Best, g.loss), g.Exploded > 0 && g.isHigh(loss)
	return nil
}

// checkCollapse fails a finished run that has lost all that it knew, as when its ReLUs have died. Such a loss stays
// bounded, so it never explodes. A model's own loss is spared: an adversary's or a policy's may rise as training succeeds.
func (r *rankTrainer) checkCollapse(ctx context.Context) error {
	g, steps := &r.guard, r.engine.Progress().Steps
	collapsed := func(loss float64) bool { return !g.isSound(loss) && loss > collapsedRatio*g.Best }
	if g.batches == nil || !r.attachedLoss || g.Exploded > 0 || steps < firstCheck || !collapsed(g.judged()) {
		return nil
	}
	latest, err := r.score(ctx, r.next-1)
	if err == nil && collapsed(latest) {
		g.Exploded = steps
	}
	return err
}

// divergence describes weights that exploded and have not recovered.
func (g *guard) divergence() error {
	now := "is not finite"
	if !math.IsInf(g.loss, 1) {
		now = fmt.Sprintf("is %.3g", g.loss)
	}
	return fmt.Errorf("%w by step %d: the loss on a sample of the data was %.3g at best, and now %s", ErrDiverged, g.Exploded, min(g.Best, g.Start), now)
}
