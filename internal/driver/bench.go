package driver

import (
	"context"
	"fmt"

	"github.com/dscc-dev/dscc/internal/device/cuda"
	"github.com/dscc-dev/dscc/runtime"
)

// RunOnBench is [Program.RunAlone] for one rank on a GPU. use also gets the engine's device, to time kernels on a step's own data.
func (p *Program) RunOnBench(ctx context.Context, o RunOptions, use func(context.Context, *runtime.Engine, cuda.Bench) error) error {
	if !p.Target().IsGPU() || p.config.Ranks > 1 {
		return fmt.Errorf("%s is not for one GPU", p.source)
	}
	var bench cuda.Bench
	o.onDevice = func(d runtime.Device) { bench = d.(cuda.Bench) }
	return p.RunAlone(ctx, o, func(ctx context.Context, e *runtime.Engine) error { return use(ctx, e, bench) })
}
