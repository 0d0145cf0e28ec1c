package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
)

// Candidate is one way to train a job. All of a job's have its ranks, global batch, precision and optimizer.
type Candidate struct {
	Strategy  string        `json:"strategy"`
	Recompute bool          `json:"recompute"`
	PeakBytes int           `json:"peak_bytes"`
	Fits      bool          `json:"fits"`
	Estimate  StepTime      `json:"estimate"`
	Config    config.Config `json:"config"`
	Set       []string      `json:"set"` // what turns the job into this one, after its own Set

	coupling string // see [program.Settings]
}

// sameSpeed is the ratio within which estimates cannot tell two steps apart.
const sameSpeed = 1.02

// Suggest compares the job's own strategy with DDP, each ZeRO stage and pipelines, with and without recomputation.
// Each gets the largest micro-batch, up to the job's, that fits the job's MemoryLimit, but a model whose samples interact,
// as in batch norm, keeps the job's. The candidates that fit come first, and the first of all is the best.
// Several goroutines call compile, which is [driver.Load] or [driver.Compile] for one model.
func Suggest(compile func(driver.Job) (*driver.Program, error), job driver.Job, c Cluster) ([]Candidate, error) {
	s := search{compile: compile, job: job, cluster: c, limit: job.MemoryLimit}
	s.job.MemoryLimit, s.job.AfterPass = 0, nil
	own, _, err := s.try(nil)
	if err != nil {
		return nil, err
	}
	s.job.Warn = nil
	if s.coupled = own.coupling != ""; s.coupled && job.Warn != nil {
		job.Warn(fmt.Sprintf("every candidate keeps the micro-batch of %d, since another would train differently: %s", own.Config.MicroBatch, own.coupling))
	}
	strategies := strategiesFor(own.Config)
	found := make([]*Candidate, len(strategies))
	var searches errgroup.Group
	searches.SetLimit(min(launch.Cores(), 4))
	for i, strategy := range strategies {
		searches.Go(func() (err error) {
			found[i], err = s.fit(strategy, own.Config)
			return err
		})
	}
	if err := searches.Wait(); err != nil {
		return nil, err
	}
	return rank(append([]*Candidate{own}, found...)), nil
}

// strategy is some config keys, and the number of copies of the model that they leave.
type strategy struct {
	set      []string
	replicas int
}

// strategiesFor lists the simplest first.
func strategiesFor(own config.Config) (all []strategy) {
	for _, recompute := range []bool{false, true} {
		add := func(zero, stages int) {
			all = append(all, strategy{replicas: own.Ranks / stages, set: []string{
				"dscc.ddp_backend=null", "dscc.tpu=null", "dscc.sharding_strategy=null", "dscc.wrap=null", "activation_checkpointing=null", "pipeline=null",
				fmt.Sprint("zero_optimization.stage=", zero), fmt.Sprint("pipeline.stages=", stages), fmt.Sprint("dscc.recompute=", recompute),
			}})
		}
		add(0, 1)
		for zero := 1; zero <= 3 && own.Ranks > 1; zero++ {
			add(zero, 1)
		}
		for stages := 2; stages <= 8; stages++ {
			if own.Ranks%stages == 0 {
				add(min(own.Ranks/stages-1, 1), stages)
			}
		}
	}
	return all
}

type search struct {
	compile func(driver.Job) (*driver.Program, error)
	job     driver.Job
	cluster Cluster
	limit   int
	coupled bool // samples interact, so the micro-batch is part of what is learned
}

// fit shrinks the micro-batch until a strategy fits. It returns nil if the model or the config rules the strategy out.
func (s *search) fit(st strategy, own config.Config) (last *Candidate, err error) {
	share := own.Replicas() * own.Accumulation * own.MicroBatch / st.replicas
	for micro := min(own.MicroBatch, share); micro >= 1; micro /= 2 {
		for share%micro != 0 {
			micro--
		}
		if s.coupled && micro != own.MicroBatch {
			break
		}
		next, stateBytes, err := s.try(slices.Concat(st.set, batchKeys(share, st.replicas, micro)))
		switch {
		case errors.Is(err, badinput.Err):
			return last, nil
		case err != nil || next.Fits || stateBytes > s.limit:
			return next, err
		}
		last = next
	}
	return last, nil
}

func (s *search) try(set []string) (c *Candidate, stateBytes int, err error) {
	job := s.job
	job.Set = slices.Concat(job.Set, set)
	p, err := s.compile(job)
	if err != nil {
		return nil, 0, err
	}
	defer p.Close()
	plan, err := Of(p)
	if err != nil {
		return nil, 0, err
	}
	cluster, err := assume(p, s.cluster)
	if err != nil {
		return nil, 0, err
	}
	c = &Candidate{
		Strategy: strategyOf(plan.Config), Recompute: recomputes(plan.Config),
		PeakBytes: plan.PeakBytes, Fits: s.limit == 0 || plan.PeakBytes <= s.limit, Config: plan.Config, Set: set, coupling: p.Settings().Coupling,
	}
	if stages := plan.Config.Pipeline.Stages; stages > 1 {
		c.Strategy = fmt.Sprintf("%d stages, %s", stages, c.Strategy)
	}
	c.Estimate, err = stepTime(p, cluster.model(1))
	return c, plan.StateBytes, err
}

// rank puts first, among those as fast as the fastest, the largest micro-batch and then the simplest strategy.
// The estimate takes no account of how much better large matmuls run.
func rank(found []*Candidate) (ranked []Candidate) {
	fastest := 0.0
	for _, c := range found {
		same := func(other Candidate) bool { return other.Strategy == c.Strategy && other.PeakBytes == c.PeakBytes }
		if c != nil && !slices.ContainsFunc(ranked, same) {
			if ranked = append(ranked, *c); c.Fits && (fastest == 0 || c.Estimate.Seconds < fastest) {
				fastest = c.Estimate.Seconds
			}
		}
	}
	cost := func(c Candidate) []float64 {
		if !c.Fits {
			return []float64{1, float64(c.PeakBytes)}
		}
		return []float64{0, max(c.Estimate.Seconds, fastest*sameSpeed), -float64(c.Config.MicroBatch)}
	}
	slices.SortStableFunc(ranked, func(a, b Candidate) int { return slices.CompareFunc(cost(a), cost(b), cmp.Compare) })
	return ranked
}
