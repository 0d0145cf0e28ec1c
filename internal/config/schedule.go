package config

import (
	"fmt"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/passes/strategy"
)

func (r resolver) schedule(a strategy.Algorithm) (program.Schedule, error) {
	s, err := r.scheduleOfKind(a)
	if err != nil {
		return s, err
	}
	return s, r.checkRateIsUsed(s)
}

// checkRateIsUsed refuses an assigned rate that the file's scheduler overrides: a sweep over it would be one run, repeated.
// A file that gives both is as DeepSpeed takes it, and gets a note.
func (r resolver) checkRateIsUsed(s program.Schedule) error {
	key := rateKey(s.Kind)
	overridden := ownsRate(s.Kind) || s.MaxLR != r.byPath[keyLR]
	if !overridden || !r.stated(keyLR) || !r.fromSet[keyLR] || r.fromSet[key] {
		return nil
	}
	return fmt.Errorf("in %v, %s would have no effect, as %s takes its rate from %s; set that instead", option.Set, r.quote(keyLR), s.Kind, key)
}

// rateKey names the key that a schedule takes its rate from, if that key is given.
func rateKey(kind program.ScheduleKind) string {
	switch kind {
	case program.WarmupLR, program.WarmupDecayLR:
		return keyMaxLR
	case program.LRRangeTest:
		return schedulerParams + "lr_range_test_min_lr"
	case program.OneCycle:
		return schedulerParams + "cycle_max_lr"
	case program.CyclicLR, program.OneCycleLR:
		return schedulerParams + "max_lr"
	}
	return keyLR
}

func (r resolver) scheduleOfKind(a strategy.Algorithm) (program.Schedule, error) {
	switch kind := program.ScheduleKind(get(r.values, keyScheduler, "")); {
	case kind == program.Constant && r.mentions("scheduler"):
		return program.Schedule{}, fmt.Errorf("the scheduler has params but no type; set %s, as to WarmupLR", keyScheduler)
	case kind == program.Constant:
		return program.Schedule{MaxLR: r.lr(a)}, nil
	case kind == program.LRRangeTest:
		return r.rangeTest(), nil
	case kind == program.OneCycle:
		return r.oneCycle(a)
	case kind.IsTorch():
		return r.torchSchedule(kind, a)
	default:
		return r.warmup(kind, r.lr(a))
	}
}

func (r resolver) lr(a strategy.Algorithm) float64 {
	own := r.Defaults.LR
	if r.stated(keyLoRARank) {
		own = r.Defaults.LoRALR
	}
	if own == 0 || !hasBetas(a) {
		own = defaultLR(a)
	}
	return get(r.values, keyLR, own)
}

// ownsRate reports whether a schedule has no use for the optimizer's rate.
func ownsRate(kind program.ScheduleKind) bool {
	return slices.Contains([]program.ScheduleKind{program.LRRangeTest, program.OneCycle, program.CyclicLR, program.OneCycleLR}, kind)
}

// lengthKey names the key that says where a schedule ends, if it does.
func lengthKey(kind program.ScheduleKind) string {
	switch kind {
	case program.WarmupDecayLR, program.WarmupCosineLR:
		return keyTotalSteps
	case program.CosineAnnealingLR:
		return schedulerParams + "T_max"
	case program.OneCycleLR:
		return schedulerParams + "total_steps"
	}
	return ""
}

func missingArgument(kind program.ScheduleKind, path string) error {
	return fmt.Errorf("%s needs %s; add %v %[2]s=%[4]s", kind, path, option.Set, lookUp(path).kind.example)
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
	key := lengthKey(kind)
	total := get(r.values, key, r.TotalSteps)
	switch {
	case total < 1 && r.OpenEnded:
		r.autos = slices.DeleteFunc(r.autos, func(path string) bool { return path == key })
	case total < 1:
		state := "missing"
		if r.isAuto(key) {
			state = `"auto"`
		}
		return 0, noEnd(kind, state)
	case total < r.TotalSteps:
		r.note("the run goes on to step %d, past the end of the schedule: %s is %d", r.TotalSteps, key, total)
	case !r.stated(key) && !r.isAuto(key):
		r.note("there is no %s, so it is the length of the run, %d", key, total)
	}
	return total, nil
}

func noEnd(kind program.ScheduleKind, state string) error {
	return fmt.Errorf("%s needs %s, which is %s, and nothing supplies it; add %v %[2]s=N, or train with %[5]v",
		kind, lengthKey(kind), state, option.Set, option.TotalSteps.Taking("N"))
}

// CheckEnd refuses a schedule that [Options.OpenEnded] left without its length. Only training needs that.
func (c Config) CheckEnd() error {
	if s := c.Schedule; s.TotalSteps == 0 && lengthKey(s.Kind) != "" {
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

func (r resolver) oneCycle(a strategy.Algorithm) (program.Schedule, error) {
	const prefix = schedulerParams + "cycle_"
	for _, path := range []string{prefix + "min_lr", prefix + "max_lr"} {
		if !r.stated(path) {
			return program.Schedule{}, missingArgument(program.OneCycle, path)
		}
	}
	r.overrule(keyLR, "the scheduler sets the rate from %smin_lr and cycle_max_lr", prefix)

	var c program.Cycle
	c.Up = program.Slope{Steps: get(r.values, prefix+"first_step_size", 2000), Stairs: get(r.values, prefix+"first_stair_count", 0)}
	c.Down = program.Slope{Steps: get(r.values, prefix+"second_step_size", c.Up.Steps), Stairs: get(r.values, prefix+"second_stair_count", c.Up.Stairs)}
	if c.DecaySteps = get(r.values, schedulerParams+"decay_step_size", 0); c.DecaySteps > 0 {
		c.LRDecay = get(r.values, schedulerParams+"decay_lr_rate", 0.0)
	}
	if c.Momentum = hasBetas(a) && get(r.values, prefix+"momentum", true); c.Momentum {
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
