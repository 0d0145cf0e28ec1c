package train

import (
	"cmp"
	"context"
	"path/filepath"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/store/checkpoint"
)

// This file evaluates a run on held-out data, and ranks the results. Every rank sees the same numbers, and so takes the same branches.

const (
	oftenPerRun  = 10 // evaluations, under [Options.EvalOften]
	stepsPerEval = 4  // and the fewest steps between two, for each batch that they take
)

// heldOut is the data that a training run is evaluated on.
type heldOut struct {
	*sweep
	digest string // if a checkpoint needs it
}

// newHeldOut returns nil if there is no such data.
func newHeldOut(p *driver.Program, o *Options) (*heldOut, error) {
	switch dir := o.Checkpoints.Dir; {
	case o.EvalEvery < 0:
		return nil, badinput.Errorf("%v is %d; it must not be negative", option.EvalEvery, o.EvalEvery)
	case o.Patience < 0:
		return nil, badinput.Errorf("%v is %d; it must not be negative", option.Patience, o.Patience)
	case o.EvalData == nil && o.EvalEvery > 0:
		return nil, badinput.Errorf("%v needs data to evaluate on; give it with %v", option.EvalEvery, option.EvalData.Taking("FILE"))
	case o.EvalData == nil && o.Patience > 0:
		return nil, badinput.Errorf("%v needs data to evaluate on; give it with %v", option.Patience, option.EvalData.Taking("FILE"))
	case o.EvalData == nil:
		return nil, nil
	case dir != "" && o.Save != "" && absolute(o.Save) == absolute(checkpoint.BestIn(dir)):
		return nil, badinput.Errorf("%s will be the link to the best checkpoint; choose another name for %v", o.Save, option.Save)
	}
	v, err := newEvaluator(p, o.EvalData)
	if err != nil {
		return nil, err
	}
	h := &heldOut{sweep: v}
	if o.Checkpoints.Dir != "" {
		h.digest = digestOf(o.EvalData)
	}
	return h, nil
}

func absolute(path string) string {
	whole, _ := filepath.Abs(path)
	return cmp.Or(whole, path)
}

// standingKey is the note of a checkpoint that holds a standing, as JSON.
const standingKey = "dscc.held_out"

// standing is how a run has done on held-out data. A checkpoint carries it on.
type standing struct {
	Data   string `json:"data,omitempty"`   // the digest of that data
	Before *Score `json:"before,omitempty"` // nil if it was not finite
	Best   *Score `json:"best,omitempty"`   // nil until trained weights have had a finite score
	Stale  int    `json:"stale,omitempty"`  // evaluations since the best
	Kept   int    `json:"kept,omitempty"`   // the step of the best checkpoint: Best's, unless that could not be written
}

func (s *standing) isBest(step int) bool { return s.Best != nil && s.Best.Step == step }

func (s *Score) isFinite() bool { return driver.IsFinite(s.Loss) && driver.IsFinite(s.Perplexity) }

// evalInterval is the number of steps between two evaluations.
func (r *rankTrainer) evalInterval() int {
	if r.EvalEvery > 0 || !r.EvalOften {
		return cmp.Or(r.EvalEvery, r.perEpoch)
	}
	batches := 1 + (r.heldOut.samples-1)/r.settings.GlobalBatch()
	return min(r.perEpoch, max(1+(r.last-1)/oftenPerRun, stepsPerEval*batches))
}

// startHeldOut scores the weights that the run starts from, unless their checkpoint knows how it has done.
func (r *rankTrainer) startHeldOut(ctx context.Context) error {
	if r.heldOut == nil {
		return nil
	}
	if r.standing.Best != nil && r.standing.Data == r.heldOut.digest {
		r.stopIfImpatient()
		return nil
	} else if r.standing.Best != nil {
		r.notify("%s is not the checkpoint's held-out data, so the search for the best weights starts again", r.heldOut.source.Name())
	}
	defer r.Profile.Omit(r.engine.Rank())()
	score, err := r.evaluate(ctx)
	if err != nil {
		return err
	}
	if r.standing = (standing{Data: r.heldOut.digest, Kept: r.standing.Kept}); score.isFinite() {
		if r.standing.Before = score; score.Step > 0 {
			r.standing.Best, r.standing.Kept = score, r.saved
		}
	}
	if evaluations := 1 + (r.last-score.Step-1)/r.evalInterval(); r.Patience > 0 && evaluations <= r.Patience+1 {
		r.notify("%v %d cannot end this run early, as it is evaluated only every %d steps; lower %v", option.Patience, r.Patience, r.evalInterval(), option.EvalEvery)
	}
	return r.announce(score)
}

// evaluateIfDue scores the weights that a step left, and ranks them. It returns nil if that is not due.
func (r *rankTrainer) evaluateIfDue(ctx context.Context, step int) (*Score, error) {
	if r.heldOut == nil || step%r.evalInterval() != 0 && step != r.last {
		return nil, nil
	}
	score, err := r.evaluate(ctx)
	if err != nil {
		return nil, err
	}
	r.latest = score
	if s := &r.standing; score.isFinite() && (s.Best == nil || score.Loss < s.Best.Loss) {
		s.Best, s.Stale = score, 0
	} else {
		s.Stale++
	}
	r.stopIfImpatient()
	return score, nil
}

func (r *rankTrainer) evaluate(ctx context.Context) (*Score, error) {
	result, err := r.heldOut.evaluate(ctx, r.engine)
	if err != nil {
		return nil, err
	}
	if !driver.IsFinite(result.Loss) {
		r.notify("%v", notFiniteInData(r.heldOut.locate(result, r.engine)))
	}
	return &Score{r.engine.Progress().Steps, result.Evaluation}, nil
}

func (r *rankTrainer) announce(score *Score) error {
	if score == nil || !r.leads() || r.OnEval == nil {
		return nil
	}
	return r.OnEval(*score)
}

// stopIfImpatient makes the step that has just ended the last, if the run has gone too long with no gain.
func (r *rankTrainer) stopIfImpatient() {
	if step := r.engine.Progress().Steps; r.Patience > 0 && r.standing.Stale >= r.Patience && step < r.last {
		r.last, r.early = step, true
	}
}
