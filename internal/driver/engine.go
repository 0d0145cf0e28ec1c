package driver

import (
	"context"
	"errors"

	"github.com/dscc-dev/dscc/collective"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/runtime"
)

// OpenEngine returns an engine, with its weights loaded, for one member of a group that has as many
// ranks as the program. Every member must call it at the same time. Close the engine before the program.
func (p *Program) OpenEngine(ctx context.Context, group collective.Group, o RunOptions) (*runtime.Engine, error) {
	if err := p.checkSchedule(); err != nil {
		return nil, err
	}
	return p.loadEngine(ctx, group, o, &runtime.Watchdog{OnStuck: o.OnStuck}, false) // the other members may be anywhere
}

// openEngine opens the engine of one of [Program.Run]'s ranks, which share p unless a launcher started them.
func (p *Program) openEngine(ctx context.Context, group collective.Group, o RunOptions, watchdog *runtime.Watchdog) (*runtime.Engine, error) {
	return p.loadEngine(ctx, group, o, watchdog, !launch.Several())
}

func (p *Program) loadEngine(ctx context.Context, group collective.Group, o RunOptions, watchdog *runtime.Watchdog, shared bool) (*runtime.Engine, error) {
	state, err := p.initialState()
	if err != nil {
		return nil, err
	}
	if err := runtime.CheckGroup(p.layout, group); err != nil {
		return nil, err
	}
	device, err := p.openDevice(ctx, group.Rank(), o)
	if err != nil {
		return nil, err
	}
	if err := p.admit(ctx, device, group, o); err != nil {
		return nil, err
	}
	if o.onDevice != nil {
		o.onDevice(device)
	}
	if o.Profile != nil {
		if device, group, err = p.watch(o, device, group); err != nil {
			return nil, err
		}
	}
	engine, err := runtime.NewEngine(p.layoutFor(group.Rank(), o), device, group, runtime.Options{Seed: o.Seed, Watchdog: watchdog})
	if err != nil {
		return nil, err
	}
	state.Shared = shared
	if err := engine.LoadSources(ctx, state); err != nil {
		return nil, errors.Join(err, engine.Close())
	}
	return engine, nil
}
