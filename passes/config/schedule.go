package config

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/ir/program"
)

func (r resolver) schedule(a Algorithm) (program.Schedule, error) {
	switch kind := program.ScheduleKind(get(r.values, keyScheduler, "")); kind {
	case program.Constant:
		if r.mentions("scheduler") {
			return program.Schedule{}, fmt.Errorf("the scheduler has params but no type; set %s to %s", keyScheduler, schedulers.want)
		}
		return program.Schedule{MaxLR: get(r.values, keyLR, a.defaultLR())}, nil
	case program.LRRangeTest:
		return r.rangeTest(), nil
	case program.OneCycle:
		return r.oneCycle(a)
	default:
		return r.warmup(kind, get(r.values, keyLR, a.defaultLR()))
	}
}

func (r resolver) warmup(kind program.ScheduleKind, lr float64) (s program.Schedule, err error) {
	s = program.Schedule{
		Kind:         kind,
		MaxLR:        lr,
		WarmupSteps:  get(r.values, keyWarmupSteps, 1000),
		LinearWarmup: get(r.values, schedulerParams+"warmup_type", "log") == "linear",
	}
	if kind == program.WarmupCosineLR {
		s.StartRatio = get(r.values, schedulerParams+"warmup_min_ratio", 0.0)
		s.EndRatio = get(r.values, schedulerParams+"cos_min_ratio", 1e-4)
	} else {
		s.MinLR, s.MaxLR = get(r.values, schedulerParams+"warmup_min_lr", 0.0), get(r.values, keyMaxLR, s.MaxLR)
	}
	if s.MaxLR != lr {
		r.overrule(keyLR, "the scheduler sets the rate from %s = %g", keyMaxLR, s.MaxLR)
	}
	if 0 < r.TotalSteps && r.TotalSteps < s.WarmupSteps {
		r.note("the run ends at step %d, still warming up: %s is %d", r.TotalSteps, keyWarmupSteps, s.WarmupSteps)
	}
	if kind != program.WarmupLR {
		s.TotalSteps, err = r.totalSteps(kind)
	}
	return s, err
}

// totalSteps is the length of the run, unless the config says otherwise.
func (r resolver) totalSteps(kind program.ScheduleKind) (int, error) {
	total := get(r.values, keyTotalSteps, r.TotalSteps)
	switch {
	case total < 1 && r.OpenEnded:
		r.autos = slices.DeleteFunc(r.autos, func(path string) bool { return path == keyTotalSteps })
	case total < 1:
		state := "missing"
		if r.isAuto(keyTotalSteps) {
			state = `"auto"`
		}
		return 0, noEnd(kind, state)
	case total < r.TotalSteps:
		r.note("the run goes on to step %d, past the end of the schedule: %s is %d", r.TotalSteps, keyTotalSteps, total)
	case !r.stated(keyTotalSteps) && !r.isAuto(keyTotalSteps):
		r.note("there is no %s, so it is the length of the run, %d", keyTotalSteps, total)
	}
	return total, nil
}

func noEnd(kind program.ScheduleKind, state string) error {
	return fmt.Errorf("%s needs %s, which is %s, and nothing supplies it; add --set %[2]s=N, or train with --steps N", kind, keyTotalSteps, state)
}

// CheckEnd refuses a schedule that [Options.OpenEnded] left without its length. Only training needs that.
func (c Config) CheckEnd() error {
	if s := c.Schedule; s.TotalSteps == 0 && (s.Kind == program.WarmupDecayLR || s.Kind == program.WarmupCosineLR) {
		return noEnd(s.Kind, `"auto" or missing`)
	}
	return nil
}

func (r resolver) rangeTest() program.Schedule {
	const prefix = schedulerParams + "lr_range_test_"
	r.overrule(keyLR, "the scheduler sets the rate from %smin_lr", prefix)
	return program.Schedule{
		Kind:  program.LRRangeTest,
		MinLR: get(r.values, prefix+"min_lr", 1e-3),
		Ramp: program.Ramp{
			Steps:     get(r.values, prefix+"step_size", 2000),
			Rate:      get(r.values, prefix+"step_rate", 1.0),
			Staircase: get(r.values, prefix+"staircase", false),
		},
	}
}

func (r resolver) oneCycle(a Algorithm) (program.Schedule, error) {
	const prefix = schedulerParams + "cycle_"
	for _, path := range []string{prefix + "min_lr", prefix + "max_lr"} {
		if !r.stated(path) {
			return program.Schedule{}, fmt.Errorf("OneCycle needs %s; add --set %[1]s=NUMBER", path)
		}
	}
	r.overrule(keyLR, "the scheduler sets the rate from %smin_lr and cycle_max_lr", prefix)

	var c program.Cycle
	c.Up = program.Slope{Steps: get(r.values, prefix+"first_step_size", 2000), Stairs: get(r.values, prefix+"first_stair_count", 0)}
	c.Down = program.Slope{Steps: get(r.values, prefix+"second_step_size", c.Up.Steps), Stairs: get(r.values, prefix+"second_stair_count", c.Up.Stairs)}
	if c.DecaySteps = get(r.values, schedulerParams+"decay_step_size", 0); c.DecaySteps > 0 {
		c.LRDecay = get(r.values, schedulerParams+"decay_lr_rate", 0.0)
	}
	if c.Momentum = a.hasBetas() && get(r.values, prefix+"momentum", true); c.Momentum {
		r.overrule(keyBetas, "the scheduler sets them unless %smomentum is false", prefix)
		c.MinBeta, c.MaxBeta = get(r.values, prefix+"min_mom", 0.8), get(r.values, prefix+"max_mom", 0.9)
		if c.DecaySteps > 0 {
			c.BetaGrowth = get(r.values, schedulerParams+"decay_mom_rate", 0.0)
		}
	}
	return program.Schedule{
		Kind: program.OneCycle, MinLR: get(r.values, prefix+"min_lr", 0.0), MaxLR: get(r.values, prefix+"max_lr", 0.0), Cycle: c,
	}, nil
}
