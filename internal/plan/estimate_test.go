package plan

import (
	"errors"
	"math"
	"testing"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/testing/fixture"
	"github.com/dscc-dev/dscc/ir"
	"github.com/dscc-dev/dscc/passes"
	"github.com/dscc-dev/dscc/runtime"
)

func estimate(t *testing.T, p *driver.Program, c Cluster) *Estimate {
	t.Helper()
	e, err := EstimateOf(p, c)
	check(t, err)
	return e
}

func wantNear(t *testing.T, what string, got, want float64) {
	t.Helper()
	if !(math.Abs(got-want) <= 1e-3*want) {
		t.Errorf("%s is %g, want %g", what, got, want)
	}
}

func TestEstimateFollowsEachSpeed(t *testing.T) {
	const free, instant = 1e30, 1e-30
	p := fixture.MLP(t)
	cost, err := runtime.StepCost(p.Layout())
	check(t, err)
	sums := cost.Traffic[collective.AllReduce]
	wantNear(t, "arithmetic alone", estimate(t, p, Cluster{FLOPS: 1e9, Bandwidth: free, Latency: instant}).Seconds, 2*estimate(t, p, Cluster{FLOPS: 2e9, NodeRanks: 1}).ComputeSeconds)
	if e := estimate(t, p, Cluster{FLOPS: 1e9, NodeRanks: 1}); e.ComputeSeconds < cost.Work/1e9 {
		t.Errorf("%g operations take %g s", cost.Work, e.ComputeSeconds)
	}

	bytes, hops := estimate(t, p, Cluster{FLOPS: free, Bandwidth: 1e6, Latency: instant}), estimate(t, p, Cluster{FLOPS: free, Bandwidth: free, Latency: 1})
	if last := bytes.Scaling[len(bytes.Scaling)-1]; last.Ranks != 8192 {
		t.Errorf("the scaling ends at %d ranks", last.Ranks)
	}
	for i, at := range bytes.Scaling {
		n := float64(at.Ranks)
		wantNear(t, "bandwidth alone", at.Seconds, 2*(n-1)/n*float64(sums.Bytes)/1e6)
		wantNear(t, "latency alone", hops.Scaling[i].Seconds, 2*math.Log2(n)*float64(sums.Calls))
		wantNear(t, "the batch", at.SamplesPerSecond*at.Seconds, n/2*float64(p.Layout().Settings.GlobalBatch()))
	}
	for _, c := range []Cluster{{FLOPS: -1}, {Bandwidth: math.NaN()}, {Latency: math.Inf(1)}, {NodeRanks: -1}, {NodeLatency: -1}} {
		if _, err := EstimateOf(p, c); !errors.Is(err, badinput.Err) {
			t.Errorf("%+v gives %v", c, err)
		}
	}
}

func TestOnlyGroupsThatLeaveANodeUseTheNetwork(t *testing.T) {
	p := fixture.MLP(t)
	cost, err := runtime.StepCost(p.Layout())
	check(t, err)
	bytes := float64(cost.Traffic[collective.AllReduce].Bytes)
	e := estimate(t, p, Cluster{FLOPS: 1e30, Bandwidth: 1e3, Latency: 1e-30, NodeRanks: 4, NodeBandwidth: 1e6, NodeLatency: 1e-30})
	wantNear(t, "a full node", e.Scaling[0].Seconds, 2*bytes*3/4/1e6)
	wantNear(t, "two nodes, with four ports each", e.Scaling[1].Seconds, 2*bytes*7/8/4e3)
}

func TestEstimateSeesOverlap(t *testing.T) {
	c := Cluster{FLOPS: 1e9, Bandwidth: 1e8, Latency: 1e-9}
	one, many := estimate(t, fixture.MLP(t), c), estimate(t, fixture.MLP(t, "dscc.bucket_cap_mb=0.001"), c)
	if many.Seconds >= one.Seconds || many.Seconds <= many.ComputeSeconds {
		t.Errorf("one bucket takes %+v, and several take %+v", one.StepTime, many.StepTime)
	}
}

func TestEstimateOfPipeline(t *testing.T) {
	compile := func(ranks int) *driver.Program {
		return fixture.Load(t, "../../testdata/models/mlp.onnx", driver.Job{Ranks: ranks, Loss: passes.CrossEntropy, Set: []string{
			"pipeline.stages=2", "train_micro_batch_size_per_gpu=8", "gradient_accumulation_steps=4",
		}})
	}
	p, c := compile(4), Cluster{FLOPS: 1e9, Bandwidth: 1e7, Latency: 1e-5}
	e := estimate(t, p, c)
	wantNear(t, "the extrapolated step", e.Scaling[1].Seconds, estimate(t, compile(16), c).Seconds)

	var last, firstSent, firstUsed float64
	model, err := c.model(p, 4)
	check(t, err)
	model.Record = func(stage int, _ string, in *program.Instr, begin, end float64) {
		if last = max(last, end); in.Op == ir.OpSend && firstSent == 0 {
			firstSent = end
		} else if stage == 1 && in.Op == ir.OpCall && firstUsed == 0 {
			firstUsed = begin
		}
	}
	_, err = stepTime(p, model)
	check(t, err)
	wantNear(t, "the end of the timeline", last, e.Seconds)
	wantNear(t, "the start of stage 1", firstUsed, firstSent)
}

var check = fixture.Check
