package program

import (
	"errors"
	"math"
	"slices"
)

// The schedules of torch.optim.lr_scheduler. DeepSpeed steps one after each applied update, so its epochs are updates.
const (
	StepLR                      ScheduleKind = "StepLR"
	MultiStepLR                 ScheduleKind = "MultiStepLR"
	ExponentialLR               ScheduleKind = "ExponentialLR"
	ConstantLR                  ScheduleKind = "ConstantLR"
	LinearLR                    ScheduleKind = "LinearLR"
	PolynomialLR                ScheduleKind = "PolynomialLR"
	CosineAnnealingLR           ScheduleKind = "CosineAnnealingLR"
	CosineAnnealingWarmRestarts ScheduleKind = "CosineAnnealingWarmRestarts"
	CyclicLR                    ScheduleKind = "CyclicLR"
	OneCycleLR                  ScheduleKind = "OneCycleLR"
)

// TorchKinds lists PyTorch's schedules.
func TorchKinds() []ScheduleKind {
	return []ScheduleKind{
		StepLR, MultiStepLR, ExponentialLR, ConstantLR, LinearLR, PolynomialLR, CosineAnnealingLR, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR,
	}
}

// IsTorch reports whether k is one of PyTorch's schedules.
func (k ScheduleKind) IsTorch() bool { return slices.Contains(TorchKinds(), k) }

// TorchArgs holds those arguments of PyTorch's schedules that a [Schedule] has no other field for. There, MaxLR is the
// optimizer's rate or max_lr, MinLR is eta_min or base_lr, and TotalSteps is T_max or total_steps. StartRatio and
// EndRatio are the factors of ConstantLR and LinearLR, and Cycle has CyclicLR's step sizes and the momentum's bounds.
type TorchArgs struct {
	Period     int     `json:"period,omitempty"` // step_size, total_iters or T_0
	Growth     int     `json:"growth,omitempty"` // T_mult
	Milestones []int   `json:"milestones,omitempty"`
	Gamma      float64 `json:"gamma,omitempty"`
	Power      float64 `json:"power,omitempty"`
	Mode       string  `json:"mode,omitempty"` // CyclicLR's mode, or OneCycleLR's anneal_strategy

	PctStart       float64 `json:"pct_start,omitempty"`
	DivFactor      float64 `json:"div_factor,omitempty"`
	FinalDivFactor float64 `json:"final_div_factor,omitempty"`
	ThreePhase     bool    `json:"three_phase,omitempty"`
}

// The values of [TorchArgs.Mode].
const (
	Triangular   = "triangular"
	Triangular2  = "triangular2"
	ExpRange     = "exp_range"
	AnnealCos    = "cos"
	AnnealLinear = "linear"
)

// torchLR is the rate after k updates. These are closed forms of PyTorch's recurrences, so a resumed run needs no state.
func (s Schedule) torchLR(k int) float64 {
	t := s.Torch
	progress := func() float64 { return float64(min(k, t.Period)) / float64(t.Period) }
	switch s.Kind {
	case StepLR:
		return s.MaxLR * math.Pow(t.Gamma, float64(k/t.Period))
	case MultiStepLR:
		lr := s.MaxLR
		for _, milestone := range t.Milestones {
			if milestone <= k {
				lr *= t.Gamma
			}
		}
		return lr
	case ExponentialLR:
		return s.MaxLR * math.Pow(t.Gamma, float64(k))
	case ConstantLR:
		return s.MaxLR * between(s.StartRatio, 1, math.Floor(progress()))
	case LinearLR:
		return s.MaxLR * between(s.StartRatio, s.EndRatio, progress())
	case PolynomialLR:
		return s.MaxLR * math.Pow(1-progress(), t.Power)
	case CosineAnnealingLR:
		return between(s.MinLR, s.MaxLR, cosine(float64(k)/float64(max(s.TotalSteps, 1))))
	case CosineAnnealingWarmRestarts:
		period := t.Period
		for ; t.Growth > 1 && k >= period; period *= t.Growth {
			k -= period
		}
		return between(s.MinLR, s.MaxLR, cosine(float64(k%period)/float64(period)))
	}
	lr, _ := s.torchCycle(k)
	return lr
}

// cosine falls from 1 to 0 as x goes from 0 to 1.
func cosine(x float64) float64 { return (1 + math.Cos(math.Pi*x)) / 2 }

// torchCycle gives the rate of CyclicLR or OneCycleLR after k updates, and the momentum that moves against it.
func (s Schedule) torchCycle(k int) (lr, momentum float64) {
	if s.Kind == OneCycleLR {
		return s.oneCycle(k)
	}
	c := s.Cycle
	length := c.Up.Steps + c.Down.Steps
	height, _ := c.position(float64(k % length))
	switch s.Torch.Mode {
	case Triangular2:
		height = math.Ldexp(height, -(k / length))
	case ExpRange:
		height *= math.Pow(s.Torch.Gamma, float64(k))
	}
	return between(s.MinLR, s.MaxLR, height), between(c.MaxBeta, c.MinBeta, height)
}

// oneCycle keeps its last values after TotalSteps, where PyTorch raises an error.
func (s Schedule) oneCycle(k int) (lr, momentum float64) {
	type knot struct{ step, lr, momentum float64 }
	t, c, total := s.Torch, s.Cycle, float64(max(s.TotalSteps, 1))
	first := knot{0, s.MaxLR / t.DivFactor, c.MaxBeta}
	peak := knot{t.PctStart*total - 1, s.MaxLR, c.MinBeta}
	valley := peak
	if t.ThreePhase {
		valley = knot{2 * peak.step, first.lr, c.MaxBeta}
	}
	from, to, step := valley, knot{total - 1, first.lr / t.FinalDivFactor, c.MaxBeta}, min(float64(k), total-1)
	switch {
	case step <= peak.step:
		from, to = first, peak
	case step <= valley.step:
		from, to = peak, valley
	}
	left := 0.0 // of the way from one knot to the next
	if to.step > from.step {
		left = (to.step - step) / (to.step - from.step)
	}
	if t.Mode == AnnealCos {
		left = cosine(1 - left)
	}
	return between(to.lr, from.lr, left), between(to.momentum, from.momentum, left)
}

func (s Schedule) checkTorch() error {
	t := s.Torch
	switch {
	case slices.Contains([]ScheduleKind{StepLR, ConstantLR, LinearLR, PolynomialLR, CosineAnnealingWarmRestarts}, s.Kind) && t.Period < 1,
		t.Period > math.MaxInt32 || t.Growth > MaxGrowth:
		return errors.New("the schedule's period is out of range")
	case s.Kind == CyclicLR && (s.Cycle.Up.Steps < 1 || s.Cycle.Up.Steps+s.Cycle.Down.Steps < 1):
		return errors.New("the schedule's cycle has no length")
	case !allWithin(0, math.MaxFloat32, t.Gamma, t.Power, t.PctStart), s.Kind == OneCycleLR && !(t.DivFactor > 0 && t.FinalDivFactor > 0):
		return errors.New("the schedule has a factor that is out of range")
	}
	return nil
}

// MaxGrowth bounds T_mult, so that no period of a run of 2⁵⁰ updates overflows.
const MaxGrowth = 1 << 12
