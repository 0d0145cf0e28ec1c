package program

import (
	"encoding/json"
	"math"
	"reflect"
	"strings"
	"testing"
)

func sound(s Schedule) Settings {
	return Settings{
		Ranks: 2, MicroBatch: 4, Accumulation: 1, Schedule: s, Betas: [2]float64{0.5, 0.75},
		LossScale: LossScale{Initial: 256, Dynamic: true, Window: 2, Hysteresis: 2, Min: 1},
	}
}

func TestScalars(t *testing.T) {
	s := sound(Schedule{MaxLR: 3})
	want := [...]Scalar{{LR, 3}, {Beta1, 0.5}, {Rest1, 0.5}, {Correction1, 0.75}, {Beta2, 0.75}, {Rest2, 0.25}, {Correction2, 0.4375}}
	if got := s.Scalars(2); got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	for _, test := range schedules {
		s.Schedule = test.schedule
		if n := testing.AllocsPerRun(10, func() { want = s.Scalars(5) }); n != 0 {
			t.Errorf("%s: %g allocations", test.name, n)
		}
	}
}

func TestSettingsSurviveTheManifest(t *testing.T) {
	for _, test := range schedules {
		text, err := json.Marshal(sound(test.schedule))
		if err != nil {
			t.Fatal(err)
		}
		var got Settings
		if err := json.Unmarshal(text, &got); err != nil || !reflect.DeepEqual(got, sound(test.schedule)) {
			t.Errorf("%s reads back as %+v, %v", text, got, err)
		}
		if err := got.Check(); err != nil {
			t.Errorf("%s: %v", test.name, err)
		}
	}
}

func TestCheckRefusesDamage(t *testing.T) {
	for want, damage := range map[string]func(*Settings){
		"0 ranks":            func(s *Settings) { s.Ranks = 0 },
		"no batch size":      func(s *Settings) { s.MicroBatch, s.Accumulation = 1<<32, 1<<32 },
		"-1 tokens":          func(s *Settings) { s.Tokens = -1 },
		"betas [0.5 1]":      func(s *Settings) { s.Betas[1] = 1 },
		`"Step" is unknown`:  func(s *Settings) { s.Schedule.Kind = "Step" },
		"ramp has 0 steps":   func(s *Settings) { s.Schedule.Kind = LRRangeTest },
		"rises for 0 steps":  func(s *Settings) { s.Schedule.Kind = OneCycle },
		"negative count":     func(s *Settings) { s.Schedule.Cycle.DecaySteps = -1 },
		"rate that is":       func(s *Settings) { s.Schedule.MaxLR = math.NaN() },
		"betas 0 and 1":      func(s *Settings) { s.Schedule.Cycle.MaxBeta = 1 },
		"scale 0 is out":     func(s *Settings) { s.LossScale.Initial = 0 },
		"scale 1e+39 is out": func(s *Settings) { s.LossScale = LossScale{Initial: 1e39} },
		"window is 0":        func(s *Settings) { s.LossScale.Window = 0 },
		"the minimum 0":      func(s *Settings) { s.LossScale.Min = 0 },
	} {
		s := sound(Schedule{MaxLR: 1})
		damage(&s)
		if err := s.Check(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
