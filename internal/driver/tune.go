package driver

import (
	"context"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/tune"
)

// Tune times other schedules for p's large kernels on this machine, and generates p's code again with the fastest.
// No result changes. It returns how many kernels have another schedule now. onProgress may be nil.
func (p *Program) Tune(ctx context.Context, onProgress func(done, total int)) (changed int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.Target()
	if p.code != nil {
		return 0, badinput.Errorf("%s has its machine code already; give %v the model", p.source, option.Tune)
	}
	device, err := deviceToTuneOn(t)
	if err != nil {
		return 0, badinput.Errorf("%v must run the kernels, and %w; tune on a machine like the one that will train", option.Tune, err)
	}
	schedules, err := tune.Tuner{Target: t, Device: device, Warn: p.job.warn, OnProgress: onProgress}.Schedules(ctx, p.final, p.layout.Kernels)
	if err != nil {
		return 0, err
	}
	for _, k := range p.layout.Kernels {
		if s, tuned := schedules[k.Name]; tuned && s != k.Schedule {
			changed++
		}
	}
	return changed, p.reschedule(schedules)
}

// Reschedule generates the code of a program that has none yet again, with other schedules for some kernels.
func (p *Program) Reschedule(schedules codegen.Schedules) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.reschedule(schedules)
}

func (p *Program) reschedule(schedules codegen.Schedules) (err error) {
	if p.units, _, err = codegen.ForProgram(p.layout, p.final, p.Target(), schedules); err != nil {
		return err
	}
	return p.checkMemoryLimit()
}

// deviceToTuneOn is this machine's CPU, or the first of its GPUs that runs a target.
func deviceToTuneOn(t target.Target) (tune.Device, error) {
	if !t.IsGPU() {
		return tune.CPU{}, t.RunsOn(target.Host())
	}
	cards, err := cuda.Cards()
	if err != nil {
		return nil, err
	}
	for _, card := range cards {
		if cuda.Check([]cuda.Card{card}, t) == nil {
			return tune.GPU{Card: card}, nil
		}
	}
	return nil, cuda.Check(cards, t)
}
