package program

import "fmt"

// The bounds of a loss scale, which keep it and its inverse well within float32.
// Gradients that are all zero would otherwise double it to infinity.
const (
	MinLossScale = 0x1p-64
	MaxLossScale = 0x1p64
)

// LossScale says what the loss is multiplied by, so that small gradients survive in float16.
// Its zero value is no scaling.
type LossScale struct {
	Initial     float64 `json:"initial,omitempty"`
	Dynamic     bool    `json:"dynamic,omitempty"`
	Window      int     `json:"window,omitempty"`      // clean steps between doublings
	Hysteresis  int     `json:"hysteresis,omitempty"`  // overflows that it takes to halve the scale
	Consecutive bool    `json:"consecutive,omitempty"` // every clean step restores the hysteresis
	Min         float64 `json:"min,omitempty"`
}

// Scaler is the state of loss scaling between two steps.
type Scaler struct {
	Scale     float64
	Clean     int // steps since the last overflow
	Tolerance int // what is left of the hysteresis
}

// Start is the state before the first step.
func (s LossScale) Start() Scaler {
	if s.Initial == 0 {
		return Scaler{Scale: 1}
	}
	return Scaler{Scale: s.Initial, Tolerance: s.Hysteresis}
}

// Next is the state after a step, by ZeRO's rule. It is not ok to overflow when the scale can fall no further.
func (s LossScale) Next(now Scaler, overflow bool) (next Scaler, ok bool) {
	next = now
	switch {
	case !s.Dynamic:
	case overflow && now.Tolerance > 1:
		next.Clean, next.Tolerance = 0, now.Tolerance-1
	case overflow:
		next.Clean, next.Scale = 0, max(now.Scale/2, s.Min)
		return next, now.Scale > s.Min
	default:
		if s.Consecutive {
			next.Tolerance = s.Hysteresis
		}
		if now.Clean > 0 && now.Clean%s.Window == 0 {
			next.Scale, next.Tolerance = min(2*now.Scale, MaxLossScale), s.Hysteresis
		}
		next.Clean++
	}
	return next, true
}

func (s LossScale) check() error {
	switch {
	case s == LossScale{}:
	case !allWithin(MinLossScale, MaxLossScale, s.Initial):
		return fmt.Errorf("the loss scale %g is out of range", s.Initial)
	case !s.Dynamic:
	case s.Window < 1:
		return fmt.Errorf("the loss scale's window is %d", s.Window)
	case !allWithin(MinLossScale, s.Initial, s.Min):
		return fmt.Errorf("the loss scale %g cannot have the minimum %g", s.Initial, s.Min)
	}
	return nil
}
