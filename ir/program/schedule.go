package program

import "math"

// ScheduleKind names a learning-rate schedule as DeepSpeed does.
type ScheduleKind string

// The schedules.
const (
	Constant ScheduleKind = ""
	WarmupLR ScheduleKind = "WarmupLR"
)

// Schedule gives the learning rate of each update.
type Schedule struct {
	Kind         ScheduleKind `json:"kind,omitempty"`
	MaxLR        float64      `json:"max_lr"` // the rate of a constant schedule too
	MinLR        float64      `json:"min_lr,omitempty"`
	WarmupSteps  int          `json:"warmup_steps,omitempty"`
	LinearWarmup bool         `json:"linear_warmup,omitempty"` // otherwise logarithmic
}

// LR is the rate of update n, which counts applied updates from 1.
func (s Schedule) LR(n int) float64 {
	// DeepSpeed's counter starts at -1 and moves after each update, so two updates run at MinLR.
	k, warmup := float64(max(n-2, 0)), float64(max(s.WarmupSteps, 2))
	switch {
	case s.Kind == Constant || k >= warmup:
		return s.MaxLR
	case s.LinearWarmup:
		return s.MinLR + (s.MaxLR-s.MinLR)*k/warmup
	}
	return s.MinLR + (s.MaxLR-s.MinLR)*math.Log(k+1)/math.Log(warmup)
}
