package plan

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/passes"
)

func TestSuggestionFitsAndKeepsTheBatch(t *testing.T) {
	compile := func(job driver.Job) (*driver.Program, error) {
		return driver.Load("../../testdata/models/mlp.onnx", job)
	}
	job := driver.Job{Ranks: 4, Loss: passes.CrossEntropy, Set: []string{"train_micro_batch_size_per_gpu=1"}}
	sharded, err := Of(fixture.Load(t, "../../testdata/models/mlp.onnx", driver.Job{Ranks: 4, Loss: job.Loss, Set: append(job.Set, "zero_optimization.stage=1")}))
	check(t, err)
	job.MemoryLimit = sharded.PeakBytes
	tight, err := Suggest(compile, job, Cluster{})
	check(t, err)
	best := tight[0]
	for _, c := range tight {
		switch {
		case c.Config.Replicas()*c.Config.Accumulation*c.Config.MicroBatch != 4 || c.Fits != (c.PeakBytes <= job.MemoryLimit):
			t.Errorf("%s changes the batch, or misjudges the limit: %+v", c.Strategy, c)
		case c.Strategy == "DDP" && c.Fits, c.Fits && c.Estimate.Seconds*sameSpeed < best.Estimate.Seconds:
			t.Errorf("%s is the best, beside %+v", best.Strategy, c)
		}
	}

	text, err := json.Marshal(best.Config)
	check(t, err)
	job.Config, job.Set = filepath.Join(t.TempDir(), "best.json"), nil
	check(t, os.WriteFile(job.Config, text, 0o666))
	p, err := compile(job)
	check(t, err)
	if plan, err := Of(p); err != nil || plan.PeakBytes != best.PeakBytes {
		t.Errorf("the config of %s gives %+v: %v", best.Strategy, plan, err)
	}
}
