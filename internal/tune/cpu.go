package tune

import (
	"context"
	"slices"
	"time"

	"github.com/dscc-dev/dscc/internal/device/cpu"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/ir"
)

// CPU is one thread of this machine. A candidate's time is its best, since whatever disturbs a core only slows it.
type CPU struct{}

func (CPU) String() string { return target.Processor() }

// Run implements [Device].
func (CPU) Run(ctx context.Context, r *Race) error {
	library, err := cpu.Load(r.Candidates[0].Code)
	if err != nil {
		return err
	}
	defer library.Close()
	spans, arenaBytes := r.layOut()
	p := &program.Program{ArenaBytes: arenaBytes}
	for _, c := range r.Candidates {
		p.Kernels = append(p.Kernels, c.Kernel)
	}
	device, err := cpu.New(library, p, cpu.Options{})
	if err != nil {
		return err
	}
	defer device.Close()
	t := track{Device: device, spans: spans, typical: slices.Min[[]time.Duration]}
	t.launch = func(_ context.Context, candidate int) (time.Duration, error) {
		launch, err := device.Bind(program.Instr{Op: ir.OpCall, Kernel: candidate, Buffers: spans})
		if err != nil {
			return 0, err
		}
		start := time.Now()
		err = launch()
		return time.Since(start), err
	}
	return r.runToEnd(func() (bool, error) { return r.run(ctx, t) })
}
