package config

import (
	"fmt"
	"reflect"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/passes/strategy"
)

// required stands in for the default of an argument that has none.
type required struct{}

// torchArguments visits each argument of one of PyTorch's schedulers, with the field that holds it and its default.
// Reading a config and writing one both go through it. The argument that [lengthKey] names is not among them.
func torchArguments(s *program.Schedule, a strategy.Algorithm, visit func(name string, field, fallback any)) {
	t, c := &s.Torch, &s.Cycle
	momentum := func(base, most float64) {
		if a == strategy.Adagrad { // it has none
			return
		}
		if visit("cycle_momentum", &c.Momentum, true); c.Momentum {
			visit("base_momentum", &c.MinBeta, base)
			visit("max_momentum", &c.MaxBeta, most)
		}
	}
	switch s.Kind {
	case program.StepLR:
		visit("step_size", &t.Period, required{})
		visit("gamma", &t.Gamma, 0.1)
	case program.MultiStepLR:
		visit("milestones", &t.Milestones, required{})
		visit("gamma", &t.Gamma, 0.1)
	case program.ExponentialLR:
		visit("gamma", &t.Gamma, required{})
	case program.ConstantLR:
		visit("factor", &s.StartRatio, 1.0/3)
		visit("total_iters", &t.Period, 5)
	case program.LinearLR:
		visit("start_factor", &s.StartRatio, 1.0/3)
		visit("end_factor", &s.EndRatio, 1.0)
		visit("total_iters", &t.Period, 5)
	case program.PolynomialLR:
		visit("total_iters", &t.Period, 5)
		visit("power", &t.Power, 1.0)
	case program.CosineAnnealingLR:
		visit("eta_min", &s.MinLR, 0.0)
	case program.CosineAnnealingWarmRestarts:
		visit("T_0", &t.Period, required{})
		visit("T_mult", &t.Growth, 1)
		visit("eta_min", &s.MinLR, 0.0)
	case program.CyclicLR:
		visit("base_lr", &s.MinLR, required{})
		visit("max_lr", &s.MaxLR, required{})
		visit("step_size_up", &c.Up.Steps, 2000)
		visit("step_size_down", &c.Down.Steps, c.Up.Steps)
		if visit("mode", &t.Mode, program.Triangular); t.Mode == program.ExpRange {
			visit("gamma", &t.Gamma, 1.0)
		}
		momentum(0.8, 0.9)
	case program.OneCycleLR:
		visit("max_lr", &s.MaxLR, required{})
		visit("pct_start", &t.PctStart, 0.3)
		visit("anneal_strategy", &t.Mode, program.AnnealCos)
		visit("div_factor", &t.DivFactor, 25.0)
		visit("final_div_factor", &t.FinalDivFactor, 1e4)
		visit("three_phase", &t.ThreePhase, false)
		momentum(0.85, 0.95)
	}
}

func (r resolver) torchSchedule(kind program.ScheduleKind, a strategy.Algorithm) (s program.Schedule, err error) {
	if s.Kind = kind; ownsRate(kind) {
		r.overrule(keyLR, "the scheduler sets the rate from %smax_lr", schedulerParams)
	} else {
		s.MaxLR = r.lr(a)
	}
	torchArguments(&s, a, func(name string, field, fallback any) {
		path := schedulerParams + name
		if value := get(r.values, path, fallback); value != (required{}) {
			reflect.ValueOf(field).Elem().Set(reflect.ValueOf(value))
		} else if err == nil {
			err = missingArgument(kind, path)
		}
	})
	if err != nil {
		return s, err
	}
	if s.Cycle.Momentum {
		r.overrule(optimizerParams+"momentum", "the scheduler sets it unless %scycle_momentum is false", schedulerParams)
		if r.stated(keyBetas) {
			r.note("the scheduler replaces the first of %s unless %scycle_momentum is false", r.quote(keyBetas), schedulerParams)
		}
	}
	switch epochs, perEpoch := schedulerParams+"epochs", schedulerParams+"steps_per_epoch"; {
	case lengthKey(kind) == "":
	case !r.stated(lengthKey(kind)) && r.stated(epochs) && r.stated(perEpoch):
		r.byPath[lengthKey(kind)] = min(get(r.values, epochs, 0)*get(r.values, perEpoch, 0), maxSteps)
		s.TotalSteps, err = r.totalSteps(kind)
	case !r.stated(lengthKey(kind)) && r.stated(epochs) != r.stated(perEpoch):
		err = fmt.Errorf("%s needs both %s and %s, or else %s", kind, epochs, perEpoch, lengthKey(kind))
	default:
		s.TotalSteps, err = r.totalSteps(kind)
	}
	return s, err
}

func torchParams(s program.Schedule, a strategy.Algorithm) object {
	p := object{}
	torchArguments(&s, a, func(name string, field, _ any) { p[name] = field })
	return p
}
