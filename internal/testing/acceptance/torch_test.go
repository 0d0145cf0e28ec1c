package acceptance

// PyTorch's optimizers and schedulers, against the values that testdata/torch_schedules.py recorded.

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func TestTorchSchedulersMatchPyTorch(t *testing.T) {
	t.Parallel()
	var cases []struct {
		Optimizer, Scheduler json.RawMessage
		Rates                []float64
		Weight               float64
	}
	check(json.Unmarshal(must(os.ReadFile("testdata/torch_schedules.json")), &cases))
	for _, c := range cases {
		j := probe
		j.Set = []string{fmt.Sprintf("optimizer=%s", c.Optimizer), fmt.Sprintf("scheduler=%s", c.Scheduler)}
		run(t, j.compile(t), func(r rank) {
			var rates []float64
			for n := range len(c.Rates) {
				r.passAndStep(gradient(1e30, 0)) // a skipped step does not move the schedule
				rates = append(rates, r.passAndStep(gradient(float64(n+1), 0)).LR)
			}
			if diff := cmp.Diff(c.Rates, rates, cmpopts.EquateApprox(1e-9, 1e-15)); diff != "" {
				t.Errorf("the rates of %s (-want +got):\n%s", j.Set, diff)
			}
			wantNear(t, fmt.Sprint("the weight with ", j.Set), r.probeWeights()[0], c.Weight)
		})
	}
}

// This is the run of an optimizer whose group has three times the max_lr, which PyTorch's scheduler takes as a list.
func TestAGroupScalesATorchSchedule(t *testing.T) {
	t.Parallel()
	const cycle = "optimizer.type=SGD scheduler.type=OneCycleLR scheduler.params.total_steps=6"
	weightsAfter := func(settings string) []float64 {
		return agreed(t, probe.with(cycle, settings).compile(t), func(r rank) []float64 {
			for range 8 { // the last two keep the final rate
				r.passAndStep(gradient(1, -2))
			}
			wantWithin(t, "the final rate, as a share of the peak", r.LR()/r.Settings().Schedule.MaxLR, 1/25e4, 1e-12)
			return r.probeWeights()
		})
	}
	wantNear(t, "the weights", weightsAfter(`scheduler.params.max_lr=0.1 dscc.param_groups=[{"params":"w","lr_scale":3}]`), weightsAfter("scheduler.params.max_lr=0.3"))
}
