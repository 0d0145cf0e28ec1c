package plan

import (
	"errors"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
)

func TestFitSavesMemoryInOrderAndKeepsTheBatch(t *testing.T) {
	compiled := map[string]*driver.Program{} // each limit tries the same candidates
	load := func(job driver.Job) (p *driver.Program, err error) {
		key := strings.Join(job.Set, " ")
		if compiled[key] == nil {
			compiled[key], err = driver.Load("../../testdata/hub/models/llama", job)
		}
		return compiled[key], err
	}
	var choices []string
	job := driver.Job{Ranks: 2, Set: []string{"train_batch_size=8"}, Dims: map[string]int{"sequence": 128}, Warn: func(notice string) {
		choice, _, _ := strings.Cut(notice, ";")
		choices = append(choices, choice)
	}}
	for job.MemoryLimit = 1 << 30; ; {
		p, err := Fit(load, job)
		if errors.Is(err, badinput.Err) && strings.Contains(err.Error(), "does not fit") {
			break
		}
		check(t, err)
		plan, err := Of(p)
		check(t, err)
		if plan.PeakBytes > job.MemoryLimit {
			t.Fatalf("%d bytes do not fit %d", plan.PeakBytes, job.MemoryLimit)
		}
		job.MemoryLimit = plan.PeakBytes - 1
	}
	for i, want := range []string{
		"chose a micro-batch of 4 for a batch of 8, no recomputation and no sharding",
		"chose a micro-batch of 2 for a batch of 8, no recomputation and no sharding",
		"chose a micro-batch of 1 for a batch of 8, no recomputation and no sharding",
		"chose a micro-batch of 1 for a batch of 8, no recomputation and ZeRO stage 2",
		"chose a micro-batch of 2 for a batch of 8, recomputation and ZeRO stage 2",
		"chose a micro-batch of 1 for a batch of 8, recomputation and ZeRO stage 2",
	} {
		if i >= len(choices) || choices[i] != want {
			t.Fatalf("as memory shrinks, the choices are:\n%s", strings.Join(choices, "\n"))
		}
	}
}
