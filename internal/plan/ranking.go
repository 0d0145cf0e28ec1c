package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
)

// Candidate is one way to train a job. All of a job's have its ranks, global batch, precision and optimizer.
type Candidate struct {
	Strategy  string        `json:"strategy"` // the mesh and the sharding, in words
	Recompute bool          `json:"recompute"`
	PeakBytes int           `json:"peak_bytes"`
	Fits      bool          `json:"fits"`
	Estimate  StepTime      `json:"estimate"`
	Config    config.Config `json:"config"`
	Set       []string      `json:"set"` // what turns the job into this one, after its own Set
}

// Ranking is what a search has found.
type Ranking struct {
	Candidates  []Candidate `json:"candidates"` // those that were compiled. The ones that fit come first, and the first of all is the best
	Considered  int         `json:"considered"`
	Assumed     Cluster     `json:"assumed"`
	MemoryLimit int         `json:"memory_limit"` // the job's, or the one that was assumed

	Overridden []string `json:"-"` // the keys of the job's Set that the best one changes, since nothing fits with them
	Misfit     error    `json:"-"` // if the best one does not fit, says what would
}

// sameSpeed is the ratio within which estimates cannot tell two steps apart.
const sameSpeed = 1.02

// Search ranks the meshes, pipeline schedules, ZeRO stages, micro-batches and recomputation of a job by the estimated time of
// a step. It changes nothing that would change the result, and no key of the job's Set unless nothing else fits its MemoryLimit.
// With no limit, it assumes this machine's memory for ranks that share it, and for any others a round figure.
func Search(compile Compiler, job driver.Job, c Cluster) (*Ranking, error) {
	own, ranks, err := compileOwn(compile, job)
	if err != nil {
		return nil, err
	}
	defer own.Close()
	m, err := c.model(own, ranks)
	if err != nil {
		return nil, err
	}
	s := newSearch(compile, job, own, ranks, m)
	s.limit = job.MemoryLimit
	budget, err := own.Budget(s.limit)
	switch {
	case s.limit > 0:
		s.allowed = s.limit
	case err == nil && m.Joint: // own may have been compiled for fewer ranks than will share the machine
		s.allowed = budget.Allowed * own.Config().Ranks / ranks
	default:
		s.limit = usualMemory(own)
		s.allowed = s.limit
	}
	if settings := own.Settings(); couples(settings) {
		own.Warn(fmt.Sprintf("every candidate keeps the micro-batch of %d, since another would train differently: %s; dscc.global_loss would lift that",
			settings.MicroBatch, settings.Coupling))
	}
	return s.rank(own, job.MemoryLimit > 0)
}

// compileOwn compiles the job as it is. If its batch is too small to share out among all its ranks, it takes fewer.
func compileOwn(compile Compiler, job driver.Job) (own *driver.Program, ranks int, err error) {
	job.MemoryLimit, job.AfterPass = 0, nil
	if own, err = compile(job); err == nil {
		return own, own.Config().Ranks, nil
	}
	if ranks = job.Ranks; !errors.Is(err, badinput.Err) || ranks > 1<<16 || resolves(job, ranks, nil) {
		return nil, 0, err
	}
	for _, job.Ranks = range slices.Backward(divisors(ranks)) {
		if resolves(job, job.Ranks, nil) {
			own, err = compile(job)
			break
		}
	}
	return own, ranks, err
}

func usualMemory(p *driver.Program) int {
	if p.Target().SM == "sm_89" {
		return 24e9
	} else if p.Target().IsGPU() {
		return 80e9
	}
	return 32e9
}

// Suggest is [Search] for a caller that wants only the candidates.
func Suggest(compile Compiler, job driver.Job, c Cluster) ([]Candidate, error) {
	r, err := Search(compile, job, c)
	if err != nil {
		return nil, err
	}
	return r.Candidates, nil
}

// rank runs the search, and orders its trials. The job's assignments give way only to a firm limit.
func (s *search) rank(own *driver.Program, firmLimit bool) (*Ranking, error) {
	if own.Config().Ranks == s.ranks {
		t, err := s.trialOf(own, nil)
		if err != nil {
			return nil, err
		}
		s.trials = append(s.trials, t)
	}
	var pinned, none [knobs]bool
	for k, keys := range knobKeys {
		pinned[k] = slices.ContainsFunc(keys, s.assigns)
	}
	err := s.calibrate()
	if err == nil {
		err = s.run(pinned)
	}
	if err == nil && firmLimit && pinned != none && !slices.ContainsFunc(s.trials, func(t *trial) bool { return t.Fits }) {
		err = s.run(none)
	}
	if err != nil {
		return nil, err
	} else if len(s.trials) == 0 {
		return nil, badinput.Errorf("no mesh of %d ranks can share out this model and a batch of %d; use fewer ranks, or a multiple of them as the batch", s.ranks, s.batch)
	}
	s.sortTrials()
	r, best := &Ranking{Considered: max(s.considered, len(s.trials)), Assumed: clusterOf(s.sketch.Model), MemoryLimit: s.allowed}, s.trials[0]
	for _, t := range s.trials {
		r.Candidates = append(r.Candidates, t.Candidate)
	}
	for k, own := range pointOf(s.own) {
		if pinned[k] && best.point[k] != own {
			r.Overridden = append(r.Overridden, knobKeys[k][slices.IndexFunc(knobKeys[k], s.assigns)])
		}
	}
	if !best.Fits {
		r.Misfit = s.misfit(best)
	}
	return r, nil
}

// sortTrials puts first, among those as fast as the fastest, the simplest.
func (s *search) sortTrials() {
	fastest := 0.0
	for _, t := range s.trials {
		if t.Fits {
			fastest = min(t.seconds, cmp.Or(fastest, t.seconds))
		}
	}
	cost := func(t *trial) []float64 {
		if !t.Fits {
			return []float64{1, float64(t.needed)}
		}
		return []float64{0, max(t.seconds, fastest*sameSpeed), float64(t.complexity()), t.seconds}
	}
	slices.SortStableFunc(s.trials, func(a, b *trial) int { return slices.Compare(cost(a), cost(b)) })
}

// misfit is the error for a job whose smallest plan is too large.
func (s *search) misfit(least *trial) error {
	remedy := "allow that much"
	sharded := least.point
	if sharded[stageCount] == 1 {
		sharded[zeroStage] = 3
	}
	for ranks := 2 * s.ranks; s.sketch.base != nil && ranks <= 64*s.ranks; ranks *= 2 {
		if float64(least.needed)*s.sketch.bytes(sharded, ranks)/s.sketch.bytes(least.point, s.ranks) <= float64(s.allowed) {
			remedy += fmt.Sprintf(", use about %d ranks", ranks)
			break
		}
	}
	return badinput.Errorf("the job does not fit: a rank may use %s, and the smallest plan needs %s (%s); %s, shorten the samples, "+
		"or train an adapter on a 4-bit base, with %v", show.Bytes(s.allowed), show.Bytes(least.needed), describe(least.Config), remedy,
		option.Set.Taking("dscc.lora.r=16")+" and "+option.Set.Taking("dscc.frozen_dtype=nf4"))
}

func describe(c config.Config) string {
	recomputation := "no recomputation"
	if recomputes(c) {
		recomputation = "recomputation"
	}
	layout := layoutOf(c)
	if layout == "DDP" {
		layout = "no sharding"
	}
	return fmt.Sprintf("a micro-batch of %d for a batch of %d, %s and %s", c.MicroBatch, c.GlobalBatch(), recomputation, layout)
}

// layoutOf names c's mesh and sharding.
func layoutOf(c config.Config) (words string) {
	p := pointOf(c)
	if p[schedule] > 0 {
		words = fmt.Sprintf("%d %s stages, ", p[stageCount], schedules[p[schedule]])
	} else if p[stageCount] > 1 {
		words = fmt.Sprintf("%d stages, ", p[stageCount])
	}
	for i, k := range []knob{expertRanks, sequenceRanks, tensorRanks} {
		if p[k] > 1 {
			words += fmt.Sprintf("%d %s ranks, ", p[k], []string{"expert", "sequence", "tensor"}[i])
		}
	}
	return words + strategyOf(c)
}
