package plan

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/show"
)

// Fit compiles a job as it is if that fits the job's MemoryLimit, or with none, this machine. Otherwise it compiles
// the best plan that [Search] finds for that memory. The job's Warn hears of the choice.
func Fit(compile Compiler, job driver.Job) (*driver.Program, error) {
	var notices []string // held back, since only the chosen plan's are of interest
	warn, first := func(notice string) { notices = append(notices, notice) }, job
	first.MemoryLimit, first.Warn = 0, func(notice string) { warn(notice) }
	p, err := compile(first)
	if err != nil {
		return nil, err
	}
	budget, err := p.Budget(job.MemoryLimit)
	if err != nil {
		return nil, err
	}
	if !budget.Fits() {
		m, err := Cluster{}.model(p, p.Config().Ranks)
		if err != nil {
			return nil, err
		}
		s := newSearch(compile, job, p, p.Config().Ranks, m)
		s.limit, s.allowed = job.MemoryLimit, budget.Allowed
		r, err := s.rank(p, true)
		if err != nil {
			return nil, err
		} else if r.Misfit != nil {
			return nil, r.Misfit
		}
		notices, budget.Needed, first.Set = nil, s.trials[0].needed, slices.Concat(job.Set, r.Candidates[0].Set)
		if p, err = compile(first); err != nil {
			return nil, err
		}
	}
	if warn = job.Warn; warn == nil {
		warn = func(string) {}
	}
	for _, notice := range notices {
		warn(notice)
	}
	warn(fmt.Sprintf("chose %s; a rank needs %s of the %s that it may use", describe(p.Config()), show.Bytes(budget.Needed), show.Bytes(budget.Allowed)))
	return p, nil
}
