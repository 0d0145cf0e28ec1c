package driver

import (
	"context"

	"github.com/dscc-dev/dscc/codegen"
	"github.com/dscc-dev/dscc/internal/badinput"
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
	switch err := t.RunsOn(target.Host()); {
	case t.IsGPU():
		return 0, badinput.Errorf("%v times kernels on a CPU, and %s is for %v; leave it out", option.Tune, p.source, t)
	case err != nil:
		return 0, badinput.Errorf("%v must run the kernels, and %w; tune on a machine like the one that will train", option.Tune, err)
	case p.code != nil:
		return 0, badinput.Errorf("%s has its machine code already; give %v the model", p.source, option.Tune)
	}
	schedules, err := tune.Schedules(ctx, p.final, p.layout.Kernels, t, onProgress)
	if err != nil {
		return 0, err
	}
	for _, k := range p.layout.Kernels {
		if s, tuned := schedules[k.Name]; tuned && s != k.Schedule {
			changed++
		}
	}
	if p.units, _, err = codegen.ForProgram(p.layout, p.final, t, schedules); err != nil {
		return 0, err
	}
	return changed, p.checkMemoryLimit()
}
