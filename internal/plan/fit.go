package plan

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/config"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/show"
)

// Fit compiles a job as it is if that fits the job's MemoryLimit, or with none, this machine. Otherwise it saves memory
// in the order of what that costs: smaller micro-batches, ZeRO-2, recomputation, and ZeRO-3. None of those changes
// what is learnt, so a model whose samples interact keeps its micro-batch. The job's Warn hears of the choice.
func Fit(compile func(driver.Job) (*driver.Program, error), job driver.Job) (*driver.Program, error) {
	f := fitter{compile, job}
	own, err := f.try(nil)
	if err != nil {
		return nil, err
	} else if own.Fits() {
		return own.choose(job.Warn), nil
	}
	least := own
	for _, savings := range savingsFor(own.program.Config()) {
		t, err := f.largest(savings, own)
		switch {
		case errors.Is(err, badinput.Err): // the config or the model rules it out
		case err != nil:
			return nil, err
		case t.Fits():
			return t.choose(job.Warn), nil
		case t.Needed < least.Needed:
			least = t
		}
	}
	return nil, badinput.Errorf("the job does not fit: a rank may use %s, and the smallest plan needs %s (%s); shorten the samples, use more machines, "+
		"or train an adapter on a 4-bit base, with %v", show.Bytes(least.Allowed), show.Bytes(least.Needed), describe(least.program.Config()),
		option.Set.Taking("dscc.lora.r=16")+" and "+option.Set.Taking("dscc.frozen_dtype=nf4"))
}

// savingsFor lists the config keys of each plan to try. Each saves more than the one before.
func savingsFor(own config.Config) [][]string {
	all := [][]string{nil}
	add := func(key string) { all = append(all, append(slices.Clone(all[len(all)-1]), key)) }
	shards := own.Replicas() > 1 && own.Backend == config.DDP
	if stage := 2 - min(own.Pipeline.Stages-1, 1); shards && own.Sharding.Stage < stage {
		add(fmt.Sprint("zero_optimization.stage=", stage))
	}
	if !recomputes(own) {
		add("dscc.recompute=true")
	}
	if shards && own.Sharding.Stage < 3 {
		add("zero_optimization.stage=3")
	}
	return all
}

func recomputes(c config.Config) bool { return c.Recompute.Blocks || len(c.Recompute.Modules) > 0 }

type fitter struct {
	compile func(driver.Job) (*driver.Program, error)
	job     driver.Job
}

// trial is a compiled candidate. It has no machine code yet, so one that is dropped needs no closing.
type trial struct {
	driver.Budget
	program *driver.Program
	notices []string // held back, since only the chosen one's are of interest
	warn    func(string)
}

func (f fitter) try(set []string) (t *trial, err error) {
	t = new(trial)
	t.warn = func(notice string) { t.notices = append(t.notices, notice) }
	job := f.job
	job.Set, job.MemoryLimit, job.Warn = slices.Concat(job.Set, set), 0, func(notice string) { t.warn(notice) }
	if t.program, err = f.compile(job); err == nil {
		t.Budget, err = t.program.Budget(f.job.MemoryLimit)
	}
	return t, err
}

// largest finds the largest micro-batch that fits under some savings, or else returns the smallest.
func (f fitter) largest(savings []string, own *trial) (*trial, error) {
	c := own.program.Config()
	share := c.Accumulation * c.MicroBatch
	at := func(micro int) (*trial, error) {
		return f.try(append(slices.Clone(savings), batchKeys(share, c.Replicas(), micro)...))
	}
	if own.program.Settings().Coupling != "" {
		return f.try(savings)
	}
	best, err := at(1)
	if errors.Is(err, badinput.Err) { // the model fixes its batch
		return f.try(savings)
	} else if err != nil || !best.Fits() {
		return best, err
	}
	var larger []int
	for micro := 2; micro <= c.MicroBatch; micro++ {
		if share%micro == 0 {
			larger = append(larger, micro)
		}
	}
	for len(larger) > 0 { // a binary search
		middle := len(larger) / 2
		if t, err := at(larger[middle]); err != nil {
			return nil, err
		} else if t.Fits() {
			best, larger = t, larger[middle+1:]
		} else {
			larger = larger[:middle]
		}
	}
	return best, nil
}

// batchKeys cuts each replica's share of a batch into micro-batches.
func batchKeys(share, replicas, micro int) []string {
	return []string{
		fmt.Sprint("train_batch_size=", share*replicas), fmt.Sprint("train_micro_batch_size_per_gpu=", micro), fmt.Sprint("gradient_accumulation_steps=", share/micro),
	}
}

func (t *trial) choose(warn func(string)) *driver.Program {
	if t.warn = warn; warn == nil {
		t.warn = func(string) {}
	}
	for _, notice := range t.notices {
		t.warn(notice)
	}
	t.warn(fmt.Sprintf("chose %s; a rank needs %s of the %s that it may use", describe(t.program.Config()), show.Bytes(t.Needed), show.Bytes(t.Allowed)))
	return t.program
}

func describe(c config.Config) string {
	recomputation := "no recomputation"
	if recomputes(c) {
		recomputation = "recomputation"
	}
	sharding := strategyOf(c)
	if sharding == "DDP" {
		sharding = "no sharding"
	}
	return fmt.Sprintf("a micro-batch of %d for a batch of %d, %s and %s", c.MicroBatch, c.Replicas()*c.Accumulation*c.MicroBatch, recomputation, sharding)
}
