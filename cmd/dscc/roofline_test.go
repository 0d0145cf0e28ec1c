package main

import (
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/dscc-dev/dscc/internal/plan"
)

func TestAGPUsPlanBoundsEveryLaunch(t *testing.T) {
	c := loadCase(t, "gpt2-bf16")
	var p struct {
		Launches int
		Roofline *plan.Roofline
	}
	check(t, json.Unmarshal([]byte(expect(t, command(t, "plan", c.Model, c.job(), "--json"), exitOK)), &p))
	if p.Roofline != nil {
		t.Errorf("a CPU has the roofline of an %s", p.Roofline.Card.Name)
	}
	check(t, json.Unmarshal([]byte(expect(t, command(t, "plan", c.Model, c.job(), "--target", "sm_90a", "--json"), exitOK)), &p))
	launches, total, shown := 0, 0.0, []string{"H100", "matmuls and attention alone"}
	for _, k := range p.Roofline.Kernels {
		launches, total, shown = launches+k.Launches, total+k.StepSeconds(), append(shown, k.Name+" ")
	}
	if launches != p.Launches || math.Abs(total/p.Roofline.Seconds-1) > 1e-9 {
		t.Errorf("the kernels add up to %d launches and %g s, and the step has %d and %g s", launches, total, p.Launches, p.Roofline.Seconds)
	}
	text := expect(t, command(t, "plan", c.Model, c.job(), "--target", "sm_90a"), exitOK)
	for _, want := range shown {
		if !strings.Contains(text, want) {
			t.Errorf("the plan lacks %q:\n%s", want, text)
		}
	}
}
