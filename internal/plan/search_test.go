package plan

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/ir/nn"
	"github.com/dscc-dev/dscc/passes"
)

var compiled sync.Map // the tests' searches try many of the same plans

// residual compiles two residual blocks, at whatever micro-batch the job asks for.
func residual(job driver.Job) (*driver.Program, error) {
	once, _ := compiled.LoadOrStore(fmt.Sprint(job.Ranks, job.Config, job.Set), sync.OnceValues(func() (*driver.Program, error) {
		c, err := config.Load(job.Config, config.Options{Ranks: job.Ranks, Set: job.Set})
		if err != nil {
			return nil, err
		}
		m, err := nn.Build(0, func(b *nn.Builder) {
			x := b.Input("x", ir.F32, c.MicroBatch, 64, 32)
			for i := range 2 {
				x = b.Add(x, b.Linear(fmt.Sprint("h.", i, ".down"), b.ReLU(b.Linear(fmt.Sprint("h.", i, ".up"), x, 256)), 32))
			}
			b.Output("y", x)
		})
		if err != nil {
			return nil, err
		}
		job.Loss, job.Target = passes.MSE, "avx2"
		return driver.Compile(m, job)
	}))
	return once.(func() (*driver.Program, error))()
}

func searchOf(t *testing.T, ranks, limit int, c Cluster, set ...string) *Ranking {
	t.Helper()
	r, err := Search(residual, driver.Job{Ranks: ranks, MemoryLimit: limit, Set: set}, c)
	check(t, err)
	return r
}

func batchOf(c config.Config) int { return c.Replicas() * c.Accumulation * c.MicroBatch }

const batchOf8 = "train_batch_size=8"

var slowLinks = Cluster{FLOPS: 1e9, Bandwidth: 1e7, Latency: 1e-5}

func TestSearchIsNearTheBestOfEveryPlan(t *testing.T) {
	job := driver.Job{Ranks: 2, Set: []string{"train_batch_size=4"}}
	own, err := residual(job)
	check(t, err)
	s := newSearch(residual, job, own, 2, usualMachine(own))
	var all []*driver.Program
	for p := range s.points([knobs]bool{}) {
		if program := s.compileAt(p, 2); program != nil {
			all = append(all, program)
		}
	}
	for _, c := range []Cluster{slowLinks, {FLOPS: 1e9, Bandwidth: 1e10, Latency: 1e-7}} {
		for _, limit := range []int{peakOf(own), peakOf(own) * 7 / 10} {
			r := searchOf(t, 2, limit, c, job.Set...)
			best := r.Candidates[0]
			if !best.Fits || best.PeakBytes > limit || len(r.Candidates) >= len(all) {
				t.Errorf("in %d bytes, the best of %d has %d", limit, len(r.Candidates), best.PeakBytes)
			}
			for _, p := range all {
				if other := estimate(t, p, c).Seconds; batchOf(p.Config()) != 4 || peakOf(p) <= limit && other*1.05 < best.Estimate.Seconds {
					t.Errorf("in %d bytes, %s takes %g s, and %s %g s", limit, describe(best.Config), best.Estimate.Seconds, describe(p.Config()), other)
				}
			}
		}
	}
}

func TestTheWinnersConfigCompilesToIt(t *testing.T) {
	best := searchOf(t, 2, 0, Cluster{FLOPS: 1e9, Bandwidth: 1e3}, batchOf8, "dscc.wrap=h.*").Candidates[0]
	text, err := json.Marshal(best.Config)
	check(t, err)
	path := filepath.Join(t.TempDir(), "best.json")
	check(t, os.WriteFile(path, text, 0o666))
	p, err := residual(driver.Job{Ranks: 2, Config: path})
	check(t, err)
	if peakOf(p) != best.PeakBytes || p.Config().Backend != config.FullySharded {
		t.Errorf("the config of %s needs %d bytes, and not %d:\n%s", best.Strategy, peakOf(p), best.PeakBytes, text)
	}
}

func TestAssignedKeysGiveWayOnlyIfNothingFits(t *testing.T) {
	set := []string{batchOf8, "train_micro_batch_size_per_gpu=4", "zero_optimization={stage:0}", "dscc.recompute=false", "dscc.reproducible=true", "pipeline.stages=1"}
	roomy := searchOf(t, 2, 1<<30, slowLinks, set...)
	if len(roomy.Candidates) != 1 || roomy.Overridden != nil {
		t.Fatalf("with every key given, there are %d candidates", len(roomy.Candidates))
	}
	tight := searchOf(t, 2, roomy.Candidates[0].PeakBytes*3/4, slowLinks, set...)
	if tight.Misfit != nil || tight.Overridden == nil {
		t.Errorf("the search overrides %q, and ends with %v", tight.Overridden, tight.Misfit)
	}
}

func TestABatchMayBeSmallerThanTheRanks(t *testing.T) {
	if c := searchOf(t, 2, 0, slowLinks, "train_batch_size=1").Candidates[0].Config; c.Ranks != 2 || batchOf(c) != 1 {
		t.Errorf("%d ranks have %s", c.Ranks, describe(c))
	}
}

func TestTheRanksOfASmallBatchShareThisMachine(t *testing.T) {
	free, known := cpu.AvailableMemory()
	if !known {
		t.Skip("this system does not say how much memory is free")
	}
	const ranks = 4
	share := 0.8 * float64(free) / ranks
	r := searchOf(t, ranks, 0, Cluster{}, "train_batch_size=1", "pipeline.stages=1", "sequence_parallel_size=1", "dscc.recompute=false")
	if got := float64(r.MemoryLimit); got < share/2 || got > share*2 { // other programs take and give back memory meanwhile
		t.Errorf("each of %d ranks is taken to have %g of the %d free bytes", ranks, got, free)
	}
}

func TestAGlobalLossThatCannotAccumulateIsSearched(t *testing.T) {
	compile := func(job driver.Job) (*driver.Program, error) {
		m, err := nn.Build(0, func(b *nn.Builder) {
			b.Output("y", b.Linear("down", b.BatchNorm("norm", b.Linear("up", b.Input("x", ir.F32, 8, 64), 256)), 64))
		})
		check(t, err)
		job.Loss, job.Target = passes.MSE, "avx2"
		return driver.Compile(m, job)
	}
	r, err := Search(compile, driver.Job{Ranks: 2, Set: []string{batchOf8, "dscc.global_loss=true"}}, slowLinks)
	check(t, err)
	if !slices.ContainsFunc(r.Candidates, func(c Candidate) bool { return c.Config.Sharding.Stage > 0 }) {
		t.Errorf("none of %d candidates is sharded", len(r.Candidates))
	}
	for _, c := range r.Candidates {
		if c.Config.Accumulation != 1 || batchOf(c.Config) != 8 {
			t.Errorf("a candidate has %s", describe(c.Config))
		}
	}
}

func TestFitKeepsAJobThatFitsAndSaysWhatWould(t *testing.T) {
	var notices []string
	job := driver.Job{Ranks: 2, Set: []string{"train_batch_size=4"}, MemoryLimit: 1 << 30, Warn: func(notice string) { notices = append(notices, notice) }}
	for fitted := 0; ; fitted++ {
		p, err := Fit(residual, job)
		if errors.Is(err, badinput.Err) && strings.Contains(err.Error(), "the smallest plan needs") && fitted > 1 {
			break
		}
		check(t, err)
		if peakOf(p) > job.MemoryLimit || batchOf(p.Config()) != 4 {
			t.Fatalf("%s takes %d of %d bytes", describe(p.Config()), peakOf(p), job.MemoryLimit)
		}
		job.MemoryLimit = peakOf(p) * 4 / 5
	}
	kept := func(notice string) bool {
		return strings.HasPrefix(notice, "chose a micro-batch of 2 for a batch of 4, no recomputation and no sharding")
	}
	if !kept(notices[0]) || slices.ContainsFunc(notices[1:], kept) {
		t.Errorf("as memory shrinks, the choices are:\n%s", strings.Join(notices, "\n"))
	}
}

func TestEachGroupHasItsRanksAndTraffic(t *testing.T) {
	p, err := residual(driver.Job{Ranks: 4, Set: []string{batchOf8, "train_micro_batch_size_per_gpu=1", "pipeline.stages=2"}})
	check(t, err)
	plan, err := Of(p)
	check(t, err)
	ranks, bytes := map[string][]int{}, 0
	for _, g := range plan.Mesh.Groups {
		ranks[g.Name] = g.Ranks
		for _, count := range g.Collectives {
			bytes += count.Bytes
		}
	}
	for _, count := range plan.Collectives {
		bytes -= count.Bytes
	}
	if bytes != 0 || !slices.Equal(ranks["replicas"], []int{0, 1}) || !slices.Equal(ranks["link.0.1"], []int{0, 2}) {
		t.Errorf("the first stage has %v, and the mesh is %+v", plan.Collectives, plan.Mesh)
	}
}
