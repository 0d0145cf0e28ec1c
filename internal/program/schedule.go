package program

import (
	"errors"
	"fmt"
	"math"
)

// ScheduleKind names a learning-rate schedule as DeepSpeed does.
type ScheduleKind string

// DeepSpeed's own schedules. See also [TorchKinds].
const (
	Constant       ScheduleKind = ""
	WarmupLR       ScheduleKind = "WarmupLR"       // rises from MinLR to MaxLR, and stays
	WarmupDecayLR  ScheduleKind = "WarmupDecayLR"  // rises likewise, and falls back in a line
	WarmupCosineLR ScheduleKind = "WarmupCosineLR" // rises to MaxLR, and falls by half a cosine
	LRRangeTest    ScheduleKind = "LRRangeTest"    // rises from MinLR without end
	OneCycle       ScheduleKind = "OneCycle"       // rises from MinLR to MaxLR, falls back, and then decays
)

// Schedule gives the learning rate of each update.
type Schedule struct {
	Kind         ScheduleKind `json:"kind,omitempty"`
	MaxLR        float64      `json:"max_lr"` // the rate of a constant schedule too
	MinLR        float64      `json:"min_lr,omitempty"`
	WarmupSteps  int          `json:"warmup_steps,omitempty"`
	LinearWarmup bool         `json:"linear_warmup,omitempty"` // otherwise logarithmic
	TotalSteps   int          `json:"total_steps,omitempty"`   // where the fall after a warm-up ends

	// WarmupCosineLR starts and ends at these fractions of MaxLR.
	StartRatio float64 `json:"start_ratio,omitempty"`
	EndRatio   float64 `json:"end_ratio,omitempty"`

	Ramp  Ramp      `json:"ramp,omitzero"`
	Cycle Cycle     `json:"cycle,omitzero"`
	Torch TorchArgs `json:"torch,omitzero"`
}

// Ramp is the shape of LRRangeTest: the rate gains Rate times MinLR in every Steps updates.
type Ramp struct {
	Steps     int     `json:"steps"`
	Rate      float64 `json:"rate"`
	Staircase bool    `json:"staircase,omitempty"` // all at once, after the last of them
}

// Cycle is the shape of OneCycle.
type Cycle struct {
	Up         Slope   `json:"up"`
	Down       Slope   `json:"down"`
	DecaySteps int     `json:"decay_steps,omitempty"` // the unit of time after the cycle; 0 for no decay
	LRDecay    float64 `json:"lr_decay,omitempty"`

	// With Momentum, the optimizer's first beta or its momentum moves against the rate.
	Momentum   bool    `json:"momentum,omitempty"`
	MinBeta    float64 `json:"min_beta,omitempty"`
	MaxBeta    float64 `json:"max_beta,omitempty"`
	BetaGrowth float64 `json:"beta_growth,omitempty"` // after the cycle
}

// Slope is one side of a cycle.
type Slope struct {
	Steps  int `json:"steps"`
	Stairs int `json:"stairs,omitempty"` // 0 for a straight line
}

// LR is the rate of update n, which counts applied updates from 1.
func (s Schedule) LR(n int) float64 {
	if s.Kind.IsTorch() {
		return s.torchLR(max(n-1, 0))
	}
	// DeepSpeed's counter k starts at -1 and moves after each update, so two updates run at the foot of a warm-up.
	done := float64(max(n-1, 0))
	k, warmup := max(done-1, 0), float64(max(s.WarmupSteps, 2))
	fall := max(float64(s.TotalSteps)-warmup, 1)

	switch s.Kind {
	case WarmupLR, WarmupDecayLR:
		switch {
		case k < warmup:
			return between(s.MinLR, s.MaxLR, s.warmth(k, warmup))
		case s.Kind == WarmupDecayLR:
			return between(s.MinLR, s.MaxLR, max(float64(s.TotalSteps)-k, 0)/fall)
		}
	case WarmupCosineLR:
		switch {
		case done == 0:
			return 0
		case k < warmup:
			return s.MaxLR * between(s.StartRatio, 1, s.warmth(k, warmup))
		}
		return s.MaxLR * between(s.EndRatio, 1, cosine(min((k-warmup+1)/fall, 1)))
	case LRRangeTest:
		x := done / float64(s.Ramp.Steps)
		if s.Ramp.Staircase {
			x = math.Floor(x)
		}
		return s.MinLR * (1 + s.Ramp.Rate*x)
	case OneCycle:
		height, after := s.Cycle.position(done)
		return between(s.MinLR, s.MaxLR, height) / (1 + s.Cycle.LRDecay*after)
	}
	return s.MaxLR
}

// warmth goes from 0 towards 1 over the warm-up.
func (s Schedule) warmth(k, warmup float64) float64 {
	if s.LinearWarmup {
		return k / warmup
	}
	return math.Log(k+1) / math.Log(warmup)
}

func between(from, to, fraction float64) float64 { return from + (to-from)*fraction }

// position says how high the cycle is after some updates, from 0 to 1, and how many units of decay have passed.
func (c Cycle) position(done float64) (height, after float64) {
	left := float64(c.Up.Steps) + float64(c.Down.Steps) - done
	switch {
	case left <= 0 && c.DecaySteps == 0:
		return 0, 0
	case left <= 0:
		return 0, -left / float64(c.DecaySteps)
	case done <= float64(c.Up.Steps):
		return c.Up.height(done), 0
	}
	return c.Down.height(left), 0
}

// height is for a point that lies some steps from the foot of the slope.
func (s Slope) height(steps float64) float64 {
	if s.Stairs == 0 {
		return steps / float64(s.Steps)
	}
	return math.Floor(steps*float64(s.Stairs)/float64(s.Steps)) / float64(s.Stairs)
}

const (
	cycleBeta2   = 0.99  // DeepSpeed's, whatever the optimizer had
	maxGrownBeta = 0.999 // at 1, the bias correction would divide by zero
)

// betas are those of update n, given the optimizer's own. For SGD, the first is the momentum of a cycle.
func (s Schedule) betas(n int, own [2]float64) (beta1, beta2 float64) {
	c := s.Cycle
	switch {
	case !c.Momentum:
		return own[0], own[1]
	case s.Kind == CyclicLR || s.Kind == OneCycleLR:
		_, beta1 = s.torchCycle(max(n-1, 0))
		return beta1, own[1]
	case n <= 1: // DeepSpeed starts at the bottom, and jumps to the top after one update
		return c.MinBeta, cycleBeta2
	}
	height, after := c.position(float64(n - 1))
	beta1 = between(c.MaxBeta, c.MinBeta, height)
	return min(beta1*(1+c.BetaGrowth*after), max(c.MinBeta, c.MaxBeta, maxGrownBeta)), cycleBeta2
}

func (s Schedule) check() error {
	c := s.Cycle
	switch s.Kind {
	case Constant, WarmupLR, WarmupDecayLR, WarmupCosineLR:
	case LRRangeTest:
		if s.Ramp.Steps < 1 {
			return fmt.Errorf("the schedule's ramp has %d steps", s.Ramp.Steps)
		}
	case OneCycle:
		if c.Up.Steps < 1 {
			return fmt.Errorf("the schedule's cycle rises for %d steps", c.Up.Steps)
		}
	default:
		if !s.Kind.IsTorch() {
			return fmt.Errorf("the schedule's kind %q is unknown", s.Kind)
		}
	}
	switch {
	case min(s.WarmupSteps, s.TotalSteps, c.Down.Steps, c.Up.Stairs, c.Down.Stairs, c.DecaySteps) < 0:
		return errors.New("the schedule has a negative count")
	case !allWithin(0, math.MaxFloat32, s.MinLR, s.MaxLR, s.StartRatio, s.EndRatio, s.Ramp.Rate, c.LRDecay, c.BetaGrowth):
		return errors.New("the schedule has a rate that is negative or beyond float32")
	case !areBetas(c.MinBeta, c.MaxBeta):
		return fmt.Errorf("the schedule's betas %g and %g are not both in [0, 1)", c.MinBeta, c.MaxBeta)
	}
	return s.checkTorch()
}
