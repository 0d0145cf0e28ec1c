package program

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func scalar(s Settings, name string, n int) float64 {
	for _, scalar := range s.Scalars(n) {
		if scalar.Name == name {
			return scalar.Value
		}
	}
	panic("no scalar " + name)
}

// The numbers are what the classes in DeepSpeed 0.19.9's lr_schedules.py leave in a PyTorch optimizer, to ten digits.
var schedules = []struct {
	name      string
	schedule  Schedule
	lr, beta1 []float64
}{
	{name: "log warm-up", schedule: Schedule{Kind: WarmupLR, MinLR: 1, MaxLR: 3, WarmupSteps: 5},
		lr: []float64{1, 1, 1.861353116, 2.365212389, 2.722706232, 3, 3, 3}},
	{name: "shortest warm-up", schedule: Schedule{Kind: WarmupLR, MinLR: 1, MaxLR: 3, WarmupSteps: 1, LinearWarmup: true},
		lr: []float64{1, 1, 2, 3, 3}},
	{name: "decay", schedule: Schedule{Kind: WarmupDecayLR, MinLR: 1, MaxLR: 3, WarmupSteps: 3, TotalSteps: 7},
		lr: []float64{1, 1, 2.261859507, 3, 3, 2.5, 2, 1.5, 1, 1, 1}},
	{name: "no time to decay", schedule: Schedule{Kind: WarmupDecayLR, MinLR: 1, MaxLR: 3, WarmupSteps: 4, TotalSteps: 2, LinearWarmup: true},
		lr: []float64{1, 1, 1.5, 2, 2.5, 1, 1}},
	{name: "cosine", schedule: Schedule{Kind: WarmupCosineLR, MaxLR: 2, StartRatio: 0.25, EndRatio: 0.1, WarmupSteps: 3, TotalSteps: 8, LinearWarmup: true},
		lr: []float64{0, 0.5, 1, 1.5, 1.828115295, 1.378115295, 0.8218847051, 0.3718847051, 0.2, 0.2, 0.2}},
	{name: "no time for the cosine", schedule: Schedule{Kind: WarmupCosineLR, MaxLR: 2, EndRatio: 0.1, WarmupSteps: 4, TotalSteps: 4},
		lr: []float64{0, 0, 1, 1.584962501, 2, 0.2, 0.2}},
	{name: "ramp", schedule: Schedule{Kind: LRRangeTest, MinLR: 2, Ramp: Ramp{Steps: 4, Rate: 3}},
		lr: []float64{2, 3.5, 5, 6.5, 8, 9.5}},
	{name: "staircase", schedule: Schedule{Kind: LRRangeTest, MinLR: 2, Ramp: Ramp{Steps: 4, Rate: 3, Staircase: true}},
		lr: []float64{2, 2, 2, 2, 8, 8, 8, 8, 14}},
	{name: "cycle and decay", schedule: Schedule{Kind: OneCycle, MinLR: 1, MaxLR: 3, Cycle: Cycle{
		Up: Slope{Steps: 2}, Down: Slope{Steps: 4}, DecaySteps: 2, LRDecay: 0.5, Momentum: true, MinBeta: 0.8, MaxBeta: 0.9, BetaGrowth: 0.01}},
		lr:    []float64{1, 2, 3, 2.5, 2, 1.5, 1, 0.8, 0.6666666667, 0.5714285714, 0.5},
		beta1: []float64{0.8, 0.85, 0.8, 0.825, 0.85, 0.875, 0.9, 0.9045, 0.909, 0.9135, 0.918}},
	{name: "cycle of stairs", schedule: Schedule{Kind: OneCycle, MinLR: 1, MaxLR: 3, Cycle: Cycle{
		Up: Slope{4, 2}, Down: Slope{5, 3}, Momentum: true, MinBeta: 0.8, MaxBeta: 0.9}},
		lr:    []float64{1, 1, 2, 2, 3, 2.333333333, 1.666666667, 1.666666667, 1, 1, 1},
		beta1: []float64{0.8, 0.9, 0.85, 0.85, 0.8, 0.8333333333, 0.8666666667, 0.8666666667, 0.9, 0.9, 0.9}},
	{name: "half a cycle", schedule: Schedule{Kind: OneCycle, MinLR: 1, MaxLR: 3, Cycle: Cycle{Up: Slope{Steps: 4}}},
		lr: []float64{1, 1.5, 2, 2.5, 1, 1}},
}

func TestSchedulesMatchDeepSpeed(t *testing.T) {
	for _, test := range schedules {
		s := Settings{Schedule: test.schedule, Betas: [2]float64{0.5, 0.75}}
		var got, want [][3]float64
		for i, lr := range test.lr {
			got = append(got, [3]float64{scalar(s, LR, i+1), scalar(s, Beta1, i+1), scalar(s, Beta2, i+1)})
			want = append(want, [3]float64{lr, 0.5, 0.75})
			if test.beta1 != nil {
				want[i] = [3]float64{lr, test.beta1[i], 0.99}
			}
		}
		if diff := cmp.Diff(want, got, cmpopts.EquateApprox(1e-9, 0)); diff != "" {
			t.Errorf("%s: lr and betas (-want +got):\n%s", test.name, diff)
		}
	}
}

func TestBetaNeverGrowsToOne(t *testing.T) {
	s := Settings{Schedule: Schedule{Kind: OneCycle, Cycle: Cycle{
		Up: Slope{Steps: 1}, DecaySteps: 1, Momentum: true, MinBeta: 0.25, MaxBeta: 0.5, BetaGrowth: 0.5,
	}}}
	for n, want := range map[int]float64{3: 0.75, 4: 0.999, 1000: 0.999} {
		if got := scalar(s, Beta1, n); got != want {
			t.Errorf("update %d has beta1 %g, want %g", n, got, want)
		}
	}
}
