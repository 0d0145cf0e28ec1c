package main

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dscc-dev/dscc"
)

func TestProfileTracesWhatThePlanCounts(t *testing.T) {
	const steps = 3
	dir := t.TempDir()
	trace, plain, profiled := filepath.Join(dir, "trace.json"), filepath.Join(dir, "plain"), filepath.Join(dir, "profiled")
	run := words("train", mlp, mlpJob, "--data", digits, "--steps", "3")
	expect(t, command(t, run, "--save", plain), 0)
	expect(t, command(t, run, "--save", profiled, "--profile", trace), 0, "of peak", "GFLOP/s", "all_reduce")
	if !cmp.Equal(readFile(t, plain), readFile(t, profiled)) {
		t.Error("profiling changed the weights")
	}

	var plan dscc.Plan
	check(t, json.Unmarshal([]byte(expect(t, command(t, "plan", mlp, mlpJob, "--json"), 0)), &plan))
	var file struct {
		TraceEvents []struct {
			Name, Cat, Ph string
			Pid           int
		}
	}
	check(t, json.Unmarshal(readFile(t, trace), &file))
	type counts struct{ Kernels, Starts, Ends, Waits int }
	var got [2]counts
	for _, e := range file.TraceEvents {
		switch c := &got[e.Pid]; {
		case e.Cat == "kernel":
			c.Kernels++
		case e.Name == "all_reduce" && e.Ph == "b":
			c.Starts++
		case e.Name == "all_reduce" && e.Ph == "e":
			c.Ends++
		case e.Name == "wait for all_reduce":
			c.Waits++
		}
	}
	reductions := steps * plan.Collectives["all_reduce"].Calls
	want := counts{steps * plan.Launches, reductions, reductions, reductions}
	if diff := cmp.Diff([2]counts{want, want}, got); diff != "" {
		t.Errorf("each rank's events (-want +got):\n%s", diff)
	}
}
