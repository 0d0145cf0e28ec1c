package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/plan/simulate"
	"github.com/dscc-dev/dscc/internal/program"
)

// Compiler is [driver.Load] or [driver.Compile] for one model. A search calls it from several goroutines.
type Compiler = func(driver.Job) (*driver.Program, error)

// search looks for the fastest point that fits. A sketch ranks them all, and the leaders are compiled and simulated, a few
// at a time. Each corrects the sketch for its neighbours. Nothing in it depends on timing, so a search can be repeated.
type search struct {
	space
	sketch  sketch
	compile Compiler
	job     driver.Job
	warn    func(string)
	warning sync.Once
	limit   int // for [driver.Program.Budget]
	allowed int // bytes of a rank

	trials     []*trial
	accepted   [knobs]map[int]bool // the settings with which something has compiled
	considered int
}

// trial is a point that has been compiled.
type trial struct {
	Candidate
	point
	needed  int     // of the allowed bytes
	seconds float64 // for the job's global batch
}

// guess is what is expected of a point that has not been.
type guess struct {
	point
	seconds, bytes float64
	nearest        float64 // the distance to the trial that has corrected them
}

// newSearch prepares to search the job that own was compiled for, on some ranks.
func newSearch(compile Compiler, job driver.Job, own *driver.Program, ranks int, m simulate.Model) *search {
	c, settings := own.Config(), own.Settings()
	s := &search{compile: compile, job: job, warn: job.Warn, space: space{own: c, ranks: ranks, batch: settings.GlobalBatch(), set: job.Set}, sketch: sketch{Model: m, own: c}}
	s.job.MemoryLimit, s.job.AfterPass, s.job.Warn = 0, nil, nil
	hold := func(when bool, knobs ...knob) {
		for _, k := range knobs {
			s.held[k] = s.held[k] || when
		}
	}
	// Whatever would change the result stays as it is.
	coupled, localSteps := couples(settings), c.Backend == config.SlowMomentum
	hold(coupled, microBatch)
	hold(localSteps, stageCount, tensorRanks, sequenceRanks, expertRanks, zeroStage)
	hold(c.Reproducible.On, tensorRanks, sequenceRanks, expertRanks)
	s.sameReplicas = coupled // each has statistics of its own, and its own part of a short batch

	hold(own.Job().Inference, stageCount, schedule, tensorRanks, sequenceRanks, expertRanks, recompute)
	hold(len(own.Lengths()) > 0, stageCount) // a pipeline would run every step at the full length
	for k := range knobs {
		s.accepted[k] = map[int]bool{}
	}
	return s
}

// couples reports whether the micro-batch is part of what is learned.
func couples(s program.Settings) bool { return s.Coupling != "" && !s.GlobalLoss }

// compileAt compiles a point on some ranks. It returns nil if that fails, which is usual: the model or the config rules the point out.
func (s *search) compileAt(p point, ranks int) *driver.Program {
	job, set := s.job, s.assignments(p, ranks)
	job.Ranks, job.Set = ranks, slices.Concat(job.Set, set)
	compiled, err := s.compile(job)
	if err != nil && !errors.Is(err, badinput.Err) && s.warn != nil {
		s.warning.Do(func() {
			s.warn(fmt.Sprintf("the search passes over plans that fail to compile, such as %s: %v", strings.Join(set, " "), err))
		})
	}
	if err != nil || couples(compiled.Settings()) && p[microBatch] != s.own.MicroBatch { // a micro-batch of 1 may have hidden that
		return nil
	}
	return compiled
}

// resolves reports whether the job's config holds together on some ranks, with some more assignments. That takes no compilation.
func resolves(job driver.Job, ranks int, set []string) bool {
	_, err := config.Load(job.Config, config.Options{
		Ranks: ranks, Set: slices.Concat(job.Set, set), LR: job.LR, BatchSize: job.BatchSize, TotalSteps: job.TotalSteps, OpenEnded: true,
	})
	return err == nil
}

// eachAtOnce calls do with each index, on as many cores as compilations can use without crowding the memory.
func eachAtOnce(n int, do func(int) error) error {
	var group errgroup.Group
	group.SetLimit(min(launch.Cores(), 4))
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

// probe compiles a point for one replica, or for as many as share out the experts. It is nil if the model or the config rules that out.
func (s *search) probe(p point) (*probe, error) {
	compiled := s.compileAt(p, p.replicaRanks()*p[expertRanks])
	if compiled == nil {
		return nil, nil
	}
	defer compiled.Close()
	return probeOf(compiled, s.sketch.Model)
}

// probeBase probes the plainest point that the model allows, and holds the knobs that it turns out to fix.
func (s *search) probeBase() (*probe, error) {
	const usualMicroBatch = 4
	type attempt struct {
		micro, passes int
		fixes         []knob
	}
	own := s.own.MicroBatch
	attempts := []attempt{{usualMicroBatch, 2, nil}, {own, 2, []knob{microBatch}}}
	if s.held[microBatch] {
		attempts = attempts[1:]
	} else if s.own.GlobalLoss { // a model that fixes its batch is built for the global one, and some cannot accumulate
		attempts[1].passes = s.batch / own
		attempts = append(attempts, attempt{usualMicroBatch, 1, []knob{accumulation}}, attempt{s.batch, 1, []knob{microBatch, accumulation}})
	}
	for _, a := range attempts {
		p, err := s.probe(point{stageCount: 1, tensorRanks: 1, sequenceRanks: 1, expertRanks: 1, microBatch: a.micro, accumulation: a.passes})
		if p != nil || err != nil {
			for _, k := range a.fixes {
				s.held[k] = true
			}
			return p, err
		}
	}
	return nil, nil
}

// calibrate makes the sketch, and limits the space to what the model allows.
func (s *search) calibrate() (err error) {
	if s.sketch.base, err = s.probeBase(); err != nil || s.sketch.base == nil {
		return err
	}
	own, base, turns := pointOf(s.own), s.sketch.base.point, map[knob]int{recompute: 1, microBatch: 1}
	if s.held[accumulation] { // a global batch of 1 would have no global loss
		turns[microBatch] = 2
	}
	for _, k := range []knob{stageCount, tensorRanks, sequenceRanks, expertRanks} {
		if s.most[k] = 1; own[k] > 1 {
			turns[k] = own[k]
		} else if s.ranks > 1 && (k != expertRanks || s.sketch.base.experts > 1) {
			turns[k] = divisors(s.ranks)[1]
		}
	}
	err = eachAtOnce(int(knobs), func(i int) (err error) {
		if k := knob(i); turns[k] > 0 && (!s.held[k] || k != microBatch && turns[k] == own[k]) {
			s.sketch.turned[k], err = s.probe(base.with(k, turns[k]))
		}
		return err
	})
	s.held[microBatch] = s.sketch.turned[microBatch] == nil
	for k, p := range s.sketch.turned {
		if p != nil {
			s.most[k] = map[knob]int{stageCount: p.layers, expertRanks: s.sketch.base.experts}[knob(k)]
			s.accept(p.point)
		}
	}
	return err
}

func (s *search) accept(p point) {
	for k, value := range p {
		s.accepted[k][value] = true
	}
}

// trialOf measures a compiled point.
func (s *search) trialOf(p *driver.Program, set []string) (*trial, error) {
	budget, err := p.Budget(s.limit)
	if err != nil {
		return nil, err
	}
	m := s.sketch.Model
	m.Filled = filled(p)
	estimate, err := stepTime(p, m)
	c := p.Config()
	candidate := Candidate{Strategy: layoutOf(c), Recompute: recomputes(c), PeakBytes: peakOf(p), Fits: budget.Needed <= s.allowed, Estimate: estimate, Config: c, Set: set}
	return &trial{candidate, pointOf(c), budget.Needed, float64(s.batch) / estimate.SamplesPerSecond}, err
}

// run adds trials until no other point is likely to be better, or it has compiled as many as it may.
func (s *search) run(pinned [knobs]bool) error {
	if s.sketch.base == nil {
		return nil
	}
	var guesses []guess
	for p := range s.points(pinned) {
		guesses = append(guesses, guess{p, s.sketch.seconds(p, s.ranks), s.sketch.bytes(p, s.ranks), math.Inf(1)})
	}
	s.considered = len(guesses)
	for _, t := range s.trials {
		guesses = s.learn(guesses, t)
	}
	// The time of a compilation follows the size of the graph.
	const atOnce, fewestRounds, mostRounds, launchesInAll = 2, 4, 16, 20_000
	for left := min(max(launchesInAll/int(s.sketch.base.launches+1), fewestRounds), mostRounds); left > 0; left-- {
		leaders := s.leaders(guesses, atOnce, left <= 2)
		if len(leaders) == 0 {
			break
		}
		trials := make([]*trial, len(leaders))
		err := eachAtOnce(len(leaders), func(i int) (err error) {
			if p := s.compileAt(leaders[i], s.ranks); p != nil {
				defer p.Close()
				trials[i], err = s.trialOf(p, s.assignments(leaders[i], s.ranks))
			}
			return err
		})
		if err != nil {
			return err
		}
		for i, t := range trials {
			if t == nil {
				guesses = s.blame(guesses, leaders[i])
			} else {
				t.point = leaders[i]
				s.trials, guesses = append(s.trials, t), s.learn(guesses, t)
			}
		}
	}
	return nil
}

// learn drops the guess that a trial has settled, and corrects those that it is now the nearest to.
func (s *search) learn(guesses []guess, t *trial) []guess {
	s.accept(t.point)
	slower, larger := t.seconds/s.sketch.seconds(t.point, s.ranks), float64(t.needed)/s.sketch.bytes(t.point, s.ranks)
	for i, g := range guesses {
		if d := g.distance(t.point); d <= g.nearest {
			guesses[i] = guess{g.point, slower * s.sketch.seconds(g.point, s.ranks), larger * s.sketch.bytes(g.point, s.ranks), d}
		}
	}
	return slices.DeleteFunc(guesses, func(g guess) bool { return g.point == t.point })
}

// blame drops the guesses that the compiler would probably refuse as it did p: those
// with every setting of p's mesh that has yet to compile, or if there is none, with all of it.
func (s *search) blame(guesses []guess, p point) []guess {
	mesh := []knob{stageCount, schedule, tensorRanks, sequenceRanks, expertRanks}
	suspects := slices.DeleteFunc(slices.Clone(mesh), func(k knob) bool { return s.accepted[k][p[k]] })
	if len(suspects) == 0 {
		suspects = append(mesh, zeroStage)
	}
	return slices.DeleteFunc(guesses, func(g guess) bool {
		return !slices.ContainsFunc(suspects, func(k knob) bool { return g.point[k] != p[k] })
	})
}

// leaders lists the next points to compile, each of another family. They are the fastest that may fit. If
// there are none, or the search is about to end, and nothing has fitted yet, they are the smallest.
func (s *search) leaders(guesses []guess, n int, ending bool) (leaders []point) {
	const (
		doubt     = 1.1 // by how much a guess may be wrong
		runnersUp = 6   // that are compiled in any case, for the user to compare
	)
	fastest, smallest, fitting, ofFamily := math.Inf(1), math.Inf(1), 0, map[point]float64{}
	for _, t := range s.trials {
		if smallest = min(smallest, float64(t.needed)); t.Fits {
			fastest, fitting = min(fastest, t.seconds), fitting+1
			ofFamily[t.family()] = min(t.seconds, cmp.Or(ofFamily[t.family()], t.seconds))
		}
	}
	pick := func(worthwhile func(guess) bool, cost func(guess) float64) {
		worth := slices.DeleteFunc(slices.Clone(guesses), func(g guess) bool { return !worthwhile(g) })
		slices.SortStableFunc(worth, func(a, b guess) int { return cmp.Compare(cost(a), cost(b)) })
		for _, g := range worth {
			if len(leaders) < n && !slices.ContainsFunc(leaders, func(p point) bool { return p.family() == g.family() }) &&
				resolves(s.job, s.ranks, s.assignments(g.point, s.ranks)) {
				leaders = append(leaders, g.point)
			}
		}
	}
	if fitting > 0 || !ending {
		pick(func(g guess) bool {
			return g.bytes <= doubt*float64(s.allowed) && g.seconds*sameSpeed < cmp.Or(ofFamily[g.family()], math.Inf(1)) &&
				(g.seconds < doubt*fastest || fitting <= runnersUp)
		}, func(g guess) float64 { // a point that may not fit has to promise more
			return g.seconds * (1 + 0.002*float64(g.complexity())) * max(doubt*g.bytes/float64(s.allowed), 1)
		})
	}
	if fitting == 0 {
		pick(func(g guess) bool { return g.bytes < doubt*smallest }, func(g guess) float64 { return g.bytes })
	}
	return leaders
}
